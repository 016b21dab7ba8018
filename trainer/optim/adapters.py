"""The LoRAs that a learner starts from."""

import warnings
from functools import partial
from math import sqrt
from pathlib import Path

import torch
from torch import Tensor

from mage_sdk import MageWarning
from mage_sdk._internal import derive_seed
from mage_sdk._internal.engine import Adapter, Backend, Lora, read_adapter
from trainer.config.recipe import OptimizerConfig


def trainable_adapter(backend: Backend, folder: str | None, settings: OptimizerConfig, seed: int) -> Adapter:
    """Return a copy in float32 of the adapter in `folder`, or a new one.

    A role that has no LoRA yet gets a copy of the common one, under which it has played so far.
    """
    start = read_adapter(Path(folder)) if folder else _new_adapter(backend, settings, seed)
    backend.fitted(start)
    adapter = _copy(start, backend.device)
    adapter.roles = {role: _copy(start.for_role(role), backend.device) for role in sorted(settings.roles)}
    return adapter


def factors_of(adapter: Adapter) -> list[Tensor]:
    """Return the factors of the common LoRA and then those of each role's, in the optimiser's order."""
    loras = (lora for own in (adapter, *adapter.roles.values()) for lora in own.loras.values())
    return [factor for lora in loras for factor in (lora.down, lora.up)]


def warn_of_frozen_experts(backend: Backend, adapter: Adapter) -> None:
    """Name the modules that `adapter` trains, if the model has experts that it cannot adapt.

    transformers stacks a layer's experts in 3D parameters, which are not linear layers.
    """
    parameters = (parameter for layer in backend.layers for parameter in layer.named_parameters())
    if any("expert" in name and weight.ndim == 3 for name, weight in parameters):
        modules = ", ".join(sorted({".".join(name.split(".")[-2:]) for name in adapter.loras}))
        advice = "the routed experts stay frozen unless optimizer.tune = 'full'"
        warnings.warn(f"the LoRA trains only {modules}; {advice}", MageWarning, 1)


def _copy(adapter: Adapter, device: torch.device) -> Adapter:
    own = partial(Tensor.to, device=device, dtype=torch.float32, copy=True)
    loras = {
        name: Lora(own(lora.down), own(lora.up), lora.scale) for name, lora in sorted(adapter.loras.items())
    }
    return Adapter(loras, adapter.source)


def _new_adapter(backend: Backend, settings: OptimizerConfig, seed: int) -> Adapter:
    """Return a LoRA on the trainable projections, initialised as in PEFT so that it changes nothing yet."""
    generator = torch.Generator().manual_seed(derive_seed("adapter", seed))
    loras = {}
    for name in backend.projections.in_top_layers(settings.top_layers):
        outputs, inputs = backend.projections.matmuls[name].weight.shape
        down = torch.empty(settings.rank, inputs).uniform_(-1, 1, generator=generator) / sqrt(inputs)
        loras[name] = Lora(down, torch.zeros(outputs, settings.rank), settings.alpha / settings.rank)
    return Adapter(loras, "the learner")
