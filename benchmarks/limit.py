"""The least time that this machine could take for the engine's steps."""

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from mage_sdk.engine.backends.tree import TreeBackend
from mage_sdk.engine.kernels.matmul import Matmul
from mage_sdk.engine.scheduling.packing import ScheduledSequence

STEPS_PER_SAMPLE = 16


class Meter:
    """Notes the FLOPs and the bytes that each step needs, at the least.

    A shared machine's speed drifts, so its rates are sampled between steps, all through the run.
    """

    def __init__(self, backend: TreeBackend) -> None:
        self.steps: list[list[float]] = []
        self.own_seconds = 0.0
        layout, head = backend.layout, backend.head.weight
        self._square, self._rows = torch.randn(2048, 2048).to(head), torch.randn(2048, 512).to(head)
        self._ours, self._large = Matmul(torch.nn.Linear(512, 2048, bias=False).to(head)), torch.ones(2**27)
        self._rates: list[tuple[float, float]] = []
        weights = sum(product.weight.numel() for product in backend.projections.matmuls.values())
        per_pair = 4 * len(backend.layers) * layout.heads * layout.width
        per_slot = len(backend.layers) * 2 * layout.key_heads * layout.width
        fill, logits = backend.fill, backend.logits

        def metered_fill(seqs: Sequence[ScheduledSequence], kv_cache: Tensor, states: Tensor) -> None:
            if len(self.steps) % STEPS_PER_SAMPLE == 0:
                self._sample_rates()
            tokens = sum(len(seq.tokens) for seq in seqs)
            pairs = sum(len(seq.tokens) * (len(seq.path) - (len(seq.tokens) - 1) / 2) for seq in seqs)
            slots = len(set().union(*(seq.path for seq in seqs)))
            moved = (weights + slots * per_slot) * head.element_size()
            self.steps.append([2 * weights * tokens + per_pair * pairs, moved])
            fill(seqs, kv_cache, states)

        def metered_logits(states: Tensor, tokens: Tensor | None) -> Tensor:
            self.steps[-1][0] += 2 * len(states) * head.numel()
            self.steps[-1][1] += head.nbytes
            return logits(states, tokens)

        backend.fill, backend.logits = metered_fill, metered_logits  # type: ignore[method-assign]

    def notes(self, seconds: float) -> dict[str, float]:
        notes: dict[str, float] = {"steps": len(self.steps)}
        for name, pick in (("median", median), ("best", max)):
            flops, bytes_ = (pick(rates) for rates in zip(*self._rates, strict=True))
            limit = sum(max(work / flops, moved / bytes_) for work, moved in self.steps)
            notes |= {f"{name} GFLOP/s": flops / 1e9, f"{name} GB/s": bytes_ / 1e9}
            notes[f"share of the limit at the {name} rates"] = limit / seconds
        return notes

    def _sample_rates(self) -> None:
        # Our kernel outruns BLAS on some processors, and the limit must not be one that we can pass.
        blas = self._rate(2 * len(self._square) ** 3, lambda: torch.mm(self._square, self._square))
        ours = self._rate(2 * len(self._rows) * self._ours.weight.numel(), lambda: self._ours(self._rows))
        self._rates.append((max(blas, ours), self._rate(self._large.nbytes, self._large.sum)))

    def _rate(self, work: int, do: Callable[[], Tensor]) -> float:
        started = perf_counter()
        do()
        seconds = perf_counter() - started
        self.own_seconds += seconds
        return work / seconds
