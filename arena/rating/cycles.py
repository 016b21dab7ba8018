"""Finds players who beat one another in a circle, and ranks players in a way that copies cannot shift."""

from collections.abc import Sequence
from math import comb
from typing import Any

import numpy as np

from arena.rating.comparisons import Pair, mean_scores
from arena.rating.fit import Outcomes
from arena.rating.intervals import DOUBT


def find_cycles(met: Outcomes, pairs: Sequence[Pair]) -> list[list[str]]:
    """Return the shortest cycle in each set of players that has any. Each player in it beats the next.

    A false cycle needs a false win, so the doubt is divided among all pairs.
    """
    likely = [(p.a, p.b) for p in pairs if p.score_interval and p.score_interval[0] > 0.5]
    if not _shortest_cycles(met.names, likely):  # the usual case, which needs no second pass
        return []
    scores = mean_scores(met, DOUBT / comb(len(met.names), 2))
    return _shortest_cycles(met.names, [pair for pair, (_, _, (low, _)) in scores.items() if low > 0.5])


def _shortest_cycles(names: Sequence[str], wins: Sequence[tuple[str, str]]) -> list[list[str]]:
    from scipy.sparse.csgraph import shortest_path

    if not wins:
        return []
    place, beats = {name: index for index, name in enumerate(names)}, np.zeros((len(names), len(names)))
    for winner, loser in wins:
        beats[place[winner], place[loser]] = 1
    steps, before = shortest_path(beats, return_predecessors=True)
    lengths, cycles = np.where(beats.T, steps, np.inf), []
    while np.isfinite(lengths).any():
        first, last = divmod(int(lengths.argmin()), len(names))
        path = [last]
        while path[0] != first:
            path.insert(0, int(before[first, path[0]]))
        cycles.append([names[player] for player in path])
        lengths[np.isfinite(steps[first] + steps[:, first])] = np.inf
    return cycles


def nash_averages(names: Sequence[str], pairs: Sequence[Pair]) -> dict[str, tuple[float, float]]:
    """Return each player's mean score against the mix of players that nobody beats, and its weight in it.

    The result is empty unless every two players have met.
    """
    scores = {(pair.a, pair.b): pair.score for pair in pairs if pair.score is not None}
    if not scores or len(scores) < 2 * comb(len(names), 2):
        return {}
    lead = np.array([[scores.get((a, b), 0.5) - 0.5 for b in names] for a in names])
    # Exact copies count as one player, and then share its weight.
    _, first, kind, copies = np.unique(
        lead.round(12), axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    kind = kind.reshape(-1)
    weights = (_equilibrium(lead[np.ix_(first, first)]) / copies)[kind]
    averages = (0.5 + lead @ weights).round(9)
    return dict(zip(names, zip(averages.tolist(), weights.tolist(), strict=True), strict=True))


def _equilibrium(lead: Any) -> Any:
    """Return a mix against which no row has a lead."""
    size = len(lead)
    if (beats_all := (lead > 0).sum(1) == size - 1).any():
        return beats_all.astype(float)
    # It takes a fifth of a second to import, which most boards need not pay.
    from scipy.optimize import linprog

    solved = linprog(np.zeros(size), lead, np.zeros(size), np.ones((1, size)), [1.0])
    assert solved.x is not None  # every zero-sum game has an equilibrium
    return np.abs(solved.x)
