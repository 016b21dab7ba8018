"""The 43 bots of the International RoShamBo Programming Competitions, which OpenSpiel ships as C++."""

import ctypes
from collections.abc import Callable
from functools import cache
from random import Random
from threading import Lock
from typing import Any, override

from mage_sdk.games.rps.throws import WholeMatchBot
from mage_sdk.games.spiel import require_openspiel, spiel_game
from mage_sdk.support.errors import MageError
from mage_sdk.support.specs import one_of

MOST_THROWS = 1000
"""The bots keep their history in arrays of this length, and would write past the end."""

_GAME = f"repeated_game(stage_game=matrix_rps(),num_repetitions={MOST_THROWS})"
_RANDOM_LOCK = Lock()
_RANDOM_STATE = ctypes.create_string_buffer(128)


@cache
def names() -> tuple[str, ...]:
    """Return the names of the 43 bots, in alphabetical order."""
    require_openspiel()
    import pyspiel

    if not hasattr(pyspiel, "make_roshambo_bot"):
        raise MageError("this build of OpenSpiel has no RoShamBo bots")
    return tuple(sorted(pyspiel.roshambo_bot_names()))


class Roshambo(WholeMatchBot):
    """One of the 43 RoShamBo competition bots, for measuring only. With no name, each deal draws one."""

    def __init__(self, name: str | None = None) -> None:
        self._names = names() if name is None else (one_of("name", name, names()),)

    @staticmethod
    def _check_match(game: Any, episodes: int, max_turns: int | None) -> None:
        _check_length(episodes * min(game.max_turns, max_turns or game.max_turns))

    def start_match(self, rng: Random) -> None:
        import pyspiel

        self._bot = _seeded(rng, pyspiel.make_roshambo_bot, 0, rng.choice(self._names))
        self._state = spiel_game(_GAME).new_initial_state()
        self._played = 0
        self._next: int | None = None

    @override
    def record(self, own: int, theirs: int) -> None:
        self._state.apply_actions([own, theirs])
        self._played, self._next = self._played + 1, None

    @override
    def throw(self, rng: Random) -> int:
        if self._next is None:  # it may be stepped only once a round, so a throw outlasts a forfeit
            _check_length(self._played + 1)
            self._next = _seeded(rng, self._bot.step, self._state)
        return self._next


def _check_length(throws: int) -> None:
    if throws > MOST_THROWS:
        raise MageError(
            f"a RoShamBo bot plays at most {MOST_THROWS:,} throws in a match, and this one has {throws:,}; "
            "lower rounds or episodes"
        )


def _seeded[Result](rng: Random, work: Callable[..., Result], *arguments: Any) -> Result:
    """Run `work` with C's global `random()` seeded from `rng`, and then put back the process's own state."""
    libc = _libc()
    with _RANDOM_LOCK:
        earlier = libc.initstate(rng.getrandbits(31), _RANDOM_STATE, len(_RANDOM_STATE))
        try:
            return work(*arguments)
        finally:
            libc.setstate(earlier)


@cache
def _libc() -> ctypes.PyDLL:
    libc = ctypes.PyDLL(None)
    libc.initstate.argtypes = (ctypes.c_uint, ctypes.c_void_p, ctypes.c_size_t)
    libc.setstate.argtypes = (ctypes.c_void_p,)
    libc.initstate.restype = libc.setstate.restype = ctypes.c_void_p
    return libc
