import logging
import threading
from dataclasses import replace
from time import monotonic

import anyio
import pytest

from mage_sdk import (
    Agent,
    EndpointClosed,
    MageError,
    MageWarning,
    Message,
    MetaEpisode,
    ModelError,
    Request,
    ServedModel,
)
from mage_sdk.models.served.clients import OPENAI_URL, Clients
from tests.support import dialects
from tests.support.server import Crowd, StandIn, completion, error

HELLO = Request([Message(role="user", content="Hello <|im_end|>")], max_tokens=9, temperature=0.5, seed=3)


async def ask(stand_in, request=HELLO, **options):
    async with ServedModel("m", base_url=stand_in.url, **options) as model:
        return await model.complete(request)


async def ask_at_once(stand_in, count, **options):
    async with (
        ServedModel("m", base_url=stand_in.url, **options) as model,
        anyio.create_task_group() as tasks,
    ):
        for _ in range(count):
            tasks.start_soon(model.complete, HELLO)


@pytest.mark.anyio
async def test_the_request_and_the_reply(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-only")
    server.answer_in_turn(completion("Hi", "length", reasoning_content="hmm"))
    reply = await ask(server, extra_body={"min_p": 0})
    assert (reply.text, reply.truncated, reply.policy) == ("<think>hmm</think>Hi", True, "served:stand-in-1")
    assert (reply.prompt_tokens, reply.reply_tokens, reply.token_ids) == (11, 5, None)
    assert reply.message.content == "Hi"
    (body,) = server.requests
    assert "<|im_end|>" not in body.pop("messages")[0]["content"]
    assert body == {"model": "m", "max_tokens": 9, "temperature": 0.5, "top_p": 1, "seed": 3, "min_p": 0}
    assert "sk-for" not in server.keys[0]


@pytest.mark.anyio
async def test_null_content_is_an_invalid_reply(server):
    server.answer_in_turn(completion(None))
    async with ServedModel("m", base_url=server.url) as model:
        transcript = await MetaEpisode("kuhn", [Agent(model, retries=0), "nash"], episodes=1).run()
    assert [call.fault for call in transcript.calls] == ["it is empty"]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "fault", [error(500, "oops"), (200, {}, {}), (200, "<html>", {}), (200, '{"cho', {}), (200, [], {}), None]
)
async def test_a_passing_fault_is_retried_in_one_layer(server, waits, fault):
    server.answer_in_turn(fault, fault, completion("Hi"))
    assert (await ask(server)).text == "Hi"
    server.answer_in_turn(fault)
    with pytest.raises(ModelError, match="2 attempts"):
        await ask(server, attempts=2)
    assert (len(server.requests), len(waits)) == (5, 3)


@pytest.mark.anyio
async def test_retry_after_is_obeyed(server, waits):
    server.answer_in_turn(error(429, "slow down", retry_after="7"), completion("Hi"))
    await ask(server)
    assert len(waits) == 1 and 7 <= waits[0] <= 9


@pytest.mark.anyio
async def test_a_server_that_hangs_times_out(server):
    released = threading.Event()
    server.answer = lambda body: released.wait(30) and None
    with pytest.raises(ModelError, match="no reply in"):
        await ask(server, timeout=0.05, attempts=1)
    released.set()


@pytest.mark.anyio
@pytest.mark.parametrize(
    "fault", [error(401, "Bad key sk-secret"), error(429, "sk-secret", "insufficient_quota")]
)
async def test_a_closed_endpoint_is_asked_once_and_its_key_is_not_repeated(server, monkeypatch, fault):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    server.answer_in_turn(fault)
    async with ServedModel("m", base_url=server.url, api_key_env="MY_KEY") as model:
        for _ in range(2):
            with pytest.raises(EndpointClosed) as raised:
                await model.complete(HELLO)
            assert "sk-secret" not in str(raised.value)
    assert server.keys == ["Bearer sk-secret"]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "too_long",
    [
        error(
            400,
            "'max_tokens' or 'max_completion_tokens' is too large. This model's maximum context length is 9",
        ),
        error(400, "The input (20 tokens) is longer than the model's context length (9 tokens)."),
        error(400, "", "context_length_exceeded"),
        error(400, "prompt is too long: 213462 tokens > 200000 maximum"),
        error(400, "input length and `max_tokens` exceed context limit: 199900 + 256 > 200000"),
        (
            400,
            [error(400, "The input token count (12) exceeds the maximum number of tokens allowed (9).")[1]],
            {},
        ),
        (400, {"error": "This model's maximum prompt length is 9 but the request contains 12 tokens."}, {}),
        error(200, "This endpoint's maximum context length is 9 tokens.", 400),
    ],
)
async def test_a_prompt_that_is_too_long_shortens_the_memory_and_play_goes_on(server, too_long):
    server.answer = lambda body: too_long if len(body["messages"]) > 4 else completion("bet")
    async with ServedModel("m", base_url=server.url) as model:
        transcript = await MetaEpisode("kuhn", [Agent(model, memory="history"), "nash"], episodes=5).run()
    assert [call.dropped for call in transcript.calls] == [0, 0, 1, 1, 1]


