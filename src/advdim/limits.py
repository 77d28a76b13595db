"""Stated limits. Input past one is refused before any work is spent on it."""

from advdim.errors import InputError

MAX_PIXELS = 160_000_000
MAX_VALUES = 3 * MAX_PIXELS  # over all bands
MAX_FILE_BYTES = 512 * 2**20
MAX_RESOLUTION = 4096
MAX_CLASSES = 100_000
MAX_SEEDS = 100
MAX_HUB_WAIT = 24 * 3600  # seconds


def check_resolution(resolution: int) -> int:
    if not 1 <= resolution <= MAX_RESOLUTION:
        raise InputError(f"A resolution must be between 1 and {MAX_RESOLUTION} px, got {resolution}.")
    return resolution


def check_classes(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(f"{count:,} classes are past the limit of {MAX_CLASSES:,}.")


def bound_hub_wait() -> None:
    """A timeout that is set to over 24 days overflows in the Hub's client, if a connection is slow."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_WAIT)
