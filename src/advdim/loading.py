"""`advdim.load_images`, and the same for every function that holds its images in memory."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advdim.data.class_names import match_classes, output_names, settle_order
from advdim.data.collection import SPLITS, Collection
from advdim.data.decoding import inspected, read_all
from advdim.data.gathering import gathered
from advdim.data.images import Images
from advdim.data.in_files import is_plain_image_folder, list_image_folder
from advdim.data.listing import list_images
from advdim.data.pixels import EIGHT_BIT
from advdim.data.preprocessing import FITS, USUAL_SIDE, Preprocessing, checked_size, usual_size
from advdim.data.split import ORDER
from advdim.errors import InputError, choose
from advdim.models.adapters import as_classifier
from advdim.models.contract import Classifier, size_of
from advdim.models.origin import inside, split_for
from advdim.models.predicting import channels_for, clean_logits

FOR_BANDS = 7  # photos, so that a few odd ones are outvoted
SURVEYED = 64  # photos enough to tell their usual size, and which order of classes fits
AS_IT_IS = Preprocessing((1, 1), transform=lambda photo: photo)  # a transform sets the size itself


def load_images(
    source: str | Path,
    resolution: int | Sequence[int] | None = None,
    *,
    model: Any = None,
    transform: Callable[[Any], Any] | None = None,
    classes: Sequence[str] | None = None,
    fit: str | None = None,
    label_column: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> Images:
    """Load a whole collection into memory.

    Args:
        source: Class folders, plain photos, a label file, an .npz or .npy file, Parquet files or "hf:NAME".
        resolution: One number, or (height, width). By default the model's own, or 224.
        model: Gives its own size, channels, classes, resize and crop.
        transform: Any function to pixels in [0,1], in place of the resize. It gets a PIL image, or (H, W, C)
            as the file stores it if Pillow has no mode for that.
        classes: The model's classes, in order. Without them numbers stand for themselves, WordNet ids for
            their ImageNet-1k index, and names for their place in the source's own or alphabetical order.
        fit: "squash" resizes the whole photo, and "crop" its center, in place of the model's own recipe.
        label_column: The column of a label file that holds the class.
        split: "train", "validation", "test" or "all". By default the photos that `measure` would take: the
            test split, or those that the model's own training held out.
        limit: Take a seeded sample of this many, stratified by class.
    """
    arguments: dict[str, Any] = locals() | {"split": "all"}
    if not isinstance(source, str | Path):
        raise InputError(
            f"Expected a path, got {type(source).__name__}. That can go to advdim.attack as it is."
        )
    if model is not None and not callable(model):
        raise InputError(f"Expected a model to call, got {type(model).__name__}. See advdim.load_model.")
    if transform is not None and (not callable(transform) or resolution is not None or fit):
        raise InputError("transform is a function that does the resizing itself. Pass no resolution or fit.")
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, got {limit}.")
    classifier = None if model is None else as_classifier(model)
    asked = split and choose("split", SPLITS.get(split.lower(), split), (*ORDER, "all"))
    everything, split = split_for(
        list_images(source, label_column), asked, classifier.file if classifier else None
    )
    collection = replace(everything, photos=inside(everything, split))
    collection = collection if limit is None else collection.sample(limit, seed)
    preprocessing = _preprocessing_for(collection, classifier, resolution, fit, transform, seed)

    read = read_all(collection.photos, preprocessing, floats=True)
    collection, images = collection.without(read.skipped), torch.from_numpy(read.pixels)
    if collection.skipped:
        name, reason = next(iter(collection.skipped.items()))
        warnings.warn(f"{len(collection.skipped)} files left out, such as {name} ({reason}).", stacklevel=2)
    whole = partial(load_images, **arguments) if split and not asked else None
    loaded = _labelled(collection, images, everything, classifier, classes, seed)
    return replace(loaded, preprocessing=str(preprocessing), whole=whole)


def in_memory(source: Any, model: Any = None, *, labelled: bool = True) -> Images:
    """Any source, with a row for each of its images. Only `labelled` keeps the labels of a stream.

    An object's photos keep their own size, unless `model` has one.
    """
    if isinstance(source, Images):
        return source
    if isinstance(source, str | Path):
        return load_images(source, model=model)
    classifier = None if model is None else as_classifier(model)
    preprocessing = None
    if classifier and classifier.resolution:
        preprocessing = classifier.preprocessing(size_of(classifier.resolution), classifier.channels)
    if is_plain_image_folder(source):  # its own loader would clip deep images, and leave photos on their side
        collection = list_image_folder(source)
        read = read_all(collection.photos, preprocessing or AS_IT_IS)
        collection, images = collection.without(read.skipped), torch.from_numpy(read.pixels)
    else:
        collection, images = gathered(source, preprocessing, labelled=labelled)
    if collection.skipped:
        name, reason = next(iter(collection.skipped.items()))
        raise InputError(f"The image {name} cannot be used: {reason}.")
    # Numbers are outputs already, and the attack checks them against the model.
    return _labelled(collection, images, collection, None if collection.indexed else classifier, None, 0)


def _preprocessing_for(
    collection: Collection,
    classifier: Classifier | None,
    resolution: int | Sequence[int] | None,
    fit: str | None,
    transform: Callable[[Any], Any] | None,
    seed: int,
) -> Preprocessing:
    if resolution is None and classifier:
        resolution = classifier.resolution or usual_size(
            [photo.side for photo in inspected(collection.sample(SURVEYED, seed)).photos]
        )
    fit = fit and choose("fit", fit, FITS)
    size, bands = checked_size(USUAL_SIDE if resolution is None else resolution), _bands_of(collection)
    if not classifier:
        return Preprocessing(size, bands, fit or "squash", None, transform, ladder=True)
    return classifier.preprocessing(size, channels_for(classifier, size, bands), fit, transform)


def _labelled(
    collection: Collection,
    images: Tensor,
    everything: Collection,
    classifier: Classifier | None,
    classes: Sequence[str] | None,
    seed: int,
) -> Images:
    """`images` are the pixels of `collection`, which is a part of `everything`."""
    photos = collection.photos
    names = list(classes if classes is not None else (classifier and classifier.classes) or ())
    labels, indexed = None, bool(classifier or names or collection.indexed)
    if everything.classes:
        outputs = len(names) or (_logits(classifier, images[:1]).shape[1] if classifier else None)
        mapping = match_classes(everything, outputs, names)
        if disputed := mapping.disputed:
            order = np.random.default_rng(seed).permutation(len(photos)).tolist()
            rows = sorted(order, key=lambda row: photos[row].label not in disputed)[:SURVEYED]
            predictions = _logits(classifier, images[rows]).argmax(1).tolist() if classifier else None
            mapping = settle_order(mapping, [photos[row].label or "" for row in rows], predictions)
        if mapping.note:
            warnings.warn(mapping.note, stacklevel=3)
        labels = torch.tensor([mapping.outputs[photo.label or ""] for photo in photos])
        names = names or output_names(mapping, outputs, everything.order)
    files, splits = [photo.name for photo in photos], [photo.split for photo in photos]
    return Images(images, labels, names, files, splits, collection.skipped, indexed=indexed)


def _logits(classifier: Classifier, images: Tensor) -> Tensor:
    return clean_logits(classifier, images / EIGHT_BIT if images.dtype == torch.uint8 else images)


def _bands_of(collection: Collection) -> int:
    """From a few photos all over the set, or from all if none of those can be read."""
    stride = -(-len(collection.photos) // FOR_BANDS)
    try:
        return inspected(replace(collection, photos=collection.photos[::stride])).bands
    except InputError:
        return inspected(collection).bands