def test_one_model_serves_one_event_loop_after_another(server):
    model = ServedModel("m", base_url=server.url)

    async def main():
        async with model:
            return (await model.complete(HELLO)).text

    assert {anyio.run(main, backend=loop) for loop in ("asyncio", "trio", "asyncio")} == {
        "<action>bet</action>"
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_url": "localhost:8000"}, "should look like"),
        ({"base_url": "http://127.0.0.1/v1", "server": "vlm"}, "should be .*'vllm'"),
        ({"base_url": "http://127.0.0.1/v1", "api_key_env": "BROKEN_KEY"}, "a character that no key has"),
        ({"base_url": "http://me:sk-secret@127.0.0.1/v1"}, "no password"),
        ({"base_url": "http://127.0.0.1/v1", "api_key_env": "NO_SUCH_KEY"}, "NO_SUCH_KEY, which is not set"),
        ({"base_url": "http://127.0.0.1/v1", "api_key_env": "sk-secret"}, "not set"),
    ],
)
def test_bad_settings_are_refused_without_repeating_a_key(options, message, monkeypatch):
    monkeypatch.setenv("BROKEN_KEY", "sk-secret\nmore")
    with pytest.raises(MageError, match=message) as raised:
        ServedModel("m", **options)
    assert "sk-secret" not in str(raised.value)


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["openai", "ollama", "vllm", "sglang"])
@pytest.mark.slow
async def test_each_kind_of_server_is_held_to_choices_in_its_own_words(server, kind):
    server.answer = getattr(dialects, kind)
    assert (await ask(server, server=kind)).text.endswith(dialects.TEXTS[0])
    for wanted in dialects.TEXTS[2:5]:
        request = replace(HELLO, choices=["go to desk 1", "n.rth", wanted], thinking=False)
        reply = await ask(server, request, server=kind)
        assert (reply.choice, reply.text, reply.message.content) == (wanted,) * 3
    thought = await ask(server, replace(HELLO, choices=["bet"], thinking=True), server=kind)
    assert thought.text == ("bet" if kind == "openai" else "<think>hmm</think>bet")


@pytest.mark.anyio
async def test_a_choice_that_was_cut_off_is_none(server):
    server.answer_in_turn(completion("go to desk 1", "length", usage={"completion_tokens": 54}))
    request = replace(HELLO, choices=["go to desk 1", "go to desk 10"])
    assert (await ask(server, request, server="vllm")).choice is None


@pytest.mark.anyio
async def test_thinking_before_a_choice_is_one_call_in_the_log(server):
    server.answer = dialects.vllm
    async with ServedModel("m", base_url=server.url, server="vllm") as model:
        agent = Agent(model, think=7, thinking=False)
        (call,) = (await MetaEpisode("kuhn", [agent, "nash"], episodes=1).run()).calls
    assert (call.decide, call.reply, call.action, call.reply_tokens) == (
        "choose",
        "Let me think.\nbet",
        "bet",
        10,
    )
    first, second = server.requests
    assert first["max_tokens"] == 7 and second["messages"][-2]["content"] == "Let me think."


@pytest.mark.anyio
async def test_a_request_has_its_own_follow_up_after_the_thinking(server):
    server.answer = dialects.vllm
    await ask(server, replace(HELLO, choices=["bet"], think=7, follow_up="Well?"), server="vllm")
    assert server.requests[1]["messages"][-1] == {"role": "user", "content": "Well?"}


@pytest.mark.anyio
async def test_what_a_server_cannot_do_is_refused_and_not_dropped(server):
    with pytest.raises(MageError, match="no top_k"):
        await ask(server, replace(HELLO, top_k=5), server="ollama")
    with pytest.raises(MageError, match="set server"):
        await ask(server, replace(HELLO, choices=["a"]))
    assert server.requests == []


@pytest.mark.anyio
async def test_an_unknown_server_teaches_us_its_spelling_of_the_reply_limit(server):
    server.answer = dialects.openai
    await ask_at_once(server, 3, max_concurrency=1)
    assert [body.get("max_completion_tokens") for body in server.requests].count(9) == 3


@pytest.mark.anyio
async def test_extra_body_changes_and_removes_fields(server):
    await ask(server, server="vllm", extra_body={"min_p": 0.1, "seed": None})
    (body,) = server.requests
    assert (body["min_p"], body["repetition_penalty"], "seed" in body) == (0.1, 1, False)


