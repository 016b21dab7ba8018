"""python -m benchmarks [NAME]... runs comparisons; a contestant's spec in place of a name times it alone."""

import shutil
from statistics import median
from typing import Annotated

import typer

from benchmarks.timing import Timing, measure
from mage_sdk.support.errors import unknown

FIRST_RELEASE = "5f8e8c7"

# The first contestant is compared with each of the others, in work per second. Padded rows share nothing,
# so their cost is linear, and an eighth of the work gives their rate in an eighth of the time.
QUICK = {
    "text": ["ours:free_text(matches=32, episodes=1)", "peer_llama_server:free_text(matches=32, episodes=1)"],
    "alone": ["ours:free_text(matches=1)", "peer_llama_server:free_text(matches=1)"],
    "choose": ["ours:kuhn(matches=200)", "peer_transformers:kuhn(matches=16)"],
    "architectures": ["architectures:beside_generate()"],
    "bots": ["bots:ours(matches=10000)", "bots:textarena_loop(matches=10000)"],
}
LONG = QUICK | {
    "choose": ["ours:kuhn(matches=1000)", "peer_transformers:kuhn(matches=125)"],
    "text": ["ours:free_text(matches=64)", "peer_llama_server:free_text(matches=64)"],
    "text-transformers": [
        "ours:free_text(matches=64)",
        "peer_transformers:generate(matches=64)",
        "peer_transformers:generate_batch(matches=64)",
    ],
    "update": ["ours:update(matches=256)", "peer_training:padded_update(matches=256, every=8)"],
    "loop": ["ours:play_and_train(matches=128)", "peer_training:trl(matches=128)"],
    "served": ["served:arena(calls=5000)", "served:bare(calls=5000)", "served:bare(calls=5000, raw=True)"],
    "adapter": ["ours:kuhn(matches=1000, adapter=True)", "ours:kuhn(matches=1000)"],
    "long-match": ["growth:match(turns=1000)", "growth:match(turns=100)"],
    "long-recording": ["growth:recorded(turns=1000)", "growth:recorded(turns=100)"],
    **{
        f"stream-{name}": [
            f"streaming:measure_{name}(chunk_count=10000)",
            f"streaming:measure_{name}(chunk_count=1000)",
        ]
        for name in ("plain", "thinking", "typed_string", "typed_list")
    },
    "small-model": [
        "small_model:play_and_train(matches=64)",
        f"small_model:play_and_train(matches=64, commit={FIRST_RELEASE!r})",
    ],
    "small-model-lines": [
        "small_model:play_and_train(matches=64, lines=True)",
        f"small_model:play_and_train(matches=64, lines=True, commit={FIRST_RELEASE!r})",
    ],
    "scale": ["ours:kuhn(matches=1000, cache_mb=256)", "ours:kuhn(matches=100, cache_mb=256)"],
}


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    long: Annotated[bool, typer.Option("--long", help="Run every comparison, at full size.")] = False,
) -> None:
    comparisons = LONG if long else LONG | QUICK
    for name in names or (LONG if long else QUICK):
        if ":" in name:
            _timed(name)
        elif name in comparisons:
            print(f"\n{name}")
            _compare(comparisons[name], rounds)
        else:
            raise typer.BadParameter(unknown("comparison", name, comparisons))


def _compare(contestants: list[str], rounds: int) -> None:
    """The contestants take turns, and a ratio is taken within each round, since a machine's speed drifts."""
    ours, *peers = contestants
    if not shutil.which("llama-server") and any("llama_server" in peer for peer in peers):
        raise typer.BadParameter("llama-server is not on PATH; `make bench` compiles one")
    speeds = [{each: _timed(each).speed for each in contestants} for _ in range(rounds if peers else 1)]
    for peer in peers:
        ratios = sorted(speed[ours] / speed[peer] for speed in speeds)
        spread = f"from {ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"  => {median(ratios):.2f} times the speed of {peer}, {spread}", flush=True)


def _timed(contestant: str) -> Timing:
    timing = measure(contestant)
    notes = "".join(f", {key} {value:.4g}" for key, value in timing.notes.items())
    print(f"  {contestant}: {timing.seconds:.1f} s, {timing.speed:.4g} a second{notes}", flush=True)
    return timing


if __name__ == "__main__":
    typer.run(main)
