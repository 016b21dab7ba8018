"""A cancellation that user code raises fails one call or one match. The caller's own still propagates."""

import asyncio

import anyio
import pytest

from arena import Config, Unfinished, run_tournament
from mage_sdk import (
    Agent,
    Blocking,
    Bot,
    ExternalAgent,
    FunctionModel,
    MageError,
    MageWarning,
    MetaEpisode,
    Reflective,
    run_many,
)
from tests.support.cancellation import await_cancelled_task, cancel_current_task, raise_cancellation
from tests.support.commands import ROOT
from tests.support.toys import Guess, scripted

CANCELLING_CODE = ROOT / "tests/support/cancellation.py"
MESSAGE = "raised CancelledError, but its caller was not cancelled"


class CancelledGame(Guess):
    class State(Guess.State):
        step = raise_cancellation


class CancelledBlockingGame(CancelledGame):
    blocks = True


class CancelledSeat:
    """A player object that holds its seat without an `ExternalAgent`."""

    act = reject = end_episode = await_cancelled_task

    def observe(self, text, reward=0.0):
        pass


def build_strategy_agent(**methods):
    return Agent(scripted("Action: 1"), strategy=type("Strategy", (Reflective,), methods)())


def build_plan(player, game=None):
    return MetaEpisode(game or Guess(), [player], episodes=2)


async def collect_transcripts(plans):
    async with run_many(plans, concurrency=4) as transcripts:
        return [transcript async for transcript in transcripts]


GUESSER = Bot(lambda observation, rng: "1")
FAILING_PLANS = {
    "async external": (lambda: build_plan(await_cancelled_task), "ModelError"),
    "threaded external": (lambda: build_plan(ExternalAgent(raise_cancellation)), "ModelError"),
    "external that cancels its task": (lambda: build_plan(cancel_current_task), "CallCancelled"),
    "model": (lambda: build_plan(Agent(FunctionModel(await_cancelled_task))), "ModelError"),
    "async bot": (lambda: build_plan(Bot(await_cancelled_task)), "CallCancelled"),
    "bot": (lambda: build_plan(Bot(raise_cancellation)), "CallCancelled"),
    "game": (lambda: build_plan(GUESSER, CancelledGame()), "CallCancelled"),
    "blocking game": (lambda: build_plan(GUESSER, CancelledBlockingGame()), "CallCancelled"),
    "player object": (lambda: build_plan(CancelledSeat()), "CallCancelled"),
    "strategy move": (lambda: build_plan(build_strategy_agent(move=await_cancelled_task)), "CallCancelled"),
    "strategy end_episode": (
        lambda: build_plan(build_strategy_agent(end_episode=await_cancelled_task)),
        "CallCancelled",
    ),
}


@pytest.mark.anyio
@pytest.mark.parametrize("source", FAILING_PLANS)
async def test_only_the_match_that_raised_the_cancellation_fails(source):
    build_failing_plan, error_kind = FAILING_PLANS[source]
    transcripts = await collect_transcripts(
        build_failing_plan() if index == 3 else build_plan(GUESSER) for index in range(20)
    )
    (error,) = [transcript.error for transcript in transcripts if transcript.error]
    assert len(transcripts) == 20
    assert error.kind == error_kind and MESSAGE in error.message


@pytest.mark.anyio
async def test_a_player_outside_a_match_raises_an_error_and_keeps_its_memory():
    player = build_strategy_agent(move=await_cancelled_task, end_episode=await_cancelled_task).player()
    memory = player.memory
    with pytest.raises(MageError, match=f"the strategy {MESSAGE}"):
        await player.act("Guess.")
    with pytest.raises(MageError, match=f"the strategy {MESSAGE}"):
        await player.end_episode()
    assert player.memory is memory


@pytest.mark.anyio
async def test_a_cancellation_from_a_hook_is_a_warning():
    with pytest.warns(MageWarning, match=MESSAGE):
        transcript = await MetaEpisode("kuhn", ["nash", "nash"], on_event=raise_cancellation).run()
    assert len(transcript.episodes) == 3


def test_a_cancellation_from_the_plan_iterator_is_an_error():
    with pytest.raises(MageError, match=MESSAGE):
        asyncio.run(collect_transcripts(map(raise_cancellation, range(3))))


@pytest.mark.parametrize("function", ["await_cancelled_task", "cancel_current_task"])
def test_a_tournament_plays_the_other_matches_and_names_the_cause(tmp_path, function):
    players = {"a": {"bot": "nash"}, "b": {"bot": "random"}, "c": {"bot": f"{CANCELLING_CODE}:{function}"}}
    with pytest.raises(Unfinished, match=f"^16 of 24 matches .*{MESSAGE}"):
        anyio.run(run_tournament, Config(game="kuhn", matches=4, players=players), tmp_path)


def test_a_blocking_call_reports_the_cancellation_and_stays_usable():
    with Blocking() as blocking:
        with pytest.raises(MageError, match=f"the function {MESSAGE}"):
            blocking.call(await_cancelled_task)
        assert blocking.call(build_plan(GUESSER).run).error is None


async def sleep_forever(*arguments):
    await anyio.sleep_forever()


@pytest.mark.parametrize("player", [sleep_forever, Bot(sleep_forever), Agent(FunctionModel(sleep_forever))])
@pytest.mark.parametrize("run_plan", [MetaEpisode.run, lambda plan: collect_transcripts([plan])])
def test_the_callers_asyncio_timeout_still_cancels_a_match(player, run_plan):
    async def main():
        async with asyncio.timeout(0.01):
            await run_plan(build_plan(player))

    with pytest.raises(TimeoutError):
        asyncio.run(main())


def test_a_strategy_can_put_an_asyncio_timeout_around_a_model_call():
    async def move(self, conversation, question):
        async with asyncio.timeout(0.01):
            return await conversation.ask(question)

    agent = Agent(FunctionModel(sleep_forever), strategy=type("Strategy", (Reflective,), {"move": move})())
    (transcript,) = asyncio.run(collect_transcripts([build_plan(agent)]))
    assert transcript.error.kind == "TimeoutError"