@pytest.mark.anyio
async def test_the_limit_on_concurrency(server):
    server.answer = crowd = Crowd()
    await ask_at_once(server, 20, max_concurrency=3)
    assert 1 < crowd.most <= 3 and len(server.requests) == 20


@pytest.mark.anyio
async def test_the_limit_on_requests_a_minute(server):
    started = monotonic()
    await ask_at_once(server, 6, requests_per_minute=600)
    assert monotonic() - started >= 0.5


@pytest.mark.anyio
@pytest.mark.slow
async def test_concurrency_backs_off_until_the_server_has_room(server, waits):
    server.answer = crowd = Crowd(room=2, seconds=0.05)
    await ask_at_once(server, 40)
    assert 0 < crowd.refused < 100  # at full concurrency, each would be refused until its attempts ran out


@pytest.mark.anyio
async def test_endless_429s_end(server, waits):
    server.answer_in_turn(error(429, "no"))
    with pytest.raises(ModelError, match="3 attempts"):
        await ask(server, attempts=3)


@pytest.mark.anyio
async def test_a_cancelled_call_gives_up_its_place(server):
    server.answer = Crowd(seconds=0.2)
    async with ServedModel("m", base_url=server.url, max_concurrency=1) as model:
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(model.complete, HELLO)
            while not server.requests:  # noqa: ASYNC110 (another thread adds them)
                await anyio.sleep(0.005)
            tasks.cancel_scope.cancel()
        with anyio.fail_after(30):
            assert (await model.complete(HELLO)).text == "bet"


@pytest.mark.anyio
async def test_a_server_that_goes_away_is_waited_for_but_a_wrong_address_is_not(server, waits):
    loading = error(503, "Loading model")
    server.answer_in_turn(completion("Hi"), *[loading] * 10, completion("Back"), loading)
    async with ServedModel("m", base_url=server.url, attempts=2) as model:
        assert [(await model.complete(HELLO)).text for _ in range(2)] == ["Hi", "Back"]
    with StandIn() as gone:
        model = ServedModel("m", base_url=gone.url, patience=0.05)
        await model.complete(HELLO)
    async with model:
        with pytest.raises(EndpointClosed, match=r"cannot connect \(for 0.05 s\)"):
            await model.complete(HELLO)
    with pytest.raises(ModelError, match=r"cannot connect \(3 attempts\)"):
        await ask(gone)


@pytest.mark.anyio
async def test_a_long_wait_for_a_server_is_announced_once(server, waits, monkeypatch):
    monkeypatch.setattr("mage_sdk.models.served.model.QUIET_WAIT_SECONDS", 0)
    server.answer_in_turn(completion("Hi"), *[error(503, "Loading model")] * 3, completion("Back"))
    async with ServedModel("m", base_url=server.url) as model:
        await model.complete(HELLO)
        with pytest.warns(MageWarning, match="waiting for up to 1800 s") as said:
            assert (await model.complete(HELLO)).text == "Back"
    assert len(said) == 1


@pytest.mark.anyio
async def test_vllm_can_choose_a_text_with_a_line_break(server):
    server.answer = dialects.vllm
    reply = await ask(server, replace(HELLO, choices=["two\nlines", "south"]), server="vllm")
    assert reply.choice == "two\nlines"


@pytest.mark.anyio
async def test_a_key_that_a_server_echoes_reaches_no_reply_log_or_error(server, waits, monkeypatch, caplog):
    monkeypatch.setenv("MY_KEY", key := "sk-secret/123")
    caplog.set_level(logging.DEBUG)
    server.answer_in_turn(
        error(500, key), completion(key, model=key, reasoning=key), (400, r'"sk-secret\/123"', {})
    )
    reply = await ask(server, api_key_env="MY_KEY")
    with pytest.raises(ModelError, match=r"\[key\]") as raised:
        await ask(server, api_key_env="MY_KEY")
    assert "retry" in caplog.text and "sk-secret" not in f"{reply} {raised.value} {caplog.text}"


@pytest.mark.anyio
async def test_what_the_environment_holds_for_openai_goes_to_no_other_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer secret\nProxy-Key: secret")
    for variable in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, "secret")
    monkeypatch.setenv("MY_KEY", "my-own-key")
    await ask(server, api_key_env="MY_KEY")
    assert server.keys == ["Bearer my-own-key"]
    for url, count in ((server.url, 0), (OPENAI_URL, 4)):
        with (clients := Clients(url, "key")).lend() as client:  # it sends nothing
            assert str(client.default_headers).count("secret") == count
        await clients.close()
