"""Code that never returns, and matches that are cancelled while their game is at work."""

import asyncio
import signal
import threading

import anyio
import pytest

from mage_sdk import Agent, Blocking, Bot, FunctionModel, MageError, MetaEpisode, run_many
from mage_sdk.support import calls
from tests.support import faults, toys

LIMIT = 0.1
LATE = r"did not return within the time_limit of 0\.1 seconds"


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(calls, "GRACE_SECONDS", 0.2)


@pytest.fixture(params=["sleeps", "waits", "spins"])
def hang(request, short_grace):
    """A call that does not return. One that is left behind on a thread ends with the test."""
    over = threading.Event()
    yield {"sleeps": faults.sleep, "waits": over.wait, "spins": faults.spin}[request.param]
    over.set()


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("mage-")}


@pytest.mark.anyio
@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("who", ["the game", "the bot stuck"])
async def test_code_that_never_returns_makes_its_match_an_error_and_the_others_go_on(who, blocks, hang):
    def stuck(observation, rng):
        return toys.peek(observation, rng) if who == "the game" else hang()

    class Stuck(toys.Guess):
        class State(toys.Guess.State):
            def step(self, moves):
                hang()

    Stuck.blocks = stuck.blocks = blocks
    plans = [
        MetaEpisode(Stuck(), [Bot(stuck)], time_limit=LIMIT, match="stuck"),
        MetaEpisode("kuhn", ["nash", "nash"], time_limit=60, match="sound"),
    ]
    async with run_many(plans) as transcripts:
        errors = {transcript.match: transcript.error async for transcript in transcripts}
    assert errors["sound"] is None
    assert errors["stuck"].message.startswith(f"{who} did not return within the time_limit of 0.1 seconds")


@pytest.mark.parametrize("method", ["rules", "start", "to_act", "observe", "succeeded", "metrics", "close"])
def test_every_call_to_a_game_has_the_limit(method):
    class Stuck(toys.Guess):
        class State(toys.Guess.State):
            pass

    def spin(*_):
        faults.spin()

    owner = Stuck if hasattr(Stuck, method) else Stuck.State
    setattr(owner, method, property(spin, lambda *_: None) if method == "to_act" else spin)
    with pytest.raises(MageError, match=rf"the game {LATE} \(.*faults.py, line \d+\)"):
        anyio.run(MetaEpisode(Stuck(), [Agent(toys.scripted("<action>1</action>"))], time_limit=LIMIT).run)


@pytest.mark.parametrize("method", ["__init__", "start_match", "observe_end", "end_episode"])
def test_every_call_to_a_bot_has_the_limit(method):
    stuck = type("Stuck", (), {"act": staticmethod(toys.peek), method: lambda *_: faults.spin()})
    with pytest.raises(MageError, match=f"the bot Stuck {LATE}"):
        anyio.run(MetaEpisode(toys.Guess(), [Bot(stuck)], time_limit=LIMIT).run)


@pytest.mark.anyio
@pytest.mark.parametrize("how", ["awaits", "spins"])
async def test_an_async_bot_has_the_limit(how):
    async def stuck(observation, rng):
        await anyio.sleep(3600 if how == "awaits" else 0)
        faults.spin()

    with pytest.raises(MageError, match=f"the bot stuck {LATE}"):
        await MetaEpisode(toys.Guess(), [Bot(stuck)], time_limit=LIMIT).run()


def test_code_that_spins_is_stopped_off_the_main_thread_too():
    plan = MetaEpisode(toys.Guess(), [Bot(lambda observation, rng: faults.spin())], time_limit=LIMIT)
    with Blocking() as blocking, pytest.raises(MageError, match=LATE):
        blocking.call(plan.run)


@pytest.mark.slow
def test_the_limit_is_for_one_call_and_not_for_a_match_or_a_model():
    def model(request):
        threading.Event().wait(0.7)
        return "<action>heads</action>"

    def slow(observation, rng):
        threading.Event().wait(0.1)
        return "heads"

    assert anyio.run(MetaEpisode(toys.Pennies(), [Bot(slow)] * 2, episodes=4, time_limit=0.5).run).rewards
    players = [Agent(FunctionModel(model)), Bot(toys.heads)]
    assert anyio.run(MetaEpisode(toys.Pennies(), players, episodes=1, time_limit=0.5).run).rewards


def test_the_process_is_left_alone_without_a_limit_and_as_it_was_after_one():
    def look(observation, rng):
        seen.append((signal.getsignal(signal.SIGURG), len(our_threads() - before)))
        return "heads"

    def play(limit):
        anyio.run(MetaEpisode(toys.Pennies(), [Bot(look), Bot(toys.heads)], episodes=1, time_limit=limit).run)

    seen, before = [], our_threads()
    play(None), play(60)
    assert seen[0] == (signal.SIG_DFL, 0) and callable(seen[1][0])
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL and our_threads() <= before
    signal.signal(signal.SIGURG, print)
    try:
        play(60)
        assert seen[2][0] is signal.getsignal(signal.SIGURG) is print
    finally:
        signal.signal(signal.SIGURG, signal.SIG_DFL)


@pytest.mark.parametrize("limit", [0, -1, float("nan"), "5", True])
def test_a_limit_is_a_number_of_seconds(limit):
    with pytest.raises(MageError, match="time_limit must be a number of seconds"):
        MetaEpisode("kuhn", ["nash", "nash"], time_limit=limit)


class Held(toys.Toy):
    """Blocks in `start` or in `step` until it is let go, and notes what happens in what order."""

    seats = 1
    blocks = True

    def __init__(self, where):
        self.where, self.history = where, []
        self.reached, self.let_go, self.closed = (threading.Event() for _ in range(3))

    def hold(self, where):
        if where == self.where:
            self.reached.set()
            self.history.append("returned" if self.let_go.wait(20) else "held the loop")

    def start(self, rng):
        game = self

        class State(toys.Guess.State):
            def step(self, moves):
                game.hold("step")
                return super().step(moves)

            def close(self):
                game.history.append("closed")
                game.closed.set()

        self.hold("start")
        return State(rng)


async def cancel_with_wait_for(game):
    match = asyncio.ensure_future(MetaEpisode(game, [Bot(toys.peek)]).run())
    await asyncio.to_thread(game.reached.wait)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(match, 0.01)


@pytest.mark.parametrize("where", ["start", "step"])
def test_wait_for_leaves_the_loop_running_and_the_state_closed(where):
    async def main():
        cancelling = asyncio.ensure_future(cancel_with_wait_for(game))
        await asyncio.to_thread(game.reached.wait)
        await asyncio.sleep(0.1)
        game.let_go.set()  # which only a running loop gets to
        await cancelling

    game = Held(where)
    asyncio.run(main())
    assert game.history == ["returned", "closed"]


@pytest.mark.parametrize("where", ["start", "step"])
def test_a_cancelled_match_leaves_a_long_call_behind_and_closes_its_state_after_it(where, short_grace):
    asyncio.run(cancel_with_wait_for(game := Held(where)))
    assert game.history == []
    game.let_go.set()
    assert game.closed.wait(20) and game.history == ["returned", "closed"]


@pytest.mark.anyio
async def test_a_bot_that_exits_breaks_off_its_match_and_not_the_program(monkeypatch):
    def quitter(observation, rng):
        raise SystemExit(0)

    monkeypatch.setattr(signal, "getsignal", lambda number: signal.SIG_DFL)  # Ray leaves a handler behind
    with pytest.raises(MageError, match=r"the bot quitter called sys\.exit\(0\)"):
        await MetaEpisode("kuhn", [Bot(quitter), "nash"]).run()
