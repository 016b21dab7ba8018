"""python -m benchmarks.rating: rating and reporting a large log, beside `json.loads` of its lines."""

import json
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time

import anyio
import typer

from arena import Config, Run, rate, run_tournament, write_report
from mage_sdk import FunctionModel, Request

BOTS = ("nash", "random", "aggressive", "conservative")
REASONING = "They have bet with weak cards before, so my card may well be ahead of theirs. " * 3


def main(matches: int = 100_000, rounds: int = 3, keep: Path | None = None) -> None:
    """Five players at Kuhn poker: all bots, whose short lines are the harder case, and then one an agent."""
    for fifth in ({"bot": "intermediate"}, {"model": "given"}):
        with TemporaryDirectory() as scratch:
            run = _play(fifth, matches, Path(keep or scratch, *fifth))
            log = run.folder / "matches.jsonl"
            print(f"{rate(run).matches:,} matches, {log.stat().st_size / 1e6:.0f} MB, the fifth is {fifth}")
            times = [
                (_cpu_seconds(partial(_load, log)), _cpu_seconds(partial(rate, run))) for _ in range(rounds)
            ]
            loading, rating = map(median, zip(*times, strict=True))
            print(f"  json.loads {loading:.2f} s, rate {rating:.2f} s: {rating / loading:.2f} times")
            tracemalloc.start()
            rate(run)
            print(f"  at most {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB allocated while rating")
            tracemalloc.stop()
            seconds = _cpu_seconds(partial(write_report, run))
            print(f"  report {(run.folder / 'report.html').stat().st_size / 1e6:.1f} MB, in {seconds:.1f} s")


def _play(fifth: dict[str, str], matches: int, folder: Path) -> Run:
    def answer(request: Request) -> str:
        rng = Random(request.seed)
        return f"{REASONING}{rng.random()} <action>{rng.choice(['pass', 'bet'])}</action>"

    players = {bot: {"bot": bot} for bot in BOTS} | {"fifth": fifth}
    config = Config.model_validate({"game": "kuhn", "matches": matches // 20, "players": players})
    models = {"fifth": FunctionModel(answer)} if "model" in fifth else {}
    return anyio.run(partial(run_tournament, config, folder, models=models))


def _load(log: Path) -> None:
    with log.open("rb") as lines:
        for line in lines:
            json.loads(line)


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = process_time()
    work()
    return process_time() - started


if __name__ == "__main__":
    typer.run(main)
