"""Decodes a JSON object incrementally, while a model writes it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mage_sdk.support.json_text import MAX_OBJECT_START_LENGTH, OBJECT_START, decode_json

_TOKEN = re.compile(r"""[{}\[\]"]|[^\s{}\[\]",:]{1,4096}""")
_STRING_CONTENT = re.compile(
    r"""(?: [^"\\]++ | \\["\\/bfnrt] | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
          | \\u[dD][89abAB][0-9a-fA-F]{2} \\u[0-9a-fA-F]{4} )*+""",
    re.VERBOSE,
)
_MAX_ESCAPE_LENGTH = 12
"""The length of an escaped surrogate pair."""
_MISSING: Any = object()


@dataclass(slots=True)
class _Container:
    """An object or an array that has not been closed."""

    items: dict[str, Any] | list[Any]
    key: str | None = None
    """The key whose value comes next."""

    def add(self, value: Any) -> None:
        if isinstance(self.items, list):
            self.items.append(value)
        elif self.key is not None:
            self.items[self.key], self.key = value, None
        elif isinstance(value, str):
            self.key = value


class PartialObjectDecoder:
    """Decodes the last outermost JSON object of a growing text, in linear time. It skips invalid tokens.

    Attributes:
        text: The text so far.
    """

    def __init__(self) -> None:
        self.text = ""
        self._index = 0
        self._stack: list[_Container] = []
        self._string: str | None = None
        """The decoded part of the unclosed string, if the index is in one."""
        self._last_object: Any = {}

    def update(self, text: str) -> None:
        """Continue decoding with `text`, which must start with the previous `text`."""
        self.text = text
        while self._scan():
            pass

    def get_fields(self) -> dict[str, Any]:
        """Return the fields so far, including an incomplete last value. Later updates do not change them."""
        if not self._stack:
            return dict(self._last_object)
        value: Any = _decode_scalar(self.text[self._index :]) if self._string is None else self._string
        for container in reversed(self._stack):
            snapshot = _Container(container.items.copy(), container.key)
            if value is not _MISSING:
                snapshot.add(value)
            value = snapshot.items
        return dict(value)

    def _scan(self) -> bool:
        """Consume one token. Return False if that needs more input."""
        if self._string is not None:
            return self._scan_string(self._string)
        return self._scan_token() if self._stack else self._scan_object_start()

    def _scan_object_start(self) -> bool:
        if start := OBJECT_START.search(self.text, self._index):
            self._index, self._stack = start.start() + 1, [_Container({})]
        else:
            self._index = max(self._index, len(self.text) - MAX_OBJECT_START_LENGTH)
        return start is not None

    def _scan_token(self) -> bool:
        if not (token := _TOKEN.search(self.text, self._index)):
            self._index = len(self.text)
            return False
        self._index = token.end()
        match token[0]:
            case '"':
                self._string = ""
            case "{" | "[":
                self._stack.append(_Container({} if token[0] == "{" else []))
            case "}" | "]":
                self._add_value(self._stack.pop().items)
            case _ if token.end() == len(self.text):  # the scalar may continue
                self._index = token.start()
                return False
            case scalar if (value := _decode_scalar(scalar)) is not _MISSING:
                self._add_value(value)
            case _:
                self._stack[-1].key = None
        return True

    def _scan_string(self, decoded: str) -> bool:
        content = _STRING_CONTENT.match(self.text, self._index)
        assert content
        self._string, self._index = decoded + json.loads(f'"{content[0]}"', strict=False), content.end()
        if self.text.startswith('"', self._index):
            self._add_value(self._string)
            self._string = None
        elif len(self.text) - self._index < _MAX_ESCAPE_LENGTH:
            return False
        self._index += 1  # past the closing quote, or the backslash of an invalid escape
        return True

    def _add_value(self, value: Any) -> None:
        if self._stack:
            self._stack[-1].add(value)
        else:
            self._last_object = value


def _decode_scalar(source: str) -> Any:
    with suppress(ValueError):
        return decode_json(source)
    return _MISSING
