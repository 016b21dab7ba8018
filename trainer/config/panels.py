"""Works out which opponents each game of a training run meets."""

from collections.abc import Mapping, Sequence
from typing import cast

from arena._internal import GameConfig, OpponentConfig, Origin, PlayerConfig, at, resolve_player
from mage_sdk import Bot, MageError, load_game
from mage_sdk._internal import portable

Panel = dict[str, OpponentConfig]


def resolve_game(game: str, origin: Origin) -> str:
    """Return the whole spec of a game, once it has been found to load."""
    with at("game"):
        load_game(spec := origin.spec(game))
    return spec


def resolve_games(games: Sequence[GameConfig], origin: Origin) -> list[GameConfig]:
    return [entry.model_copy(update={"game": resolve_game(entry.game, origin)}) for entry in games]


def panel_of_game(game: str, opponents: Mapping[str, OpponentConfig], origin: Origin) -> Panel:
    """Return the opponents of a run's only game: those given, or else its own pool."""
    panel = dict(opponents) or {bot: OpponentConfig(bot=bot, weight=w) for bot, w in _pool(game).items()}
    return {
        name: _resolve(name, opponent, [GameConfig(game=game)], origin) for name, opponent in panel.items()
    }


def for_any_opponent(games: Sequence[GameConfig]) -> list[GameConfig]:
    """Return the games without the names of their opponents."""
    return [entry.model_copy(update={"opponents": {}}) for entry in games]


def panels_of_games(
    games: Sequence[GameConfig], opponents: Mapping[str, OpponentConfig], origin: Origin
) -> tuple[list[GameConfig], Panel]:
    """Return the games, each with the names of its opponents, and all those opponents.

    A game that names none gets the `opponents` that can play it and that no game names, or else its own pool.
    """
    panel = {name: _resolve(name, opponent, [], origin) for name, opponent in opponents.items()}
    free = {name: o for name, o in panel.items() if not any(name in entry.opponents for entry in games)}
    filled = _fill(games, free, panel, origin)
    for name in sorted(panel.keys() - _playing(filled, panel).keys()):
        open_games = [entry for entry in games if not entry.opponents and entry.admits(name)]
        _resolve(name, panel[name], open_games, origin)  # says why a bot cannot play them
    return filled, panel


def panels_as_in_training(
    games: Sequence[GameConfig], trained: Sequence[GameConfig], opponents: Panel, origin: Origin
) -> tuple[list[GameConfig], Panel]:
    """Return the same as `panels_of_games`, where each game meets the `opponents` that it was `trained` with.

    A game that was not trained on gets those that no game names and that can play it, or else its own pool.
    """
    met, panel = {entry.game: entry.opponents for entry in trained}, dict(opponents)
    games = [e.model_copy(update={"opponents": e.opponents or met.get(e.game, {})}) for e in games]
    free = {name: o for name, o in panel.items() if not any(name in names for names in met.values())}
    filled = _fill(games, free, panel, origin)
    return filled, _playing(filled, panel)


def _fill(games: Sequence[GameConfig], free: Panel, panel: Panel, origin: Origin) -> list[GameConfig]:
    """Give each game without opponents those of `free` that can play it, or else add its pool to `panel`."""
    filled = []
    for entry in games:
        factors = entry.opponents
        if not factors and load_game(entry.game).seats > 1:
            factors = {name: 1.0 for name, opponent in free.items() if _can_play(opponent, entry.game)}
            factors = factors or _join_pool(entry.game, panel, origin)
        filled.append(entry.model_copy(update={"opponents": factors}))
    return filled


def _playing(games: Sequence[GameConfig], panel: Panel) -> Panel:
    return {name: o for name, o in panel.items() if any(name in entry.opponents for entry in games)}


def _join_pool(game: str, panel: Panel, origin: Origin) -> dict[str, float]:
    """Add the game's own bots to `panel`. Return the factors that give them their weights in its pool."""
    factors = {}
    for name, weight in _pool(game).items():
        bot = _resolve(name, OpponentConfig(bot=name), [GameConfig(game=game)], origin)
        if panel.setdefault(name, bot).bot != bot.bot:
            raise MageError(
                f"opponents.{name}: a bot in the pool of {portable(game)} has this name; rename it"
            )
        factors[name] = weight / panel[name].weight
    return factors


def _pool(game: str) -> Mapping[str, float]:
    rules = load_game(game)
    pool: Mapping[str, float] = getattr(rules, "pool", {"random": 1.0}) if rules.seats > 1 else {}
    if rules.seats > 1 and not pool:
        raise MageError(f"opponents: {portable(game)} has no bots of its own; name some opponents")
    return pool


def _can_play(opponent: OpponentConfig, game: str) -> bool:
    try:
        if opponent.bot:
            Bot(opponent.bot).maker(load_game(game))
    except MageError:
        return False
    return True


def _resolve(
    name: str, opponent: OpponentConfig, games: Sequence[GameConfig], origin: Origin
) -> OpponentConfig:
    with at(f"opponents.{name}"):
        resolved = resolve_player(name, opponent, PlayerConfig(), games, origin.of("opponents", name))
    return cast(OpponentConfig, resolved)
