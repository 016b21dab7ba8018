"""python -m benchmarks.coverage: how often the 95% intervals of simulated tournaments hold the truth."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations, product
from tempfile import TemporaryDirectory
from typing import Any

import anyio
import numpy as np
import typer
from scipy.special import expit, ndtr

from arena import Config, run_tournament
from arena.rating.comparisons import outcomes
from arena.rating.fit import CENTRE, ELO_PER_LOGIT, Fit, Outcomes
from arena.rating.results import read_results

NAMES = list("abcde")
FIRST, SECOND = np.array(list(permutations(range(len(NAMES)), 2))).T
"""Each deal's matches: every pair from both seats."""


@dataclass(frozen=True)
class World:
    elo: Any
    """The truth, in the order of `NAMES`."""
    play: Callable[[np.random.Generator, int], Any]
    """The first seat's scores, by deal and match."""


def synthetic(spread: float, score: Callable[[Any, Any], Any]) -> World:
    """`score` turns a uniform draw into a score whose mean is the Bradley-Terry chance.

    A third of a draw's variance is the first seat's luck on the deal, and a third its fit to the players.
    """
    elo = 1000 + spread * np.linspace(-0.5, 0.5, len(NAMES))
    chance = 1 / (1 + 10 ** ((elo[SECOND] - elo[FIRST]) / 400))

    def play(rng: np.random.Generator, deals: int) -> Any:
        suits = rng.normal(size=(deals, len(NAMES))) / np.sqrt(2)
        luck = rng.normal(size=(deals, 1)) + suits[:, FIRST] - suits[:, SECOND]
        return score(ndtr((luck + rng.normal(size=luck.shape)) / np.sqrt(3)), chance)

    return World(elo, play)


WORLDS = {
    "wins and losses": synthetic(400, lambda draw, chance: 1.0 * (draw < chance)),
    "30% draws": synthetic(
        200, lambda draw, chance: 0.5 * (draw < chance - 0.15) + 0.5 * (draw < chance + 0.15)
    ),
    "graded scores": synthetic(60, lambda draw, chance: chance + 0.6 * (0.5 - draw)),
}


def kuhn(deals: int = 10_000) -> World:
    """Deals drawn from a real round robin of five bots. The truth is the fit to all of it."""
    bots = ("conservative", "aggressive", "intermediate", "nash", "random")
    players = {name: {"bot": bot} for name, bot in zip(NAMES, bots, strict=True)}
    config = Config.model_validate({"game": "kuhn", "matches": deals, "players": players})
    with TemporaryDirectory() as folder:
        met = outcomes(read_results([anyio.run(run_tournament, config, folder)]))
    ratings, scores = Fit(met).ratings(), met.score.reshape(deals, len(FIRST))
    assert (met.a.reshape(scores.shape) == FIRST).all() and (met.b.reshape(scores.shape) == SECOND).all()
    return World(
        np.array([ratings[name].elo for name in NAMES]), lambda rng, count: rng.choice(scores, count)
    )


def coverage(world: World, deals: int, tournaments: int) -> tuple[float, float]:
    """The share of Elo intervals, and of rank ranges, that hold the truth."""
    rng, held = np.random.default_rng(deals), []
    seats, cluster = (np.tile(FIRST, deals), np.tile(SECOND, deals)), np.repeat(np.arange(deals), len(FIRST))
    for _ in range(tournaments):
        fit = Fit(Outcomes(NAMES, *seats, world.play(rng, deals).ravel(), cluster))
        ratings, ranks = fit.ratings(), fit.rank_ranges()
        for name, elo in zip(NAMES, world.elo, strict=True):
            (best, worst), rank = ranks[name], 1 + (world.elo > elo).sum()
            held.append((ratings[name].low <= elo <= ratings[name].high, best <= rank <= worst))
    intervals, ranges = np.mean(held, axis=0)
    return intervals, ranges


@dataclass(frozen=True)
class Chain:
    """Checkpoints that each play `match_count` matches against each of the `window` before them."""

    match_count: int
    mean_step: float
    """The mean Elo difference of consecutive checkpoints. Each is drawn uniformly from 0 to twice that."""
    window: int = 1


CHAINS = (Chain(100, 70), Chain(20, 70), Chain(10, 150), Chain(20, 70, window=3))


def measure_chain_coverage(
    chain: Chain, player_count: int, tournaments: int, seed: int
) -> tuple[float, float]:
    """Return the coverage of all centred intervals, and of the last player's with the first as anchor."""
    rng, covered = np.random.default_rng([seed, player_count]), []
    names = [f"checkpoint-{index}" for index in range(player_count)]
    a, b = np.tril_indices(player_count, -1)
    a, b = (side[a - b <= chain.window].repeat(chain.match_count) for side in (a, b))
    for _ in range(tournaments):
        elo = rng.uniform(0, 2 * chain.mean_step, player_count).cumsum()
        scores = 1.0 * (rng.random(len(a)) < expit((elo[a] - elo[b]) / ELO_PER_LOGIT))
        fit = Fit(Outcomes(names, a, b, scores, np.arange(len(a))))
        ratings, last = fit.ratings(), fit.ratings(names[0])[names[-1]]
        low, high = np.array([(ratings[name].low, ratings[name].high) for name in names]).T
        centred, anchored = CENTRE + elo - elo.mean(), CENTRE + elo[-1] - elo[0]
        covered.append((np.mean((low <= centred) & (centred <= high)), last.low <= anchored <= last.high))
    centred_coverage, anchored_coverage = np.mean(covered, axis=0)
    return centred_coverage, anchored_coverage


def main(tournaments: int = 2000, round_robins: bool = True, chain_seed: int = 1) -> None:
    for chain, player_count in product(CHAINS, (20, 60, 150)):
        centred, anchored = measure_chain_coverage(chain, player_count, tournaments, chain_seed)
        print(f"{chain}, {player_count} players: centred {centred:.1%}, anchored {anchored:.1%}", flush=True)
    for name, world in (WORLDS | {"Kuhn poker": kuhn()}).items() if round_robins else ():
        for deals in (10, 50, 200, 1000):
            intervals, ranges = coverage(world, deals, tournaments)
            print(
                f"{name}, {deals} deals: Elo intervals {intervals:.1%}, rank ranges {ranges:.1%}", flush=True
            )


if __name__ == "__main__":
    typer.run(main)
