"""A refused or filtered reply is an invalid reply, and its cause reaches the caller."""

import pytest

from mage_sdk import Agent, MetaEpisode, ServedModel
from tests.support.bicycles import Offer
from tests.support.server import completion, error, streamed

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    "filtered",
    [
        completion("<action>bet</action>", "content_filter"),
        completion(None, "content_filter: PROHIBITED_CONTENT"),
        (200, {"choices": [{"finish_reason": "content_filter"}]}, {}),
        error(400, "The response was filtered due to the prompt triggering the policy.", "content_filter"),
        error(403, 'This model requires moderation. Your input was flagged for "harassment".', 403),
        error(200, "Output blocked by content filtering policy", 400),
    ],
)
async def test_a_filtered_reply_is_invalid_and_its_match_counts(server, filtered):
    server.answer_in_turn(filtered)
    async with ServedModel("m", base_url=server.url) as model:
        transcript = await MetaEpisode("kuhn", [Agent(model, retries=1), "nash"], episodes=1).run()
    faults = [call.fault for call in transcript.calls]
    assert faults == ["it was refused: blocked by the provider's content filter"] * 2
    assert transcript.episodes[0].forfeits == [0] and len(server.requests) == 2


@pytest.mark.parametrize("output", [None, Offer])
async def test_the_text_of_a_refusal_is_on_the_move(server, output):
    refusal = completion(None, refusal="I cannot help with that.")
    server.answer = lambda body: streamed(refusal) if body.get("stream") else refusal
    async with ServedModel("m", base_url=server.url) as model:
        player = Agent(model, decide="reply", retries=0).player()
        moves = [await player.act("Go.", output=output)]
        async with player.stream("Go.", output=output) as stream:
            moves.append(await stream.move())
    assert [(move.action, move.refusal) for move in moves] == [(None, "I cannot help with that.")] * 2
