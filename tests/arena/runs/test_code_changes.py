"""Results are not pooled across an edit to user code or data."""

import shutil
import sys
from importlib import import_module

import pytest

from arena import Config, load_run, rate, run_tournament
from mage_sdk import MageError, MageWarning
from tests.support.commands import command, contents, refusal, start

pytestmark = pytest.mark.anyio

GAME = """
import json
from pathlib import Path
from mage_sdk import Observation
from coin_rules.scale import SCALE

DIRECTORY = Path(__file__).parent
BONUS = float((DIRECTORY / "bonus.txt").read_text())

class Coin:
    seats, reward_range, to_act = 1, (0.0, 9.0), (0,)
    def rules(self, seat): return "Call the coin."
    def start(self, rng): return Coin()
    def observe(self, seat): return Observation("Call.", ["heads", "tails"])
    def step(self, moves):
        self.to_act = ()
        return [SCALE * json.loads((DIRECTORY / "data" / f"{moves[0].action}.json").read_text()) + BONUS]
"""
PLAYER = """
from pathlib import Path

def play(observation, rng):
    from coin_policy import choose_action
    state = Path(__file__).with_name("state.txt")
    state.write_text(state.read_text() + "x")
    Path(__file__).with_name(".env").read_text()
    return choose_action()
"""
FILES = {
    "coin.py": GAME,
    "coin_rules/__init__.py": "",
    "coin_rules/scale.py": "from .base import SCALE",
    "coin_rules/base.py": "SCALE = 1",
    "bonus.txt": "0",
    "data/heads.json": "1",
    "data/tails.json": "3",
    "player.py": PLAYER,
    "coin_policy.py": "def choose_action(): return 'heads'",
    "state.txt": "",
    ".env": "KEY=1",
}
EDITS = [
    ("coin_policy.py", "def choose_action(): return 'tails'", 3),
    ("coin_rules/base.py", "SCALE = 2", 2),
    ("bonus.txt", "4", 5),
    ("data/heads.json", "7", 7),
]


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def project(tmp_path):
    return write_files(tmp_path / "project", FILES)


def build_config(project, **keys):
    defaults = {"matches": 1, "players": {"mine": {"bot": f"{project}/player.py:play"}}}
    return Config(game=f"{project}/coin.py:Coin", episodes=1, **defaults | keys)


def get_rewards(run):
    return [transcript.rewards[0][0] for transcript in run.transcripts()]


@pytest.mark.parametrize(("file", "text", "expected_reward"), EDITS)
async def test_an_edited_dependency_is_pooled_only_on_request(project, file, text, expected_reward):
    old_run = await run_tournament(build_config(project), project / "old")
    write_files(project, {file: text})
    stored = contents(old_run.folder)
    for matches in (1, 2):
        with pytest.raises(MageError, match=f"{file} has changed.*accept_code_changes=true"):
            await run_tournament(build_config(project, matches=matches), old_run.folder)
    assert contents(old_run.folder) == stored

    new_run = await run_tournament(build_config(project, seed=1), project / "new")
    assert get_rewards(new_run) == [expected_reward]
    with pytest.raises(MageError, match=f"cannot be rated together.*{file}"):
        rate([old_run, new_run])

    with pytest.warns(MageWarning, match=f"{file} has changed"):
        await run_tournament(build_config(project, matches=2, accept_code_changes=True), old_run.folder)
    old_run = await run_tournament(build_config(project, matches=3), old_run.folder)
    assert get_rewards(old_run) == [1, expected_reward, expected_reward]
    assert old_run.manifest.accepted_code_changes == [file]
    assert rate([old_run, new_run]).matches == 4


def test_data_that_another_process_read_during_play_is_checked_after_a_move(project):
    def build_arguments(directory):
        keys = [
            f"--game={directory}/coin.py:Coin",
            f"--set=players.mine.bot={directory}/player.py:play",
            "--set=matches=1",
        ]
        return ["arena", "run", *keys, "--out", directory / "run"]

    process = start(*build_arguments(project))
    output, _ = process.communicate()
    assert process.returncode == 0, output
    moved = project.rename(project.with_name("moved"))
    command(*build_arguments(moved))
    (moved / "data/heads.json").unlink()
    assert "data/heads.json has changed" in refusal(*build_arguments(moved))


