"""Floating-point arithmetic on the total reward of an episode."""

from collections.abc import Iterable
from math import isfinite

from mage_sdk.support.errors import MageError

RELATIVE_TOLERANCE = 1e-6
"""About 8 float32 epsilons, since environments often compute their rewards in float32."""


def add_reward(total: float, reward: float) -> float:
    """Return `total + reward`, which must be finite, or JSON could not store it."""
    if not isfinite(result := total + reward):
        raise MageError(f"adding the reward {reward:g} to the total {total:g} overflows; scale rewards down")
    return result


def clamp_rounding_error(total: float, rewards: Iterable[float], reward_range: tuple[float, float]) -> float:
    """Clamp `total`, the sum of `rewards`, to `reward_range` if only rounding error puts it outside."""
    low, high = reward_range
    if low <= total <= high:
        return total
    bound = float(low if total < low else high)
    tolerance = RELATIVE_TOLERANCE * max(sum(map(abs, rewards)), min(high - low, 1.0))
    return bound if abs(total - bound) <= tolerance else total
