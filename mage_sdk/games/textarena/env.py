"""Runs one TextArena environment with global state of its own, and takes back the moves that it refuses."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any, NoReturn

from mage_sdk.games.isolation import OwnGlobals
from mage_sdk.games.textarena.catalogue import Entry
from mage_sdk.games.textarena.workarounds import WORKAROUNDS, Workarounds
from mage_sdk.support.errors import InvalidMove

_ILLEGAL = "it is not a legal move"


class _Refused(BaseException):
    """Raised when a game refuses a move. It is not an `Exception`, which some games would catch."""


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    """Raise `_Refused` with the first text among the arguments. Some games pass a reward as the reason."""
    reasons = (value for value in (*arguments, *keywords.values()) if isinstance(value, str))
    raise _Refused(next(reasons, _ILLEGAL))


class IsolatedEnv:
    def __init__(self, entry: Entry, arguments: Mapping[str, Any], seats: int, seed: int) -> None:
        self._entry, self._arguments, self._seats, self._seed = entry, arguments, seats, seed
        self._workarounds = WORKAROUNDS.get(entry.family, Workarounds())
        self._played: list[str] = []
        self._saved: tuple[bytes, OwnGlobals, int] | None = None
        """A copy from an earlier turn, in memory only, and how many moves it has had."""
        self._deal()

    def play(self, action: str) -> None:
        """Play a move. An invalid one is undone, since TextArena would count it and may half play it."""
        action = self._workarounds.read_move(self.env, action)
        refusals: tuple[type[BaseException], ...] = (_Refused, *self._workarounds.refusals)
        try:
            self._step(action)
        except refusals as refused:
            self._restore()
            raise InvalidMove(str(refused) if isinstance(refused, _Refused) else _ILLEGAL) from None
        self._played.append(action)

    def clone(self) -> IsolatedEnv:
        """Return another environment with the same deal. This one must have had no move."""
        self._save()
        clone = copy(self)
        clone._played = []
        clone._restore()
        return clone

    def _deal(self) -> None:
        """Deal in a new environment, since a reused one shuffles its deck in place."""
        self._globals = OwnGlobals(self._seed)
        with self._globals.swapped_in():
            self.env = self._entry.kind(**deepcopy({**self._entry.arguments, **self._arguments}))
            self.env.reset(num_players=self._seats, seed=self._seed)
            self.env.state.set_invalid_move = _refuse
            self._workarounds.after_turn(self.env)

    def _step(self, action: str) -> None:
        for wrapper in self._entry.action_wrappers:
            action = wrapper(self.env).action(action)
        with self._globals.swapped_in():
            self.env.get_observation()  # the mover has read its news
            self.env.step(action)
            self._workarounds.after_turn(self.env)

    def _restore(self) -> None:
        """Go back to the last accepted move, by replaying from the saved copy or from the deal."""
        done = 0
        if self._saved:
            pickled, streams, done = self._saved
            self.env, self._globals = pickle.loads(pickled), copy(streams)
        else:
            self._deal()
        for action in self._played[done:]:
            self._step(action)
        if not self._saved or done < len(self._played):
            self._save()

    def _save(self) -> None:
        with suppress(pickle.PicklingError, AttributeError, TypeError):  # it holds a lambda
            self._saved = pickle.dumps(self.env), copy(self._globals), len(self._played)
