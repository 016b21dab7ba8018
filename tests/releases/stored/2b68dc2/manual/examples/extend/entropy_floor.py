"""A loss term: it keeps the agent exploring, but leaves it alone while it explores enough."""

from torch import Tensor

from trainer import Tokens


def entropy_floor(tokens: Tokens, floor: float = 0.3, weight: float = 1.0) -> Tensor:
    """Penalise each decision by how far its entropy, in nats, has fallen below `floor`."""
    shortfall = (floor - tokens.entropy).clamp(min=0)
    tokens.metrics["below_floor"] = shortfall > 0
    return weight * shortfall
