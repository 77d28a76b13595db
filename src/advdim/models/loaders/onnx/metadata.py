"""What an ONNX file says of its input, in the words of the standard and of the usual exporters."""

from dataclasses import replace
from pathlib import Path

from advdim.errors import InputError
from advdim.models.contract import Classifier, Levels, size_of
from advdim.models.recipes import TorchvisionRecipe
from advdim.models.statements import statement_in

# The mean and std that take pixels in [0,1] to each range of the standard's image metadata.
RANGES = {
    "nominalrange_0_255": (0.0, 1 / 255),
    "normalized_0_1": (0.0, 1.0),
    "normalized_1_1": (0.5, 0.5),
    "nominalrange_16_235": (-16 / 219, 1 / 219),
}
RANGE_KEY, FORMAT_KEY = "image.nominalpixelrange", "image.bitmappixelformat"


def as_its_metadata_says(model: Classifier, metadata: dict[str, str], path: Path) -> Classifier:
    """A graph that takes one size only keeps it."""
    said = statement_in(metadata, path, resolution=model.resolution)
    lowered = {key.lower(): value.strip().lower() for key, value in metadata.items()}
    takes_uint8 = any(isinstance(layer, Levels) for layer in model.before)
    if takes_uint8:  # then all that is left is done inside
        said = replace(said, mean=None, std=None)
    elif RANGE_KEY in lowered and not (said.mean or said.std):
        if lowered[RANGE_KEY] not in RANGES:
            raise InputError(
                f"{path} states the pixel range {lowered[RANGE_KEY]!r}, which ONNX does not define."
            )
        mean, std = RANGES[lowered[RANGE_KEY]]
        said = replace(said, mean=[mean], std=[std])
    model = replace(said, bgr=lowered.get(FORMAT_KEY, "").startswith("bgr")).applied_to(model, path)
    if lowered.get("author") == "ultralytics" and model.resolution:  # it crops the central square
        side = min(size_of(model.resolution))
        model.recipe = TorchvisionRecipe("bilinear", side, side, model.channels)
    return model
