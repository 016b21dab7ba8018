"""Does what a model does around its layers, for a pass in which one kernel does the work of them all.

transformers' own loop over the layers would then do nothing, and take a tenth of a lone match's time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mage_sdk.engine.backends.trial import cause_of_failure
from mage_sdk.engine.hardware import indices

type Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class PlainFrame:
    """An embedding and rotary positions before the layers, and a norm after them."""

    embedding: Forward
    rotation: Forward
    norm: Forward

    def __call__(self, tokens: list[int], positions: list[int], layers: Forward, tree: Any) -> Tensor:
        """Return the last hidden vector of each token."""
        ids, places = indices(tokens + positions, torch.device("cpu")).view(2, 1, -1)
        hidden = self.embedding(ids).float()
        return self.norm(layers(hidden, position_embeddings=self.rotation(hidden, places), tree=tree))[0]


def plain_frame(
    model: Any,
    layers: Sequence[nn.Module],
    tokens: list[int],
    positions: list[int],
    run: Callable[[dict[nn.Module, Forward]], Tensor],
) -> PlainFrame | None:
    """Return the model's frame, if that gives what the model does. `run` is the model, with stand-ins."""
    base = model.base_model
    if not (hasattr(base, "rotary_emb") and hasattr(base, "norm")):
        return None
    frame = PlainFrame(model.get_input_embeddings(), base.rotary_emb, base.norm)

    def all_layers(hidden: Tensor, **keywords: Any) -> Tensor:
        for _ in layers:
            hidden = _marked(hidden, **keywords)
        return hidden

    def difference() -> str | None:
        ours = frame(tokens, positions, all_layers, None)
        return None if torch.equal(ours, run(dict.fromkeys(layers, _marked))) else "they differ"

    return None if cause_of_failure(difference) else frame


def _marked(hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
    """Stand in for a layer, with an output that shows what it was given."""
    cos, sin = position_embeddings
    return hidden + (cos + 2 * sin).mean(-1, keepdim=True)
