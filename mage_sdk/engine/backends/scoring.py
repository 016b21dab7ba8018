"""The ways in which one layer's attention may differ from another's."""

from typing import NamedTuple

from torch import Tensor


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    window: int | None = None
    """A query sees only this many of the latest tokens, its own among them."""
    cap: float | None = None
    """Scores are squashed to lie within this of zero."""
    sinks: Tensor | None = None
    """For each head, the score of one more key, whose value is zero."""
