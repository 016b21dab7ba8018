"""Reads the signatures of user code."""

from collections.abc import Callable
from inspect import Signature, signature
from typing import Any


def get_signature(function: Callable[..., Any]) -> Signature:
    """Return the signature of `function`, with a `ForwardRef` for each annotation that is undefined.

    `inspect.signature` evaluates deferred annotations, and raises on a name imported under `TYPE_CHECKING`.
    """
    try:
        return signature(function)
    except NameError:
        from annotationlib import Format

        return signature(function, annotation_format=Format.FORWARDREF)
