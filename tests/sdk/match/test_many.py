import re
import subprocess
import sys
import threading
from itertools import count

import anyio
import pytest

from mage_sdk import Agent, Bot, FunctionModel, MageError, MetaEpisode, run_many
from tests.support.commands import ROOT


async def collect(plans, concurrency):
    async with run_many(plans, concurrency=concurrency) as transcripts:
        return sorted(
            [transcript async for transcript in transcripts], key=lambda transcript: transcript.seed
        )


def test_results_depend_on_neither_concurrency_nor_the_event_loop():
    plans = [MetaEpisode("kuhn", ["nash", "random"], seed=seed) for seed in range(70)]
    plans += [
        MetaEpisode("tictactoe", ["mcts(simulations=9)", "perfect"], seed=-seed) for seed in range(1, 6)
    ]
    results = [anyio.run(collect, plans, n, backend=loop) for n in (1, 64) for loop in ("asyncio", "trio")]
    assert len(results[0]) == 75
    assert all(result == results[0] for result in results)


@pytest.mark.anyio
async def test_exactly_so_many_matches_are_in_play_at_once():
    async def answer(request):
        nonlocal asking, most
        asking += 1
        most = max(most, asking)
        await anyio.sleep(0.05)
        asking -= 1
        return "pass"

    asking = most = 0
    agent = Agent(FunctionModel(answer))
    transcripts = await collect((MetaEpisode("kuhn", [agent, "nash"], episodes=1) for _ in range(30)), 7)
    assert [transcript.error for transcript in transcripts] == [None] * 30
    assert most == 7


@pytest.mark.anyio
@pytest.mark.parametrize("leave_by", ["break", "cancel", "raise"])
async def test_leaving_early_takes_few_plans_and_leaves_no_task_or_thread(leave_by):
    tasks, threads, seeds = len(anyio.get_running_tasks()), set(threading.enumerate()), count()
    plans = (MetaEpisode("tictactoe", ["mcts", "mcts"], seed=seed) for seed in seeds)
    with anyio.CancelScope() as scope:
        try:
            async with run_many(plans, concurrency=8) as transcripts:
                async for _ in transcripts:
                    if leave_by == "break":
                        break
                    if leave_by == "raise":
                        raise KeyError
                    scope.cancel()
        except KeyError:
            assert leave_by == "raise"
    assert next(seeds) <= 3 * 8
    assert len(anyio.get_running_tasks()) == tasks
    assert set(threading.enumerate()) <= threads


@pytest.mark.anyio
async def test_a_match_that_fails_does_not_end_the_others():
    broken = Bot(lambda observation, rng: 1 / 0)
    plans = [MetaEpisode("kuhn", [broken if seed == 2 else "nash", "nash"], seed=seed) for seed in range(5)]
    transcripts = await collect(plans, 5)
    assert [len(transcript.episodes) for transcript in transcripts] == [3, 3, 0, 3, 3]
    assert [t.error and t.error.kind for t in transcripts] == [None, None, "ZeroDivisionError", None, None]
    assert "test_many.py, line" in transcripts[2].error.message


@pytest.mark.anyio
async def test_no_plans_and_a_bad_plan():
    assert await collect([], 4) == []
    with pytest.raises(MageError, match="unknown game"):
        await collect((MetaEpisode(game, ["nash", "nash"]) for game in ("kuhn", "chess")), 4)


def test_importing_loads_nothing_heavy_and_prints_nothing():
    heavy = ["torch", "transformers", "peft", "openai", "pyspiel"]
    code = f"import sys, mage_sdk, arena, trainer.credit; print([m for m in {heavy} if m in sys.modules])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.mark.parametrize(("package", "above"), [("mage_sdk", "arena|trainer"), ("arena", "trainer")])
def test_imports_go_one_way(package, above):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    assert [
        f for f in files if re.search(rf"^\s*(from|import) ({above})\b", f.read_text("utf-8"), re.M)
    ] == []
