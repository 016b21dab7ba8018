"""What is the same player, game or run."""

import json
import shutil
from pathlib import Path

import pytest

import trainer
from arena import Config, load_config, load_run, rate, run_tournament
from mage_sdk import MageError
from tests.support.commands import ROOT, command, refusal
from tests.support.toys import scripted

pytestmark = pytest.mark.anyio


def write_bot(path, action):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"def mine(observation, rng):\n    return {action!r}\n")
    return f"{path}:mine"


def kuhn(bot, **keys):
    return Config(game="kuhn", matches=2, players={"mine": {"bot": bot}, "nash": {"bot": "nash"}}, **keys)


def actions_of_mine(run):
    return {
        move.action
        for t in run.transcripts()
        for episode in t.episodes
        for step in episode.steps
        for move in step.moves
        if t.players[move.seat] == "mine"
    }


async def test_bots_of_one_name_are_rated_as_one_only_if_their_source_is_the_same(tmp_path):
    runs = [
        await run_tournament(
            kuhn(write_bot(tmp_path / name / "b.py", action), seed=seed), tmp_path / name / "run"
        )
        for seed, (name, action) in enumerate([("one", "bet"), ("copy", "bet"), ("other", "pass")])
    ]
    assert rate(runs[:2]).matches == 8
    with pytest.raises(MageError, match=r"players\.mine\.bot\.source\.b\.py is"):
        rate(runs)


async def test_games_of_one_name_and_different_source_are_not_rated_together(tmp_path):
    runs = []
    for seed, edit in enumerate(["", "# edited"]):
        here = shutil.copytree(ROOT / "examples", tmp_path / str(seed))
        (here / "nim.py").write_text((here / "nim.py").read_text() + edit)
        players = {"one": {"bot": "random"}, "two": {"bot": "random"}}
        config = Config(game=f"{here}/nim.py:Nim", matches=1, players=players, seed=seed)
        runs.append(await run_tournament(config, here / "run"))
    with pytest.raises(MageError, match=r"games\.nim\.py:Nim.*source"):
        rate(runs)


async def test_a_second_file_of_the_same_name_does_not_make_a_bot_another(tmp_path):
    mine, namesake = write_bot(tmp_path / "a/b.py", "bet"), write_bot(tmp_path / "c/b.py", "pass")
    alone = await run_tournament(kuhn(mine), tmp_path / "alone")
    players = {"mine": {"bot": mine}, "namesake": {"bot": namesake}}
    both = await run_tournament(Config(game="kuhn", matches=2, players=players), tmp_path / "both")
    assert rate([alone, both]).matches == 8


async def test_an_edit_between_two_runs_plays_and_one_during_a_run_does_not(tmp_path):
    bot = write_bot(file := tmp_path / "b.py", "bet")

    def edit(done, total):
        write_bot(file, "pass")
        kuhn(bot).resolved()

    first = await run_tournament(kuhn(bot, concurrency=1), tmp_path / "first", progress=edit)
    second = await run_tournament(kuhn(bot), tmp_path / "second")
    write_bot(file, "bet")
    third = await run_tournament(kuhn(bot), tmp_path / "third")
    assert [actions_of_mine(run) for run in (first, second, third)] == [{"bet"}, {"pass"}, {"bet"}]
    assert first.manifest.sources == third.manifest.sources != second.manifest.sources


@pytest.mark.parametrize("load", [load_config, trainer.load_config])
def test_only_the_key_that_set_gave_starts_from_the_working_folder(load, tmp_path, monkeypatch):
    for folder in ("project", "here"):
        write_bot(tmp_path / folder / "b.py", "bet")
        (tmp_path / folder / "weights").mkdir()
    table, top = ("players", "") if load is load_config else ("opponents", 'agent.model = "weights"')
    (path := tmp_path / "project/c.toml").write_text(
        f'game = "kuhn"\n{top}\n[{table}]\nbot.bot = "b.py:mine"\nmodel.model = "weights"'
    )
    monkeypatch.chdir(tmp_path / "here")
    config = load(path, [f"{table}.set-bot.bot=b.py:mine", f"{table}.set-model.model=weights"])
    folders = {name: Path(p.bot or p.model).parent.name for name, p in getattr(config, table).items()}
    assert folders == {"bot": "project", "model": "project", "set-bot": "here", "set-model": "here"}


def test_defaults_and_lists_that_set_gave_start_from_the_working_folder(tmp_path, monkeypatch):
    for folder in ("project", "here"):
        (tmp_path / folder / "weights").mkdir(parents=True)
    shutil.copy(ROOT / "examples/nim.py", tmp_path / "here")
    (path := tmp_path / "project/c.toml").write_text('[players]\nown.model = "weights"\nplain = {}')
    monkeypatch.chdir(tmp_path / "here")
    config = load_config(path, ["defaults.model=weights", 'games=[{game="nim.py:Nim"}]'])
    assert [Path(player.model).parent.name for player in config.players.values()] == ["project", "here"]
    assert config.games[0].game == f"{tmp_path}/here/nim.py:Nim"


async def test_a_strategy_is_part_of_its_player_and_its_run_verifies(tmp_path):
    vote = Path(shutil.copy(ROOT / "examples/extend/vote.py", tmp_path))

    async def play(out, strategy, matches=1):
        players = {"me": {"model": "any", "strategy": strategy}, "nash": {"bot": "nash"}}
        model = scripted(*["pass", "bet", "bet"] * 50)
        config = Config(game="kuhn", matches=matches, concurrency=1, players=players)
        return await run_tournament(config, tmp_path / out, models={"me": model})

    run = await play("run", f"{vote}:Vote")
    assert "2 of 2 matches follow the rules" in command("arena", "verify", run.folder)[0]
    with pytest.raises(MageError, match=r"players\.me\.strategy was"):
        await play("run", f"{vote}:Vote(samples=5)")
    with pytest.raises(MageError, match=r"players\.me\.strategy is"):
        rate([run, await play("plain", "reflection")])
    vote.write_text(vote.read_text() + "# edited")
    with pytest.raises(MageError, match=r"vote\.py has changed"):
        await play("run", f"{vote}:Vote", matches=2)


def test_reading_a_run_imports_no_file_that_it_names(tiny, tmp_path):
    (file := tmp_path / "loud.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    keys = [f"players.me.model={tiny}", "matches=1", "repeats=4", "defaults.memory=history"]
    command(
        "arena", "run", "--game=kuhn", "--bot=nash", *(f"--set={k}" for k in keys), "--out", tmp_path / "run"
    )
    manifest = json.loads((path := tmp_path / "run/run.json").read_text())
    manifest["config"]["players"]["me"] |= dict.fromkeys(("strategy", "wording", "backend"), f"{file}:Mine")
    path.write_text(json.dumps(manifest))

    assert rate(load_run(path.parent)).matches == 8
    update = ["update", path.parent, "--player=me", "--out", tmp_path / "out"]
    assert "names a backend in a file" in refusal("trainer", *update)
    command("trainer", *update, "--set=agent.backend=auto")
    again = ["run", "--game=kuhn", "--bot=nash", "--agent", tmp_path / "out", "--out", tmp_path / "again"]
    assert "a folder cannot make us run code" in refusal("arena", *again)
    assert not (tmp_path / "ran").exists()
