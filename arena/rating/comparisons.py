"""Compares two players, the first seat with the rest, and an agent with its control."""

from collections.abc import Sequence
from itertools import combinations, permutations
from typing import Any

import numpy as np
from pydantic import BaseModel

from arena.rating.failures import FailedMatch
from arena.rating.fit import Fit, Outcomes
from arena.rating.intervals import DOUBT, Interval, groups, mean_of
from arena.rating.payoffs import compare_payoffs, find_general_sum_rows
from arena.rating.results import Results, share_of_range


class Pair(BaseModel):
    """How one player fared against another.

    Attributes:
        a: The player whose figures these are.
        b: Its opponent.
        meetings: The number of outcomes between them.
        score: The mean score of `a`, from 0 to 1. None if they never met.
        score_interval: The 95% interval of `score`.
        chance_above: The probability that the true rating of `a` is above that of `b`.
    """

    a: str
    b: str
    meetings: int
    score: float | None
    score_interval: Interval | None
    chance_above: float


class Control(BaseModel):
    """What an agent earns beyond itself without memory, on the same deals, seats and opponents.

    Attributes:
        name: The agent's name.
        control: The name of the same agent without memory.
        deals: The number of deals that both played.
        last: The agent's mean reward in the last episode, less the control's.
        last_interval: The 95% interval of `last`.
        gain: The agent's gain from the first episode to the last, less the control's.
        gain_interval: The 95% interval of `gain`.
        with_memory: The agent's mean reward in those last episodes.
        with_memory_interval: The 95% interval of `with_memory`.
        without_memory: The control's.
        without_memory_interval: The 95% interval of `without_memory`.
        failed_matches: The number of failed matches of either against other players. The figures omit them.
    """

    name: str
    control: str
    deals: int
    last: float
    last_interval: Interval
    gain: float
    gain_interval: Interval
    with_memory: float
    with_memory_interval: Interval
    without_memory: float
    without_memory_interval: Interval
    failed_matches: int = 0


def outcomes(results: Results) -> Outcomes:
    """Turn matches into outcomes between two players, in the order of the schedule.

    In a zero-sum game, each pair at a table has an outcome. In other games, each pair on one deal has, as
    `compare_payoffs` matches them. Its score is a half plus half the difference of their rewards, scaled from
    0 to 1. In a zero-sum game of two, that is the first player's own scaled reward.
    """
    seats = results.seats
    scores = share_of_range(seats.reward, seats.low, seats.high)
    first, second = pairs_at_tables(seats)
    parts = (first, second, scores[first] - scores[second]), compare_payoffs(results, scores)
    first, second, difference = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((first, second))
    first, second = first[order], second[order]
    met = np.flatnonzero(np.bincount(seats.player[np.concatenate((first, second))]))
    return Outcomes(
        [results.names[player] for player in met],
        np.searchsorted(met, seats.player[first]),
        np.searchsorted(met, seats.player[second]),
        (1 + difference[order]) / 2,
        seats.deal[first],
    )


def pairs_at_tables(seats: Any) -> Any:
    """Return the first and the second rows of each two different players in one match of a zero-sum game."""
    pairs = [np.zeros((2, 0), dtype=int)]
    for size, rows in groups(seats.seats):
        pairs += [np.stack((rows[i::size], rows[j::size])) for i, j in combinations(range(size), 2)]
    both = np.concatenate(pairs, axis=1)
    return both[:, (seats.player[both[0]] != seats.player[both[1]]) & ~find_general_sum_rows(seats)[both[0]]]


def pairs(met: Outcomes, fit: Fit, ranked: list[str]) -> list[Pair]:
    """Return a `Pair`, both ways round, for each two players whose ratings compare."""
    found, chances, listed = mean_scores(met), fit.chances_above(), []
    for (row, a), (column, b) in permutations(((fit.names.index(name), name) for name in ranked), 2):
        if not np.isnan(chances[row, column]):
            meetings, mean, interval = found.get((a, b), (0, None, None))
            figures = {"meetings": meetings, "score": mean, "score_interval": interval}
            listed.append(Pair(a=a, b=b, chance_above=chances[row, column], **figures))
    return listed


def mean_scores(met: Outcomes, doubt: float = DOUBT) -> dict[tuple[str, str], tuple[int, float, Interval]]:
    """Return the meetings, the mean score and its interval, both ways round, of each two players who met."""
    size, found = len(met.names), {}
    scores = np.where(met.a < met.b, met.score, 1 - met.score)
    for key, rows in groups(np.minimum(met.a, met.b) * size + np.maximum(met.a, met.b)):
        a, b = met.names[key // size], met.names[key % size]
        score, (low, high) = mean_of(scores[rows], met.cluster[rows], 0, 1, doubt)
        found[a, b] = len(rows), score, (low, high)
        found[b, a] = len(rows), 1 - score, (1 - high, 1 - low)
    return found


def first_seat_advantage(results: Results) -> tuple[float, Interval] | None:
    """Return the first seat's mean reward in an episode less the mean of all seats, with its interval."""
    seats = results.seats[results.seats.seats > 1]
    if not len(seats):
        return None
    first = seats[seats.seat == 0]
    table_means = np.bincount(seats.match, seats.reward)[first.match] / first.seats
    widest = float(((first.high - first.low) * (1 - 1 / first.seats)).max())
    return mean_of(first.reward - table_means, first.deal, -widest, widest)


def against_control(
    results: Results, name: str, control: str, failures: Sequence[FailedMatch]
) -> Control | None:
    """Compare an agent with its control on the same deals, seats and opponents.

    Their matches against each other or themselves are left out. Returns None until there is something to
    compare.
    """
    if not {name, control} <= set(results.names):
        return None
    circumstances: dict[tuple[bool | str, ...], int] = {}
    alike = np.array(
        [
            circumstances.setdefault(tuple(p in (name, control) or p for p in table), len(circumstances))
            for table in results.tables
        ]
    )
    apart = np.array([not {name, control} <= set(table) for table in results.tables]) & ~results.is_self_play
    sides = []
    for player in (name, control):
        rows = results.seats[
            (results.seats.player == results.names.index(player)) & apart[results.seats.table]
        ]
        key = (rows.deal * len(results.games) + rows.game) * len(circumstances) + alike[rows.table]
        keys, which = np.unique(key, return_inverse=True)
        means = [
            np.bincount(which, values) / np.bincount(which) for values in (rows.last, rows.last - rows.first)
        ]
        sides.append((keys, np.array(means)))
    shared, own, other = np.intersect1d(sides[0][0], sides[1][0], return_indices=True)
    if not len(shared):
        return None
    deals = shared // (len(results.games) * len(circumstances))
    lasts, gains = sides[0][1][:, own] - sides[1][1][:, other]
    span = float((results.seats.high - results.seats.low).max())
    last, last_interval = mean_of(lasts, deals, -span, span)
    gain, gain_interval = mean_of(gains, deals, -2 * span, 2 * span)
    low, high = float(results.seats.low.min()), float(results.seats.high.max())
    with_memory = mean_of(sides[0][1][0, own], deals, low, high)
    without_memory = mean_of(sides[1][1][0, other], deals, low, high)
    return Control(
        name=name,
        control=control,
        deals=len(set(deals.tolist())),
        last=last,
        last_interval=last_interval,
        gain=gain,
        gain_interval=gain_interval,
        with_memory=with_memory[0],
        with_memory_interval=with_memory[1],
        without_memory=without_memory[0],
        without_memory_interval=without_memory[1],
        failed_matches=sum((name in failure.players) != (control in failure.players) for failure in failures),
    )
