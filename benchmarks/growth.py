"""How costs grow with the input. The model answers at once, so all of the time is ours.

`python -m benchmarks.growth` prints each cost at an input and at ten times that input.
"""

import gc
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

from arena import Config, Recorder, Run, run_tournament, write_report
from arena.config.player import OpponentConfig, PlayerConfig
from arena.reports.replays import Replays
from benchmarks.timing import Timing, measure
from mage_sdk import Agent, FunctionModel, MetaEpisode
from mage_sdk.agents.graph import Graph, Task
from trainer.methods.graph_edits import GraphBuilder, proven

TURNS_IN_ALL = 10_000
AGENT = Agent(FunctionModel(lambda request: "rock", chooses=True), memory="history")
CASES = {
    "A streamed reply, by chunks": ("streaming:measure_plain(chunk_count={})", 1000),
    "The report of 100 conversations, by turns": ("growth:measure_report(turn_count={})", 20),
    "Run.rows(), by episodes": ("growth:measure_rows(episode_count={})", 300),
    "Graph memory, by tasks": ("growth:measure_graph(task_count={})", 300),
}
MAX_RATIO = 15
ROUND_COUNT = 3


async def match(turns: int, in_all: int = TURNS_IN_ALL) -> Timing:
    started = perf_counter()
    for seed in range(in_all // turns):
        await MetaEpisode(f"rps(rounds={turns})", [AGENT, "random"], episodes=1, seed=seed).run()
    return Timing(in_all, perf_counter() - started)


async def recorded(turns: int, in_all: int = TURNS_IN_ALL) -> Timing:
    with TemporaryDirectory() as folder:
        recorder = Recorder(folder, AGENT, reward_range=(0, 1))
        started = perf_counter()
        for _ in range(in_all // turns):
            player = AGENT.player("Play rock-paper-scissors.", record=True)
            for _ in range(turns):
                await player.act("They play rock.", ["rock", "paper", "scissors"])
            await player.end_episode(1)
            recorder.add(player.last_episode)
        return Timing(in_all, perf_counter() - started)


async def measure_report(turn_count: int, match_count: int = 100) -> Timing:
    with TemporaryDirectory() as directory:
        run = await _play_rps(directory, turn_count, episodes=1, matches=match_count)
        replay_count = Replays.of_run(run).kept
        write_report(run)  # imports the template engine
        started = _start_timer()
        write_report(run)
        return Timing(turn_count, process_time() - started, {"matches replayed": replay_count})


async def measure_rows(episode_count: int) -> Timing:
    with TemporaryDirectory() as directory:
        run = await _play_rps(directory, 3, episodes=episode_count, matches=1)
        started = _start_timer()
        run.rows()
        return Timing(episode_count, process_time() - started)


def measure_graph(task_count: int) -> Timing:
    """Add tasks as a build update does, then query the nearest tasks for each and link their strategies."""
    rng, words = Random(0), [f"word{index}" for index in range(500)]
    tasks = [
        Task("", "Your task is to find " + " ".join(rng.choices(words, k=12))) for _ in range(task_count)
    ]
    proven(Graph(), tasks[0])  # imports the index
    started, builder = _start_timer(), GraphBuilder(Graph())
    for index, task in enumerate(tasks):
        if builder.has_capacity(task):
            builder.add_path(task, f"path {index}", True, [f"Strategy {index}."])
    graph = builder.build()
    for index, task in enumerate(tasks):
        builder.add_path(task, f"path {index}", True, proven(graph, task))
    builder.build()
    return Timing(task_count, process_time() - started)


def _start_timer() -> float:
    gc.collect()  # or the setup's garbage is collected in the timed section
    return process_time()


async def _play_rps(directory: str, round_count: int, *, episodes: int, matches: int) -> Run:
    config = Config(
        game=f"rps(rounds={round_count})",
        episodes=episodes,
        matches=matches,
        seat=1,
        players={"agent": PlayerConfig(model="function", memory="history")},
        opponents={"random": OpponentConfig(bot="random")},
    )
    return await run_tournament(config, directory, models={"agent": AGENT.model})


def main() -> None:
    for title, (spec, size) in CASES.items():
        sizes = (size, 10 * size)
        rounds = [[count / measure(spec.format(count)).speed for count in sizes] for _ in range(ROUND_COUNT)]
        small, large = map(median, zip(*rounds, strict=True))
        times = f"{small:.3f} s for {size:,} and {large:.3f} s for {10 * size:,}"
        print(f"{title}: {times}, a ratio of {large / small:.1f} (limit {MAX_RATIO})", flush=True)


if __name__ == "__main__":
    main()
