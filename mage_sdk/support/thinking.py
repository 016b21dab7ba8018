"""Separates the thinking of a complete reply from its answer."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from mage_sdk.support.markers import Markers
from mage_sdk.support.reply_parser import contains_marker, parse_reply


class Parts(NamedTuple):
    """The thinking and the answer of a reply."""

    thought: str | None
    """None if the reply has no thinking block."""
    answer: str
    """Empty if the thinking block is unclosed."""
    unclosed: Markers | None = None
    """The markers of the thinking block, if it is unclosed."""


def split_thinking(reply: str) -> Parts:
    """Separate the thinking at the start of `reply`, in any family's markers, from its answer."""
    parsed = parse_reply(reply)
    return Parts(parsed.thought, parsed.answer, parsed.unclosed)


def without_thinking(reply: str) -> str:
    """Return the answer of `reply`, stripped. It is empty if the thinking block is unclosed."""
    return parse_reply(reply).answer.strip()


def join_thinking(thought: str, answer: str) -> str:
    """Return a reply of `thought` and `answer`. A zero-width space escapes a closing marker in `thought`."""
    escaped = re.sub("<(?=/think>)", "<\u200b", thought, flags=re.IGNORECASE)
    return f"<think>{escaped}</think>{answer}" if thought else answer


def mask_inline_thinking(answer: str) -> str:
    """Replace with spaces the text between thinking markers in `answer`, so that no move is read from it."""
    return mask_spans(answer, parse_reply(answer).inline_thinking, " ") if contains_marker(answer) else answer


def remove_thinking_blocks(answer: str) -> str:
    """Remove the thinking that follows prose in `answer`. Markers inside a sentence stay."""
    return mask_spans(answer, parse_reply(answer).inline_thinking_blocks, "").strip()


def mask_spans(text: str, spans: Iterable[tuple[int, int]], mask: str) -> str:
    """Return `text` with each character in `spans` replaced by `mask`."""
    parts, index = list[str](), 0
    for start, end in sorted(spans):
        if end > index:
            parts += text[index:start], mask * (end - max(start, index))
            index = end
    return "".join(parts) + text[index:]
