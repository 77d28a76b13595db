"""Small copies of the most fragile photos, so that the page can show them with no file at hand."""

import io
from collections.abc import Sequence

import numpy as np
import pandas as pd
from PIL import Image

from advdim.analysis.classes import most_fragile
from advdim.analysis.seeds import first_seed
from advdim.data.collection import Photo
from advdim.data.pixels import as_levels, for_the_eye
from advdim.jobs.workbench import Subject

SIDE = 128  # px: five across a page


def thumbnails(
    subjects: Sequence[Subject], photos: Sequence[Photo], rows: pd.DataFrame, norm: str
) -> pd.DataFrame:
    """A PNG for each file that is among the most fragile of one of the `subjects`."""
    if not len(rows):
        return pd.DataFrame()
    fragile, pictures = most_fragile(first_seed(rows), norm), dict[str, bytes]()
    for subject in sorted(subjects, key=lambda subject: -subject.resolution):
        own = fragile.query(
            "model == @subject.model and regime == @subject.regime and resolution == @subject.resolution"
        )
        wanted = set(own["file"]) - pictures.keys()
        if some := [photo for photo in photos if photo.name in wanted]:
            read = subject.read(some)
            pictures |= zip(read.files, map(_png, read.pixels), strict=True)
    return pd.DataFrame(list(pictures.items()), columns=["file", "png"])


def _png(pixels: np.ndarray) -> bytes:
    shown = for_the_eye(pixels)[0]
    image = Image.fromarray(as_levels(shown.transpose(1, 2, 0) if len(shown) == 3 else shown.mean(0)))
    image.thumbnail((SIDE, SIDE))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
