"""Computes means with 95% intervals, where the values of one cluster are not independent."""

from collections.abc import Iterator
from typing import Any

import numpy as np

type Interval = tuple[float, float]
DOUBT = 0.05
"""The probability that an interval misses."""


def mean_of(
    values: Any, cluster: Any, low: float, high: float, doubt: float = DOUBT
) -> tuple[float, Interval]:
    """Return the mean and its t interval, clipped to `low` and `high`, the possible values.

    `cluster` gives the number of each value's cluster, from 0.
    """
    # scipy takes a third of a second to import, which `import arena` should not pay.
    from scipy.special import stdtrit

    mean, count = float(values.mean()), int(np.count_nonzero(np.bincount(cluster)))
    if count < 2:
        return mean, (low, high)
    variance = np.square(np.bincount(cluster, values - mean)).sum() * count / (count - 1)
    if variance < 1e-18:  # all clusters agree, so bound the share of unseen ones that could differ
        unseen = 1 - (doubt / 2) ** (1 / count)
        return mean, (mean + unseen * (low - mean), mean + unseen * (high - mean))
    margin = float(stdtrit(count - 1, 1 - doubt / 2) * np.sqrt(variance) / len(values))
    return mean, (max(mean - margin, low), min(mean + margin, high))


def anytime_t(count: Any, doubt: Any) -> Any:
    """Return what takes the place of Student's quantile in an interval that holds at all counts at once.

    It is the t at which the likelihood ratio of `count` values, mixed over a standard normal effect size,
    reaches 1 / `doubt`. That ratio is an e-process, so it ever gets there with at most that probability.
    With very few values no t is enough, and the result is infinite.
    """
    share = (1 - (doubt**2 / (count + 1)) ** (1 / count)) * (count + 1) / count
    with np.errstate(divide="ignore"):
        return np.sqrt((count - 1) * share / np.maximum(1 - share, 0))


def groups(keys: Any) -> Iterator[tuple[int, Any]]:
    """Return each distinct key, in order, with the indices that have it."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
