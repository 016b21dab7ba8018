"""Replies that are not what they seem, and refusals that pass."""

import gzip
import threading
import tracemalloc
from contextlib import suppress
from dataclasses import replace

import anyio
import pytest

from mage_sdk import Agent, EndpointClosed, MageWarning, Message, ModelError, Request, ServedModel
from mage_sdk.support.errors import OutOfQuota
from tests.support.server import completion, error

pytestmark = pytest.mark.anyio

HELLO = Request([Message(role="user", content="Hello")])
OUTPUT_LIMIT = error(
    400, "Could not finish the message because max_tokens or model output limit was reached."
)


def build_gemini_429(quota_id):
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "14.5s"}]
    return (
        429,
        [{"error": {"code": 429, "message": "You exceeded your current quota", "details": details}}],
        {},
    )


async def ask(stand_in, request=HELLO, **options):
    async with ServedModel("m", base_url=stand_in.url, **options) as model:
        return await model.complete(request)


@pytest.mark.parametrize(
    "fault",
    [
        error(200, "upstream died", 502),
        (200, completion("")[1] | {"error": "upstream died"}, {}),
        (200, {"choices": [{"message": {"content": "be"}, "error": {"message": "upstream died"}}]}, {}),
        *(completion("be", reason) for reason in ("error", "abort", "error: upstream")),
    ],
)
async def test_an_error_inside_a_200_is_retried_and_named(server, waits, fault):
    server.answer_in_turn(fault, completion("bet"), fault)
    assert (await ask(server)).text == "bet"
    with pytest.raises(
        ModelError, match=r"gave up on the reply: .*(upstream died|finish_reason).*2 attempts"
    ):
        await ask(server, attempts=2)


@pytest.mark.parametrize("thinking", ["hmm", [{"type": "text", "text": "hmm"}, {"type": "reference"}]])
async def test_content_in_parts_is_read(server, thinking):
    parts = [{"type": "text", "text": "b"}, {"type": "image_url"}, {"type": "text", "text": "et"}]
    server.answer_in_turn(completion([{"type": "thinking", "thinking": thinking}, *parts], "length"))
    reply = await ask(server)
    assert (reply.text, reply.message.content, reply.truncated) == ("<think>hmm</think>bet", "bet", True)


@pytest.mark.parametrize(
    "spent", [completion(None, "length"), completion("", "length", reasoning="So"), OUTPUT_LIMIT]
)
async def test_a_reply_that_is_all_reasoning_names_the_key_to_raise_once(server, spent):
    server.answer_in_turn(spent)
    async with ServedModel("m", base_url=server.url) as model:
        with pytest.warns(MageWarning, match="all 256 tokens .* raise max_tokens"):
            first = await model.complete(HELLO)
        second = await model.complete(HELLO)
    assert first.truncated and second.truncated and len(server.requests) == 2


@pytest.mark.parametrize(
    ("content", "choice"),
    [
        ('{"action": "1"}\n\t\t', "1"),
        ('{"action": "1"  \t', "1"),
        ('{"action": "1', None),
        ('{"action": 1', None),
    ],
)
async def test_a_choice_that_ended_before_the_limit_counts(server, content, choice):
    server.answer_in_turn(completion(content, "length"))
    reply = await ask(server, replace(HELLO, choices=["1", "10"]), server="ollama")
    assert (reply.choice, reply.truncated) == (choice, choice is None)


async def test_thinking_before_a_choice_may_run_out_with_no_warning(server):
    server.answer_in_turn(OUTPUT_LIMIT, completion('{"action": "bet"}'))
    assert (await ask(server, replace(HELLO, choices=["bet"], think=7), server="azure")).choice == "bet"


@pytest.mark.parametrize(
    ("refusal", "seconds"),
    [
        (error(402, "too much is in flight", retry_after="7"), 7),
        (error(429, "slow down", retry_after_ms="7500"), 7.5),
        (error(429, "slow down", retry_after_ms="20", retry_after="1"), 0.02),
        (build_gemini_429("GenerateRequestsPerMinutePerProjectPerModel-FreeTier"), 14.5),
        (error(503, "busy", retry_after_ms="soon", retry_after="7"), 7),
    ],
)
async def test_a_server_is_waited_for_as_long_as_it_asks(server, waits, refusal, seconds):
    server.answer_in_turn(refusal, completion("Hi"))
    assert (await ask(server)).text == "Hi"
    assert len(waits) == 1 and seconds <= waits[0] <= 1.25 * seconds


