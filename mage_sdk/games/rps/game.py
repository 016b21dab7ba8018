"""Repeated rock-paper-scissors, and bots whose habits can be beaten."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import ClassVar

from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.games.rps.generated import Generated
from mage_sdk.games.rps.roshambo import Roshambo
from mage_sdk.games.rps.throws import BEATEN_BY, THROWS, Throws, points
from mage_sdk.support.errors import InvalidMove
from mage_sdk.support.specs import Factory, one_of, probability, whole_number


class RpsState:
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._throws: list[tuple[str, ...]] = [(), ()]
        self.to_act: tuple[int, ...] = (0, 1)

    def observe(self, seat: int) -> Observation:
        own, theirs = self._throws[seat], self._throws[1 - seat]
        text = "First round."
        if own:
            text = f"They play {theirs[-1]}. {('A tie', 'You win', 'You lose')[points(own[-1], theirs[-1])]}."
        anchor = " ".join((str(len(own)), *own[-1:], *theirs[-1:]))
        return Observation(text, THROWS if self.to_act else None, anchor, Throws(own, theirs))

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        thrown = [moves[seat].action or "" for seat in (0, 1)]
        for seat, throw in enumerate(thrown):
            if throw not in THROWS:
                raise InvalidMove("the actions are rock, paper and scissors", seat)
        self._throws = [(*earlier, throw) for earlier, throw in zip(self._throws, thrown, strict=True)]
        if len(self._throws[0]) == self._rounds:
            self.to_act = ()
        return [points(*thrown), -points(*thrown)]

    def draw(self) -> Picture:
        def tile(own: str, theirs: str) -> Tile:
            won = points(own, theirs)
            return Tile(own[0].upper(), "good" if won > 0 else "bad" if won else "muted")

        first, second = (throws[-10:] for throws in self._throws)
        rows = [list(map(tile, first, second, strict=True)), list(map(tile, second, first, strict=True))]
        caption = f"{len(self._throws[0])} of {self._rounds} rounds"
        return Picture([row or [Tile()] for row in rows], "cards", caption=caption)


class Favourite:
    """Plays one throw with the chance `share`, and else any of the three."""

    def __init__(self, throw: str = "rock", share: float = 0.7) -> None:
        self._throw, self._share = one_of("throw", throw, THROWS), probability("share", share)

    def act(self, observation: Observation, rng: Random) -> str:
        return self._throw if rng.random() < self._share else rng.choice(THROWS)


def cycle(observation: Observation, rng: Random) -> str:
    """Goes round rock, paper, scissors, from a random start."""
    own = observation.view.own
    return BEATEN_BY[own[-1]] if own else rng.choice(THROWS)


def copycat(observation: Observation, rng: Random) -> str:
    """Repeats your last throw."""
    seen: Throws = observation.view
    return seen.theirs[-1] if seen.theirs else rng.choice(THROWS)


def counter(observation: Observation, rng: Random) -> str:
    """Plays what beats your last throw."""
    return BEATEN_BY[copycat(observation, rng)]


def sticky(observation: Observation, rng: Random) -> str:
    """Repeats a throw that won, and else plays what beats its own last throw."""
    seen: Throws = observation.view
    return seen.own[-1] if seen.own and points(seen.own[-1], seen.theirs[-1]) > 0 else cycle(observation, rng)


def tally(observation: Observation, rng: Random) -> str:
    """Plays what beats your commonest throw in this episode."""
    return BEATEN_BY[max(rng.sample(THROWS, 3), key=observation.view.theirs.count)]


class Rps:
    """Rounds of rock-paper-scissors. Each pays +1, 0 or -1."""

    seats = 2
    bots: ClassVar[Mapping[str, Factory]] = {
        "favourite": Favourite,
        "cycle": cycle,
        "copycat": copycat,
        "counter": counter,
        "sticky": sticky,
        "tally": tally,
        "generated": Generated,
        "roshambo": Roshambo,
    }
    pool: ClassVar[Mapping[str, float]] = {
        **{f"favourite(throw={throw!r})": 0.1 for throw in THROWS},
        **dict.fromkeys(("cycle", "copycat", "counter", "sticky", "tally"), 0.14),
    }

    def __init__(self, rounds: int = 5) -> None:
        self.max_turns = whole_number("rounds", rounds, 1, 1000)
        self.reward_range = (-float(rounds), float(rounds))

    def rules(self, seat: int) -> str:
        return (
            f"You play {self.max_turns} rounds of rock-paper-scissors. Paper beats rock, scissors beat "
            "paper, and rock beats scissors. A win scores 1 and a loss -1."
        )

    def start(self, rng: Random) -> RpsState:
        return RpsState(self.max_turns)
