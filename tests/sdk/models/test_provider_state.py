"""Reasoning and signatures go back to the provider that produced them."""

import json

import pytest

from mage_sdk import Agent, Memory, ServedModel
from tests.support.bicycles import stock
from tests.support.server import completion, error, streamed

pytestmark = pytest.mark.anyio

CALL = {"id": "abcdefghi", "function": {"name": "stock", "arguments": '{"colour": "red"}'}}
DETAILS = [
    {"type": "reasoning.text", "index": 0, "text": "Count them first.", "signature": "c2lnbmVk"},
    {"type": "reasoning.encrypted", "index": 0, "data": "b25l"},
    {"type": "reasoning.encrypted", "index": 0, "data": "dHdv"},
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def play_turn(server, memory=None, name="m", tools=(stock,)):
    async with ServedModel(name, base_url=server.url, attempts=1) as model:
        player = Agent(model, tools=tools, decide="reply").player(recall=memory)
        async with player.stream("How many?") as stream:
            assert (await stream.move()).action == "Seven."
    return Memory.model_validate_json(player.memory.model_dump_json())


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    "state", [{"reasoning_details": DETAILS}, {"reasoning_content": "Count é."}, {"reasoning": "Count."}]
)
async def test_state_is_sent_back_in_a_tool_loop_and_from_a_saved_memory(server, state, is_streamed):
    answers = [completion(None, "tool_calls", tool_calls=[CALL], **state), completion("Seven.", **state)]
    server.answer_in_turn(*(map(streamed, answers) if is_streamed else answers))
    memory = await play_turn(server)
    server.answer_in_turn(completion("Seven."))
    await play_turn(server, memory)
    for body, count in zip(server.requests[1:], (1, 2), strict=True):
        replies = [message for message in body["messages"] if message["role"] == "assistant"]
        assert [{key: reply.get(key) for key in state} for reply in replies] == [state] * count


async def test_state_goes_to_no_other_model_and_is_not_kept_without_tools(server):
    server.answer_in_turn(completion("Seven.", reasoning_content="PRIVATE"))
    await play_turn(server, await play_turn(server), name="other")
    assert "PRIVATE" not in json.dumps(server.requests)
    assert "PRIVATE" not in (await play_turn(server, tools=())).model_dump_json()


async def test_state_of_the_responses_api_is_not_sent_to_the_chat_api(server):
    message = {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": "Seven."}]}
    rejection = error(400, "To use function tools, use /v1/responses")
    server.answer = lambda body: rejection if "messages" in body else (200, {"output": [message]}, {})
    await play_turn(server, await play_turn(server))
    assert ["msg_1" in json.dumps(body) for body in server.requests] == [False, False, False, True]


async def test_a_request_whose_state_is_rejected_is_sent_without_it(server):
    rejection = error(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    server.answer = lambda body: (
        rejection if "c2lnbmVk" in json.dumps(body) else completion("Seven.", reasoning_details=DETAILS)
    )
    await play_turn(server, await play_turn(server))
    assert len(server.requests) == 3
