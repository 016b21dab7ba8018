"""A player is whatever holds a seat: an agent at play, a bot or a person."""

from typing import Protocol, runtime_checkable

from mage_sdk.games.protocol import Move, Observation


@runtime_checkable
class Player(Protocol):
    async def act(self, observation: Observation) -> Move:
        """Return a move. Its action is None if the player has no valid one."""

    async def reject(self, reason: str) -> Move:
        """Return another move, since the last one was not accepted."""

    def observe(self, text: str, reward: float = 0.0) -> None:
        """Take in news that needs no answer."""

    async def end_episode(self, reward: float = 0.0, outcome: str = "", *, reflect: bool = True) -> None:
        """Close the episode. `reward` is what it earned beyond the rewards already observed."""
