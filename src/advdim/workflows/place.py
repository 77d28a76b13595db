"""Where a run goes, and the files that it must not write over."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from advdim.runs.folder import check_free, folder_for

if TYPE_CHECKING:
    from advdim.data.collection import Collection

logger = logging.getLogger(__name__)


def run_folder(kind: str, out: str | None, *names: str) -> Path:
    folder = folder_for(kind, out, *names)
    check_free(folder, kind)
    logger.info("The %s run goes to %s", kind, folder)
    return folder


def photo_paths(collection: "Collection") -> Iterator[Path]:
    return (photo.path for photo in collection.photos)
