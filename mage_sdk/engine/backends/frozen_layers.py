"""A cache for the layers below an adapter. Every policy shares them, so their work outlives an update."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from mage_sdk.engine.hardware import indices
from mage_sdk.engine.scheduling.packing import ScheduledSequence
from mage_sdk.engine.scheduling.prefix_tree import PrefixTree

_EVERY_POLICY = ""
type Compute = Callable[[Sequence[ScheduledSequence], Tensor], Tensor]
"""Runs sequences through the layers whose KV cache it is given, and returns their output."""


class FrozenLayerCache:
    """Caches the output of the first `depth` layers, by prefix."""

    def __init__(self, kv_cache: Tensor, outputs: Tensor) -> None:
        """`outputs` has a row for each slot. No sequence may have more tokens than there are slots."""
        self.depth = len(kv_cache)
        self._kv_cache = kv_cache
        self._outputs = outputs
        self._tree = PrefixTree(len(outputs))

    @torch.no_grad()
    def outputs(self, seqs: Sequence[ScheduledSequence], compute: Compute) -> Tensor:
        """Return the frozen layers' output for each sequence's new tokens, from the cache where possible.

        Only the sequences' tokens are read, since their slots belong to another prefix tree.
        """
        try:
            return torch.cat([self._read(held, compute) for held in self._as_many_as_fit(seqs)])
        except BaseException:
            self._tree = PrefixTree(len(self._outputs))  # a pass that broke off has left slots half filled
            raise

    def _as_many_as_fit(self, seqs: Sequence[ScheduledSequence]) -> Iterator[list[ScheduledSequence]]:
        """Give the sequences slots in this cache, and yield them in groups that fit in it together."""
        tree, held = self._tree, list[ScheduledSequence]()
        for seq in seqs:
            if len(seq.row) > tree.room and tree.room_needed(_EVERY_POLICY, seq.row) > tree.room:
                yield held
                held = []
            held.append(ScheduledSequence([], seq.row, seq.new))
            tree.extend(held[-1].path, _EVERY_POLICY, seq.row)
        yield held

    def _read(self, held: Sequence[ScheduledSequence], compute: Compute) -> Tensor:
        """Compute what the cache lacks of these sequences, release their slots, and return their output."""
        tree, device = self._tree, self._outputs.device
        missing = [
            ScheduledSequence(seq.path, seq.row, len(new))
            for seq in held
            if (new := tree.claim(seq.path, len(seq.path)))
        ]
        if missing:
            slots = indices([slot for seq in missing for slot in seq.slots], device)
            self._outputs.index_copy_(0, slots, compute(missing, self._kv_cache))
        for seq in held:
            tree.release(seq.path)
        return self._outputs[indices([slot for seq in held for slot in seq.slots], device)]
