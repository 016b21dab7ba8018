"""What an application feels: the memory of many matches in flight, and the delay of its event loop."""

import resource
import sys
from time import perf_counter

import anyio
import numpy as np

from benchmarks.timing import Timing
from mage_sdk import Agent, FunctionModel, LocalModel, MetaEpisode, Reflection, Request, run_many

TICK_SECONDS = 0.005


def in_flight(matches: int = 10_000, backend: str = "asyncio") -> Timing:
    """Three hands of Kuhn poker. Each match is held in its last hand until all are there."""
    return anyio.run(_in_flight, matches, backend=backend)


def loop_delay(
    matches: int = 256, backend: str = "asyncio", text: bool = False, seconds: float = 30
) -> Timing:
    """How late a 5 ms timer fires while `matches` are in play on a local model. The work is its tokens."""
    return anyio.run(_loop_delay, matches, text, seconds, backend=backend)


async def _in_flight(matches: int) -> Timing:
    all_there, held = anyio.Event(), 0

    async def answer(request: Request) -> str:
        nonlocal held
        scores = sum("Score" in message.content for message in request.messages)
        if scores == 2 and not all_there.is_set():
            held += 1
            if held == matches:
                all_there.set()
            await all_there.wait()
        return f"Seed {request.seed} says so. <remark>Bet more.</remark> <action>bet</action>"

    agent, started = Agent(FunctionModel(answer), memory="both"), perf_counter()
    plans = (MetaEpisode("kuhn", [agent, "random"], seed=seed) for seed in range(matches))
    async with run_many(plans, concurrency=matches) as transcripts:
        finished = sum([not transcript.error async for transcript in transcripts])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    notes = {"thousands in flight": held / 1000, "peak MB of the process": peak / 1e6}
    return Timing(finished, perf_counter() - started, notes)


async def _loop_delay(matches: int, text: bool, seconds: float) -> Timing:
    from benchmarks.workloads import DTYPE, MODEL  # it loads torch, which `in_flight` must not weigh

    delays: list[float] = []

    async def tick() -> None:
        while True:
            due = perf_counter() + TICK_SECONDS
            await anyio.sleep(TICK_SECONDS)
            # A stall delays every timer that would have been due in it, and counts as often.
            late = max(perf_counter() - due, 1e-9)
            delays.extend(1000 * np.arange(late, 0, -TICK_SECONDS))

    async with LocalModel(MODEL, dtype=DTYPE, cache_mb=1024) as model:
        agent = Agent(model, memory="history")
        if text:
            agent = Agent(model, decide="generate", max_tokens=24, reflection=Reflection(max_tokens=24))
        plans = (MetaEpisode("kuhn", [agent, "random"], seed=seed) for seed in range(10**9))
        with anyio.move_on_after(seconds):
            async with (
                anyio.create_task_group() as tasks,
                run_many(plans, concurrency=matches) as transcripts,
            ):
                tasks.start_soon(tick)
                async for transcript in transcripts:
                    assert not transcript.error, transcript.error
        median, p99 = np.percentile(delays, [50, 99])
        notes = {"ticks": len(delays), "median ms": median, "p99 ms": p99, "longest ms": max(delays)}
        return Timing(model.tokens_computed, seconds, notes)
