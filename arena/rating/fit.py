"""Computes ratings on the Elo scale: a Bradley-Terry fit with intervals, and Elo tracked match by match."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import log
from typing import Any, Self

import numpy as np

from arena.rating.intervals import DOUBT
from mage_sdk import MageError
from mage_sdk._internal import unknown

CENTRE = 1000.0
ELO_PER_LOGIT = 400 / log(10)
PRIOR_SPREAD = 1000.0
"""The prior standard deviation of a rating in a round robin. It keeps an unbeaten player's rating finite."""
K_FACTOR = 16.0


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of one meeting of two players, for `fit_ratings`.

    Attributes:
        a: One player's name.
        b: The other player's name.
        score: The score of `a`, from 0 for a loss to 1 for a win.
        cluster: A label shared by outcomes that are not independent, such as those of one deal. With None,
            the outcome is a cluster of its own.
    """

    a: str
    b: str
    score: float
    cluster: Hashable | None = None


@dataclass(frozen=True)
class Rating:
    """A player's rating on the Elo scale, with its 95% interval.

    Attributes:
        elo: The rating. A lead of 400 points means odds of 10 to 1.
        low: The lower end of the interval.
        high: The upper end of the interval.
        component: The number of the set of players that matches link this one to, directly or through others.
            Ratings compare only within one component.
    """

    elo: float
    low: float
    high: float
    component: int = 0


@dataclass(frozen=True)
class Outcomes:
    """Holds many outcomes as arrays. `a` and `b` are indices into `names`, all of which have an outcome."""

    names: Sequence[str]
    a: Any
    b: Any
    score: Any
    cluster: Any

    @classmethod
    def of(cls, listed: Iterable[Outcome]) -> Self:
        outcomes = list(listed)
        for outcome in outcomes:
            if outcome.a == outcome.b or not 0 <= outcome.score <= 1:
                raise MageError(f"an outcome needs two different players and a score from 0 to 1: {outcome}")
        names = sorted({name for outcome in outcomes for name in (outcome.a, outcome.b)})
        place = {name: index for index, name in enumerate(names)}
        labels: dict[Hashable, int] = {}
        clusters = [object() if outcome.cluster is None else outcome.cluster for outcome in outcomes]
        return cls(
            names,
            np.array([place[outcome.a] for outcome in outcomes], dtype=int),
            np.array([place[outcome.b] for outcome in outcomes], dtype=int),
            np.array([outcome.score for outcome in outcomes], dtype=float),
            np.array([labels.setdefault(cluster, len(labels)) for cluster in clusters], dtype=int),
        )


def fit_ratings(outcomes: Iterable[Outcome], *, anchor: str | None = None) -> dict[str, Rating]:
    """Fit Bradley-Terry ratings to outcomes, on the Elo scale and with 95% intervals.

    Args:
        outcomes: The results, in any order.
        anchor: The player to hold at 1000. Any component without it has a mean of 1000.

    Returns:
        The ratings by name, best first within each component. It is empty if there are no outcomes.

    Raises:
        MageError: An outcome has the same player twice or a score outside 0 to 1, or `anchor` is in no
            outcome.
    """
    met = Outcomes.of(outcomes)
    if anchor is not None and anchor not in met.names:
        raise MageError(unknown("anchor", anchor, met.names))
    return Fit(met).ratings(anchor) if met.names else {}


class Fit:
    """A Bradley-Terry fit: strengths in logits and their covariance. Arrays are in the order of `names`."""

    def __init__(self, met: Outcomes, weight: Any = 1.0) -> None:
        from scipy.sparse.csgraph import connected_components

        a, b, size = met.a, met.b, len(met.names)
        games = _pair_counts(a, b, size, np.broadcast_to(weight, len(a)))
        points = np.bincount(a, weight * met.score, size) + np.bincount(b, weight * (1 - met.score), size)
        self.names = list(met.names)
        self._component = connected_components(games, directed=False)[1]
        self._linked = self._component[:, None] == self._component
        self.comparable = self._linked.copy()
        """Whether each two players' ratings compare. A caller clears the pairs that it knows do not."""
        prior = _build_prior_precision(games > 0, self._linked)
        self._strength = _map_strengths(games, points, prior)
        self._lead = self._strength[:, None] - self._strength
        chance = _sigmoid(self._lead)
        information = games * chance * (1 - chance)

        seen, least, clusters = self._spreads(met, chance, information)
        self._dof = np.maximum(clusters - 1, 1)
        inflation = np.sqrt(clusters / self._dof)
        inverse = np.linalg.inv(_laplacian(information) + prior)
        spreads = (seen * np.outer(inflation, inflation), least)
        bias = inverse @ (_compute_excess_leverage(games > 0, self._linked) * (chance - 0.5)).sum(1)
        self._covariances = [
            inverse @ (spread + prior) @ inverse + np.outer(bias, bias) for spread in spreads
        ]

    def _spreads(self, met: Outcomes, chance: Any, information: Any) -> tuple[Any, Any, Any]:
        """Return the middle of the sandwich estimate, a floor under it, and each player's clusters."""
        a, b, size = met.a, met.b, len(met.names)
        seen, clusters = spread_of(met.cluster, a, b, met.score - chance[a, b], size)
        # At least one cluster of sheer wins and losses for each pair, or equal results would look certain.
        pairs = distinct((met.cluster * size + np.minimum(a, b)) * size + np.maximum(a, b)) % size**2
        least = _laplacian(information / np.maximum(_pair_counts(pairs // size, pairs % size, size), 1))
        return seen, least, clusters

    def _margin(self, variance: Any, dof: Any, doubt: Any) -> Any:
        """Return half the width, in logits, of an interval that misses with the probability `doubt`."""
        from scipy.special import stdtrit

        return np.sqrt(variance) * stdtrit(dof, 1 - doubt / 2)

    def ratings(self, anchor: str | None = None) -> dict[str, Rating]:
        own = np.eye(len(self.names))
        reference = self._linked / self._linked.sum(1, keepdims=True)
        if anchor in self.names:
            reference[self._linked[self.names.index(anchor)]] = own[self.names.index(anchor)]
        contrast = own - reference
        elo = CENTRE + ELO_PER_LOGIT * contrast @ self._strength
        variance = np.maximum(*(((contrast @ c) * contrast).sum(1) for c in self._covariances))
        margin = ELO_PER_LOGIT * self._margin(variance, self._dof, DOUBT)
        return {
            self.names[i]: Rating(
                float(elo[i]), float(elo[i] - margin[i]), float(elo[i] + margin[i]), int(self._component[i])
            )
            for i in sorted(range(len(elo)), key=lambda i: (self._component[i], -round(elo[i], 6)))
        }

    def chances_above(self) -> Any:
        """Return the probability that each row's true rating is above each column's, if `comparable`."""
        from scipy.special import stdtr

        lead = self._lead / np.sqrt(self._lead_variance())
        return np.where(self.comparable, stdtr(np.minimum.outer(self._dof, self._dof), lead), np.nan)

    def shown_above(self) -> Any:
        """Return whether each row is shown to be above each column, at 95% with Bonferroni's correction."""
        doubt = DOUBT / (self._linked.sum(1, keepdims=True) - 1)
        margin = self._margin(self._lead_variance(), np.minimum.outer(self._dof, self._dof), doubt)
        return self.comparable & (self._lead > margin)

    def rank_ranges(self, above: Any = None) -> dict[str, tuple[int, int]]:
        """Return each player's best and worst rank in its component. `above` defaults to `shown_above()`."""
        above = self.shown_above() if above is None else above
        best, worst = 1 + above.sum(0), self._linked.sum(1) - above.sum(1)
        return dict(zip(self.names, zip(best.tolist(), worst.tolist(), strict=True), strict=True))

    def _lead_variance(self) -> Any:
        return np.maximum(np.maximum(*map(_compute_difference_variances, self._covariances)), 1e-30)


def spread_of(cluster: Any, a: Any, b: Any, surprise: Any, size: int) -> tuple[Any, Any]:
    """Return the covariance of the clusters' pulls on the ratings, and how many clusters pull on each."""
    from scipy.sparse import coo_array

    where = (np.tile(cluster, 2), np.concatenate((a, b)))
    pulls = coo_array((np.concatenate((surprise, -surprise)), where), (cluster.max() + 1, size)).tocsr()
    return (pulls.T @ pulls).toarray(), np.bincount(pulls.indices, minlength=size)


def track_elo(met: Outcomes) -> Iterator[dict[str, float]]:
    """Yield the two players' new classic Elo ratings after each outcome. The order of outcomes matters."""
    elo = [CENTRE] * len(met.names)
    return ({met.names[a]: elo[a], met.names[b]: elo[b]} for a, b in _update_elo(elo, met))


def last_tracked_elo(met: Outcomes) -> dict[str, float]:
    """Return each player's classic Elo rating after the last outcome."""
    elo = [CENTRE] * len(met.names)
    deque(_update_elo(elo, met), maxlen=0)
    return dict(zip(met.names, elo, strict=True))


def _update_elo(elo: list[float], met: Outcomes) -> Iterator[tuple[int, int]]:
    """Apply the outcomes to `elo` one by one, and yield the players of each."""
    for a, b, score in zip(met.a.tolist(), met.b.tolist(), met.score.tolist(), strict=True):
        change = K_FACTOR * (score - 1 / (1 + 10 ** ((elo[b] - elo[a]) / 400)))
        elo[a] += change
        elo[b] -= change
        yield a, b


def _build_prior_precision(adjacency: Any, linked: Any) -> Any:
    """Return the precision of a normal prior on the rating differences of the pairs in `adjacency`.

    A prior on each rating would pull the ends of a long chain together. With these edge weights, a complete
    graph has independent priors of `PRIOR_SPREAD`. The second term fixes each component's mean at 0.
    """
    degree = adjacency.sum(1)
    differences = _laplacian(adjacency / (1 + np.minimum.outer(degree, degree)))
    return (differences + linked / linked.sum(1)) * (ELO_PER_LOGIT / PRIOR_SPREAD) ** 2


def _compute_excess_leverage(adjacency: Any, linked: Any) -> Any:
    """Return each edge's leverage (its effective resistance), less that of an edge in a complete graph.

    Maximum likelihood overestimates each difference by a first-order term in its leverage (Firth, 1993).
    That is negligible in a round robin, but along a chain it grows faster than the standard error.
    """
    inverse = np.linalg.inv(_laplacian(1.0 * adjacency) + linked / linked.sum(1))
    return adjacency * np.maximum(_compute_difference_variances(inverse) - 2 / linked.sum(1), 0)


def _compute_difference_variances(covariance: Any) -> Any:
    return np.diag(covariance)[:, None] + np.diag(covariance) - 2 * covariance


def _map_strengths(games: Any, points: Any, prior: Any) -> Any:
    """Return the maximum a posteriori strengths, found by Newton's method."""
    strength = np.zeros(len(prior))
    for _ in range(500):
        chance = _sigmoid(strength[:, None] - strength)
        gradient = points - (games * chance).sum(1) - prior @ strength
        step = np.linalg.solve(_laplacian(games * chance * (1 - chance)) + prior, gradient)
        longest = np.abs(step[:, None] - step)[games > 0].max()
        strength += step / max(1.0, longest)  # a long step can overshoot where the curve is flat
        if longest < 1e-9:
            break
    return strength


def _sigmoid(lead: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(lead / 2)


def distinct(numbers: Any) -> Any:
    """Return the distinct numbers in order. `np.unique` hashes, which is many times slower than a sort."""
    ordered = np.sort(numbers)
    return ordered[np.diff(ordered, prepend=-1) != 0]


def _pair_counts(a: Any, b: Any, size: int, weight: Any = None) -> Any:
    sums = np.bincount(a * size + b, weight, size * size).reshape(size, size)
    return sums + sums.T


def _laplacian(pairs: Any) -> Any:
    return np.diag(pairs.sum(1)) - pairs
