"""A child's weights, from its parents' checkpoints."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file, save_file

from mage_sdk._internal import WEIGHTS
from mage_sdk._internal.engine import WEIGHTS_FILE
from trainer.optim.optimizer import save_moments
from trainer.optim.target import TARGET_FILE
from trainer.store.checkpoints import METHOD_FOLDER, OPTIMIZER_FILE


def breed(parents: Sequence[Path], noise: float, seed: int, child: Path) -> None:
    """Write a child. Each projection comes whole from one parent, with its optimiser's moments.

    A mean of two LoRAs' factors would not be the mean of their updates. A method's state is the first's.
    """
    rng, generator = Random(seed), torch.Generator().manual_seed(seed)
    adapters = [load_file(parent / WEIGHTS["lora"] / WEIGHTS_FILE) for parent in parents]
    optimizers = [torch.load(p / OPTIMIZER_FILE, map_location="cpu", weights_only=True) for p in parents]
    projections = sorted({name.rpartition(".lora_")[0] for name in adapters[0]})
    weights = {}
    moments = {}
    for projection in projections:
        source = rng.randrange(len(parents))
        for factor in "AB":  # the order in which the learner hands them to its optimiser
            name = f"{projection}.lora_{factor}.weight"
            weight = adapters[source][name]
            size = weight.square().mean().sqrt()
            weights[name] = weight + noise * size * torch.randn(weight.shape, generator=generator)
            if (index := len(weights) - 1) in optimizers[source]["state"]:  # it may have made no step
                moments[index] = optimizers[source]["state"][index]
    folder = shutil.copytree(parents[0] / WEIGHTS["lora"], child / WEIGHTS["lora"])
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    save_moments(moments, child / OPTIMIZER_FILE)
    if (parents[0] / TARGET_FILE).is_file():
        shutil.copyfile(parents[0] / TARGET_FILE, child / TARGET_FILE)
    if (parents[0] / METHOD_FOLDER).is_dir():
        shutil.copytree(parents[0] / METHOD_FOLDER, child / METHOD_FOLDER)
