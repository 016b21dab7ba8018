"""Models whose output at a position depends on the length of the whole forward pass, past a threshold.

The reference for such a model is one plain forward pass over exactly the prefix that ends at the position.
The parity check cannot detect them, because a row past the threshold would take minutes to run on a CPU.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LengthThreshold:
    tokens: int
    component: str
    """The part of the model that changes in a pass of more than `tokens` tokens."""
    is_causal_above: bool
    """Whether all passes that are longer than `tokens` agree on the positions that they share."""

    def get_pass_length(self, position: int, row_length: int) -> int:
        """Return the length of the row's longest prefix whose pass is exact at `position`."""
        if position < self.tokens:
            return min(row_length, self.tokens)
        return row_length if self.is_causal_above else position + 1

    def can_extend_cache(self, cached_tokens: int) -> bool:
        """Return whether a KV cache of `cached_tokens` tokens is valid for one more token."""
        return cached_tokens < self.tokens or (self.is_causal_above and cached_tokens > self.tokens)


def find_length_threshold(config: Any, context: int) -> LengthThreshold | None:
    """Return the model's threshold, if it has one that a sequence of `context` tokens exceeds."""
    text_config = config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and (tokens := rope.get("original_max_position_embeddings")):
        threshold = LengthThreshold(tokens, "position encoding", is_causal_above=True)
    elif tokens := getattr(text_config, "keep_window_size", None):
        # Doge keeps the top-k keys. Repeated tokens tie, and torch breaks ties by the length of the row.
        threshold = LengthThreshold(tokens, "attention mask", is_causal_above=False)
    else:
        return None
    return threshold if context > threshold.tokens else None


def explain_length_threshold(config: Any, context: int) -> str | None:
    """Return why sequences of up to `context` tokens cannot share a pass, or None if they can."""
    if threshold := find_length_threshold(config, context):
        tokens = threshold.tokens
        return f"its {threshold.component} changes past {tokens} tokens; context={tokens} would avoid that"
    return None
