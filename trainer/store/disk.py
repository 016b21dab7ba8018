"""Gives one error for a disk that is full, whichever library was writing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from arena._internal import NO_ROOM

_ADVICE = "make room, and run the same command again"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a lack of room in this block into an `OSError` that names `path`, and says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.errno not in NO_ROOM:
            raise
        raise OSError(
            error.errno, f"{path} cannot be written: {os.strerror(error.errno)}; {_ADVICE}"
        ) from error
    except Exception as error:
        # Neither library gives an errno. tokenizers raises `Exception` itself, and safetensors is optional.
        if type(error) is not Exception and type(error).__name__ != "SafetensorError":
            raise
        raise OSError(f"{path} cannot be written: {error}; if the disk is full, {_ADVICE}") from error
