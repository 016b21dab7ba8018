"""The limit on a reflection's tokens follows `max_tokens`, and a stored run keeps its own."""

import pytest

from arena import Config, run_tournament
from mage_sdk import Agent, FunctionModel, MageError, Reflection
from tests.support.server import completion

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def answer_after_reasoning(body):
    if body["max_tokens"] < 1000:
        return completion("", "length", reasoning="So")
    return completion("<action>bet</action><remark>Bet more.</remark>", reasoning="So")


def build_config(server, matches=1, **settings):
    players = {"s": {"model": "m", "base_url": server.url, **settings}, "nash": {"bot": "nash"}}
    return Config(game="kuhn", episodes=2, matches=matches, defaults={"max_tokens": 4000}, players=players)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 256),
        ({"max_tokens": 8}, 256),
        ({"max_tokens": 4000}, 4000),
        ({"max_tokens": 4000, "reflection": Reflection(instruction="Reflect.")}, 4000),
        ({"max_tokens": 4000, "reflection": Reflection(max_tokens=256)}, 256),
    ],
)
def test_the_default_limit_follows_max_tokens(settings, expected):
    assert Agent(FunctionModel(str), **settings).reflection.max_tokens == expected


async def test_a_reasoning_model_writes_its_notes(tmp_path, server):
    server.answer = answer_after_reasoning
    run = await run_tournament(build_config(server, max_tokens=2000), tmp_path)
    notes = [call.action for t in run.transcripts() for call in t.calls if call.kind == "reflect"]
    assert notes == ["Bet more."] * 2 and {body["max_tokens"] for body in server.requests} == {2000}


@pytest.mark.filterwarnings("ignore:.*tokens of a reply on reasoning")
async def test_the_preflight_finds_a_reflection_limit_that_reasoning_exhausts(tmp_path, server):
    server.answer = answer_after_reasoning
    with pytest.raises(MageError, match=r"player s: its reasoning used up reflection\.max_tokens = 256"):
        await run_tournament(build_config(server, reflection={"max_tokens": 256}), tmp_path)
    assert len(server.requests) == 2


async def test_a_run_that_was_stored_with_the_earlier_default_resumes_with_it(tmp_path, server):
    await run_tournament(build_config(server, reflection={"max_tokens": 256}), tmp_path)
    server.requests.clear()
    run = await run_tournament(build_config(server, matches=2), tmp_path)
    assert run.config.players["s"].reflection.max_tokens == 256
    assert [body["max_tokens"] for body in server.requests].count(256) == 3  # the preflight and two notes
    with pytest.raises(MageError, match=r"reflection\.max_tokens was 256, and is now 4000"):
        await run_tournament(build_config(server, 2, reflection={"max_tokens": 4000}), tmp_path)
