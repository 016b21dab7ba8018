"""Models that require OpenAI's Responses API."""

import pytest

from mage_sdk import Agent, MageWarning, Memory, Message, ModelError, Request, ServedModel
from mage_sdk.support.errors import OutOfQuota
from tests.support.bicycles import Offer, stock
from tests.support.responses_api import (
    MODEL_REJECTED,
    TOOLS_REJECTED,
    answer_responses,
    build_message,
    build_reasoning,
    build_response,
)
from tests.support.server import error, events

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def model(server, waits):
    options = {"attempts": 1, "prompt_price": 2, "reply_price": 10}
    async with ServedModel("m", base_url=server.url, server="openai", **options) as opened:
        yield opened


def answer_with(server, answer):
    server.answer = lambda body: MODEL_REJECTED if "messages" in body else answer(body)


def build_request(*, is_streamed):
    return Request(
        [Message(role="user", content="Hello")], on_text=(lambda text: None) if is_streamed else None
    )


@pytest.mark.parametrize("rejection", [TOOLS_REJECTED, MODEL_REJECTED])
async def test_a_typed_move_with_tools_whole_and_streamed(server, model, rejection):
    server.answer = answer_responses(rejection)
    agent = Agent(model, tools=[stock], thinking=True, memory="both")
    player = agent.player(seed=1)
    assert (await player.act("How much?", output=Offer)).value.price == 87
    player = agent.player(recall=Memory.model_validate_json(player.memory.model_dump_json()))
    async with player.stream("And now?", output=Offer) as stream:
        pieces = [piece async for piece in stream]
    assert (await stream.move()).value.price == 87 and "One moment." not in "".join(pieces)
    await player.end_episode()

    assert server.paths == ["/v1/chat/completions", *["/v1/responses"] * 5]
    first, last = server.requests[1], server.requests[-1]
    assert (first["max_output_tokens"], first["reasoning"]) == (256, {"effort": "medium"})
    assert first["text"]["format"]["schema"]["required"] == ["price"] and last["tool_choice"] == "none"
    replayed = [item for item in last["input"] if item.get("type") == "reasoning"]
    assert replayed == [build_reasoning(id_) for id_ in ("rs_2", "rs_6", "rs_10", "rs_14")]
    assert build_message("Checking.", "commentary") in last["input"]
    usage = player.usage
    assert (usage.calls, usage.prompt_tokens, usage.reply_tokens) == (3, 300, 60)
    assert usage.cost == pytest.approx(3 * (20 * 2 + 80 * 2.5 + 20 * 10) / 1e6)


async def test_choices_and_extra_body_are_translated(server, waits):
    server.answer = answer_responses(MODEL_REJECTED)
    extra_body = {"reasoning_effort": "low", "verbosity": "low", "service_tier": "flex"}
    async with ServedModel("m", base_url=server.url, server="openai", extra_body=extra_body) as model:
        assert (await Agent(model).player().act("Go.", ["pass", 'say "bet"'])).action == 'say "bet"'
    body = server.requests[-1]
    assert (body["reasoning"]["effort"], body["text"]["verbosity"], body["service_tier"]) == (
        "low",
        "low",
        "flex",
    )


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_incomplete_and_refused_responses_are_invalid_replies(server, model, is_streamed):
    request = build_request(is_streamed=is_streamed)
    answer_with(server, lambda body: build_response(body, [build_reasoning("rs")], "max_output_tokens"))
    with pytest.warns(MageWarning, match="raise max_tokens"):
        assert (await model.complete(request)).truncated
    answer_with(server, lambda body: build_response(body, [build_message("be")], "content_filter"))
    reply = await model.complete(request)
    assert (reply.text, reply.refusal) == ("", "blocked by the provider's content filter")
    refusal = build_message("", type="refusal", refusal="I cannot.")
    answer_with(server, lambda body: build_response(body, [refusal]))
    assert (await model.complete(request)).refusal == "I cannot."


@pytest.mark.parametrize(
    ("ending", "expected", "cause"),
    [
        ([], ModelError, "the stream ended before the reply did"),
        (
            [{"type": "response.failed", "response": {"error": {"code": "server_error"}}}],
            ModelError,
            "server_error",
        ),
        ([{"type": "error", "code": "insufficient_quota"}], OutOfQuota, "out of quota"),
    ],
)
async def test_a_failed_stream_raises(server, model, ending, expected, cause):
    answer_with(server, lambda body: events([{"type": "response.output_text.delta", "delta": "be"}, *ending]))
    with pytest.raises(expected, match=cause):
        await model.complete(build_request(is_streamed=True))


async def test_a_truncated_call_is_not_replayed_without_its_result(server, model):
    call = {"type": "function_call", "call_id": "call_0", "name": "stock", "arguments": '{"col'}
    answer = answer_responses(TOOLS_REJECTED)
    server.answer = lambda body: (
        build_response(body, [build_reasoning("rs"), call], "max_output_tokens")
        if len(server.requests) == 2
        else answer(body)
    )
    assert (await Agent(model, tools=[stock]).player().act("How much?", output=Offer)).value.price == 87


async def test_a_rejection_by_both_apis_is_one_error(server, model):
    server.answer_in_turn(MODEL_REJECTED, error(400, "Unsupported parameter: 'temperature'"))
    with pytest.raises(ModelError, match="Unsupported parameter: 'temperature'"):
        await Agent(model, temperature=0.5).player().act("Go.")
    assert len(server.requests) == 2
