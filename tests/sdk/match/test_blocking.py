import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from mage_sdk import Agent, Blocking, FunctionModel, LocalModel, MageError, MageWarning, Memory, MetaEpisode
from tests.support.toys import scripted


@pytest.fixture
def blocking():
    with Blocking() as running:
        yield running


def silent(when_asked=lambda: None):
    async def never(request):
        when_asked()
        await anyio.sleep_forever()

    return Agent(FunctionModel(never))


@pytest.mark.anyio
async def test_it_works_inside_a_running_loop(blocking):
    player = blocking.player(Agent(scripted("10", "20", "firm"), decide="reply"), "RULES", record=True)
    assert [player.act("Well?").action, player.reject("too low").action] == ["10", "20"]
    player.observe("A tip.", 1)
    player.end_episode(2)
    assert (player.memory.reflections, player.last_episode.reward) == (("firm",), 3)


def test_the_calls_of_many_threads_share_batches(tiny, blocking):
    def count_steps(engine):
        step = engine.runner.step
        engine.runner.step = lambda: steps.append(1) or step()

    def hold_until_all_have_come(engine):
        holding.set()
        while engine._inbox.qsize() < 16:
            threading.Event().wait(0.005)

    def ask(seed):
        player = blocking.player(agent, seed=seed)
        player.act(f"Offer {seed}.")
        return player.memory

    model, steps, holding = blocking.open(LocalModel(tiny, dtype="float32")), [], threading.Event()
    agent = Agent(model, decide="reply", max_tokens=8, retries=0)
    blocking.call(model._run, count_steps)
    with ThreadPoolExecutor(17) as pool:
        pool.submit(blocking.call, model._run, hold_until_all_have_come)
        holding.wait()
        together = list(pool.map(ask, range(16)))
    assert len(steps) <= 10
    assert together == [ask(seed) for seed in range(16)] and len(steps) > 100
    blocking.close()
    with pytest.raises(MageError, match="not open"):
        _ = model.policy


def test_matches_are_those_of_the_async_interface(blocking):
    def broken():
        yield plans[0]
        raise KeyError("no more plans")

    plans = [MetaEpisode("kuhn", [Agent(scripted("bet")), "random"], seed=seed) for seed in range(20)]
    with blocking.run_many(plans, concurrency=4) as transcripts:
        assert sorted(transcripts, key=lambda t: t.seed) == [anyio.run(plan.run) for plan in plans]
    with blocking.run_many([plans[0], MetaEpisode("kuhn", [silent(), "random"])]) as transcripts:
        assert next(transcripts) == blocking.call(plans[0].run)
    with pytest.raises(KeyError, match="no more plans"), blocking.run_many(broken()) as transcripts:
        list(transcripts)


def test_a_timeout_or_ctrl_c_leaves_the_player_free_and_as_it_was(blocking):
    player = blocking.player(silent())
    with pytest.raises(TimeoutError):
        player.act("One.", timeout=0.01)
    player.observe("Still here.")
    assert player.memory == Memory(news=["Still here."])

    interrupt = threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    player = blocking.player(silent(interrupt.start))
    with pytest.raises(KeyboardInterrupt):
        player.act("One.")
    player.observe("Still here.")
    assert player.memory == Memory(news=["Still here."])


def test_two_threads_on_one_player_are_refused_and_closing_frees_the_first(blocking):
    asked = threading.Event()
    player = blocking.player(silent(asked.set))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(player.act, "One.")
        asked.wait()
        try:
            for second in (player.act, player.observe):
                with pytest.raises(MageError, match="one call at a time"):
                    second("Two.")
        finally:
            blocking.close()
    for late in (first.result, player.end_episode):
        with pytest.raises(MageError, match="has been closed"):
            late()


def test_a_call_that_would_wait_for_ever_is_refused(blocking, monkeypatch):
    player = blocking.player(Agent(scripted("[a]")), on_event=lambda event: player.observe("From a hook."))
    with pytest.warns(MageWarning, match="cannot wait for the Blocking that runs it"):
        player.act("One.")
    with monkeypatch.context() as forked, pytest.raises(MageError, match="does not survive a fork"):
        forked.setattr("os.getpid", lambda: -1)
        player.act("Two.")


@pytest.mark.slow
def test_a_script_that_never_closes_it_ends(tiny):
    script = f"""
from mage_sdk import Agent, Blocking, LocalModel
blocking = Blocking()
agent = Agent(blocking.open(LocalModel({str(tiny)!r})))
print(blocking.player(agent).act("Well?", ["pass"]).action)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "pass\n") and "Traceback" not in ended.stderr


def test_mistakes_name_their_cause(blocking):
    agent = Agent(scripted("pass"))
    player = blocking.player(agent)
    for wrong, message in [
        (lambda: blocking.call(MetaEpisode("kuhn", ["random", "random"]).run()), "write plan.run, not"),
        (lambda: blocking.open(agent), "open takes a model"),
        (lambda: blocking.player(agent.model), "takes an Agent"),
        (lambda: blocking.player(agent, ["RULES"]), "the rules must be a text"),
        (lambda: player.act("Well?", timeout="5"), "number of seconds"),
        (lambda: player.act("Well?", iter(["pass"])), "actions must be a list"),
        (lambda: player.act("Well?", ["\ud800"]), "actions must be a list"),
        (lambda: player.end_episode(10**400), "finite number"),
    ]:
        with pytest.raises(MageError, match=message):
            wrong()
    assert player.memory == Memory()


def test_rules_that_are_not_valid_unicode_leave_a_memory_that_can_be_saved(blocking):
    player = blocking.player(Agent(scripted("pass")), "RULES \ud800", record=True)
    player.act("Well?", ["pass"])
    assert "RULES ?" in player.memory.model_dump_json()
