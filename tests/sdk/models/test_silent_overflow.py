"""A full context is an overflow, also on servers that report no error for it."""

import pytest

from mage_sdk import Agent, ContextOverflow, Message, MetaEpisode, Request, ServedModel
from mage_sdk.models.served.tokens import TokenRequest, TokenServer
from mage_sdk.records import Sampling
from tests.support.server import completion

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def count_tokens(messages):
    return sum(4 + len(message["content"]) // 4 for message in messages)


async def play_match(server, kind):
    async with ServedModel("m", base_url=server.url, server=kind) as model:
        agent = Agent(model, memory="history", decide="generate")
        return (await MetaEpisode("kuhn", [agent, "nash"], episodes=12, seed=0).run()).calls


@pytest.mark.parametrize(
    ("kind", "finish_reason", "fields"),
    [
        ("vllm", "length", {}),
        ("sglang", "length", {}),
        ("llama.cpp", "length", {}),
        (None, "length", {"stop_reason": None}),
        ("mistral", "model_length", {}),
    ],
)
async def test_a_lowered_reply_limit_shortens_the_memory_and_loses_no_move(
    server, kind, finish_reason, fields
):
    def answer(body):
        prompt_tokens = count_tokens(body["messages"])
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": min(350 - prompt_tokens, 100)}
        if usage["completion_tokens"] == 100:
            return completion("<action>bet</action>", usage=usage)
        status, payload, headers = completion("Let me", finish_reason, usage=usage)
        payload["choices"][0] |= fields
        return status, payload, headers

    server.answer = answer
    calls = await play_match(server, kind)
    assert all(call.valid for call in calls) and any(call.dropped for call in calls)


async def test_a_lowered_limit_on_sampled_token_ids_is_an_overflow(server):
    choice = {"token_ids": [5, 6], "logprobs": {"token_logprobs": [-1.0, -2.0]}, "finish_reason": "length"}
    server.answer_in_turn((200, {"choices": [choice]}, {}))
    async with TokenServer("m", base_url=server.url, server="vllm") as model:
        assert await model.draw(TokenRequest([1], 2, Sampling(), 0, [0]), None) == [(5, -1.0), (6, -2.0)]
        with pytest.raises(ContextOverflow, match="after 2 of 8 reply tokens"):
            await model.draw(TokenRequest([1], 8, Sampling(), 0, [0]), None)


async def test_a_server_side_reply_limit_is_not_an_overflow(server):
    request = Request([Message(role="user", content="Hello")])
    server.answer_in_turn(completion("Hi", usage={"prompt_tokens": 900}), completion("Let me", "length"))
    async with ServedModel("m", base_url=server.url, server="vllm") as model:
        assert [(await model.complete(request)).truncated for _ in range(2)] == [False, True]


async def test_old_messages_that_ollama_drops_are_detected(server):
    def answer(body):
        system, *messages = body["messages"]
        while count_tokens([system, *messages]) > 250:
            del messages[0]
        return completion("<action>bet</action>", usage={"prompt_tokens": count_tokens([system, *messages])})

    server.answer = answer
    calls = await play_match(server, "ollama")
    oversized_count = sum(count_tokens(body["messages"]) > 250 for body in server.requests)
    assert oversized_count == len(server.requests) - len(calls) > 0


async def test_a_single_message_that_ollama_truncates_is_an_overflow(server):
    server.answer_in_turn(completion("Hi", usage={"prompt_tokens": 256}))
    async with ServedModel("m", base_url=server.url, server="ollama") as model:
        with pytest.raises(ContextOverflow, match=r"at least 301 tokens to 256; raise the model's num_ctx"):
            await model.complete(Request([Message(role="user", content="word " * 300)]))
