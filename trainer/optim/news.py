"""Scores what a player was told between its replies, for the prediction loss."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from mage_sdk._internal import Sampling
from mage_sdk._internal.engine import Backend, indices, sampling_groups
from trainer.batch import Sample


class News:
    """Lays out one pass's states: for each sample, those that predict its news, then those that decide."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.positions: list[list[int]] = []
        self.deciding: list[int] = []
        """Each decision's row of the states."""
        self._targets: list[tuple[int, int, int]] = []
        """For each token of news: its row of the states, its id, and the decision that follows it."""
        rows = 0
        for sample in samples:
            first = len(self.deciding)
            self._targets += [(row, sample.row[place], first) for row, place in enumerate(sample.news, rows)]
            self.positions.append(
                [place - 1 for place in sample.news] + [d.position for d in sample.decisions]
            )
            rows += len(self.positions[-1])
            self.deciding += range(rows - len(sample.decisions), rows)

    def surprise(self, backend: Backend, states: Tensor) -> Tensor:
        """Return each decision's surprise as a leaf, whose gradient `backward` carries on to `states`."""
        surprise = torch.zeros(len(self.deciding), device=backend.device)
        with torch.no_grad():
            for decisions, losses in self._chunks(backend, states):
                surprise.index_add_(0, decisions, losses)
        return surprise.requires_grad_()

    def backward(self, backend: Backend, states: Tensor, gradient: Tensor) -> None:
        # The logits are computed again, since a whole pass's would not fit in memory.
        for decisions, losses in self._chunks(backend, states):
            torch.autograd.backward(losses, gradient[decisions])

    def _chunks(self, backend: Backend, states: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each token's decision and negative log-probability, a chunk at a time."""
        count = len(self._targets)
        for group in sampling_groups([Sampling()] * count, [None] * count, backend.vocabulary):
            columns = zip(*(self._targets[index] for index in group.rows), strict=True)
            rows, tokens, decisions = (indices(column, backend.device) for column in columns)
            yield decisions, cross_entropy(backend.logits(states[rows], None), tokens, reduction="none")
