"""Every example, and the Python in the README and the docs, runs. A tiny model stands in for SmolLM2."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from arena import load_run, rate
from mage_sdk.games.registry import COLLECTIONS, GAMES
from tests.support.commands import ROOT, command
from tests.support.tasks import task_folder, tasks  # noqa: F401
from tests.support.tiny import SMOLLM

SNIPPETS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.fixture(autouse=True)
def checkout(tiny, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (tmp_path / "examples").rglob("*.*"):
        path.write_text(path.read_text("utf-8").replace(SMOLLM, tiny), "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])


def commands_in(path):
    return [
        shlex.split(line) for line in re.findall(r"\b(?:arena|trainer) (?:run|update) .*", path.read_text())
    ]


@pytest.mark.parametrize(("script", "last_line"), [("play.py", "hand 3: "), ("own_loop.py", "offer 45: ")])
def test_a_script(script, last_line, capsys):
    runpy.run_path(f"examples/{script}", run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1].startswith(last_line)


@pytest.mark.parametrize(("config", "best"), [("nim.toml", "counter"), ("tictactoe-bots.toml", "perfect")])
@pytest.mark.slow
def test_a_tournament_of_bots(config, best):
    (words,) = commands_in(Path("examples", config))
    command(*words)
    assert rate(load_run(words[-1])).players[0].name == best


def test_the_served_example(server):
    (words,) = commands_in(Path("examples/served.toml"))
    out, _ = command(*words, f"--set=players.served.base_url={server.url}", "--set=matches=3")
    assert "6 matches, 0 errors" in out


def test_collecting_logs_and_updating_on_them():
    for words in commands_in(Path("examples/collect.toml")):
        command(*words)
    assert Path("runs/updated/adapter/adapter_model.safetensors").exists()


@pytest.mark.usefixtures("tasks")
@pytest.mark.parametrize("name", [*GAMES, *COLLECTIONS])
@pytest.mark.slow
def test_a_games_example_is_played_verified_and_trained_on(name):
    play, train = commands_in(Path(f"examples/games/{name}.toml"))
    short = (
        "matches=1",
        "episodes=2",
        "max_turns=3",
        "players.smol.max_tokens=4",
        "players.smol.reflection.max_tokens=4",
    )
    out, _ = command(*play, *(f"--set={setting}" for setting in short))
    assert " 0 errors" in out
    command("arena", "verify", play[-1], f"--game={load_run(play[-1]).config.games[0].game}")
    command(*train)
    assert Path(train[-1], "adapter/adapter_model.safetensors").exists()


def test_the_demo_rates_on_deals_that_it_did_not_train_on():
    train, play = commands_in(ROOT / "Makefile")
    command(*train, "--set=updates=2")
    out, _ = command(*play, "--set=matches=5")
    assert "\ntrained " in out and "\nuntrained " in out
    folders = [play[-1], *Path(train[-1], "updates").iterdir()]
    rated, *trained = (
        {transcript.deal for transcript in load_run(folder).transcripts()} for folder in folders
    )
    assert len(trained) == 2 and rated.isdisjoint(set.union(*trained))


@pytest.mark.parametrize("name", SNIPPETS)
def test_python_in_the_docs(name, tiny, capsys):
    exec(SNIPPETS[name].replace(SMOLLM, tiny), {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_a_led_model_keeps_the_format_that_a_free_one_breaks():
    (words,) = commands_in(Path("examples/led.toml"))
    command(*words, "--set=matches=2", "--set=defaults.max_tokens=4")
    invalid = {player.name: player.invalid_rate for player in rate(load_run(words[-1])).players}
    assert invalid["led"] == 0 and invalid["free"] > 0.5
