"""python -m benchmarks.environments sokoban, webshop or alfworld measures that environment."""

import json
import os
from itertools import accumulate
from pathlib import Path
from random import Random
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import anyio
import typer

from benchmarks.timing import Timing, measure
from mage_sdk import Agent, LocalModel, MetaEpisode, load_game, run_many
from mage_sdk.games.alfworld.game import AlfWorld
from mage_sdk.games.webshop.game import WebShop
from mage_sdk.games.webshop.goals import tagger


def sokoban_levels(levels: int = 2000) -> Timing:
    game, seconds = load_game("sokoban"), []
    for seed in range(levels):
        start = perf_counter()
        game.start(Random(seed)).observe(0)
        seconds.append(perf_counter() - start)
    return Timing(levels, sum(seconds), {"slowest ms": 1000 * max(seconds)})


async def sokoban_calls(at_once: int, matches: int = 16) -> Timing:
    """The cheapest calls that an agent makes: choices, with the rules in the cache."""
    async with LocalModel("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        agent = Agent(model, memory="none")
        plans = [MetaEpisode("sokoban", [agent], episodes=1, seed=seed) for seed in range(matches + 1)]
        await plans.pop().run()
        start = perf_counter()
        async with run_many(plans, concurrency=at_once) as transcripts:
            calls = sum([len(transcript.calls) async for transcript in transcripts])
        return Timing(calls, perf_counter() - start)


def write_shop(folder: Path, products: int) -> None:
    """Products of about 150 words, drawn by Zipf's law from 200,000. Half have an instruction."""
    rng = Random(0)
    vocabulary = ["".join(rng.choices(ascii_lowercase, k=rng.randint(3, 9))) for _ in range(200_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))

    def words(count: int) -> str:
        return " ".join(rng.choices(vocabulary, cum_weights=weights, k=count))

    items, notes = [], {}
    for number in range(products):
        asin, attributes = f"B{number:09}", [words(2), words(2)]
        items.append(
            {
                "asin": asin,
                "name": words(15),
                "full_description": words(70),
                "small_description": [words(15) for _ in range(4)],
                "pricing": f"${rng.uniform(1, 200):.2f}",
                "customization_options": {name: [{"value": words(1)} for _ in range(3)] for name in "ab"},
                "query": words(2),
                "product_category": " \u203a ".join(words(4).split()),
            }
        )
        wish = {"instruction": words(10), "instruction_attributes": attributes} if number % 2 else {}
        notes[asin] = {"attributes": attributes, **wish}
    (folder / "items_shuffle.json").write_text(json.dumps(items))
    (folder / "items_ins_v2.json").write_text(json.dumps(notes))


def webshop_start(folder: str) -> Timing:
    """Its processor time and peak memory, beyond those of the libraries."""
    import bm25s  # noqa: F401

    os.environ |= {"WEBSHOP_DATA": folder, "XDG_CACHE_HOME": folder}
    tagger()
    before, start = _peak_megabytes(), process_time()
    shop = WebShop()
    seconds, start = process_time() - start, process_time()
    for goal in range(100):
        shop.index.search(shop.index.goal(goal * 9).text)
    return Timing(1, seconds, {"MB": _peak_megabytes() - before, "search ms": 10 * (process_time() - start)})


def _peak_megabytes() -> float:
    """From Linux's own count. That of `getrusage` starts at the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def sokoban() -> None:
    for contestant in ("sokoban_levels", "sokoban_calls(at_once=1)", "sokoban_calls(at_once=16)"):
        timing = measure(f"environments:{contestant}")
        print(f"{contestant}: {1000 / timing.speed:.2f} ms each{_notes(timing)}", flush=True)


def webshop() -> None:
    for products in (10_000, 30_000, 100_000):
        with TemporaryDirectory() as folder:
            write_shop(Path(folder), products)
            for which in ("first", "later"):
                timing = measure(f"environments:webshop_start(folder={folder!r})")
                print(
                    f"{products:,} products, {which} start: {timing.seconds:.3f} s{_notes(timing)}",
                    flush=True,
                )


def alfworld() -> None:
    """The planner plays each evaluation task under ALFWORLD_DATA, with as many turns as it needs."""
    for split in ("seen", "unseen"):
        for task, file in enumerate(AlfWorld(split).tasks):
            plan, start = MetaEpisode(AlfWorld(split, 50, task), ["planner"], episodes=1), perf_counter()
            (episode,) = anyio.run(plan.run).episodes
            result = f"reward {episode.rewards[0]:g} in {len(episode.steps)} turns"
            print(f"{split} {Path(file).parts[-3]}: {result}, {perf_counter() - start:.1f} s", flush=True)


def _notes(timing: Timing) -> str:
    return "".join(f", {key} {value:.1f}" for key, value in timing.notes.items())


if __name__ == "__main__":
    app = typer.Typer()
    for command in (sokoban, webshop, alfworld):
        app.command()(command)
    app()
