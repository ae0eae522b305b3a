"""The exception for errors that are shown to users."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# The exceptions that Python raises on parsed data with an unexpected structure
PARSE_ERRORS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError


class SensordError(Exception):
    """An operation failed. The message is one line that states the cause and the fix."""


def build_missing_extra_error(operation: str, extra: str) -> SensordError:
    return SensordError(f"{operation} needs the extra `{extra}`; in a clone of sensord, run: pip install '.[{extra}]'")


@contextmanager
def attach_filename(path: str | os.PathLike[str]) -> Iterator[None]:
    """Set `path` as the filename of an OSError that has none, such as a write error on a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise
