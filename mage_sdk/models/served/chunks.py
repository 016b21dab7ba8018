"""Assembles the chunks of a streamed reply into the completion that the whole reply would give."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from io import StringIO
from typing import Any, override

from mage_sdk.messages import OnText
from mage_sdk.models.served.completion import (
    ENGINE_FIELDS,
    LLAMA_CPP_FIELD,
    MALFORMED,
    REASONING_FIELDS,
    Completion,
    reasoning_of,
    text_of,
)
from mage_sdk.models.served.fragments import ToolCallAssembler

MAX_COPIES_PER_CHARACTER = 1024
"""`on_text` takes the whole text, so it is called only once that has grown by 1/1024. The cost is linear."""
INCOMPLETE_STREAM = "the stream ended before the reply did"


class Chunks(ABC):
    """Takes the data of server-sent events, and calls `on_text` with the content so far."""

    def __init__(self, on_text: OnText) -> None:
        self.size = 0
        """The number of characters that are held."""
        self.has_begun = False
        self._on_text = on_text
        self._content = StringIO()
        self._reported_length = 0
        self._is_malformed = False

    def add(self, data: str) -> None:
        self.has_begun = True
        try:
            if data and data != "[DONE]":
                self._add_chunk(json.loads(data))
        except MALFORMED:
            self._is_malformed = True
        length = self._content.tell()
        if (length - self._reported_length) * MAX_COPIES_PER_CHARACTER >= length > 0:
            self._reported_length = length
            self._on_text(self._content.getvalue())

    def build_completion(self) -> Completion | None:
        if self._is_malformed:
            return Completion(error="a chunk is not part of a chat completion")
        return Completion.of(self._build_body())

    @abstractmethod
    def _add_chunk(self, chunk: dict[str, Any]) -> None: ...

    @abstractmethod
    def _build_body(self) -> Any:
        """Return the body of the equivalent whole chat completion."""


class ChatChunks(Chunks):
    """The chunks of the Chat Completions API."""

    def __init__(self, on_text: OnText) -> None:
        super().__init__(on_text)
        self._texts: dict[str, list[str]] = defaultdict(list)
        """The fragments of each text field of the message, except for `content`."""
        self._details: list[list[dict[str, Any]]] = []
        """The fragments of each entry of `reasoning_details`."""
        self._calls = ToolCallAssembler()
        self._latest: dict[str, Any] = {}
        """The last value of each field that is not sent in fragments."""

    @override
    def _add_chunk(self, chunk: dict[str, Any]) -> None:
        choice = (chunk.get("choices") or [{}])[0]
        if choice.get("index"):  # of another reply, which `extra_body` has requested
            return
        delta = choice.get("delta") or {}
        for key in ("model", "usage", "error", "finish_reason", "extra_content", LLAMA_CPP_FIELD):
            if value := chunk.get(key) or choice.get(key) or delta.get(key):
                self._latest[key] = value
        self._latest |= {key: choice[key] for key in ENGINE_FIELDS if key in choice}
        self.size += self._content.write(text_of(delta.get("content")))
        texts = {key: delta[key] for key in (*REASONING_FIELDS, "refusal") if delta.get(key) is not None}
        if isinstance(delta.get("content"), list):
            texts["thinking"] = reasoning_of(delta)
        for key, text in texts.items():
            self._texts[key].append(text_of(text))
            self.size += len(text)
        for detail in delta.get("reasoning_details") or ():
            if not (self._details and _continues_detail(detail, self._details[-1][-1])):
                self._details.append([])
            self._details[-1].append(dict(detail))
            self.size += len(json.dumps(detail))
        for call in delta.get("tool_calls") or ():
            self._calls.add(call)
            self.size += len(json.dumps(call))

    @override
    def _build_body(self) -> Any:
        message: dict[str, Any] = {key: "".join(fragments) for key, fragments in self._texts.items()}
        message |= {
            "content": [
                {"type": "thinking", "thinking": message.pop("thinking", "")},
                {"text": self._content.getvalue()},
            ],
            "tool_calls": self._calls.build_calls(),
            "reasoning_details": [_join_detail(fragments) for fragments in self._details],
            "extra_content": self._latest.get("extra_content"),
        }
        ending = {} if "finish_reason" in self._latest else {"error": INCOMPLETE_STREAM}
        return ending | self._latest | {"choices": [self._latest | {"message": message}]}


def _continues_detail(fragment: dict[str, Any], previous: dict[str, Any]) -> bool:
    """Return whether `fragment` extends the same text as `previous`. Encrypted entries are sent whole."""
    is_same_entry = all(fragment.get(key) == previous.get(key) for key in ("type", "index"))
    return is_same_entry and "data" not in fragment and not previous.get("signature")


def _join_detail(fragments: list[dict[str, Any]]) -> dict[str, Any]:
    detail = fragments[0] | {key: value for part in fragments for key, value in part.items() if value}
    for key in detail.keys() & {"text", "summary"}:
        detail[key] = "".join(str(part.get(key) or "") for part in fragments)
    return detail
