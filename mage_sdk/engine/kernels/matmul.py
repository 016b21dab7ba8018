"""A linear layer's matrix product, in the form that is quickest for its number of rows."""

from math import gcd, inf, prod

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from mage_sdk.engine.kernels.library import Kernels, kernels_for, native_lanes

FEW_ROWS = 128
BLOCK_ROWS = 64
"""This many rows stay in the processor's cache while the weights pass by."""


def is_plain(weight: Tensor) -> bool:
    """Say whether a weight lies whole in this process's memory. FSDP swaps a sharded one for each pass."""
    return type(weight.detach()) is Tensor and weight.is_cpu


def product_kernels(source: str, *weights: Tensor) -> Kernels | None:
    """Return `source`, compiled for products with these weights, or None if it cannot take them all."""
    lanes, dtype = native_lanes(), weights[0].dtype
    if not lanes or not all(is_plain(w) and w.is_contiguous() and w.dtype == dtype for w in weights):
        return None
    if dtype == torch.bfloat16 and not (lanes == 16 and torch.cpu.get_capabilities().get("avx512_bf16")):
        return None
    if any(weight.shape[1] * weight.element_size() % (4 * lanes) for weight in weights):
        return None
    return kernels_for(weights[0], source, LANES=lanes, BLOCK=BLOCK_ROWS)


def most_kernel_rows(dtype: torch.dtype) -> float:
    """Return the number of rows beyond which torch's product is quicker than ours."""
    features = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16:
        return 8 if features.get("amx_bf16") else inf  # oneDNN uses AMX's matrix units, and we do not
    # On Intel with AVX-512, MKL is quicker beyond FEW_ROWS. On AMD it stays a quarter slower.
    return FEW_ROWS if native_lanes() == 16 and "AMD" not in features.get("cpu_name", "") else inf


class Matmul:
    """Computes a layer's `inputs @ weight.T + bias`.

    With few rows it avoids plain BLAS, which would spend its time on repacking the weights.
    """

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        self.layer = layer
        self._first_weight = weight = self.weight.detach()
        self._kernels = product_kernels("matmul.c", weight)
        self._most_rows = most_kernel_rows(weight.dtype)
        self._shares = None
        if is_plain(weight) and weight.dtype == torch.float32:
            self._shares = weight.view(gcd(len(weight), torch.get_num_threads()), -1, weight.shape[1])

    @property
    def weight(self) -> Tensor:
        """The layer's weight as [outputs, inputs], however the layer stores it."""
        return self.layer.weight.T if isinstance(self.layer, Conv1D) else self.layer.weight

    def __call__(self, inputs: Tensor, unrounded: bool = False) -> Tensor:
        """With `unrounded`, the outputs stay in float32 if they were summed in that."""
        *batch, width = inputs.shape
        count, weight, bias = prod(batch), self.weight, self.layer.bias
        if (self._kernels is None and self._shares is None) or torch.is_grad_enabled():
            return linear(inputs, weight, bias)
        columns, own_width = weight.shape
        # The kernel checks nothing, so whatever it was not made for is left to torch to compute or refuse.
        usual = inputs.is_cpu and inputs.dtype == weight.dtype and width == own_width
        if not (usual and weight.is_cpu and weight.is_set_to(self._first_weight)):
            return linear(inputs, weight, bias)
        if self._kernels and count <= self._most_rows:
            rows = inputs.float().contiguous()
            outputs, packed = rows.new_empty(*batch, columns), rows.new_empty(BLOCK_ROWS, width)
            self._kernels.call("matmul", rows, weight, outputs, packed, count, columns, width)
        elif self._shares is not None and count <= FEW_ROWS:  # each thread takes a share of the weights
            rows = inputs.reshape(1, count, width).expand(len(self._shares), -1, -1)
            outputs = torch.bmm(rows, self._shares.mT).transpose(0, 1).reshape(*batch, columns)
        else:
            return linear(inputs, weight, bias)
        if bias is not None:
            outputs.add_(bias)
        return outputs if unrounded else outputs.to(weight.dtype)
