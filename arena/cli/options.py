"""The arguments and options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from arena.config.player import player_of_flag
from mage_sdk import MageError

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Folders = Annotated[
    list[Path], typer.Argument(metavar="DIR", help="Run folders, or CSV files of outcomes, taken as one.")
]
ConfigFile = Annotated[Path | None, typer.Argument(metavar="CONFIG.toml", help="Or give --game and players.")]
GameSpec = Annotated[str | None, typer.Option(metavar="SPEC", help="The game, such as kuhn.")]
Models = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Add a local model, or a served one as PROVIDER:NAME."),
]
Agents = Annotated[list[str] | None, typer.Option(metavar="DIR", help="Add a trained agent.")]
Bots = Annotated[list[str] | None, typer.Option(metavar="SPEC", help="Add a bot.")]
Anchor = Annotated[str | None, typer.Option(metavar="NAME", help="Hold this player at 1000.")]
Without = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave out this player's matches.")]
Columns = Annotated[
    list[str] | None,
    typer.Option(metavar="ROLE=HEADING", help="The CSV column that holds a, b, score, winner or deal."),
]


def are_outcome_files(paths: list[Path], columns: Sequence[str] | None = None) -> bool:
    """Return whether `Folders` names CSV files, and refuse a mix of those and run folders."""
    files = [path for path in paths if path.suffix.lower() == ".csv" or path.exists() if not path.is_dir()]
    if files and files != paths:
        raise MageError(f"rate {files[0]} apart from run folders: nothing says that its players are theirs")
    if columns and not files:
        raise MageError(f"--column applies only to CSV files, got {paths[0]}")
    return bool(files)


def settings_from_flags(
    config: Path | None, game: str | None, *entrants: Sequence[str] | None
) -> dict[str, Any]:
    """Return the config settings that the flags give. `entrants` are the models, the agents and the bots."""
    if config is None and game is None:
        raise MageError("give a config file, or --game and its players")
    players: dict[str, Any] = {}
    for key, values in zip(("model", "agent", "bot"), entrants, strict=True):
        for value in values or ():
            player = player_of_flag(value, config is not None) if key == "model" else {key: value}
            names = (Path(player[key]).name if key != "bot" else value, value, f"{value} #{len(players) + 1}")
            players[next(name for name in names if name and name not in players)] = player
    return {key: value for key, value in (("game", game), ("players", players)) if value}
