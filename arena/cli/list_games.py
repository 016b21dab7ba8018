"""`arena list` prints the games and their bots."""

from importlib.metadata import entry_points

from arena.terminal import say
from mage_sdk._internal import COLLECTIONS, GAMES, Factory, bots_of, get_signature


def list_command() -> None:
    """List the games and their bots."""
    for name, game in GAMES.items():
        say(_describe(name, game), "bold")
        for bot, factory in bots_of(game).items():
            say(f"  {_describe(bot, factory)}")
    for name, collection in COLLECTIONS.items():
        say(f"{name}:NAME: {(collection.__doc__ or '').splitlines()[0]}", "bold")
    for kind in ("game", "bot"):
        for entry in entry_points(group=f"mage_sdk.{kind}s"):
            say(f"{entry.name}: a {kind} from {entry.value}")


def _describe(name: str, factory: Factory) -> str:
    parameters = get_signature(factory).parameters.values()
    defaults = ", ".join(f"{p.name}={p.default!r}" for p in parameters if p.default is not p.empty)
    return f"{name}{f'({defaults})' if defaults else ''}: {(factory.__doc__ or '').splitlines()[0]}"
