"""Caches a method's results without keeping its object alive."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any
from weakref import WeakMethod


def cached_method[Result](method: Callable[..., Result], size: int | None = None) -> Callable[..., Result]:
    """Return a cached form of a bound method, for its own object to keep.

    `lru_cache` alone would make a cycle, and the object would then wait for a full garbage collection.
    """
    reference: Any = WeakMethod(method)
    return lru_cache(size)(lambda *arguments, **keywords: reference()(*arguments, **keywords))
