"""The rule that turns a gradient into a step, and the moments that it keeps for each weight."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from trainer.config.recipe import OptimizerConfig
from trainer.distributed.weights import Moments

MUON_RATE_FACTOR = 5
"""Muon's steps are this much longer than AdamW's. With one length for both, the small model learned less."""
_LARGEST_RATE = 1e30
"""Near float32's limit, Muon would fail before the checks on the weights can name the cause."""


class Optimizer:
    """Steps the weights at the places `for_muon` with Muon, and all others with AdamW."""

    def __init__(
        self, weights: Sequence[Tensor], settings: OptimizerConfig, for_muon: Collection[int]
    ) -> None:
        self._for_muon = for_muon
        others = [place for place in range(len(weights)) if place not in for_muon]
        betas, decay = (settings.beta1, settings.beta2), settings.weight_decay
        adamw = torch.optim.AdamW([weights[p] for p in others], betas=betas, weight_decay=decay, fused=True)
        self._places: dict[torch.optim.Optimizer, list[int]] = {adamw: others}
        if matrices := sorted(for_muon):
            muon = torch.optim.Muon(
                [weights[p] for p in matrices], weight_decay=decay, adjust_lr_fn="match_rms_adamw"
            )
            self._places[muon] = matrices

    def set_rate(self, learning_rate: float) -> None:
        for optimizer in self._places:
            factor = MUON_RATE_FACTOR if isinstance(optimizer, torch.optim.Muon) else 1
            optimizer.param_groups[0]["lr"] = factor * min(learning_rate, _LARGEST_RATE)

    def step(self) -> None:
        for optimizer in self._places:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self._places:
            optimizer.zero_grad()

    def moments(self) -> Moments:
        return {
            places[index]: own
            for optimizer, places in self._places.items()
            for index, own in optimizer.state_dict()["state"].items()
        }

    def restore(self, moments: Moments) -> None:
        """Take the moments of a checkpoint. The settings are the config's, which a resume may change."""
        for optimizer, places in self._places.items():
            own = {index: moments[place] for index, place in enumerate(places) if place in moments}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": own})

    def check(self, moments: Mapping[int, Mapping[str, Tensor]], shapes: Sequence[Sequence[int]]) -> None:
        """Raise `ValueError` unless `moments` fit the weights. AdamW's fused kernel checks no bounds."""
        for place, own in moments.items():
            if place not in range(len(shapes)):
                raise ValueError(f"it has moments for weight {place}, and there are {len(shapes)} weights")
            for name, shape in self._expected(place, list(shapes[place])).items():
                if (found := list(own[name].shape)) != shape:
                    raise ValueError(f"the {name} of weight {place} has the shape {found}, not {shape}")
                if not own[name].isfinite().all():
                    raise ValueError(f"the {name} of weight {place} holds NaN or infinity")

    def _expected(self, place: int, shape: list[int]) -> dict[str, list[int]]:
        if place in self._for_muon:
            return {"momentum_buffer": shape}
        return {"step": [], "exp_avg": shape, "exp_avg_sq": shape}


def save_moments(moments: Moments, path: Path) -> None:
    """Write the optimiser's state to `path`. A failed write raises its `OSError`.

    Given a path, torch writes in C++ and raises a `RuntimeError` without an errno. Given a Python file, it
    may still raise one as it closes the archive, but with the `OSError` as its context.
    """
    with path.open("wb") as file:
        try:
            torch.save({"state": moments}, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
