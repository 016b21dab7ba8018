"""A game and a bot of your own. `nim.toml` plays them."""

from collections.abc import Mapping
from random import Random

from mage_sdk import Move, Observation


class Pile:
    def __init__(self, stones: int) -> None:
        self.stones = stones
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        takes = [str(take) for take in (1, 2, 3) if take <= self.stones]
        return Observation(f"{self.stones} stones are left.", takes or None, view=self.stones)

    def step(self, moves: Mapping[int, Move]) -> list[float]:
        (seat,) = self.to_act
        self.stones -= int(moves[seat].action or 0)
        self.to_act = (1 - seat,) if self.stones else ()
        return [0.0 if self.stones else 1.0 if other == seat else -1.0 for other in (0, 1)]


class Nim:
    seats = 2
    reward_range = (-1.0, 1.0)

    def __init__(self, most: int = 12) -> None:
        self.most = most

    def rules(self, seat: int) -> str:
        return "In turn, take 1, 2 or 3 stones from a pile. Whoever takes the last stone wins."

    def start(self, rng: Random) -> Pile:
        return Pile(rng.randint(5, self.most))


def counter(observation: Observation, rng: Random, slip: float = 0.0) -> str:
    """Leaves a multiple of four, which wins, unless it slips."""
    return str(observation.view % 4 or 1) if rng.random() >= slip else "1"
