"""Rates a run that chose its matches, and its end, by its own results.

Each table is weighted as if it had played every deal, so the ratings are those of the full schedule whoever
was dropped. The intervals are confidence sequences, so they hold however often the run looked at them.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, override

import numpy as np

from arena.rating.comparisons import pairs_at_tables
from arena.rating.fit import ELO_PER_LOGIT, PRIOR_SPREAD, Fit, Outcomes, distinct, spread_of
from arena.rating.intervals import anytime_t, groups
from arena.rating.payoffs import group_by_deal, select_payoff_rows
from arena.rating.results import Results, share_of_range

WIDEST_MARGIN = 2 * PRIOR_SPREAD / ELO_PER_LOGIT
"""What the prior allows. The first few deals bound nothing."""


@dataclass(frozen=True)
class TableOutcomes(Outcomes):
    """Outcomes by table, which is a game and those of `[players]` in a match. A run drops whole tables.

    In a single-player or general-sum game, a player counts as alone at its table. Its mean score on a deal is
    an outcome against each of the others, at half weight. Their outcomes against it are the other half, so no
    two players need have played the same deals.
    """

    table: Any
    is_alone: Any


def sequential_fit(results: Results, players: Collection[str]) -> SequentialFit | None:
    """Fit the results of a run in which `players` could be dropped. Return None if no two have met."""
    met = _table_outcomes(results, players)
    return SequentialFit(met) if met.names else None


def _table_outcomes(results: Results, players: Collection[str]) -> TableOutcomes:
    seats = results.seats
    scores = share_of_range(seats.reward, seats.low, seats.high)
    first, second = pairs_at_tables(seats)
    parts = [(first, seats.player[second], (1 + scores[first] - scores[second]) / 2)]
    tables = _tables(results, players)
    alone = _average_complete_deals(results, tables, scores)
    for _, of_game in groups(seats.game[alone]):
        rows = alone[of_game]
        for (_, own), (other, _) in permutations(groups(seats.player[rows]), 2):
            parts.append((rows[own], np.full(len(own), other), scores[rows[own]]))
    rows, b, score = map(np.concatenate, zip(*parts, strict=True))
    met, (a, b) = np.unique(np.stack((seats.player[rows], b)), return_inverse=True)
    names, is_alone = [results.names[player] for player in met], np.arange(len(rows)) >= len(first)
    tables[alone] = tables.max(initial=0) + 1 + seats.game[alone] * len(results.names) + seats.player[alone]
    return TableOutcomes(names, a, b, score, seats.deal[rows], tables[rows], is_alone)


def _average_complete_deals(results: Results, tables: Any, scores: Any) -> Any:
    """Return a row for each player, game and deal that is rated by payoff, and set its score to their mean.

    A deal on which the player missed one of its `tables` is omitted, since its opponents were different.
    """
    seats, rows = results.seats, select_payoff_rows(results)
    first_rows, group = group_by_deal(seats, rows)
    scores[first_rows] = np.bincount(group, scores[rows]) / np.bincount(group)
    stride = tables.max(initial=0) + 1
    table_counts = np.bincount(distinct(group * stride + tables[rows]) // stride)
    entry = seats.game[first_rows], seats.player[first_rows]
    expected = np.zeros((len(results.games), len(results.names)), dtype=int)
    np.maximum.at(expected, entry, table_counts)
    return first_rows[table_counts == expected[entry]]


def whole_deals(results: Results, players: Collection[str]) -> Results:
    """Keep each player's rows of the deals on which it sat at all its tables.

    On the others it met only those who were still in question, which would lower its rewards.
    """
    seats, episodes = results.seats, results.episodes
    if not len(seats):
        return results
    deals, table = seats.deal.max() + 1, _tables(results, players)
    sittings = distinct((seats.player * deals + seats.deal) * (table.max() + 1) + table) // (table.max() + 1)
    counts = np.bincount(sittings, minlength=len(results.names) * deals).reshape(-1, deals)
    whole = counts == counts.max(1, keepdims=True)
    kept = seats[whole[seats.player, seats.deal]], episodes[whole[episodes.player, episodes.deal]]
    return replace(results, seats=kept[0], episodes=kept[1])


def _tables(results: Results, players: Collection[str]) -> Any:
    """Return the number of the table of each row of `results.seats`."""
    numbers: dict[frozenset[str], int] = {}
    seated = [numbers.setdefault(frozenset(t).intersection(players), len(numbers)) for t in results.tables]
    return np.array(seated, dtype=int)[results.seats.table] * len(results.games) + results.seats.game


class SequentialFit(Fit):
    """A fit in which every table has the same weight, with intervals that hold at all times."""

    def __init__(self, met: TableOutcomes) -> None:
        clusters = met.cluster.max() + 1
        self._met = met
        self._deals = np.bincount(distinct(met.table * clusters + met.cluster) // clusters)[met.table]
        """For each outcome, the number of deals that its table has played."""
        self._stretch = self._deals.max() / self._deals
        self._weight = self._stretch / (1 + met.is_alone)
        super().__init__(met, self._weight)

    @override
    def _spreads(self, met: Outcomes, chance: Any, information: Any) -> tuple[Any, Any, Any]:
        size, table, is_alone = len(met.names), self._met.table, self._met.is_alone
        turned = (met.a > met.b) & ~is_alone
        a, b = np.where(turned, met.b, met.a), np.where(turned, met.a, met.b)
        score = np.where(turned, 1 - met.score, met.score)
        _, first, pair = np.unique((table * size + a) * size + b, return_index=True, return_inverse=True)
        # Around each pair's own mean, since its misfit cancels only on the deals that all tables play.
        surprise = score - (np.bincount(pair, score) / np.bincount(pair))[pair]
        seen, clusters = spread_of(met.cluster, a, b, self._weight * surprise, size)

        # At least one deal of sheer wins for each pair, or for a single player against all the others.
        a, b, deals, is_alone = a[first], b[first], self._deals[first], is_alone[first]
        swing = np.bincount(pair, self._stretch) / deals * np.sqrt(chance * (1 - chance))[a, b]
        together = np.where(is_alone, len(first) + table[first], np.arange(len(first)))
        least, _ = spread_of(together, a, b, swing, size)

        np.minimum.at(clusters, a, deals)
        np.minimum.at(clusters, b[~is_alone], deals[~is_alone])
        return seen, least, clusters

    @override
    def _margin(self, variance: Any, dof: Any, doubt: Any) -> Any:
        critical = np.nan_to_num(anytime_t(dof + 1, doubt), posinf=1e6)
        return np.minimum(np.sqrt(variance) * critical, WIDEST_MARGIN)
