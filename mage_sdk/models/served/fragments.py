"""Reassembles streamed tool calls, whose fragments gateways repeat, split and renumber."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from typing import Any

_DECODER = json.JSONDecoder()
_WHITESPACE = re.compile(r"\s*")


@dataclass(slots=True)
class _PartialCall:
    id: str | None
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    """The non-empty fragments of its arguments."""
    extra_content: Any = None

    def add(self, name: str, fragments: Iterable[str], extra_content: Any) -> None:
        self.name = name if name.startswith(self.name) else self.name + name
        self.fragments += filter(None, fragments)
        self.extra_content = extra_content or self.extra_content

    def is_continued_by(self, id_: str | None, name: str, arguments: str) -> bool:
        """Return whether a fragment at this call's index belongs to it. Some servers reuse one index."""
        if not (name and self.name):
            return True
        if id_ and id_ != self.id:
            return False
        if name != self.name:  # the rest of a split name precedes the arguments
            return not self.fragments
        if self.id or not self.fragments:
            return True
        is_boundary = self.fragments[-1].endswith("}") and (arguments or "{").startswith("{")
        return not (is_boundary and _is_object("".join(self.fragments)))


class ToolCallAssembler:
    """Takes the `tool_calls` deltas of one stream, and returns the calls as a whole reply has them."""

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int | None, _PartialCall] = {}
        self._by_index_and_id: dict[tuple[int | None, str | None], _PartialCall] = {}

    def add(self, delta: dict[str, Any]) -> None:
        function, index, id_ = delta.get("function") or {}, delta.get("index"), delta.get("id") or None
        name, arguments = function.get("name") or "", encode_arguments(function.get("arguments"))
        call = self._by_index_and_id.get((index, id_)) or self._by_index.get(index)
        if call is None or not call.is_continued_by(id_, name, arguments):
            self._calls.append(call := _PartialCall(id_))
        call.id = call.id or id_
        call.add(name, [arguments], delta.get("extra_content"))
        self._by_index[index] = call
        if id_:
            self._by_index_and_id[index, id_] = call

    def build_calls(self) -> list[dict[str, Any]]:
        groups: dict[str | int, list[_PartialCall]] = {}
        key: str | int = 0
        for position, call in enumerate(self._calls):
            key = call.id or (position if call.name else key)  # with neither, it continues the previous call
            groups.setdefault(key, []).append(call)
        return [
            {
                "id": call.id,
                "function": {"name": call.name, "arguments": _join_fragments(call.fragments)},
                "extra_content": call.extra_content,
            }
            for group in groups.values()
            for call in _merge_calls(group)
        ]


def encode_arguments(arguments: Any) -> str:
    """Return arguments as JSON text. Some servers send them decoded."""
    return arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)


def normalize_arguments(arguments: str) -> str:
    """Remove `{}` and `null` placeholders and verbatim repeats. Malformed arguments stay malformed."""
    try:
        values = [(text, value) for text, value in _split_values(arguments) if value not in ({}, None)]
    except ValueError, RecursionError:
        return arguments
    if any(value != values[0][1] for _, value in values):
        return arguments
    return values[0][0] if values else "{}"


def _split_values(text: str) -> Iterator[tuple[str, Any]]:
    """Yield the text and the value of each of several concatenated JSON values."""
    end = 0
    while (gap := _WHITESPACE.match(text, end)) and (start := gap.end()) < len(text):
        value, end = _DECODER.raw_decode(text, start)
        yield text[start:end], value


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError, RecursionError:
        return False


def _join_fragments(fragments: Sequence[str]) -> str:
    joined = normalize_arguments("".join(fragments))
    if _is_object(joined):
        return joined
    snapshots = list(dropwhile(lambda fragment: fragment in ("{}", "null"), fragments))
    is_cumulative = all(later.startswith(earlier) for earlier, later in pairwise(snapshots))
    return snapshots[-1] if snapshots and is_cumulative else joined


def _merge_calls(calls: Sequence[_PartialCall]) -> Sequence[_PartialCall]:
    """Merge the entries that share an id, unless they are distinct calls to which a server gave one id."""
    merged = _PartialCall(calls[0].id)
    for call in calls:
        merged.add(call.name, call.fragments, call.extra_content)
    is_one_call = all(call.name == merged.name for call in calls) and _is_object(
        _join_fragments(merged.fragments)
    )
    return [merged] if is_one_call or not all(call.name for call in calls) else calls
