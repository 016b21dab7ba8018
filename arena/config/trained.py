"""Warns when an agent is to play something else than it was trained on."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from mage_sdk import MageError, MageWarning
from mage_sdk._internal import (
    TRAINING_FILE,
    Deals,
    Spec,
    agent_folder,
    portable,
    read_file,
    run_of,
)


class _Game(BaseModel):
    game: str
    deals: Deals | None = None


class _Config(BaseModel):
    game: str | None = None
    games: list[_Game] | None = None
    deals: Deals | None = None

    def played(self) -> list[tuple[str, Deals | None]]:
        games = [_Game(game=self.game)] if self.game else self.games or []
        return [(_rules(entry.game), entry.deals or self.deals) for entry in games]


class _Training(BaseModel):
    """The part of a training folder's `training.json` that says what was played."""

    config: _Config


def warn_if_untrained(name: str, agent: Path, games: Iterable[tuple[str, Deals | None]]) -> None:
    """Warn of each game, given with its deals, that the agent did not meet. An export does not say."""
    run = run_of(agent_folder(agent))
    trained: list[tuple[str, Deals | None]] = []
    with suppress(MageError, OSError):  # an agent plays without that file
        trained = read_file(_Training, run / TRAINING_FILE).config.played()
    for game, deals in games if trained else ():
        met = [own for rules, own in trained if rules == _rules(game)]
        if not met:
            listed = ", ".join(rules for rules, _ in trained)
            warnings.warn(f"{name} was trained on {listed}, and plays {portable(game)}", MageWarning, 1)
        elif deals and met[0] and deals not in met:
            then = f'{name} was trained on {portable(game)} with deals = "{met[0]}"'
            warnings.warn(f'{then}, and plays it with deals = "{deals}"', MageWarning, 1)


def _rules(game: str) -> str:
    """Return a game's spec without its `split`, since levels that were held out are still that game."""
    spec = Spec.parse(portable(game))
    return str(
        replace(spec, arguments={key: value for key, value in spec.arguments.items() if key != "split"})
    )
