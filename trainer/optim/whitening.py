"""Makes a LoRA's steps small along the directions in which its inputs are large.

A pretrained model's activations are mostly a few directions that all tokens share, thousands of times
stronger than those that tell two states apart. Plain Adam must step so gently that it barely learns these.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from mage_sdk._internal.engine import Adapter, Backend, Lora

SAMPLE_TOKENS = 512
DAMPING = 0.1
"""As a share of the inputs' mean square. Directions much weaker than this are left as they are."""


class Whitener:
    """Multiplies by `(I + C / d) ** -0.5`, for the inputs' second moment `C` and the damping `d`."""

    def __init__(self, inputs: Tensor) -> None:
        inputs = inputs.float().cpu()
        # From the tokens' side, since they are fewer than a large model's width.
        overlaps = inputs @ inputs.T
        if not overlaps.isfinite().all():  # whiten nothing; the check of the gradient will name the cause
            inputs, overlaps = inputs[:0], overlaps[:0, :0]
        energies, mixtures = torch.linalg.eigh(overlaps)
        damping = DAMPING * energies.sum().clamp(min=1e-30) / inputs.shape[1]
        strong = energies > damping / 100
        energies, mixtures = energies[strong], mixtures[:, strong]
        self._directions: Tensor = (mixtures * energies.rsqrt()).T @ inputs
        self._removed: Tensor = 1 - (1 + energies / damping).rsqrt()

    def __call__(self, rows: Tensor) -> Tensor:
        directions = self._directions.to(rows)
        return rows - (rows @ directions.T * self._removed.to(rows)) @ directions


class Whitening:
    """Whitens the steps on one batch. It is measured anew from each, so a checkpoint need not hold it."""

    @torch.no_grad()
    def __init__(self, loras: Mapping[str, Lora], whiteners: Mapping[str, Whitener]) -> None:
        self._pairs = [(loras[name], whiten) for name, whiten in whiteners.items()]
        for lora, whiten in self._pairs:
            if not lora.up.any():  # it is new, so this does not change the policy
                lora.down.copy_(whiten(lora.down))

    @torch.no_grad()
    def step(self, plain_step: Callable[[], object]) -> None:
        """Take the step that `plain_step` would take if the inputs were whitened."""
        before = []
        for lora, whiten in self._pairs:
            if (down := lora.down).grad is not None:
                down.grad.copy_(whiten(down.grad))
                before.append((down, down.clone(), whiten))
        plain_step()
        for down, earlier, whiten in before:
            down.copy_(earlier + whiten(down - earlier))


@torch.no_grad()
def measure_inputs(backend: Backend, adapter: Adapter, rows: Sequence[list[int]]) -> dict[str, Whitener]:
    """Return a whitener for each of the adapter's projections, from as many rows as one pass takes."""
    rows = rows[:SAMPLE_TOKENS]
    while len(backend.pieces(rows, 2 * SAMPLE_TOKENS)) > 1:
        rows = rows[: len(rows) * 3 // 4]
    whiteners: dict[str, Whitener] = {}
    last: tuple[Tensor, Whitener] | None = None

    def note(name: str, _: torch.nn.Module, arguments: tuple[Tensor]) -> None:
        nonlocal last
        if last is None or last[0] is not arguments[0]:  # queries, keys and values have one input
            inputs = arguments[0].flatten(0, -2)[1:]  # the first token's are outliers
            last = arguments[0], Whitener(inputs[:: len(inputs) // SAMPLE_TOKENS + 1])
        whiteners[name] = last[1]

    layers = {name: backend.projections.matmuls[name].layer for name in adapter.loras}
    hooks = [layer.register_forward_pre_hook(partial(note, name)) for name, layer in layers.items()]
    try:
        with backend.using(adapter):
            backend.states(sorted(rows), [[0]] * len(rows))
    finally:
        for hook in hooks:
            hook.remove()
    return whiteners