@pytest.mark.parametrize(
    ("refusal", "kind", "cause"),
    [
        (error(402, "Insufficient credits"), OutOfQuota, "out of quota"),
        (error(400, "Your credit balance is too low to access the API."), OutOfQuota, "out of quota"),
        (error(400, "You have reached your specified workspace API usage limits."), OutOfQuota, "quota"),
        (error(429, "You have reached your API usage limits: your organization has"), OutOfQuota, "quota"),
        (error(429, "Your account is not active", "billing_not_active"), OutOfQuota, "quota"),
        (error(429, "No", "project_spend_limit_exceeded"), OutOfQuota, "quota"),
        (error(403, "Key limit exceeded (total limit)"), OutOfQuota, "quota"),
        (error(429, "Your account is suspended due to insufficient balance"), OutOfQuota, "quota"),
        (error(403, "Your account is not active", "exceeded_current_quota_error"), OutOfQuota, "quota"),
        (error(429, "Your team has either used all available credits or reached"), OutOfQuota, "quota"),
        (error(200, "Key limit exceeded", 403), OutOfQuota, "quota"),
        (build_gemini_429("GenerateRequestsPerDayPerProjectPerModel-FreeTier"), OutOfQuota, "quota"),
        ((400, [error(400, "Please pass a valid API key")[1]], {}), EndpointClosed, "refused.* api_key_env"),
    ],
)
async def test_a_refusal_that_never_clears_closes_the_model(server, refusal, kind, cause):
    server.answer_in_turn(refusal)
    async with ServedModel("m", base_url=server.url) as model:
        for _ in range(2):
            with pytest.raises(kind, match=cause):
                await model.complete(HELLO)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("status", "encoding"), [(200, "identity"), (500, "identity"), (200, "gzip")])
@pytest.mark.slow
async def test_a_huge_reply_is_refused_and_not_read_whole(server, status, encoding):
    huge = gzip.compress(bytes(10**7)) * 20 if encoding == "gzip" else bytes(200 * 10**6)
    server.answer_in_turn(completion("a" * 10**7), (status, huge, {"content-encoding": encoding}))
    async with ServedModel("m", base_url=server.url) as model:
        assert len((await model.complete(HELLO)).text) == 10**7
        tracemalloc.start()
        try:
            with pytest.raises(ModelError, match="its reply is larger than 16 MB"):
                await model.complete(HELLO)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 50 * 10**6 and len(server.requests) == 2


@pytest.mark.parametrize(("latency", "limit"), [(0, 1000), (0.3, 2)])
@pytest.mark.slow
async def test_timeouts_lower_the_concurrency_only_if_answers_come_late_too(
    server, monkeypatch, latency, limit
):
    def answer(body):
        nonlocal now
        now += latency
        return completion("Hi")

    async def time_out():
        with pytest.raises(ModelError, match="no reply in"):
            await model.complete(HELLO)

    now, released = 0.0, threading.Event()
    monkeypatch.setattr("mage_sdk.models.served.endpoint.monotonic", lambda: now)
    server.answer = answer
    async with ServedModel("m", base_url=server.url, timeout=0.5, attempts=1) as model:
        while not model._answers:  # a busy machine may take longer than this short timeout
            with suppress(ModelError):
                await model.complete(HELLO)
        server.answer = lambda body: released.wait(30) and None
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(time_out)
    released.set()
    assert model._endpoint.throttle.limit == limit


async def test_a_closing_marker_inside_reasoning_does_not_leak_it_into_the_move(server):
    server.answer_in_turn(completion("Hello.", reasoning="The tag </think> ends PRIVATE thoughts."))
    async with ServedModel("m", base_url=server.url) as model:
        assert (await Agent(model, decide="reply").player().act("Go.")).action == "Hello."
