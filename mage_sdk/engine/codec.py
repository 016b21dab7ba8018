"""Turns text into token ids and back, so that a message can never pose as one of the template's tokens."""

from collections.abc import Collection, Iterable
from copy import deepcopy
from itertools import chain
from typing import Any

from tokenizers import AddedToken

from mage_sdk.engine.scheduling.choices import TokenIds
from mage_sdk.support.caching import cached_method

_CACHED_TEXTS = 8192


class Codec:
    """Encodes the template's *markup*, in which special tokens count, and *text*, in which they do not.

    `vocabulary` is the number of the model's embeddings. The special tokens of the `visible` markup are
    decoded, and no others. With `apart`, each piece of a prompt is encoded as a text of its own.
    """

    def __init__(self, tokenizer: Any, vocabulary: int, visible: Collection[str], *, apart: bool) -> None:
        self._full = full = tokenizer.backend_tokenizer
        full.no_truncation()
        full.no_padding()
        added = full.get_added_tokens_decoder()
        self._plain = deepcopy(full)
        self._plain.encode_special_tokens = True  # as the characters that spell them
        # A token that has no embedding must stay text too.
        unknown = {id_: token for id_, token in added.items() if id_ >= vocabulary}
        self._plain.add_special_tokens([AddedToken(t.content, special=True) for t in unknown.values()])
        self._special = {id_ for id_, token in added.items() if token.special} | unknown.keys()
        self._hidden = self._special - {id_ for text in visible for id_ in _ids(full, text)}
        self._apart = apart
        # SentencePiece puts a space before a text. What follows a line break gets none.
        line_break = _ids(full, "\n")
        adds_space = _ids(full, "\na")[len(line_break) :] != _ids(full, "a")
        self._line_break = line_break if adds_space and not apart else None
        self.text = cached_method(self._text, _CACHED_TEXTS)
        self.markup = cached_method(self._markup, _CACHED_TEXTS)
        self.joined = cached_method(self._joined, _CACHED_TEXTS)

    def decode(self, ids: Iterable[int]) -> str:
        shown = [id_ for id_ in ids if id_ not in self._hidden]
        text: str = self._full.decode(shown, skip_special_tokens=False)
        return text

    def _text(self, text: str) -> TokenIds:
        return self._going_on(self._plain, text)

    def _markup(self, markup: str) -> TokenIds:
        return self._going_on(self._full, markup)

    def _joined(self, *pieces: str, at_start: bool = False) -> TokenIds:
        """Encode markup and text in turn, as one string, unless a text would then give a special token."""
        if not self._apart:
            whole = (_ids if at_start else self._going_on)(self._full, "".join(pieces))
            if self._special_in(whole) == self._special_in(chain(*map(self.markup, pieces[::2]))):
                return whole
        return tuple(chain(*((self.text if n % 2 else self.markup)(piece) for n, piece in enumerate(pieces))))

    def _going_on(self, tokenizer: Any, text: str) -> TokenIds:
        """Encode `text` as it is encoded after other text."""
        if (before := self._line_break) is not None:
            ids = _ids(tokenizer, "\n" + text)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return _ids(tokenizer, text)

    def _special_in(self, ids: Iterable[int]) -> list[int]:
        return [id_ for id_ in ids if id_ in self._special]


def _ids(tokenizer: Any, text: str) -> TokenIds:
    return tuple(tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids)
