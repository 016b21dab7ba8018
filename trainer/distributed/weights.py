"""How the weights that learn lie among the ranks: a replica on each, or a shard on each."""

from collections.abc import Callable, Sequence
from math import sqrt
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from mage_sdk import MageError
from trainer.distributed.group import ProcessGroup

type Moments = dict[int, dict[str, Any]]
"""What the optimiser keeps for each weight, by its place. One that has made no step has none."""


class Replicas:
    def __init__(self, weights: Sequence[Tensor], group: ProcessGroup) -> None:
        self.own = list(weights)
        """What this process's optimiser steps."""
        self._group = group

    def reduce_and_clip(self, max_norm: float) -> float:
        """Give `own` the gradient of all processes together. Returns its norm before clipping."""
        self._group.all_reduce_gradients(self.own)
        return float(nn.utils.clip_grad_norm_(self.own, max_norm))

    def whole_moments(self, own: Moments) -> Moments:
        """Return the moments of whole weights, so that a checkpoint fits any number of ranks."""
        return own

    def own_moments(self, whole: Moments) -> Moments:
        return whole


class Shards(Replicas):
    """The weights of a model that went through `shard_layers`."""

    def __init__(self, weights: Sequence[Tensor], group: ProcessGroup) -> None:
        # The optimiser and the clipping cannot mix sharded tensors with plain ones, so all are given plain.
        super().__init__([w.to_local().detach() if isinstance(w, DTensor) else w for w in weights], group)
        self._sharded = {index: w for index, w in enumerate(weights) if isinstance(w, DTensor)}
        self._copied = [w for w in weights if not isinstance(w, DTensor)]

    @override
    def reduce_and_clip(self, max_norm: float) -> float:
        self._group.all_reduce_gradients(self._copied)
        for index, weight in self._sharded.items():
            if isinstance(weight.grad, DTensor):  # FSDP has added these up
                self.own[index].grad, weight.grad = weight.grad.to_local(), None
        shards = _squared_norm([self.own[index] for index in self._sharded])
        norm = sqrt(sum(self._group.gather(shards)) + _squared_norm(self._copied))
        nn.utils.clip_grads_with_norm_(self.own, max_norm, torch.tensor(norm))
        return norm

    @torch.no_grad()
    def copy_to(self, model: nn.Module | None) -> None:
        """Gather the shards into `model`. Every rank takes part, and one with no whole model gives None."""
        targets = list(model.parameters()) if model else []
        for index, own in enumerate(self.own):
            whole = self._sharded[index].full_tensor() if index in self._sharded else own
            if targets:
                targets[index].copy_(whole)

    @override
    def whole_moments(self, own: Moments) -> Moments:
        def join(moment: Tensor, like: DTensor) -> Tensor | None:
            whole = DTensor.from_local(
                moment, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
            ).full_tensor()
            return None if self._group.rank else whole.cpu()

        return self._changed(own, join)

    @override
    def own_moments(self, whole: Moments) -> Moments:
        def cut(moment: Tensor, like: DTensor) -> Tensor:
            shards = distribute_tensor(moment, like.device_mesh, like.placements, src_data_rank=None)
            return shards.to_local().clone()

        return self._changed(whole, cut)

    def _changed(self, given: Moments, change: Callable[[Tensor, DTensor], Any]) -> Moments:
        moments = {index: dict(entry) for index, entry in sorted(given.items())}
        for index, entry in moments.items():
            if index in self._sharded:
                for name in ("exp_avg", "exp_avg_sq"):
                    entry[name] = change(entry[name], self._sharded[index])
        return moments


def shard_layers(group: ProcessGroup, model: Any, device: torch.device) -> None:
    """Shard a model with FSDP. Its embeddings and head stay whole, as logits are made outside its pass."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise MageError(
            f"optimizer.fsdp: the layers of a {model.config.model_type} model cannot be told apart"
        )
    mesh = init_device_mesh(device.type, (group.size,))
    for layer in layers:
        sharded = fully_shard(layer, mesh=mesh)
        # A sum and not a mean, since each loss is already divided by the whole batch's size.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    whole = {weight for weight in model.parameters() if not isinstance(weight, DTensor)}
    fully_shard(model.base_model, mesh=mesh, ignored_params=whole)


def _squared_norm(weights: Sequence[Tensor]) -> float:
    return float(nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])) ** 2
