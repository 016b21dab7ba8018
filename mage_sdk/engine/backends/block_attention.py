"""Masked attention over a prefix tree, through torch.

One mask over a whole pass would cost the square of the batch. Instead, neighbouring sequences form blocks,
and a block attends only to the slots on its own paths.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mage_sdk.engine.backends.scoring import Scoring
from mage_sdk.engine.hardware import indices
from mage_sdk.engine.scheduling.packing import ScheduledSequence
from mage_sdk.support.sequences import shared_length

GATHER_COST = 6
"""Fetching one key costs about as much as attending to it from this many queries."""
GPU_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN's kernel is left out: it plans anew for each shape, and our shapes change with every pass."""


@dataclass
class Block:
    """Neighbouring sequences whose attention is computed in one call, over the union of their paths."""

    seqs: list[ScheduledSequence] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)
    """For each sequence, the number of slots that it shares with the one before."""
    queries: int = 0
    keys: int = 0

    def slots_and_mask(self, window: int | None) -> tuple[list[int], np.ndarray]:
        """Return the union of the paths, and what to add to each query's score for each of its slots."""
        slots: list[int] = []
        mask = np.full((self.queries, self.keys), -np.inf, dtype=np.float32)
        columns = np.empty(0, dtype=np.intp)
        row = 0
        for seq, shared in zip(self.seqs, self.shared, strict=True):
            own, new = seq.path[shared:], seq.new
            columns = np.concatenate((columns[:shared], np.arange(len(slots), len(slots) + len(own))))
            slots += own
            visible = np.tri(new, len(columns), len(columns) - new, dtype=bool)
            if window:
                visible &= ~np.tri(new, len(columns), len(columns) - new - window, dtype=bool)
            mask[row : row + new, columns] = np.where(visible, 0, -np.inf)
            row += new
        return slots, mask


def into_blocks(seqs: Sequence[ScheduledSequence], block_cost: float) -> list[Block]:
    """Group sequences into blocks. A sequence joins the block before it if that is cheaper.

    Costs are counted in pairs of a query and a key, and `block_cost` is that of starting a block.
    """
    blocks: list[Block] = []
    for seq in seqs:
        queries, keys, shared = seq.new, len(seq.path), 0
        joins = False
        if blocks and (block := blocks[-1]).seqs[-1].adapter is seq.adapter:
            shared = shared_length(block.seqs[-1].path, seq.path)
            together = (block.keys + keys - shared) * (GATHER_COST + block.queries + queries)
            apart = block.keys * (GATHER_COST + block.queries) + keys * (GATHER_COST + queries) + block_cost
            joins = together <= apart
        if not joins:
            blocks.append(Block())
            shared = 0
        block = blocks[-1]
        block.seqs.append(seq)
        block.shared.append(shared)
        block.queries += queries
        block.keys += keys - shared
    return blocks


class BlockAttention:
    """Computes attention block by block, for prefill and for any decode that has no kernel."""

    def __init__(self, seqs: Sequence[ScheduledSequence], block_cost: float) -> None:
        self._blocks = into_blocks(seqs, block_cost)
        self._queries = [block.queries for block in self._blocks]
        self._keys = [block.keys for block in self._blocks]
        self._plans: dict[int | None, tuple[Tensor, list[Tensor]]] = {}

    def attend(self, queries: Tensor, stored: Tensor, scoring: Scoring) -> Tensor:
        """Map queries of [1, token, head, width] to outputs of that shape."""
        slots, masks = self._plan(scoring.window, stored)
        parts = queries.to(stored.dtype).transpose(1, 2).split(self._queries, 2)
        outputs = [
            _attend_block(own, pairs, mask, scoring).transpose(1, 2)
            for own, pairs, mask in zip(parts, self._fetch(stored, slots), masks, strict=True)
        ]
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()

    def _plan(self, window: int | None, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the slots of all blocks and the mask of each, which layers with one window share."""
        if window not in self._plans:
            slots, masks = zip(*(block.slots_and_mask(window) for block in self._blocks), strict=True)
            self._plans[window] = (
                indices([slot for group in slots for slot in group], like.device),
                [torch.from_numpy(mask).to(like.device, like.dtype) for mask in masks],
            )
        return self._plans[window]

    def _fetch(self, stored: Tensor, slots: Tensor) -> Iterable[Tensor]:
        if stored.requires_grad:  # at once, since the gradient of each fetch is as large as the whole pass
            return torch.split(stored.index_select(2, slots), self._keys, 2)
        # Block by block, so that what is fetched is still in the processor's cache when it is used.
        return (stored.index_select(2, own) for own in slots.split(self._keys))


def _attend_block(queries: Tensor, pairs: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    is_usual = scoring.sinks is None and not scoring.cap
    if is_usual and queries.is_cpu:
        keys, values = pairs.unsqueeze(1)
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale, enable_gqa=True)
    # On a GPU, a mask with shared key heads would fall to a kernel that holds all scores.
    keys, values = pairs.repeat_interleave(queries.shape[1] // pairs.shape[1], dim=1).unsqueeze(1)
    if is_usual:
        with sdpa_kernel(GPU_KERNELS):
            return scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale)
    scores = queries.float() @ keys.float().mT * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores + mask
    if scoring.sinks is not None:
        scores = torch.cat((scores, scoring.sinks[:, None, None].expand(*scores.shape[:-1], 1)), dim=-1)
    return torch.matmul(scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype), values)
