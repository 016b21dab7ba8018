"""The forward and backward passes over a batch's prefix tree, cut into pieces that fit."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf
from threading import Event

import torch
from torch import Tensor

from mage_sdk._internal import Sampling
from mage_sdk._internal.engine import Adapter, Backend, indices, sampling_groups
from trainer.batch import Decision, Output, Sample
from trainer.config.recipe import OptimizerConfig
from trainer.distributed.group import ProcessGroup
from trainer.loss import Loss, Tokens
from trainer.optim.news import News

type Measured = dict[str, Tensor]
"""By name, a value for each token."""

_IDLE = Sample([0], [Decision(0, 0, 0.0, None, Sampling(), 0.0)])
"""For a pass that only keeps step with the other ranks. Its loss is given no weight."""
_LEVEL = Output(torch.zeros(1), torch.zeros(0))
"""The slopes of `_IDLE`."""


@dataclass
class ForwardBackward:
    backend: Backend
    adapter: Adapter | None
    optimizer: OptimizerConfig
    stopping: Event = field(default_factory=Event)
    """Ends the work between two pieces, so that Ctrl-C does not wait for a whole update."""
    lockstep: ProcessGroup = field(default_factory=ProcessGroup)
    """The ranks that must make each pass together, since each holds a part of the weights."""

    def backward(
        self, samples: Sequence[Sample], loss: Loss, reference: Backend | None, done: int, total: int = 0
    ) -> Measured:
        """Add the gradient of the mean loss over `total` decisions, by default these."""
        total = total or sum(len(sample.decisions) for sample in samples)
        measured: list[Measured] = []
        for piece in self._pieces(samples):
            if piece:
                measured += self._backward_piece([samples[i] for i in piece], loss, reference, done, total)
            else:
                self._backward_piece([_IDLE], loss, reference, done, inf)
        return joined(measured)

    def logprobs(self, samples: Sequence[Sample], reference: Backend | None = None) -> list[list[float]]:
        """Return those of each sample's decisions, under the weights as they are or under `reference`."""
        found: list[list[float]] = [[] for _ in samples]
        for piece in self._pieces(samples):
            own = [samples[index] for index in piece] or [_IDLE]
            model = (reference, None) if reference else (self.backend, self._adapter_of(own[0]))
            flat = iter(drawn_logprobs(*model, own).tolist())
            for index in piece:
                found[index] = [next(flat) for _ in samples[index].decisions]
        return found

    @torch.no_grad()
    def outputs(self, samples: Sequence[Sample], with_states: bool) -> list[Output]:
        """Return each sample's output, under the weights as they are."""
        found = {}
        for piece in self._pieces(samples):
            own = [samples[index] for index in piece] or [_IDLE]
            with self.backend.using(self._adapter_of(own[0])):
                states, ends = _states_and_ends(self.backend, own, with_states)
                logprobs = _logprobs(self.backend, states, own).cpu().split([len(s.decisions) for s in own])
            for index, each, end in zip(piece, logprobs, ends.cpu(), strict=False):
                found[index] = Output(
                    each.clone(), end.clone()
                )  # a view would be sent with all that it is of
        return [found[index] for index in range(len(samples))]

    def carry_back(self, samples: Sequence[Sample], slopes: Sequence[Output]) -> None:
        """Add the gradient of a function whose gradient by the samples' outputs is `slopes`."""
        for piece in self._pieces(samples):
            own = [samples[index] for index in piece] or [_IDLE]
            self._carry_piece(own, [slopes[index] for index in piece] or [_LEVEL])

    def by_adapter(self, samples: Sequence[Sample]) -> dict[Adapter | None, list[int]]:
        """Return the places of the samples that each adapter is for."""
        places: dict[Adapter | None, list[int]] = {}
        for place, sample in enumerate(samples):
            places.setdefault(self._adapter_of(sample), []).append(place)
        return places

    def _adapter_of(self, sample: Sample) -> Adapter | None:
        role = sample.decisions[0].role if sample.decisions else "play"
        return self.adapter.for_role(role) if self.adapter else None

    def _pieces(self, samples: Sequence[Sample]) -> Iterator[list[int]]:
        """Yield the samples of each pass, and then empty pieces for as long as another rank has more.

        The samples of one pass are all for one adapter.
        """
        pieces = [
            [places[index] for index in piece]
            for places in self.by_adapter(samples).values()
            for piece in self.backend.pieces([samples[p].row for p in places], self.optimizer.token_budget)
        ]
        for piece in pieces + [[]] * (max(self.lockstep.gather(len(pieces))) - len(pieces)):
            if self.stopping.is_set():
                raise CancelledError
            yield piece

    def _backward_piece(
        self, samples: Sequence[Sample], loss: Loss, reference: Backend | None, done: int, total: float
    ) -> list[Measured]:
        backend = self.backend
        decisions = [decision for sample in samples for decision in sample.decisions]
        old, advantage = torch.tensor([(d.logprob, d.advantage) for d in decisions], device=backend.device).T
        base = None if reference is None else drawn_logprobs(reference, None, samples)
        measured = []
        with backend.using(self._adapter_of(samples[0]), checkpointing=self.optimizer.gradient_checkpointing):
            news = News(samples) if loss.needs_surprise else None
            states = _states(backend, samples, news)
            # Each chunk of logits is freed by a backward pass of its own, which stops at the states.
            cut = states.detach().requires_grad_()
            surprise = news.surprise(backend, cut) if news else None
            deciding = news.deciding if news else range(len(decisions))
            for places, rows, distribution, logprob in _chunks(backend, cut, decisions, deciding):
                chunk, own_base = [decisions[place] for place in places], None if base is None else base[rows]
                tokens = Tokens(distribution, logprob, old[rows], advantage[rows], own_base, chunk, done)
                tokens.surprise = None if surprise is None else surprise[rows]
                losses = loss(tokens)
                (losses.sum() / total).backward()
                measured.append(_measure(tokens, losses))
            if news and surprise is not None and surprise.grad is not None:
                news.backward(backend, cut, surprise.grad)
            states.backward(cut.grad)
        return measured

    def _carry_piece(self, samples: Sequence[Sample], slopes: Sequence[Output]) -> None:
        backend = self.backend
        decisions = [decision for sample in samples for decision in sample.decisions]
        by_logprob = torch.cat([slope.logprobs for slope in slopes]).to(backend.device)
        by_end = torch.stack([slope.state for slope in slopes]).to(backend.device)
        with backend.using(self._adapter_of(samples[0]), checkpointing=self.optimizer.gradient_checkpointing):
            states, ends = _states_and_ends(backend, samples, with_ends=by_end.numel() > 0)
            cut = states.detach().requires_grad_()
            for _, rows, _, logprob in _chunks(backend, cut, decisions, range(len(decisions))):
                torch.autograd.backward(logprob, by_logprob[rows])
            by_state = torch.zeros_like(states) if cut.grad is None else cut.grad
            torch.autograd.backward([states, ends], [by_state, by_end])


