"""What differs on the Pythons that we support: OpenSpiel is absent on 3.15, and annotations are deferred."""

import sys
from pathlib import Path

import pytest

from tests.support.commands import command, refusal

USER_CODE = """
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from random import Random

    from mage_sdk import Observation


def first(observation: Observation, rng: Random, index: int = 0) -> str:
    return observation.actions[index]
"""


@pytest.fixture
def remove_openspiel(monkeypatch):
    from mage_sdk.agents import bots
    from mage_sdk.games import registry
    from mage_sdk.games.rps import roshambo

    def remove():
        monkeypatch.setitem(sys.modules, "pyspiel", None)
        registry._load.cache_clear()
        bots._from_spec.cache_clear()
        roshambo.names.cache_clear()

    return remove


@pytest.mark.parametrize(
    ("game", "bot"),
    [
        ("kuhn", "nash"),
        ("leduc", "caller"),
        ("tictactoe", "perfect"),
        ("openspiel:connect_four", "mcts"),
        ("rps", "roshambo(name='piedra')"),
    ],
)
def test_what_needs_openspiel_names_the_cause_before_it_plays(game, bot, remove_openspiel, tmp_path):
    remove_openspiel()
    message = refusal("arena", "run", "--game", game, "--bot=random", "--bot", bot, "--out", tmp_path / "run")
    assert "needs OpenSpiel" in message and "Python 3.14" in message
    assert not (tmp_path / "run/matches.jsonl").exists()


def test_a_log_of_kuhn_poker_is_rated_and_reported_without_openspiel(remove_openspiel, tmp_path):
    command("arena", "run", "--game=kuhn", "--bot=random", "--bot=nash", "--set=matches=3", "--out", tmp_path)
    expected = command("arena", "rate", tmp_path)
    remove_openspiel()
    assert command("arena", "rate", tmp_path) == expected
    assert Path(command("arena", "report", tmp_path)[0].strip()).stat().st_size
    assert "kuhn" in command("arena", "list")[0]


def test_user_code_may_annotate_with_names_that_only_a_type_checker_imports(tmp_path):
    (tmp_path / "mine.py").write_text(USER_CODE, "utf-8")
    players = ["--bot=random", f"--bot={tmp_path / 'mine.py'}:first(index=1)"]
    output, _ = command(
        "arena", "run", "--game=bandit", *players, "--set=matches=2", "--out", tmp_path / "run"
    )
    assert "4 matches, 0 errors" in output
