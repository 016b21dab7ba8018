"""The three throws, and what a bot sees of them."""

from abc import ABC, abstractmethod
from random import Random
from typing import NamedTuple

from mage_sdk.games.protocol import Observation

THROWS = ("rock", "paper", "scissors")
BEATEN_BY = {"rock": "paper", "paper": "scissors", "scissors": "rock"}


class Throws(NamedTuple):
    """What a bot sees: both seats' throws in this episode so far."""

    own: tuple[str, ...]
    theirs: tuple[str, ...]


def points(own: str, theirs: str) -> int:
    return (own == BEATEN_BY[theirs]) - (theirs == BEATEN_BY[own])


class WholeMatchBot(ABC):
    """A bot that is told each round once, as one run over all episodes. A throw is its index in `THROWS`."""

    _recorded = 0
    """How many rounds of this episode it has been told."""

    @abstractmethod
    def record(self, own: int, theirs: int) -> None:
        """Take in a round that was played."""

    @abstractmethod
    def throw(self, rng: Random) -> int:
        """Return the next throw. If the opponent forfeits, it is never played, and so never recorded."""

    def act(self, observation: Observation, rng: Random) -> str:
        self._catch_up(observation.view)
        return THROWS[self.throw(rng)]

    def observe_end(self, observation: Observation) -> None:
        self._catch_up(observation.view)
        self._recorded = 0

    def _catch_up(self, seen: Throws) -> None:
        for index in range(self._recorded, len(seen.own)):
            self.record(THROWS.index(seen.own[index]), THROWS.index(seen.theirs[index]))
        self._recorded = len(seen.own)
