"""Decides which players are shown to be above which, given missing comparisons and failed matches."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from arena.rating.failures import FailedMatch, impute_failures
from arena.rating.fit import Fit
from arena.rating.questions import best_of
from arena.rating.results import Results

type Refit = Callable[[Results], Fit | None]


@dataclass(frozen=True)
class Ranking:
    best: str | None = None
    rank_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    unconfirmed_best: str | None = None
    """The player who would be `best`, if failed matches could not change that."""


def find_comparable_pairs(results: Results, names: Sequence[str]) -> Any:
    """Return a matrix of whether each two of `names` have played a common game, each with a single policy."""
    policies = defaultdict[str, set[str]](set)
    for (_, name), tally in results.calls.items():
        policies[name] |= tally.policies
    played = np.zeros((len(results.names), len(results.games)), dtype=bool)
    played[results.seats.player, results.seats.game] = True
    played = played[[results.names.index(name) for name in names]]
    played[[len(policies[name]) > 1 for name in names]] = False
    return played @ played.T


def rank_players(
    results: Results, fit: Fit, contenders: Collection[str], failures: Sequence[FailedMatch], refit: Refit
) -> Ranking:
    """Return the rank ranges, and the best of `contenders` if it is best however `failures` had ended."""
    above, leader = fit.shown_above(), best_of(fit, contenders)
    if leader is None or not failures:
        return Ranking(leader, fit.rank_ranges(above))

    @cache
    def compute_worst_case(rival: str | None) -> dict[str, bool]:
        imputed = refit(impute_failures(results, failures, leader, rival))
        assert imputed
        return dict(zip(imputed.names, imputed.shown_above()[imputed.names.index(leader)], strict=True))

    affected, row = {name for failure in failures for name in failure.players}, fit.names.index(leader)
    for column in np.flatnonzero(above[row]):
        rival = fit.names[column]
        above[row, column] = compute_worst_case(rival if rival in affected else None)[rival]
    if all(above[row, fit.names.index(name)] for name in contenders if name != leader):
        return Ranking(leader, fit.rank_ranges(above))
    return Ranking(None, fit.rank_ranges(above), leader)
