"""Reads a server's chat completion."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from mage_sdk.messages import ToolCall
from mage_sdk.models.served.fragments import encode_arguments, normalize_arguments
from mage_sdk.support.texts import storable

CONTEXT_FULL = ("model_length", "model_context_window_exceeded")
CUT_OFF = ("length", *CONTEXT_FULL)
GIVEN_UP = ("error", "abort", "insufficient_system_resource")
"""With these finish reasons it was the server that ended the reply, and not the model."""
FILTERED = ("content_filter", "refusal", "sensitive")
FILTER_NOTICE = "blocked by the provider's content filter"
ENGINE_FIELDS = ("stop_reason", "matched_stop")
"""The fields of a choice that identify vLLM and SGLang."""
LLAMA_CPP_FIELD = "timings"
"""The field of a completion that identifies llama.cpp."""
REASONING_FIELDS = ("reasoning_content", "reasoning")
OUTPUT_ITEMS = "responses_output"
"""The field of a translated message that holds the output items of the Responses API."""
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading a body of the wrong shape raises."""


@dataclass(frozen=True, slots=True)
class Completion:
    content: str = ""
    reasoning: str = ""
    model: str = ""
    truncated: bool = False
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    tool_calls: tuple[ToolCall, ...] = ()
    refusal: str | None = None
    """The model's refusal, or `FILTER_NOTICE`. There is then no content and no tool call."""
    state: dict[str, Any] = field(default_factory=dict)
    """The fields of the message that the server requires back in a conversation with tools."""
    clamps_limit: bool = False
    """Whether the body shows that its server lowers the reply limit to fit the context."""
    is_from_llama_cpp: bool = False
    error: str | None = None
    """A failure that the server reported under the status 200."""

    @classmethod
    def parse(cls, data: bytes, translate: Callable[[Any], Any] = lambda body: body) -> Completion | None:
        """Read a response body, or return None if `translate` does not make it a chat completion."""
        try:
            return cls.of(translate(json.loads(data)))
        except MALFORMED:
            return None

    @classmethod
    def of(cls, completion: Any) -> Completion | None:
        """Read a response body that has been decoded already."""
        try:
            if error := completion.get("error") or completion["choices"][0].get("error"):
                return cls(error=json.dumps(error, ensure_ascii=False))
            choice = completion["choices"][0]
            if (reason := str(choice.get("finish_reason"))).startswith(GIVEN_UP):  # a detail may follow
                return cls(error=f"its finish_reason is {reason!r}")
            model, usage = text_of(completion.get("model")), _read_usage(completion.get("usage") or {})
            refusal = text_of((choice.get("message") or {}).get("refusal"))
            if refusal or reason.startswith(FILTERED):
                return cls(model=model, refusal=refusal or FILTER_NOTICE, **usage)
            message = choice["message"]
            return cls(
                text_of(message.get("content")),
                reasoning_of(message),
                model,
                reason in CUT_OFF,
                tool_calls=_read_tool_calls(message.get("tool_calls") or ()),
                state=_read_state(message),
                clamps_limit=reason in CONTEXT_FULL or any(key in choice for key in ENGINE_FIELDS),
                is_from_llama_cpp=LLAMA_CPP_FIELD in completion,
                **usage,
            )
        except MALFORMED:
            return None

    def choice_among(self, labels: Mapping[str, str]) -> str | None:
        """Return the choice whose label is the content, alone or in a JSON object."""
        # Bare text that was cut off may be the start of a longer choice. A string in JSON shows its own end,
        # and Ollama lets a model go on with white space after it, up to the limit.
        readings = [] if self.truncated else [self.content, self.content.strip()]
        with suppress(ValueError, LookupError, TypeError):
            readings.append(from_json(self.content, allow_partial=self.truncated)["action"])
        return next((labels[text] for text in readings if isinstance(text, str) and text in labels), None)


def token_count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**40 else None


def text_of(value: Any) -> str:
    """Return the storable text of a string, a list of parts, or None. Anything else raises."""
    if isinstance(value, list):
        value = "".join(part["text"] for part in value if part.get("type", "text") == "text")
    return storable(value or "")


def reasoning_of(message: Mapping[str, Any]) -> str:
    parts = content if isinstance(content := message.get("content"), list) else []
    in_parts = "".join(text_of(part["thinking"]) for part in parts if part.get("type") == "thinking")
    return text_of(message.get("reasoning") or message.get("reasoning_content")) or in_parts


def _read_state(message: Mapping[str, Any]) -> dict[str, Any]:
    if OUTPUT_ITEMS in message:
        return {OUTPUT_ITEMS: message[OUTPUT_ITEMS]} if message[OUTPUT_ITEMS] else {}
    state = {key: message[key] for key in ("reasoning_details", "extra_content") if message.get(key)}
    if "reasoning_details" in state:  # it contains the reasoning text
        return state
    # DeepSeek and Kimi require `reasoning_content` even if it is empty.
    if isinstance(text := message.get("reasoning_content"), str):
        return state | {"reasoning_content": text}
    return state | ({"reasoning": message["reasoning"]} if message.get("reasoning") else {})


def _read_tool_calls(calls: Iterable[Mapping[str, Any]]) -> tuple[ToolCall, ...]:
    """Read the calls. One that is repeated with the same id counts once."""
    unique: dict[object, ToolCall] = {}
    for index, call in enumerate(calls):
        function, extra, id_ = call["function"], call.get("extra_content"), text_of(call.get("id")) or None
        name = text_of(function.get("name"))
        arguments = storable(normalize_arguments(encode_arguments(function.get("arguments"))))
        parsed = ToolCall(name=name, arguments=arguments, id=id_, extra=json.dumps(extra) if extra else None)
        unique.setdefault((id_ or index, name, arguments), parsed)
    return tuple(unique.values())


def _read_usage(usage: Mapping[str, Any]) -> dict[str, Any]:
    """Return the token counts as fields of `Completion`."""
    prompt, reply, total = (
        token_count(usage.get(f"{of}_tokens")) for of in ("prompt", "completion", "total")
    )
    if not prompt or reply is None:  # no prompt is empty, so zeros stand for not counted
        return {}
    cache_writes = (usage.get("prompt_tokens_details") or {}).get("cache_write_tokens")
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    hidden = max((total or 0) - prompt - reply, 0)  # some servers count reasoning in the total alone
    return {
        "prompt_tokens": prompt,
        "reply_tokens": reply + hidden,
        "cache_write_tokens": token_count(cache_writes or usage.get("cache_creation_input_tokens")) or 0,
        "reasoning_tokens": token_count(reasoning) or hidden,
    }
