"""A model's linear layers, with any adapter on any span of the tokens in a pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from mage_sdk.engine.kernels.matmul import Matmul
from mage_sdk.engine.lora.adapter import Adapter, layer_of
from mage_sdk.support.errors import MageError

_MAMBA_MODEL_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_MAMBA_EXCLUDED = (".out_proj", ".dt_proj")
"""In those models, peft refuses a LoRA on `out_proj`, and the mixer reads `dt_proj.weight` directly."""


class Span(NamedTuple):
    adapter: Adapter
    tokens: slice


class Projections:
    """Takes over each linear layer's `forward`. The weights stay where they are, and are never merged.

    peft's layers would add a fresh output and several passes over it; here a LoRA is two small products.
    """

    def __init__(self, model: Any) -> None:
        head = model.get_output_embeddings()
        layers = {
            name: module
            for name, module in model.named_modules()
            if type(module) in (nn.Linear, Conv1D) and module is not head
        }
        self.matmuls = {name: Matmul(layer) for name, layer in layers.items()}
        prefix = _language_prefix(model)
        excluded = _MAMBA_EXCLUDED if model.config.model_type in _MAMBA_MODEL_TYPES else ()
        self._trainable = [name for name in layers if name.startswith(prefix) and not name.endswith(excluded)]
        self.transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
        self._spans: Sequence[Span] = ()
        self._fitted: WeakKeyDictionary[Adapter, Adapter] = WeakKeyDictionary()
        for name, layer in layers.items():
            # An adapter may have been made on the language model alone, where its names are shorter.
            alias = f"model.{name.removeprefix(prefix)}" if prefix and name.startswith(prefix) else name
            self.matmuls[alias] = self.matmuls[name]
            layer.forward = partial(self._project, name, alias, self.matmuls[name])

    def in_top_layers(self, count: int | None) -> list[str]:
        """Return the names of the projections in the language model's last `count` layers, or in all."""
        if not (names := self._trainable):
            raise MageError("this model cannot take a LoRA: its linear layers are quantised, or it has none")
        first = 0 if count is None else max(map(layer_of, names)) + 1 - count
        return [name for name in names if layer_of(name) >= first]

    def release(self) -> None:
        """Give the layers their own `forward` back. Until then, a cycle keeps the weights in memory."""
        for matmul in set(self.matmuls.values()):
            del matmul.layer.forward

    def fitted(self, adapter: Adapter) -> Adapter:
        """Return a cached copy on the model's device and in its dtype. Another model's is refused."""
        if adapter not in self._fitted:
            loras = {}
            for name, lora in adapter.loras.items():
                weight = self.matmuls[name].weight if name in self.matmuls else None
                if weight is None or weight.shape != (len(lora.up), lora.down.shape[1]):
                    raise MageError(
                        f"the adapter in {adapter.source} does not fit this model's projection {name}"
                    )
                loras[name] = lora._replace(down=lora.down.to(weight), up=lora.up.to(weight))
            roles = {role: self.fitted(own) for role, own in adapter.roles.items()}
            self._fitted[adapter] = replace(adapter, loras=loras, roles=roles)
        return self._fitted[adapter]

    @property
    def first_adapted_layer(self) -> int | None:
        """The number of the lowest layer that an adapter changes at present, if any does."""
        return min((span.adapter.first_layer for span in self._spans), default=None)

    @contextmanager
    def adapted(self, spans: Sequence[Span]) -> Iterator[None]:
        """Apply each span's adapter to its tokens, in every forward pass of this block."""
        before, self._spans = self._spans, spans
        try:
            yield
        finally:
            self._spans = before

    def _project(self, name: str, alias: str, matmul: Matmul, inputs: Tensor) -> Tensor:
        if inputs.dtype == torch.float32:  # the residual stream may be wider than the weights
            inputs = inputs.to(matmul.layer.weight.dtype)
        loras = [
            (lora, tokens)
            for adapter, tokens in self._spans
            if (lora := adapter.loras.get(name) or adapter.loras.get(alias))
        ]
        if not loras:
            return matmul(inputs)
        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = matmul(rows)
        for lora, tokens in loras:
            whole = tokens == slice(None)  # a slice's gradient would be copied into a zeroed whole
            low_rank = linear(rows if whole else rows[tokens], lora.down.to(rows.dtype))
            target = outputs if whole else outputs[tokens]
            target.addmm_(low_rank, lora.up.to(rows.dtype).T, alpha=lora.scale)
        return outputs.reshape(*inputs.shape[:-1], -1)


def language_model(model: Any) -> Any:
    """Return the part of a model that reads text, which is all of it unless it has a vision tower."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def _language_prefix(model: Any) -> str:
    part = language_model(model)
    return next(f"{name}." if name else "" for name, module in model.named_modules() if module is part)
