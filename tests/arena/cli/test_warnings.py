"""What the arena says, and forgives, at first contact."""

import json
import shutil
import warnings
from contextlib import nullcontext

import pytest

from arena import Config, load_run, rate, verify, write_report
from mage_sdk import FunctionModel, MageWarning, Reply
from tests.support.commands import ROOT, command
from tests.support.runs import play
from tests.support.toys import scripted

STORED = ROOT / "tests/releases/stored/5f8e8c7/files"
PLAYERS = {"me": {"model": "m", "memory": "none", "retries": 0}, "dice": {"bot": "random"}}


def test_a_board_warns_of_a_player_that_often_forfeits(tmp_path):
    thinker = FunctionModel(lambda request: Reply("<think>Well,", "p", truncated=True))
    run = play(tmp_path, {"me": thinker}, game="rps", matches=5, players=PLAYERS)
    (warning,) = rate(run).warnings
    assert warning.startswith("me forfeited 30 of its 30 episodes") and "raise its max_tokens" in warning
    assert f"warning: {warning}\n" in command("arena", "rate", tmp_path)[1]
    assert f"<b>Warning:</b> {warning}" in write_report(run).read_text("utf-8")


@pytest.mark.parametrize(("forfeits", "warns"), [(2, False), (3, True)])
def test_a_tenth_of_the_episodes_is_often(tmp_path, forfeits, warns):
    model = scripted(*["What?"] * forfeits, "<action>rock</action>")
    board = rate(play(tmp_path, {"me": model}, game="rps", matches=5, players=PLAYERS))
    assert [f"forfeited {forfeits} of its 30" in warning for warning in board.warnings] == [True] * warns


def test_a_forfeit_that_the_release_paid_for_still_verifies(tmp_path):
    run = play(tmp_path, {"me": scripted("What?")}, game="haggle", matches=1, episodes=1, players=PLAYERS)
    assert not verify(run).problems
    match = next(t for t in run.transcripts() if t.players[0] == "me")
    for paid, problems in [(match.reward_range[1], 0), (1.0, 1)]:
        match.episodes[0].rewards[1], match.episodes[0].successes = paid, [] if problems else [1]
        (tmp_path / "matches.jsonl").write_text(match.model_dump_json() + "\n")
        with nullcontext() if problems else pytest.warns(MageWarning, match="as the first release did"):
            assert len(verify(run).problems) == problems


def test_a_game_or_a_bot_in_another_case_is_the_same_run(tmp_path):
    def run(game, bot):
        keys = [f"players.a.bot={bot}", "players.b.bot=random", "matches=2"]
        command("arena", "run", f"--game={game}", *(f"--set={key}" for key in keys), "--out", tmp_path)

    run("Kuhn", "Nash")
    config = load_run(tmp_path).config
    assert (config.games[0].game, config.players["a"].bot) == ("kuhn", "nash")
    run("kuhn", "nash")


def test_an_async_bot_can_be_checked():
    faults = ROOT / "tests/support/faults.py"
    assert command("arena", "check", f"{faults}:Dice", f"--bot={faults}:patient")[0].startswith("passed")


@pytest.mark.parametrize(
    ("trained", "played", "said"),
    [
        ({"game": "kuhn"}, {"game": "kuhn"}, None),
        ({"game": "kuhn"}, {"game": "leduc"}, "me was trained on kuhn, and plays leduc"),
        ({"game": "rps(rounds=9)"}, {"game": "rps"}, "me was trained on rps(rounds=9), and plays rps"),
        ({"game": "minesweeper"}, {"game": "minesweeper(split='test')"}, None),
        (
            {"game": "kuhn", "deals": "replay"},
            {"game": "kuhn"},
            'me was trained on kuhn with deals = "replay", and plays it with deals = "fresh"',
        ),
        ({"games": [{"game": "rps"}, {"game": "kuhn", "deals": "replay"}]}, {"game": "rps"}, None),
        ({}, {"game": "kuhn"}, None),
    ],
)
@pytest.mark.parametrize("checkpoint", [False, True])
def test_an_agent_that_plays_something_else_than_it_learned_gets_a_warning(
    tmp_path, trained, played, said, checkpoint
):
    shutil.copytree(STORED / "lora", agent := tmp_path / "agent")
    manifest = json.loads((agent / "training.json").read_text())
    manifest["config"] |= {"game": None, "deals": "fresh"} | trained
    (agent / "training.json").write_text(json.dumps(manifest))
    source = f"{agent}@{int(max((agent / 'checkpoints').glob('0*')).name)}" if checkpoint else str(agent)
    with warnings.catch_warnings(record=True, action="always") as caught:
        Config(**played, players={"me": {"agent": source}, "dice": {"bot": "random"}}).resolved().resolved()
    assert [str(warning.message) for warning in caught] == [said] * bool(said)
