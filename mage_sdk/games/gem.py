"""Adapts any of GEM's environments, as `gem:ID`."""

import logging
import re
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from mage_sdk.games.gym import GymGame
from mage_sdk.support.errors import MageError, unknown
from mage_sdk.support.signatures import get_signature

_SWEPT = re.compile(r"game:(?!Hangman|Wordle|WordSearch|Sokoban-v0-(hard|random))")
"""Three games need NLTK's word lists, and large rooms take long to make. Other kinds download data sets, or
run an answer as code."""


class GemGame(GymGame):
    """GEM's environment of this id, such as game:Sudoku-v0-easy. Arguments go to the environment."""

    def __init__(self, name: str, /, **arguments: Any) -> None:
        registration = _registration()
        if not (entry := registration.ENV_REGISTRY.get(name)):
            raise MageError(unknown("environment of GEM's", name, registration.ENV_REGISTRY))
        kind = resolve_name(entry.entry_point) if isinstance(entry.entry_point, str) else entry.entry_point
        # Its environments take any keyword, and ignore those that they do not know.
        known = {*get_signature(kind).parameters, *entry.kwargs, "reward_range", "rules"} - {"_", "kwargs"}
        if strangers := arguments.keys() - known:
            raise MageError(unknown("argument", min(strangers), known))
        if "sandbox_type" in known - arguments.keys():  # GEM's default is no sandbox
            raise MageError(
                "it runs a model's reply as code on this machine; set sandbox_type='bwrap', which needs "
                "bubblewrap, or sandbox_type='none'"
            )
        super().__init__(partial(registration.make, name), **arguments)

    @staticmethod
    def names() -> list[str]:
        """Return the ids of the games that are quick, and need nothing from outside."""
        return sorted(filter(_SWEPT.match, _registration().ENV_REGISTRY))


def _registration() -> Any:
    if find_spec("gem") is None:
        raise MageError(
            "it needs the 'gem' extra and GEM: pip install '.[gem]' in a clone of mage-sdk, "
            "then pip install --no-deps --ignore-requires-python gem-llm"
        )
    # Importing GEM sets up the root logger, unless that has a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        return resolve_name("gem.envs.registration")
    finally:
        logging.root.removeHandler(placeholder)
