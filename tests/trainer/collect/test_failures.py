"""Training goes on without a group in which a game broke off, up to a share."""

import pytest

from arena import load_run
from tests.support.commands import ROOT, command, refusal
from tests.support.server import error
from tests.support.training import FAULTY_GAMES, metrics, small_run

FLAKY_BOT = """
from itertools import count

moves = count(1)

def bot(observation, rng):
    if next(moves) == {move}:
        raise RuntimeError("lost for words")
    return "bet"
"""


def cursed(tiny, tmp_path, curses, *keys):
    (folder := tmp_path / "curses").mkdir(exist_ok=True)
    for number in range(curses):
        (folder / f"{number}.raises").touch()
    game = f"game={FAULTY_GAMES}:Cursed(curses='{folder}')"
    return small_run(tiny, tmp_path / "out", game, "episodes=1", "groups=4", *keys)


def test_a_game_that_raises_in_one_match_of_a_hundred_costs_that_group_alone(tiny, tmp_path):
    keys = [f"game={FAULTY_GAMES}:Flaky", "episodes=1", "groups=20", "group_size=5", "updates=3"]
    shown, said = command("trainer", *small_run(tiny, tmp_path, *keys))
    counts = [(row["failed_groups"], row["matches"], row["calls"]) for row in metrics(tmp_path)]
    assert counts == [(1, 95, 95)] * 3
    assert len(list(load_run(tmp_path / "updates/000003").transcripts())) == 99
    assert shown.count("failed groups 1") == 3 and said.count("RuntimeError: the coin rolled away") == 1


@pytest.mark.parametrize("method", ["mage", f"{ROOT}/examples/extend/best_of.py:BestOf"])
def test_a_deal_that_always_raises_is_left_out_and_counted(tiny, tmp_path, method):
    command("trainer", *cursed(tiny, tmp_path, 1, "updates=2", f"method={method}"))
    assert [row.get("failed_groups") for row in metrics(tmp_path / "out")] == [1, None]


def test_above_the_share_the_run_stops_and_a_higher_share_resumes(tiny, tmp_path):
    said = command("trainer", *cursed(tiny, tmp_path, 3, "updates=1"), status=1)[1]
    assert "3 of 4 groups" in said and "above max_failed_share = 0.5" in said and "is cursed" in said
    assert said.count("\n") == 1
    played = (log := tmp_path / "out/updates/000001/matches.jsonl").read_text()
    command("trainer", *cursed(tiny, tmp_path, 3, "updates=1", "max_failed_share=0.75"))
    (line,) = metrics(tmp_path / "out")
    assert (line["failed_groups"], line["matches"]) == (3, 4) and log.read_text() == played
    command("trainer", *cursed(tiny, tmp_path, 4, "updates=2", "max_failed_share=0"), status=1)


def test_a_game_that_always_fails_is_not_hidden_by_one_that_works(tiny, tmp_path):
    config = tmp_path / "c.toml"
    (curses := tmp_path / "curses").mkdir()
    (curses / "0.raises").touch()
    games = f"[{{game = 'kuhn'}}, {{game = \"{FAULTY_GAMES}:Cursed(curses='{curses}')\"}}]"
    config.write_text(f"games = {games}\nupdates = 1\ngroups = 1\nagent.model = '{tiny}'")
    assert "1 of 1 groups of" in command("trainer", "run", config, "--out", tmp_path / "out", status=1)[1]


def test_a_total_outside_the_reward_range_stops_the_run_whatever_the_share(tiny, tmp_path):
    game = f"game={ROOT}/tests/sdk/match/test_reward_range.py:SignedCoin"
    arguments = small_run(tiny, tmp_path, game, "episodes=1", "groups=8", "max_failed_share=0.99")
    assert "reward_range=(-1, 1)" in refusal("trainer", *arguments)
    assert not (tmp_path / "checkpoints").exists()


def test_validation_goes_on_without_a_deal(tiny, tmp_path):
    command("trainer", *cursed(tiny, tmp_path, 0, "updates=1", "validation={every=1, matches=4}"))
    (tmp_path / "out/validation.jsonl").unlink()
    (tmp_path / "out/validation").rename(tmp_path / "earlier")
    command("trainer", *cursed(tiny, tmp_path, 1, "updates=2", "validation={every=1, matches=4}"))
    assert [row["failed_groups"] for row in metrics(tmp_path / "out", "validation.jsonl")] == [1, 1]
    assert not any("failed_groups" in row for row in metrics(tmp_path / "out"))


@pytest.mark.slow
def test_a_population_goes_on_in_training_and_in_its_round_robin(tiny, tmp_path):
    # Each learner trains on 16 matches, in each of which the bot moves once.
    for move, folder in ((1, "members/learner-1"), (33, ".")):
        (bot := tmp_path / f"bot{move}.py").write_text(FLAKY_BOT.format(move=move))
        keys = [f"opponents.mine.bot={bot}:bot", "population={size=2, every=1, matches=4}", "episodes=1"]
        command("trainer", *small_run(tiny, out := tmp_path / str(move), *keys, "groups=4", "updates=1"))
        assert metrics(out / folder)[0]["failed_groups"] == 1


def test_an_opponent_whose_server_refuses_stops_the_run(tiny, tmp_path, server):
    keys = ["opponents.a.bot=nash", "opponents.a.weight=3", "opponents.s.model=m", "groups=8", "updates=1"]
    server.answer_in_turn(error(429, "no more", "insufficient_quota"))
    command("trainer", *small_run(tiny, tmp_path, *keys, f"opponents.s.base_url={server.url}"), status=1)
    assert list(load_run(tmp_path / "updates/000001").transcripts())
    assert not (tmp_path / "checkpoints").exists()