def joined(parts: Iterable[Measured]) -> Measured:
    columns: dict[str, list[Tensor]] = {}
    for part in parts:
        for name, values in part.items():
            columns.setdefault(name, []).append(values)
    return {name: torch.cat(column).cpu() for name, column in columns.items()}


@torch.no_grad()
def drawn_logprobs(backend: Backend, adapter: Adapter | None, samples: Sequence[Sample]) -> Tensor:
    """Return the log-probability of each decision, sample after sample."""
    with backend.using(adapter):
        return _logprobs(backend, _states(backend, samples), samples)


def _logprobs(backend: Backend, states: Tensor, samples: Sequence[Sample]) -> Tensor:
    decisions = [decision for sample in samples for decision in sample.decisions]
    logprobs = torch.empty(len(decisions), device=backend.device)
    for _, rows, _, logprob in _chunks(backend, states, decisions, range(len(decisions))):
        logprobs[rows] = logprob
    return logprobs


@torch.no_grad()
def _measure(tokens: Tokens, losses: Tensor) -> Measured:
    gap = (tokens.logprob - tokens.old_logprob).abs()
    values = tokens.metrics | {"loss": losses, "entropy": tokens.entropy, "logprob_gap": gap}
    return {
        name: value.detach().float().flatten()
        if isinstance(value, Tensor)
        else torch.tensor([value], dtype=torch.float64)
        for name, value in values.items()
    }


def _states(backend: Backend, samples: Sequence[Sample], news: News | None = None) -> Tensor:
    positions = news.positions if news else [[d.position for d in s.decisions] for s in samples]
    return backend.states([sample.row for sample in samples], positions)


def _states_and_ends(backend: Backend, samples: Sequence[Sample], with_ends: bool) -> tuple[Tensor, Tensor]:
    """Return the state of each decision, and the hidden vector at each row's end, which is empty unasked."""
    rows = [sample.row for sample in samples]
    positions = [[*(d.position for d in sample.decisions), len(sample.row) - 1] for sample in samples]
    if with_ends:
        states, hidden = backend.states_and_hidden(rows, positions)
    else:
        states = backend.states(rows, positions)
        hidden = states[:, :0]
    ends = [count - 1 for count in accumulate(map(len, positions))]
    deciding = sorted(set(range(len(states))) - set(ends))
    return states[indices(deciding, backend.device)], hidden[indices(ends, backend.device)].float()


def _chunks(
    backend: Backend, states: Tensor, decisions: Sequence[Decision], deciding: Sequence[int]
) -> Iterator[tuple[list[int], Tensor, Tensor, Tensor]]:
    """Yield each chunk's places, as a list and a tensor, distributions and log-probabilities.

    `deciding` gives each decision's row of `states`.
    """
    samplings, allowed = [d.sampling for d in decisions], [d.allowed for d in decisions]
    for draws in sampling_groups(samplings, allowed, backend.vocabulary):
        rows = indices(draws.rows, backend.device)
        drawn = indices(draws.columns([decisions[row].token for row in draws.rows]), backend.device)
        own = states[indices([deciding[row] for row in draws.rows], backend.device)]
        distribution = draws.logits(backend, own, drawn).log_softmax(1)
        yield draws.rows, rows, distribution, distribution.gather(1, drawn[:, None])[:, 0]
