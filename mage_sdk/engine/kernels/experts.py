"""A mixture of experts' two products, each in one call of C.

torch runs the experts one after another, and repacks the weights of each for its dozen rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from mage_sdk.engine.kernels.library import Kernels
from mage_sdk.engine.kernels.matmul import BLOCK_ROWS, is_plain, product_kernels

PROJECTIONS = ("gate_up_proj", "down_proj")


class ExpertsKernel:
    """A `forward` for transformers' module of experts. It reads their weights where they lie."""

    def __init__(self, experts: Any, kernels: Kernels) -> None:
        self._experts, self._kernels = experts, kernels
        self._first_weights = [weight.detach() for weight in _weights(experts)]
        self.count, _, self.hidden_size = self._first_weights[0].shape
        self.dtype = self._first_weights[0].dtype

    def __call__(self, hidden: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        experts, routing = self._experts, (*routing, *named.values())
        weights = _weights(experts)
        is_usual = len(routing) == 2 and hidden.shape == (len(routing[0]), weights[0].shape[2])
        if not (
            is_usual and all(map(Tensor.is_set_to, weights, self._first_weights, strict=True))
        ):  # C checks nothing
            return type(experts).forward(experts, hidden, *routing)  # type: ignore[no-any-return]
        chosen, shares = routing
        owners, order = chosen.flatten().sort()
        tokens, ends = order // chosen.shape[1], owners.bincount(minlength=len(weights[0])).cumsum(0)
        inner = experts._apply_gate(self._project(0, hidden.float().index_select(0, tokens), ends))
        outputs = self._project(1, inner.float().contiguous(), ends)
        places = order.argsort().view_as(chosen)
        # One pass sums each token's rows by their shares.
        return embedding_bag(places, outputs, mode="sum", per_sample_weights=shares.float()).to(hidden.dtype)

    @property
    def hinders_training(self) -> bool:
        """Whether a weight learns while it is laid out for this kernel.

        Fused Adam and the sum over ranks go by the order in memory, so they would pair the wrong numbers.
        """
        return any(w.requires_grad and not w.is_contiguous() for w in self._experts.parameters(recurse=False))

    def restore_layout(self) -> None:
        """Lay the weights out as they were loaded. The kernel can then no longer read them."""
        for weight in self._experts.parameters(recurse=False):
            weight.data = weight.detach().contiguous()

    def _project(self, which: int, rows: Tensor, ends: Tensor) -> Tensor:
        weight = self._first_weights[which]
        count, columns, width = weight.shape
        if rows.shape[1] != width or len(ends) != count:
            raise RuntimeError(f"the experts' kernel needs rows of {width} numbers, for {count} experts")
        outputs = rows.new_empty(len(rows), columns)
        packed = rows.new_empty(torch.get_num_threads(), BLOCK_ROWS, width)
        bias = None
        if self._experts.has_bias:
            bias = (
                getattr(self._experts, f"{PROJECTIONS[which]}_bias")
                .to(weight)
                .view(count, columns)
                .contiguous()
            )
        self._kernels.call("grouped_matmul", rows, weight, bias, outputs, packed, ends, count, columns, width)
        return outputs


def experts_kernel(module: Any) -> ExpertsKernel | None:
    """Return the kernel for a module, if that holds gated experts. Compare the two before you use it.

    Weights that are stored as [expert, input, output] keep their shape, but are laid out anew in memory.
    """
    parameters = dict(module.named_parameters(recurse=False))
    if not (hasattr(module, "is_transposed") and parameters.keys() >= set(PROJECTIONS)):
        return None
    if not all(is_plain(weight) and weight.ndim == 3 for weight in _weights(module)):
        return None
    if not (
        kernels := product_kernels("experts.c", *(weight[0].contiguous() for weight in _weights(module)))
    ):
        return None
    for name, weight in zip(PROJECTIONS, _weights(module), strict=True):
        laid_out = weight.detach().contiguous()
        parameters[name].data = laid_out.mT if module.is_transposed else laid_out
    return ExpertsKernel(module, kernels)


def _weights(experts: Any) -> list[Tensor]:
    """Return both weights as [expert, output, input]."""
    return [
        weight.mT if experts.is_transposed else weight for weight in map(experts.__getattr__, PROJECTIONS)
    ]
