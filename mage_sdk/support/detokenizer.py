"""Decodes a growing sequence of token ids in linear time."""

from collections.abc import Callable


class IncrementalDetokenizer:
    """Decodes only the new tokens, after those of the previous update, on which their spacing may depend."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._text = ""
        self._context_start = 0
        self._decoded_count = 0

    def update(self, ids: list[int]) -> str:
        """Return the text of `ids`, which must extend the previous `ids`. An incomplete character waits."""
        if len(ids) > self._decoded_count:
            context_ids = ids[self._context_start : self._decoded_count]
            context = self._decode(context_ids) if context_ids else ""
            new_text = self._decode(ids[self._context_start :])[len(context) :]
            if new_text and not new_text.endswith("\N{REPLACEMENT CHARACTER}"):
                self._text += new_text
                self._context_start, self._decoded_count = self._decoded_count, len(ids)
        return self._text