async def test_outputs_credentials_and_installed_packages_are_not_user_code(project, monkeypatch):
    installed = write_files(project / "site-packages", {"coin_library.py": "def play(*_): return 'heads'"})
    monkeypatch.syspath_prepend(installed)
    write_files(project, {"player.py": f"import coin_library\n{PLAYER}"})
    await run_tournament(build_config(project), project / "run")
    write_files(project, {"site-packages/coin_library.py": "VERSION = 2", ".env": "KEY=2", "state.txt": "y"})
    run = await run_tournament(build_config(project, matches=2), project / "run")
    del sys.modules["coin_library"]
    assert get_rewards(run) == [1, 1]
    expected = {*FILES} - {"state.txt", ".env", "data/tails.json"}
    assert {key.split(" > ")[-1] for key in run.manifest.sources} == expected


async def test_a_player_without_finished_matches_may_be_fixed(project):
    write_files(project, {"coin_policy.py": "def choose_action(): return 1 / 0"})
    players = {"mine": {"bot": f"{project}/player.py:play"}, "random": {"bot": "random"}}
    with pytest.raises(MageError, match="ZeroDivisionError"):
        await run_tournament(build_config(project, players=players), project / "run")
    assert len(get_rewards(load_run(project / "run"))) == 1
    write_files(project, {"coin_policy.py": FILES["coin_policy.py"]})
    run = await run_tournament(build_config(project, players=players), project / "run")
    assert [transcript.players for transcript in run.transcripts()] == [["random"], ["mine"]]


async def test_two_versions_of_a_player_import_their_own_modules(project):
    write_files(project, {"player.py": "from coin_policy import *\ndef play(*_): return choose_action()"})
    second = write_files(shutil.copytree(project, project.with_name("second")), dict([EDITS[0][:2]]))
    players = {directory.name: {"bot": f"{directory}/player.py:play"} for directory in (project, second)}
    run = await run_tournament(build_config(project, players=players), project / "run")
    assert {t.players[0]: t.rewards[0][0] for t in run.transcripts()} == {"project": 1, "second": 3}


async def test_data_that_a_script_read_before_the_run_is_checked(project, monkeypatch):
    script = """
from pathlib import Path
ACTION = (Path(__file__).parent / "data" / "action.txt").read_text(encoding="utf-8")
with open(Path(__file__).with_name("log.txt"), "a") as log: pass
def play(observation): return ACTION
"""
    monkeypatch.syspath_prepend(write_files(project, {"coin_script.py": script, "data/action.txt": "heads"}))
    config = build_config(project, players={"mine": {"external": import_module("coin_script").play}})
    await run_tournament(config, project / "run")
    write_files(project, {"log.txt": "A line."})
    await run_tournament(config, project / "run")
    write_files(project, {"data/action.txt": "tails"})
    with pytest.raises(MageError, match=r"data/action\.txt has changed"):
        await run_tournament(config, project / "run")


SCRIPT = """
import anyio
from arena import Config, run_tournament

def play(observation): return "bet"

players = {"mine": {"external": play}, "nash": {"bot": "nash"}}
config = Config(game="kuhn", episodes=1, matches=1, players=players | {"b": {"external": lambda _: "pass"}})
"""


@pytest.mark.parametrize(
    ("old", "new", "is_refused"),
    [
        ("matches=1", "matches=2", False),
        ("matches=1", "matches=2,  # more deals\n concurrency=2, accept_code_changes=False", False),
        ('return "bet"', 'return "pass"', True),
        ('_: "pass"', '_: "bet"', True),
    ],
)
async def test_a_script_may_change_the_literal_keys_of_its_config(
    tmp_path, monkeypatch, old, new, is_refused
):
    async def run_script(text):
        monkeypatch.delitem(sys.modules, "kuhn_script", raising=False)
        monkeypatch.syspath_prepend(write_files(tmp_path, {"kuhn_script.py": text}))
        return await run_tournament(import_module("kuhn_script").config, tmp_path / "run")

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    await run_script(SCRIPT)
    if is_refused:
        with pytest.raises(MageError, match=r"kuhn_script\.py has changed"):
            await run_script(SCRIPT.replace(old, new))
    else:
        assert len(get_rewards(await run_script(SCRIPT.replace(old, new)))) == 12


@pytest.mark.parametrize("name", ["Cache.json", "llm_cache/1.json"])
async def test_a_cache_that_another_process_extends_is_not_data(project, name):
    player = f"from pathlib import Path\ndef play(*_): return Path({str(project / name)!r}).read_text()[:5]"
    write_files(project, {"player.py": player, name: "heads"})
    await run_tournament(build_config(project), project / "run")
    write_files(project, {name: "heads\ntails"})
    assert get_rewards(await run_tournament(build_config(project, matches=2), project / "run")) == [1, 1]
