"""Adapts any of TextArena's games, as `textarena:ID`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from random import Random
from typing import Any, ClassVar

from mage_sdk.games.pictures import picture_of
from mage_sdk.games.protocol import Move, Observation, Picture
from mage_sdk.games.textarena import catalogue
from mage_sdk.games.textarena.env import IsolatedEnv
from mage_sdk.games.textarena.workarounds import WORKAROUNDS, Workarounds
from mage_sdk.support.errors import MageError, describe
from mage_sdk.support.specs import Spec, whole_number

MAX_SEATS = 15


class TextArenaState:
    def __init__(self, game: TextArenaGame, isolated: IsolatedEnv) -> None:
        self._game, self._isolated = game, isolated

    @property
    def to_act(self) -> tuple[int, ...]:
        return () if self._state.done else (self._state.current_player_id,)

    def observe(self, seat: int) -> Observation:
        news = []
        for sender, text, kind in self._state.observations[seat]:
            if not isinstance(sender, int):  # a game's echo of the move, with its arguments in disorder
                continue
            if sender < 0:
                news.append(text.strip("\n"))
            elif sender != seat or kind.name != "PLAYER_ACTION":
                # Quoted, so that a player's words cannot pass for the game's own.
                name = self._state.role_mapping.get(sender, f"Player {sender}")
                news.append(f"{name}: {json.dumps(text, ensure_ascii=False)}")
        if self._state.done and (reason := self._state.game_info[seat].get("reason")):
            news.append(reason)
        return Observation("\n".join(news))

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        self._isolated.play(moves[self.to_act[0]].action or "")
        return [self._reward(seat) for seat in range(self._game.seats)]

    def succeeded(self, seat: int) -> bool:
        """Return whether the seat won. A single player needs the top reward, since progress is paid too."""
        return (
            self._reward(seat) >= self._game.reward_range[1]
            if self._game.seats == 1
            else self._reward(seat) > 0
        )

    def draw(self) -> Picture:
        return picture_of(self._board())

    @property
    def _state(self) -> Any:
        return self._isolated.env.state

    def _board(self) -> str:
        """Return the game's drawing or, as many have none or one that fails, the last thing that it said."""
        with suppress(Exception):
            return str(self._isolated.env.get_board_str())
        return next((text for sender, text in reversed(self._state.logs) if sender == -1), "")

    def _reward(self, seat: int) -> float:
        return float((self._state.rewards or {}).get(seat, 0)) if self._state.done else 0.0


class TextArenaGame:
    """TextArena's game of this id. Arguments other than `seats` and `reward_range` go to its environment."""

    names = staticmethod(catalogue.ids)
    max_turns = 1000
    """A cap for the games that have none of their own."""
    pool: ClassVar[Mapping[str, float]] = {}

    def __init__(
        self,
        name: str,
        /,
        seats: int | None = None,
        reward_range: tuple[float, float] | None = None,
        **arguments: Any,
    ) -> None:
        self._entry, self._arguments = catalogue.find(name), arguments
        self._title = name.partition("-v")[0]
        Spec(self._title, {**self._entry.arguments, **arguments}).check_arguments(self._entry.kind)
        self._workarounds = WORKAROUNDS.get(self._entry.family, Workarounds())
        self._cached_deal = lru_cache(256)(self._deal)
        self.reward_range = reward_range or self._workarounds.reward_range
        self.seats = self._first_accepted(
            self._usual_seats() if seats is None else [whole_number("seats", seats, 1, MAX_SEATS)]
        )

    def rules(self, seat: int) -> str:
        """Name the game. Its own rules come with the first turn, as they may hold a secret of the deal."""
        return f"You play {self._title}. Only your action reaches the game, so put any brackets inside it."

    def start(self, rng: Random) -> TextArenaState:
        seed = rng.getrandbits(31)
        isolated = self._cached_deal(seed).clone() if self._workarounds.slow_deal else self._deal(seed)
        return TextArenaState(self, isolated)

    def _deal(self, seed: int) -> IsolatedEnv:
        return IsolatedEnv(self._entry, self._arguments, self.seats, seed)

    def _usual_seats(self) -> list[int]:
        arguments = {**self._entry.arguments, **self._arguments}
        stated = [count for key, count in arguments.items() if key.endswith("num_players")]
        return stated or [2, 1, *range(3, MAX_SEATS + 1)]

    def _first_accepted(self, counts: Sequence[int]) -> int:
        """Return the first number of seats that the game starts with. TextArena tells only by refusing."""
        faults = []
        for seats in counts:
            try:
                IsolatedEnv(self._entry, self._arguments, seats, 0)
                return seats
            except Exception as fault:
                faults.append(fault)
        if isinstance(faults[0], FileNotFoundError):
            raise MageError("TextArena does not ship the files that it reads")
        raise MageError(f"TextArena cannot start it: {describe(faults[0])}")
