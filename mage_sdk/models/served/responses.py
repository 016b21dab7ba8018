"""Translates between the Chat Completions API and the Responses API, for models that require the latter."""

from typing import Any, override

from mage_sdk.messages import OnText
from mage_sdk.models.served.choices import Fields
from mage_sdk.models.served.chunks import INCOMPLETE_STREAM, Chunks
from mage_sdk.models.served.completion import OUTPUT_ITEMS, text_of

_FINISH_REASONS = {
    "max_output_tokens": "length",
    "reasoning_deadline_exceeded": "length",
    "content_filter": "content_filter",
}
"""By the `reason` of an incomplete response."""


def to_responses_request(chat: Fields) -> Fields:
    """Translate the body of a chat request. Fields that need no translation are passed through."""
    body: Fields = {"store": False, "include": ["reasoning.encrypted_content"], **chat}
    body["input"] = [item for message in body.pop("messages") for item in _to_input_items(message)]
    for key in [key for key in ("max_tokens", "max_completion_tokens") if key in body]:
        body.setdefault("max_output_tokens", body.pop(key))
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort, **body.get("reasoning", {})}
    if verbosity := body.pop("verbosity", None):
        body["text"] = {"verbosity": verbosity, **body.get("text", {})}
    if output_format := body.pop("response_format", None):
        body["text"] = {"format": _flatten(output_format, "json_schema"), **body.get("text", {})}
    if tools := body.get("tools"):  # unlike in the chat API, a function is strict by default
        body["tools"] = [{"strict": False} | _flatten(t, "function") if "function" in t else t for t in tools]
    return body


def _flatten(fields: Fields, key: str) -> Fields:
    return {name: value for name, value in fields.items() if name != key} | dict(fields.get(key, {}))


def _to_input_items(message: Fields) -> list[Fields]:
    if message["role"] == "tool":
        result = {"call_id": message["tool_call_id"], "output": message["content"]}
        return [{"type": "function_call_output", **result}]
    calls = [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls", ())
    ]
    # Every replayed call requires a result, and every reasoning item the item that followed it.
    output: list[Fields] = message.get(OUTPUT_ITEMS, [])
    if output and output[-1].get("type") != "reasoning" and _list_call_ids(output) == _list_call_ids(calls):
        return output
    text = [] if message["content"] is None else [{"role": message["role"], "content": message["content"]}]
    return text + calls


def _list_call_ids(items: list[Fields]) -> list[str | None]:
    return [item.get("call_id") for item in items if item.get("type") == "function_call"]


def to_chat_completion(response: Any) -> Fields:
    """Translate a response. A malformed one raises one of `MALFORMED`."""
    if error := response.get("error"):
        return {"error": error}
    output, usage = response["output"], response.get("usage") or {}
    messages = [item for item in output if item["type"] == "message"]
    calls = [item for item in output if item["type"] == "function_call"]
    # Commentary is a progress note. It is the reply's text only if no final answer follows.
    answers = [item for item in messages if item.get("phase") != "commentary"] or messages
    parts = [part for item in answers for part in item["content"]]
    reasoning = [item for item in output if item["type"] == "reasoning"]
    thoughts = [part for item in reasoning for part in item.get("content") or item.get("summary") or ()]
    message = {
        "content": "".join(part["text"] for part in parts if part["type"] == "output_text"),
        "refusal": "".join(part["refusal"] for part in parts if part["type"] == "refusal"),
        "reasoning": "\n\n".join(part["text"] for part in thoughts),
        "tool_calls": [{"id": item["call_id"], "function": item} for item in calls],
        # With `store` off, the server cannot look up a reasoning item that has no encrypted content.
        OUTPUT_ITEMS: output if all(item.get("encrypted_content") for item in reasoning) else None,
    }
    status = response.get("status") or "completed"
    reason = (response.get("incomplete_details") or {}).get("reason") or status
    finish_reason = "stop" if status == "completed" else _FINISH_REASONS.get(reason, f"error: {reason}")
    return {
        "model": response.get("model"),
        "choices": [{"message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": usage.get("input_tokens"),
            "completion_tokens": usage.get("output_tokens"),
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens_details": usage.get("output_tokens_details"),
        },
    }


class ResponseChunks(Chunks):
    """The events of the Responses API. Text deltas only feed `on_text`: the last event has the response."""

    def __init__(self, on_text: OnText) -> None:
        super().__init__(on_text)
        self._body: Fields = {"error": INCOMPLETE_STREAM}
        self._items: list[Fields] = []
        self._is_commentary = False

    @override
    def _add_chunk(self, chunk: dict[str, Any]) -> None:
        match chunk.get("type", "error"):
            case "response.output_item.added":
                self._is_commentary = chunk["item"].get("phase") == "commentary"
            case "response.output_text.delta" if not self._is_commentary:
                self.size += self._content.write(text_of(chunk["delta"]))
            case "response.output_item.done":
                self._items.append(chunk["item"])
                self.size += len(str(chunk["item"]))
            case "response.completed" | "response.incomplete" | "response.failed":
                response = chunk["response"]  # some gateways leave its output empty
                self._body = to_chat_completion(response | {"output": response.get("output") or self._items})
            case "error":
                self._body = {"error": chunk.get("error") or chunk}

    @override
    def _build_body(self) -> Any:
        return self._body
