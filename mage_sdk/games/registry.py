"""Finds a game from its spec."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from mage_sdk.games.alfworld.game import AlfWorld
from mage_sdk.games.bandit import Bandit
from mage_sdk.games.gem import GemGame
from mage_sdk.games.grid import Grid
from mage_sdk.games.gym import GymGame, is_environment
from mage_sdk.games.haggle import Haggle
from mage_sdk.games.kuhn import Kuhn
from mage_sdk.games.leduc import Leduc
from mage_sdk.games.lock import Lock
from mage_sdk.games.minesweeper.game import Minesweeper
from mage_sdk.games.openspiel import OpenSpielGame
from mage_sdk.games.protocol import Game
from mage_sdk.games.rps.game import Rps
from mage_sdk.games.signpost import Signpost
from mage_sdk.games.sokoban.game import Sokoban
from mage_sdk.games.textarena.game import TextArenaGame
from mage_sdk.games.tictactoe import TicTacToe
from mage_sdk.games.webshop.game import WebShop
from mage_sdk.support.errors import MageError, unknown
from mage_sdk.support.signatures import get_signature
from mage_sdk.support.sources import cached_until_reload
from mage_sdk.support.specs import Factory, Spec, spelling

GAMES: dict[str, Factory] = {
    "kuhn": Kuhn,
    "leduc": Leduc,
    "tictactoe": TicTacToe,
    "rps": Rps,
    "haggle": Haggle,
    "bandit": Bandit,
    "signpost": Signpost,
    "lock": Lock,
    "grid": Grid,
    "sokoban": Sokoban,
    "minesweeper": Minesweeper,
    "alfworld": AlfWorld,
    "webshop": WebShop,
}
COLLECTIONS: dict[str, type[GemGame | OpenSpielGame | TextArenaGame]] = {
    "openspiel": OpenSpielGame,
    "textarena": TextArenaGame,
    "gem": GemGame,
}
_REPLAYABLE = COLLECTIONS.keys() - {"gem"}
"""The collections whose games a log may name. Some of GEM's environments run an action as code."""
MAX_REWARD = 1e100
"""The largest size of a reward. Ratings sum the squares of millions of them, which must not overflow."""


def load_game(spec: str) -> Game:
    """Return the game that `spec` names, such as `kuhn`, `openspiel:chess` or `bluff.py:Bluff(rounds=2)`.

    Raises:
        MageError: There is no such game, it refuses its arguments, or it does not keep the protocol.
    """
    if ".py:" in spec:
        return _load(spec, Path.cwd())
    variable = getattr(GAMES.get(spec.partition("(")[0].lower()), "data_variable", None)
    return _load(spec, variable and os.environ.get(variable))


@lru_cache(maxsize=1024)
def spelt_game(text: str) -> str:
    """Return a spec with its name in the right case, so that `Kuhn` and `kuhn` are one game in a log."""
    spec = Spec.parse(text)
    collection, colon, name = spec.name.partition(":")
    collection = spelling(collection, COLLECTIONS)
    if spec.file or collection not in COLLECTIONS:
        return str(spec.spelt("game", GAMES))
    with suppress(MageError):  # a missing extra is reported when the game loads
        name = spelling(name, COLLECTIONS[collection].names())
    return str(replace(spec, name=collection + colon + name))


def is_built_in(text: str) -> bool:
    """Return whether a spec runs only code that we or our extras ship, so that a log may name it."""
    spec = Spec.parse(text)
    lists = (value if isinstance(value, list | tuple) else [value] for value in spec.arguments.values())
    numbers = all(isinstance(value, int | float) for values in lists for value in values)
    return not spec.file and (spec.name in GAMES or (spec.name.partition(":")[0] in _REPLAYABLE and numbers))


@cached_until_reload
def _load(text: str, place: Path | str | None) -> Game:
    """Build a game once for each `place` that it depends on: the working folder, or that of its data."""
    spec = Spec.parse(spelt_game(text))
    collection, colon, name = spec.name.partition(":")
    if spec.file or not (colon or collection in COLLECTIONS):
        factory = spec.find("game", GAMES)
    elif collection not in COLLECTIONS:
        raise MageError(unknown("collection", collection, COLLECTIONS))
    elif not name:
        raise MageError(f"name one of its games, as {collection}:NAME")
    else:
        factory = partial(COLLECTIONS[collection], name)
    game: Game = spec.build(partial(GymGame, factory) if is_environment(factory) else factory)
    if is_environment(game):  # a function has made it
        game = spec.build(partial(GymGame, factory))
    check_game(game, text)
    return game


def has_task(game: Game) -> bool:
    """Return whether the game draws a task for each match, which its `start` needs after `rng`."""
    if not hasattr(game, "draw_task"):
        return False
    # A game that can start without a task may have a helper of this name, which is not ours to call.
    try:
        get_signature(game.start).bind(None)
    except TypeError:
        return True
    return False


def is_zero_sum(game: Game) -> bool:
    """Return whether one seat's loss is another's gain. If the game does not say, its range suggests it."""
    low, high = game.reward_range
    return getattr(game, "zero_sum", low == -high or (low, high) == (0, 1))


def check_reward_size(name: str, low: float, high: float) -> None:
    if low < -MAX_REWARD or high > MAX_REWARD:
        raise MageError(f"{name} must lie within ±{MAX_REWARD:g}, or ratings overflow; scale them down")


def check_game(game: Game, name: str) -> None:
    if is_environment(game):
        raise MageError(f"{name} is an environment; GymGame(environment) makes a game of it")
    if isinstance(game, type):
        raise MageError(f"{game.__name__} is a class; pass an instance of it")
    if missing := [key for key in ("seats", "reward_range", "rules", "start") if not hasattr(game, key)]:
        raise MageError(f"{name} is not a game: it lacks {', '.join(missing)}")
    if not isinstance(game.seats, int) or game.seats < 1:
        raise MageError(f"{name}: seats must be a whole number from 1, not {game.seats!r}")
    if not callable(game.rules):
        raise MageError(f"{name}: rules must be a method that takes a seat")
    if has_task(game) and not callable(getattr(game, "draw_task", None)):
        raise MageError(f"{name}: draw_task must be a method that takes an rng")
    if not isinstance(turns := getattr(game, "max_turns", 1), int) or turns < 1:
        raise MageError(f"{name}: max_turns must be a whole number from 1, or left out, not {turns!r}")
    for key, content in (("bots", "bots by name"), ("pool", "weights by spec")):
        if not isinstance(getattr(game, key, {}), Mapping):
            raise MageError(f"{name}: {key} must be a dictionary of {content}")
    match game.reward_range:
        case (int() | float() as low, int() | float() as high) if 0 < high - low < float("inf"):
            return check_reward_size(f"{name}: reward_range", low, high)
    raise MageError(f"{name}: reward_range must be (lowest, highest), not {game.reward_range!r}")
