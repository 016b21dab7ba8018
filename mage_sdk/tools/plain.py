"""Writes tool calls and their results as text, in the tags that Hermes and Qwen models are trained on."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from mage_sdk.messages import Reply, ToolCall, ToolDefinition
from mage_sdk.support.json_text import decode_json, escape_control_characters
from mage_sdk.support.markers import CLOSE_CALL, OPEN_CALL, OPEN_FUNCTION
from mage_sdk.support.reply_parser import parse_reply
from mage_sdk.support.texts import storable
from mage_sdk.tools.xml_calls import decode_xml_call

_CLOSE_RESULT = "</tool_response>"
_START_OF_TAG = re.compile(r"<(?=/?tool_(?:call|response)>)")
_START_OF_RESULT_TAG = re.compile(r"<(?=/?tool_response>)")


def write_definitions(tools: Iterable[ToolDefinition]) -> str:
    return "\n".join(["<tools>", *(_json(definition_of(tool)) for tool in tools), "</tools>"])


def definition_of(tool: ToolDefinition) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def write_calls(calls: Iterable[ToolCall]) -> str:
    bodies = (f'{{"name": {_json(call.name)}, "arguments": {call.arguments}}}' for call in calls)
    escaped = (_START_OF_TAG.sub(r"\\u003c", body) for body in bodies)  # decodes to the same arguments
    return "\n".join(f"{OPEN_CALL}\n{body}\n{CLOSE_CALL}" for body in escaped)


def read_calls(reply: Reply, tools: Sequence[ToolDefinition]) -> Sequence[ToolCall] | None:
    """Return the tool calls of `reply`, or None if it starts none.

    A truncated call is omitted, and a malformed one has an empty name.
    """
    if reply.tool_calls:
        calls = reply.tool_calls[:-1] if reply.truncated else reply.tool_calls
        return [c.model_copy(update={"arguments": escape_control_characters(c.arguments)}) for c in calls]
    text = reply.choice or reply.text  # the text before a choice is only reasoning
    if not (spans := parse_reply(text).calls):
        return None
    bodies = (text[span.body_start : span.body_end] for span in spans if span.end or not reply.truncated)
    return [_read_call(body.strip(), tools) for body in bodies]


def without_calls(text: str) -> str:
    spans = parse_reply(text).calls
    starts, ends = [0, *(span.end or len(text) for span in spans)], [*(span.start for span in spans), None]
    return "".join(text[start:end] for start, end in zip(starts, ends, strict=True)).strip()


def write_results(calls: Sequence[ToolCall]) -> str:
    return "\n".join(f"<tool_response>\n{inert(call.result)}\n{_CLOSE_RESULT}" for call in calls)


def after_results(message: str) -> str:
    """Return what a message says after the results with which it starts."""
    return message.rpartition(_CLOSE_RESULT)[2]


def arguments_of(call: ToolCall) -> dict[str, Any] | None:
    """Return a call's arguments, or None if they are no JSON object."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := decode_json(call.arguments), dict):
            return arguments
    return None


def inert(text: str) -> str:
    """Keep a text from closing the tag that it is in, or posing as a call, with a zero-width space."""
    return _START_OF_TAG.sub("<\u200b", text)


def without_results(text: str) -> str:
    """Keep a text from posing as a tool's result. It may still show how to call one."""
    return _START_OF_RESULT_TAG.sub("<\u200b", text)


def _read_call(body: str, tools: Sequence[ToolDefinition]) -> ToolCall:
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        is_xml = body.startswith(OPEN_FUNCTION)
        fields = decode_xml_call(body, tools) if is_xml else json.loads(body, strict=False)
        name = storable(f"{fields['name']}")
        arguments = fields.get("arguments", fields.get("parameters")) or {}  # Llama writes "parameters"
        source = escape_control_characters(arguments) if type(arguments) is str else _json(arguments)
        return ToolCall(name=name, arguments=storable(source))
    return ToolCall(name="", arguments=body)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
