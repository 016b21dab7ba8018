"""python -m experiments.roshambo plays RoShamBo bots against all 43, beside their published returns."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import sqrt
from statistics import fmean, variance
from tempfile import TemporaryDirectory
from typing import Annotated

import anyio
import typer
from scipy.stats import t

from arena import Config, run_tournament
from arena.terminal import make_app, run_app
from mage_sdk.games.rps.roshambo import MOST_THROWS, names
from mage_sdk.support.seeds import derive_seed
from mage_sdk.support.specs import one_of

PUBLISHED = {
    "greenberg": 288.15, "iocainebot": 255.00, "phasenbott": 232.25, "halbot": 212.43, "mod1bot": 203.16,
    "biopic": 196.36, "robertot": 177.77, "russrocker4": 172.33, "boom": 169.12, "predbot": 167.11,
    "shofar": 152.01, "granite": 149.25, "marble": 148.66, "actr_lag2_decay": 146.32, "sweetrock": 146.25,
    "piedra": 146.08, "sunNervebot": 138.05, "zq_move": 124.80, "antirotnbot": 121.39,
    "mixed_strategy": 114.13, "markovbails": 111.19, "markov5": 111.19, "multibot": 56.06,
    "inocencio": 17.62, "debruijn81": 10.25, "pibot": 4.52, "randbot": 0.23, "adddriftbot2": -41.85,
    "driftbot": -49.50, "foxtrotbot": -51.02, "flatbot3": -71.95, "textbot": -73.39, "addshiftbot3": -78.12,
    "switchalot": -82.88, "sunCrazybot": -83.61, "switchbot": -173.18, "peterbot": -174.24,
    "r226bot": -212.62, "freqbot2": -341.74, "copybot": -475.33, "rotatebot": -602.64, "rockbot": -610.12,
    "antiflatbot": -648.42,
}  # fmt: skip
"""Each bot's mean return against all 43, itself included, in 1,000 throws (Lanctot et al. 2023).

These are the row means of the paper's table, with 1,000 matches a pair, which is OpenSpiel's
`open_spiel/data/paper_data/pbe_rrps/bot_table_file.txt`.
"""

app = make_app("Play RoShamBo bots through the arena, and compare with their published returns.")


def returns_against_all(name: str, matches: int, seed: int) -> dict[str, list[float]]:
    """Return what a bot earns in each of its matches, by opponent."""
    returns = {}
    for opponent in names():
        # The game is zero-sum, so the matches of a pair are played once and serve both bots.
        earned = _returns_of_first(min(name, opponent), max(name, opponent), matches, seed)
        returns[opponent] = [total if name <= opponent else -total for total in earned]
    return returns


@cache
def _returns_of_first(first: str, second: str, matches: int, seed: int) -> tuple[float, ...]:
    """Play a tournament of two bots. One tournament of all 43 would log millions of throws at once."""
    config = Config.model_validate(
        {
            "game": f"rps(rounds={MOST_THROWS})",
            "episodes": 1,
            "matches": matches,
            "seats": "alternate",
            "seed": derive_seed(seed, first, second),
            "players": {
                "first": {"bot": f"roshambo(name={first!r})"},
                "second": {"bot": f"roshambo(name={second!r})"},
            },
        }
    )
    with TemporaryDirectory() as folder:
        run = anyio.run(run_tournament, config, folder)
        return tuple(match.rewards[0][match.players.index("first")] for match in run.transcripts())


def mean_and_margin(returns: Mapping[str, Sequence[float]]) -> tuple[float, float]:
    """Return the mean over the opponents, and half of its 95% interval. The opponents are not a sample."""
    mean = fmean(map(fmean, returns.values()))
    parts = [(variance(own) / len(own), len(own) - 1) for own in returns.values()]
    total = sum(part for part, _ in parts)
    if not total:
        return mean, 0.0
    freedom = total**2 / sum(part**2 / degrees for part, degrees in parts)  # Welch and Satterthwaite
    return mean, float(t.ppf(0.975, freedom)) * sqrt(total) / len(returns)


@app.command(help="Without a BOT it measures all 43, which takes about a minute for each of --matches.")
def main(
    bots: Annotated[list[str] | None, typer.Argument(metavar="[BOT]...")] = None,
    matches: Annotated[int, typer.Option(min=2, help="Against each of the 43.")] = 5,
    seed: int = 0,
) -> None:
    chosen = [one_of("bot", name, names()) for name in bots or PUBLISHED]
    print(f"{'Bot':16}{'Published':>10}{'Measured':>10}  95% interval")
    agreeing = 0
    for name in chosen:
        mean, margin = mean_and_margin(returns_against_all(name, matches, seed))
        agrees = abs(mean - PUBLISHED[name]) <= margin
        agreeing += agrees
        verdict = "agrees" if agrees else "differs"
        interval = f"[{mean - margin:.1f}, {mean + margin:.1f}]"
        print(f"{name:16}{PUBLISHED[name]:10.2f}{mean:10.1f}  {interval:18}{verdict}", flush=True)
    print(f"{agreeing} of {len(chosen)} agree. By chance alone, 1 in 20 would differ.")


if __name__ == "__main__":
    run_app(app)
