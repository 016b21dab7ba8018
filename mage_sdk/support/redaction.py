"""Decides which arguments of user code may be written to a file. Any of them may be a credential.

| Arguments | In a run, a recording or a training directory | In an export |
| --- | --- | --- |
| Typed in a spec | As typed | Omitted |
| Bound to an object, a `partial` or a closure | Numbers, and a digest of all else | Omitted |
| Bound to a tool | A digest | Omitted |
| Bound, and quoted by an exception | Omitted | |
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from mage_sdk.support.errors import MageError
from mage_sdk.support.seeds import derive_seed

type Arguments = Mapping[str, Any]

_OMITTED = "<omitted>"
_MIN_SECRET_LENGTH = 8
_CREDENTIAL_NAME = re.compile("auth|key|token|secret|passw|cookie|credential|signature", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"<(omitted|(\w+ )?[0-9a-f]{8,12})>")


def digest_arguments(arguments: Arguments, *, keep_numbers: bool) -> Arguments:
    """Replace each value with a digest, which is enough to detect a changed value on resume."""
    return {
        key: value if keep_numbers and _is_numeric(value) else _compute_digest(value)
        for key, value in arguments.items()
    }


def omit_arguments(arguments: Arguments, *, keep_numbers: bool) -> Arguments:
    """Replace each value with a constant. Unlike a digest, it cannot confirm a guessed password."""
    return {
        key: value if keep_numbers and _is_numeric(value) else _OMITTED for key, value in arguments.items()
    }


def is_credential_name(name: str) -> bool:
    """Return whether the header or environment variable `name` is likely to hold a credential."""
    return bool(_CREDENTIAL_NAME.search(name))


def omit_quoted_values(message: str, values: Iterable[Any]) -> str:
    """Replace each string in `values`, and each credential in the environment, that `message` quotes.

    A string that is too short to be a credential is kept.
    """
    credentials = [value for name, value in os.environ.items() if is_credential_name(name)]
    for text in sorted(_list_strings([*values, *credentials], depth=5), key=len, reverse=True):
        if len(text) >= _MIN_SECRET_LENGTH:
            message = message.replace(text, _OMITTED)
    return message


def are_same_arguments(first: Arguments, second: Arguments) -> bool:
    """Return whether the arguments are equal, where either side may hold a value's digest."""
    return first.keys() == second.keys() and all(
        repr(first[key]) == repr(second[key])
        or first[key] == _compute_digest(second[key])
        or second[key] == _compute_digest(first[key])
        for key in first
    )


def reject_redacted_arguments(name: str, arguments: Arguments) -> None:
    """Raise `MageError` for a placeholder, so that it is never passed to user code as the value."""
    for key, value in arguments.items():
        if isinstance(value, str) and _PLACEHOLDER.fullmatch(value):
            raise MageError(f"{name}: the value of {key} was not stored; replace {value!r} with it")


def _list_strings(value: Any, depth: int) -> Iterator[str]:
    """Yield the strings in `value`, down to `depth` containers, since one may contain itself."""
    if isinstance(value, str | PurePath):
        yield str(value)
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif depth and isinstance(value, dict | list | tuple | set | frozenset):
        for item in [*value, *value.values()] if isinstance(value, dict) else list(value):
            yield from _list_strings(item, depth - 1)


def _compute_digest(value: Any) -> str:
    return f"<{derive_seed(repr(value)):x}>"


def _is_numeric(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_numeric, value))
    return value is None or type(value) in (bool, int, float)
