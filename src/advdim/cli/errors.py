"""How the command line speaks: a log on request, and each error as one line with its exit status."""

import codecs
import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from advdim.errors import InputError, first_line, users_line

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
KEPT = "Earlier results and finished work are kept."
SPELLED = {"λ": "lambda", "∞": "inf", "★": "*"}
logger = logging.getLogger("advdim")


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    signs = error.object[error.start : error.end]
    return "".join(SPELLED.get(sign) or ascii(sign)[1:-1] for sign in signs), error.end


@contextmanager
def console() -> Iterator[None]:
    """Spell out what the console's encoding lacks, and end the log with the command."""
    codecs.register_error("advdim", _spell)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="advdim")
    handlers, level = list(logger.handlers), logger.level
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


class _ToStderr(logging.Handler):
    """Looks the stream up each time, because progress bars put their own in its place."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def start_log(wanted: bool) -> None:
    if wanted and not logger.handlers:
        handler = _ToStderr()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)


def fail(message: str, status: int) -> int:
    print(f"advdim: {' '.join(message.splitlines())}", file=sys.stderr)
    return status


def explain(error: Exception) -> int:
    """Print `error`, and return the exit status that it stands for."""
    logger.debug("The command stopped.", exc_info=error)
    if isinstance(error, InputError):
        causes = [error.__cause__]
        while causes[-1]:
            causes.append(causes[-1].__cause__)
        place = next((line for cause in reversed(causes) if cause and (line := users_line(cause))), "")
        return fail(f"{error}" + f" ({place})" * (place not in str(error)), BAD_INPUT)
    if isinstance(error, OSError):
        return fail(f"{first_line(error)}. {KEPT}", FAILED)
    words = f"{type(error).__name__}: {first_line(error)}"
    if users_line(error):
        return fail(f"Your code failed. {words}", BAD_INPUT)
    return fail(f"{words}. This is unexpected: --verbose shows the traceback.", FAILED)
