"""Tunes Python's collector and the allocator for a local model, if the application asks for that."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

_tuned = Event()


def tune_process(*, thresholds: bool = True) -> None:
    """Tune this whole process for playing many matches. Call it once, before a local model is opened.

    Without this call, the library leaves the garbage collector and the allocator alone. After it:

    - Python collects cycles less often, since matches make many objects and few cycles.
    - While a local model is open, the objects that existed when it loaded are kept out of collections
      (`gc.freeze`). Closing a model calls `gc.unfreeze`, which also undoes a freeze of your own.
    - Loading a model makes glibc keep freed blocks of up to 32 MB for reuse.

    Args:
        thresholds: Whether to raise the collector's thresholds. Pass False if you set your own.
    """
    _tuned.set()
    if thresholds:
        gc.set_threshold(200_000, 10, 100)


def keep_freed_memory() -> None:
    """In a tuned process, make glibc keep freed blocks, which each pass would otherwise fault in again."""
    if _tuned.is_set():
        bytes(31 * 2**20)  # glibc keeps blocks as large as the largest that it has seen freed, up to 32 MB


def return_freed_memory() -> None:
    """Give the system what glibc holds unused. Each model's thread would leave tens of megabytes behind."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextmanager
def frozen_heap() -> Iterator[None]:
    """In a tuned process, keep the objects that exist now out of collections until the block ends.

    A full collection walks all that torch and transformers import, and stops the event loop meanwhile.
    """
    if tuned := _tuned.is_set():
        gc.freeze()
    try:
        yield
    finally:
        if tuned:
            gc.unfreeze()
