"""Turns last hidden vectors into logits, so that only those that are asked for are computed."""

from math import prod
from typing import Any, override

import torch
from torch import Tensor
from torch.nn.functional import linear

from mage_sdk.engine.kernels.matmul import Matmul


class OutputHead:
    """A model's output layer, with the scale and the cap that its config gives the logits."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self._layer = model.get_output_embeddings()
        self._whole = Matmul(self._layer)
        factors = (getattr(config, key, None) or 1 for key in ("logit_scale", "lm_head_multiplier"))
        self._scale = prod(factors) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)

    @property
    def weight(self) -> Tensor:
        return self._whole.weight

    def logits(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        if tokens is None:
            logits: Tensor = _WholeVocabulary.apply(
                self._whole, states.to(self.weight.dtype), self.weight, self._layer.bias
            )
        else:
            # So few rows cost nothing in float32, and bfloat16 would move a choice's odds by some percent.
            bias = None if self._layer.bias is None else self._layer.bias[tokens].float()
            logits = linear(states.float(), self.weight[tokens].float(), bias)
        if self._scale != 1:
            logits = logits * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits


class _WholeVocabulary(torch.autograd.Function):
    """Gives training the logits that play has. Rounded to bfloat16, those near 16 would be up to 0.06 off."""

    @staticmethod
    @override
    def forward(context: Any, product: Matmul, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(states, weight)
        return product(states, unrounded=True).float()

    @staticmethod
    @override
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = context.saved_tensors
        _, for_states, for_weight, for_bias = context.needs_input_grad
        gradient = gradient.to(weight.dtype)
        return (
            None,
            gradient @ weight if for_states else None,
            gradient.T @ states if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
