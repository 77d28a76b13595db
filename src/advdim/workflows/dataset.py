"""`advdim dataset`: export a hierarchical set with its split, as lossless files in class folders."""

import csv
import json
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from advdim import storage
from advdim.data.collection import Collection, Photo
from advdim.data.decoding import in_parallel, inspected
from advdim.data.ladder import Ladder, build_ladder, fit_ladder
from advdim.data.listing import list_study_images
from advdim.data.pixels import as_levels
from advdim.data.saving import lossless_suffixes, save_exactly
from advdim.progress import bar
from advdim.runs.folder import claimed, folder_for
from advdim.runs.run import FORMAT_VERSION, plain, replace_outputs
from advdim.settings.common import Selecting
from advdim.settings.declaring import validated
from advdim.workflows.arguments import from_memory, name_of_images


def selected(
    settings: Selecting, resolutions: list[int] | None, given: Collection | None, *, least_classes: int = 2
) -> tuple[Collection, list[int]]:
    """The photos and the rungs of a data set."""
    options = settings.model_dump(
        include={"preset", "classes", "per_class", "download", "seed", "label_column"}
    )
    return fit_ladder(
        inspected(list_study_images(settings.images, least_classes=least_classes, given=given, **options)),
        resolutions,
    )


def describe(source: str, ladder: Ladder) -> dict[str, Any]:
    collection = ladder.collection
    sides = sorted(photo.side for photo in collection.photos)
    counts = Counter((photo.label, photo.split) for photo in collection.photos)
    return {
        "source": source,
        "fingerprint": collection.fingerprint,
        "images": len(collection.photos),
        "labelled": True,
        "levels": collection.levels,
        "classes": collection.classes,
        "counts": {c: {s: counts[c, s] for s in ("train", "validation", "test")} for c in collection.classes},
        "short_side": {"least": sides[0], "median": sides[len(sides) // 2], "most": sides[-1]},
        "resolutions": list(ladder.rungs),
        "skipped": collection.skipped,
        "conflicts": ladder.conflicts,
    }


def export_dataset(images: Any, **options: Any) -> dict[str, Any]:
    """Write OUT/RESOLUTION/SPLIT/CLASS/*.png, with `split.csv` and `dataset.json`. Returns the last."""
    settings = validated(Selecting, {"images": name_of_images(images)} | options)
    with from_memory(images, settings) as given:
        return _export(settings, given)


def _export(settings: Selecting, given: Collection | None) -> dict[str, Any]:
    out = folder_for("dataset", settings.out, settings.images)
    collection, resolutions = selected(settings, settings.resolutions, given)
    with claimed(out, "dataset", (photo.path for photo in collection.photos)) as claim:
        folder = claim.draft
        ladder = build_ladder(collection, resolutions, claim.scratch, fit=settings.fit, seed=settings.seed)
        photos = ladder.collection.photos
        levels = collection.levels
        place = partial(_place, suffix=lossless_suffixes(collection.bands, levels)[0])
        written = [folder / str(r) / place(photo) for photo in photos for r in resolutions]

        def write(photo: Photo) -> None:
            for resolution, rung in ladder.rungs.items():
                save_exactly(
                    folder / str(resolution) / place(photo),
                    as_levels(rung[ladder.rows_of([photo])][0], levels),
                )

        with bar("Writing", len(photos)) as advance:
            for _ in in_parallel(write, photos):
                advance(1)
        replace_outputs(folder, "images", written)
        with (
            storage.atomic(folder / "split.csv") as scratch,
            scratch.open("w", newline="", encoding="utf-8") as file,
        ):
            rows = [
                map(storage.as_csv_text, (place(p), p.label or "", p.split or "", p.name)) for p in photos
            ]
            csv.writer(file).writerows([("file", "label", "split", "original"), *rows])
        about = {"format_version": FORMAT_VERSION, "folder": str(out), "settings": settings.model_dump()}
        about |= {"resize": f"bilinear, antialiased, rounded to {levels.bit_length()} bits"} | describe(
            settings.images, ladder
        )
        storage.write_text(folder / "dataset.json", json.dumps(plain(about), indent=2, ensure_ascii=False))
        claim.commit()
    return about


def _place(photo: Photo, suffix: str) -> str:
    """Labels and names from a CSV may hold anything, and must not lead out of the folder."""

    def safe(name: str) -> str:
        cleaned = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.', "_", name)[:60]
        return cleaned if cleaned == name else f"{cleaned}-{storage.key_of(name)[:6]}"

    name = f"{safe(Path(photo.name).stem)}-{storage.key_of(photo.name)[:8]}{suffix}"
    return f"{photo.split}/{safe(photo.label or '')}/{name}"
