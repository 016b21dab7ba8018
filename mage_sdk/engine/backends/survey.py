"""Watches one forward pass, to learn the shape of a model's attention and whether a tree can stand in."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mage_sdk.engine.backends.attention import Layout
from mage_sdk.engine.backends.scoring import Scoring

TOKENS = 5


class AttentionCall(NamedTuple):
    """What one layer gave its attention, as [1, head, token, width], and what it got back."""

    layer: int
    queries: Tensor
    keys: Tensor
    values: Tensor
    scoring: Scoring
    attended: Tensor


class Survey:
    """Stands in for the tree in a pass of `TOKENS` tokens, and notes what each layer does."""

    def __init__(self) -> None:
        self.calls: list[AttentionCall] = []
        self.layer_keywords: list[dict[str, Any]] = []
        self._rows: set[int] = set()
        self._generator = torch.Generator().manual_seed(0)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        _, heads, tokens, _ = queries.shape
        attended = torch.randn(1, tokens, heads, values.shape[-1], generator=self._generator).to(values)
        self.calls.append(AttentionCall(layer, queries, keys, values, scoring, attended))
        return attended

    def watch(
        self, run: Callable[[], object], layers: Sequence[nn.Module], linears: Iterable[nn.Module]
    ) -> None:
        """Call `run`, and note the inputs of these layers and of these linear layers."""

        def note_layer(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            self.layer_keywords.append(keywords | {"tree": None})

        def note_rows(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            self._rows.add(arguments[0].shape[:-1].numel())

        hooks = [layer.register_forward_pre_hook(note_layer, with_kwargs=True) for layer in layers]
        hooks += [linear.register_forward_pre_hook(note_rows) for linear in linears]
        try:
            run()
        finally:
            for hook in hooks:
                hook.remove()

    def obstacle(self, depth: int) -> str | None:
        """Say why one KV cache and one packed pass cannot serve the `depth` layers that were watched."""
        if [call.layer for call in self.calls] != list(range(depth)) or len(self.layer_keywords) != depth:
            return "its layers do not each attend once"
        if len({(c.queries.shape, c.keys.shape, c.values.shape) for c in self.calls}) != 1:
            return "its layers have heads of different shapes"
        if self.calls[0].keys.shape != self.calls[0].values.shape:
            return "its keys and values have different shapes"
        if self._rows - {TOKENS}:  # an adapter is given a span of the pass's tokens
            return "some of its linear layers do not see each token once"
        return None

    @property
    def layout(self) -> Layout:
        _, key_heads, _, width = self.calls[0].keys.shape
        is_capped = any(call.scoring.cap for call in self.calls)
        return Layout(self.calls[0].queries.shape[1], key_heads, width, is_capped)
