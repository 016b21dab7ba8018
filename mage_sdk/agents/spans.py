"""Reports moves, calls and tools as OpenTelemetry spans, by its conventions for generative AI.

Without a tracer provider it does nothing, and never imports OpenTelemetry.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from mage_sdk.messages import Message, Reply, Request, ToolCall, ToolDefinition
from mage_sdk.support.thinking import split_thinking
from mage_sdk.tools import plain
from mage_sdk.tools.errors import redact_error

if TYPE_CHECKING:
    from opentelemetry import trace

CONTENT_SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_PROVIDERS = {"azure": "azure.ai.openai", "gemini": "gcp.gemini", "mistral": "mistral_ai"}
"""The conventions' names for kinds of server, where they differ from ours."""


class Span:
    """What is added to a span once its work is done. Without a tracer, nothing is."""

    def __init__(self, span: trace.Span | None = None, tools: Sequence[ToolDefinition] = ()) -> None:
        self._span, self._tools = span, tools

    def reply(self, reply: Reply) -> None:
        if not self._span:
            return
        calls = plain.read_calls(reply, self._tools) if self._tools else None
        reason = "length" if reply.truncated else "tool_call" if calls else "stop"
        self._set(
            {
                "gen_ai.response.model": reply.policy.removeprefix("served:"),
                "gen_ai.response.finish_reasons": [reason],
                "gen_ai.usage.input_tokens": reply.prompt_tokens,
                "gen_ai.usage.output_tokens": reply.reply_tokens,
                "mage.cost": reply.cost,
            }
        )
        if _content_is_wanted():
            parts = _build_assistant_parts(reply.text, calls or ())
            message = {"role": "assistant", "parts": parts, "finish_reason": reason}
            self._set({"gen_ai.output.messages": json.dumps([message], ensure_ascii=False)})

    def result(self, result: str) -> None:
        if self._span and _content_is_wanted():
            self._set({"gen_ai.tool.call.result": result})

    def _set(self, attributes: Mapping[str, Any]) -> None:
        assert self._span
        self._span.set_attributes(_known(attributes))


_UNTRACED = nullcontext(Span())


def agent_span(model: object, method: str, episode: int) -> AbstractContextManager[Span]:
    """Enclose one call of a player's `method`, such as `act`."""
    if not _is_traced():
        return _UNTRACED
    return _span("invoke_agent", None, {**_about(model), "mage.method": method, "mage.episode": episode})


def chat_span(model: object, request: Request) -> AbstractContextManager[Span]:
    """Enclose one request to a model, with any further attempts at it."""
    if not _is_traced():
        return _UNTRACED
    address = urlsplit(_fact(model, "base_url") or "")
    attributes = {
        **_about(model),
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.temperature": request.temperature,
        "gen_ai.request.top_p": request.top_p,
        "gen_ai.request.top_k": request.top_k,
        "gen_ai.request.stream": bool(request.on_text) or None,
        "gen_ai.output.type": "json" if request.schema else None,
        "server.address": address.hostname,
        "server.port": address.port or {"http": 80, "https": 443}.get(address.scheme),
    }
    if _content_is_wanted():
        attributes["gen_ai.input.messages"] = json.dumps(
            list(_convert_messages(request.messages)), ensure_ascii=False
        )
    name, tools = attributes["gen_ai.request.model"], request.tools.definitions if request.tools else ()
    if tools and _content_is_wanted():
        definitions = [{"type": "function", **plain.definition_of(tool)} for tool in tools]
        attributes["gen_ai.tool.definitions"] = json.dumps(definitions, ensure_ascii=False)
    return _span("chat", name, attributes, is_remote=bool(address.hostname), tools=tools)


def tool_span(call: ToolCall, tool: ToolDefinition | None) -> AbstractContextManager[Span]:
    """Enclose one call of a tool. A name that the model made up is content, and is left out."""
    if not _is_traced():
        return _UNTRACED
    name = tool.name if tool else None
    attributes = {
        "gen_ai.tool.name": name,
        "gen_ai.tool.description": tool and tool.description,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.call.arguments": call.arguments if _content_is_wanted() else None,
    }
    return _span("execute_tool", name, attributes, format_error=redact_error)


@contextmanager
def _span(
    operation: str,
    subject: str | None,
    attributes: Mapping[str, Any],
    *,
    is_remote: bool = False,
    tools: Sequence[ToolDefinition] = (),
    format_error: Callable[[Exception], str] = str,
) -> Iterator[Span]:
    from opentelemetry import trace

    with trace.get_tracer("mage_sdk").start_as_current_span(
        f"{operation} {subject}" if subject else operation,
        kind=trace.SpanKind.CLIENT if is_remote else trace.SpanKind.INTERNAL,
        attributes=_known({"gen_ai.operation.name": operation, **attributes}),
        record_exception=False,  # an error's message may quote a prompt
        set_status_on_exception=False,
    ) as span:
        try:
            yield Span(span, tools)
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR, format_error(error) if _content_is_wanted() else None)
            raise


def _is_traced() -> bool:
    if not (trace := sys.modules.get("opentelemetry.trace")) or not hasattr(trace, "get_tracer_provider"):
        return False  # the second holds while another thread is importing it
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def _content_is_wanted() -> bool:
    return os.environ.get(CONTENT_SWITCH, "").lower() in ("true", "span_only", "span_and_event")


def _about(model: object) -> dict[str, Any]:
    provider = _fact(model, "provider") or "mage_sdk"
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": _fact(model, "name"),
    }


def _fact(model: object, attribute: str) -> str | None:
    """Return a model's attribute if it is a text. A user's own model may mean something else by it."""
    return value if isinstance(value := getattr(model, attribute, None), str) else None


def _convert_messages(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """Yield `messages` in the conventions' format, where a tool call and its result are typed parts."""
    next_calls = [*(message.tool_calls for message in messages[1:]), ()]
    for message, calls in zip(messages, next_calls, strict=False):
        if message.role == "assistant":
            yield {"role": "assistant", "parts": _build_assistant_parts(message.content, calls)}
            continue
        content = message.content
        if message.tool_calls:
            yield {"role": "tool", "parts": [*map(_build_response_part, message.tool_calls)]}
            content = content.replace(plain.write_results(message.tool_calls), "").strip()
        if content or not message.tool_calls:
            yield {"role": message.role, "parts": [_text(content)]}


def _build_assistant_parts(text: str, calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    thought, answer, _ = split_thinking(text)
    answer = plain.without_calls(answer) if calls else answer
    parts: list[dict[str, Any]] = [{"type": "reasoning", "content": thought}] if thought else []
    return [*parts, *([_text(answer)] if answer or not calls else []), *map(_build_call_part, calls)]


def _build_call_part(call: ToolCall) -> dict[str, Any]:
    decoded = plain.arguments_of(call)
    arguments = call.arguments if decoded is None else decoded
    return _known({"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments})


def _build_response_part(call: ToolCall) -> dict[str, Any]:
    return _known({"type": "tool_call_response", "id": call.id, "response": call.result})


def _text(content: str) -> dict[str, str]:
    return {"type": "text", "content": content}


def _known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}
