"""Spans, as OpenTelemetry's own exporter gets them, under the names in its own package of conventions."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions

from mage_sdk import Agent, ModelError, ServedModel
from tests.support.bicycles import Offer, call, stock
from tests.support.server import error
from tests.support.tool_dialects import answer_as
from tests.support.toys import scripted

pytestmark = pytest.mark.anyio
SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # `set_tracer_provider` cannot be undone
    monkeypatch.delenv(SWITCH, raising=False)
    return exporter.get_finished_spans


async def test_a_move_holds_its_calls_and_tools_and_no_prompt(spans, server):
    server.answer = answer_as("mistral")
    async with ServedModel(
        "m", base_url=server.url, server="mistral", prompt_price=2, reply_price=10
    ) as model:
        player = Agent(model, tools=[stock], temperature=0.5).player("SECRET rules")
        with trace.get_tracer("shop").start_as_current_span("request"):
            async with player.stream("SECRET words", output=Offer) as stream:
                await stream.move()
    first, red, blue, second, move, request = spans()
    assert [span.name for span in spans()[:5]] == [
        "chat m",
        *["execute_tool stock"] * 2,
        "chat m",
        "invoke_agent",
    ]
    assert {span.parent.span_id for span in (first, red, blue, second)} == {move.context.span_id}
    assert move.parent.span_id == request.context.span_id
    assert (first.kind, red.kind) == (trace.SpanKind.CLIENT, trace.SpanKind.INTERNAL)
    assert dict(first.attributes) == {
        "gen_ai.operation.name": conventions.GenAiOperationNameValues.CHAT.value,
        "gen_ai.provider.name": conventions.GenAiProviderNameValues.MISTRAL_AI.value,
        "gen_ai.request.model": "m",
        "gen_ai.request.max_tokens": 256,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 1.0,
        "gen_ai.request.stream": True,
        "gen_ai.output.type": "json",
        "gen_ai.response.model": "stand-in-1",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 11,
        "gen_ai.usage.output_tokens": 5,
        "mage.cost": (11 * 2 + 5 * 10) / 1e6,
        "server.address": "127.0.0.1",
        "server.port": int(server.url.split(":")[2].removesuffix("/v1")),
    }
    assert red.attributes["gen_ai.tool.call.id"] == "0002redxx"
    used = {key for span in spans() for key in span.attributes if key.startswith("gen_ai.")}
    assert used <= {value for value in vars(conventions).values() if isinstance(value, str)}
    everything = "".join(span.to_json() for span in spans())
    assert not any(content in everything for content in ("SECRET", "colour\\", "price"))


async def test_prompts_are_there_when_the_standard_variable_asks(spans, monkeypatch):
    monkeypatch.setenv(SWITCH, "SPAN_ONLY")
    await (
        Agent(scripted(call(colour="red"), "<think>Hm.</think>7"), tools=[stock], decide="reply")
        .player()
        .act("Hi")
    )
    first, tool, second, _ = (span.attributes for span in spans())
    assert json.loads(first["gen_ai.input.messages"])[-1] == {
        "role": "user",
        "parts": [{"type": "text", "content": "Hi"}],
    }
    assert (tool["gen_ai.tool.call.arguments"], tool["gen_ai.tool.call.result"]) == ('{"colour": "red"}', "7")
    parts = [{"type": "reasoning", "content": "Hm."}, {"type": "text", "content": "7"}]
    assert json.loads(second["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": parts, "finish_reason": "stop"}
    ]


@pytest.mark.parametrize("native_tools", [True, False])
async def test_a_tool_loop_has_tool_call_and_response_parts(spans, server, monkeypatch, native_tools):
    monkeypatch.setenv(SWITCH, "SPAN_ONLY")
    server.answer = answer_as("mistral")
    async with ServedModel("m", base_url=server.url, server="mistral") as served:
        model = (
            served if native_tools else scripted(call(colour="red") + call(colour="blue"), '{"price": 90}')
        )
        await Agent(model, tools=[stock]).player().act("Hi", output=Offer)
    first, *tools, second, _ = (span.attributes for span in spans())
    ids = [{"id": tool["gen_ai.tool.call.id"]} if native_tools else {} for tool in tools]
    calls = [
        {"type": "tool_call", **id_, "name": "stock", "arguments": {"colour": colour}}
        for id_, colour in zip(ids, ["red", "blue"], strict=True)
    ]
    responses = [
        {"type": "tool_call_response", **id_, "response": count} for id_, count in zip(ids, "73", strict=True)
    ]
    assert json.loads(first["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": calls, "finish_reason": "tool_call"}
    ]
    assert json.loads(second["gen_ai.input.messages"])[-2:] == [
        {"role": "assistant", "parts": calls},
        {"role": "tool", "parts": responses},
    ]
    assert [tool["name"] for tool in json.loads(first["gen_ai.tool.definitions"])] == ["stock"]


async def test_captured_content_excludes_the_message_of_a_tools_exception(spans, monkeypatch):
    def connect():
        raise ConnectionError("postgres://ada:SECRET@db")

    monkeypatch.setenv(SWITCH, "SPAN_ONLY")
    await Agent(scripted(call("connect"), "Oh."), tools=[connect], decide="reply").player().act("Hi")
    assert spans()[1].status.description == "ConnectionError"
    assert "SECRET" not in "".join(span.to_json() for span in spans())


async def test_an_error_is_named_and_not_quoted(spans, server):
    server.answer = lambda body: error(400, "cannot read SECRET")
    async with ServedModel("m", base_url=server.url) as model:
        with pytest.raises(ModelError, match="SECRET"):
            await Agent(model).player().end_episode()
    await Agent(scripted(call("SECRET"), "Oh."), tools=[stock], decide="reply").player().act("Hi")
    failed = [span for span in spans() if span.status.status_code is trace.StatusCode.ERROR]
    assert [(span.name, span.attributes["error.type"]) for span in failed] == [
        ("chat m", "ModelError"),
        ("invoke_agent", "ModelError"),
        ("execute_tool", "ToolError"),
    ]
    assert "SECRET" not in "".join(span.to_json() for span in spans())


@pytest.mark.slow
def test_without_a_tracer_opentelemetry_is_not_imported():
    code = """
import sys, anyio, mage_sdk as m
anyio.run(m.Agent(m.FunctionModel(lambda request: "Hi"), decide="reply").player().act, "Hi")
print([name for name in sys.modules if name.startswith(("opentelemetry", "mcp"))])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


async def test_a_model_of_ones_own_may_have_other_things_under_our_names(spans):
    model = scripted("Hello.")
    model.base_url, model.provider, model.name = Path("socket"), {"id": 1}, object()
    assert (await Agent(model, decide="reply").player().act("Hi")).action == "Hello."
    assert [span.name for span in spans()] == ["chat", "invoke_agent"]
