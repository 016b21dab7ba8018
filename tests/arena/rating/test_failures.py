"""Failed matches are charged to the player that raised, and no conclusion depends on omitting them."""

import csv
import json

import pytest

from arena import load_run, rate
from arena.rating.failures import read_failures
from arena.rating.results import read_results
from arena.reports.verdicts import verdicts
from mage_sdk import FunctionModel, ModelError
from tests.support.commands import command
from tests.support.runs import play
from tests.support.skill import bots, game


def fail(request):
    raise ModelError("the server is down")


def mark_failed(directory, predicate):
    """Move the matches that satisfy `predicate` from the match log to the error log."""
    matches = list(map(json.loads, (directory / "matches.jsonl").read_text().splitlines()))
    failed = [match for match in matches if predicate(match)]
    error = {"episodes": [], "calls": [], "error": {"kind": "ModelError", "message": "filtered"}}
    logs = {"matches": [m for m in matches if m not in failed], "errors": [m | error for m in failed]}
    for name, lines in logs.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return load_run(directory)


def get_reward(match, name):
    return match["episodes"][0]["rewards"][match["players"].index(name)]


@pytest.mark.parametrize(
    ("name", "until"), [("Contest", None), ("Duel", None), ("Contest", "best"), ("Solo", "best")]
)
def test_a_player_whose_losses_failed_is_not_best(tmp_path, name, until):
    play(tmp_path, game=game(name), episodes=1, matches=80, players=bots(a=0.5, b=0.5), until=until)
    board = rate(mark_failed(tmp_path, lambda m: "a" in m["players"] and get_reward(m, "a") == 0))
    assert (board.players[0].name, board.players[0].rank_range, board.best) == ("a", (1, 2), None)
    assert f"a leads in the finished matches, but {board.errors} failed matches" in board.warnings[0]


@pytest.mark.parametrize("name", ["Contest", "Duel", "Solo"])
def test_a_lead_that_failed_matches_cannot_change_is_still_best(tmp_path, name):
    play(tmp_path, game=game(name), episodes=1, matches=30, players=bots(a=0.95, b=0.2, c=0.1))
    board = rate(mark_failed(tmp_path, lambda match: match["tags"]["round"] == 0))
    assert board.errors and (board.best, board.players[0].rank_range) == ("a", (1, 1))


def test_a_rivals_failed_matches_against_a_third_player_count_too(tmp_path):
    keys = {"players": bots(a=0.9, b=0.9), "opponents": bots(c=0.5)}
    play(tmp_path, game=game("Contest"), episodes=1, matches=60, **keys)
    board = rate(mark_failed(tmp_path, lambda m: "b" in m["players"] and get_reward(m, "b") == 1))
    assert board.best is None and "a leads in the finished matches" in board.warnings[0]


def test_a_game_in_which_every_match_failed_could_change_the_overall_best(tmp_path):
    games = [{"game": game("Contest")}, {"game": game("Duel")}]
    play(tmp_path, games=games, episodes=1, matches=20, players=bots(a=0.9, b=0.3))
    assert rate(load_run(tmp_path)).best == "a"
    assert rate(mark_failed(tmp_path, lambda match: match["game"].endswith("Duel"))).best is None


def test_the_calls_table_charges_errors_to_the_model_and_not_to_the_bots(tmp_path):
    model = FunctionModel(lambda request: fail(request) if request.seed % 2 else "<action>0.5</action>")
    keys = {"players": {"m": {"model": "m"}}, "opponents": bots(a=0.2, b=0.8)}
    run = play(tmp_path, {"m": model}, game=game("Contest"), episodes=1, matches=15, **keys)
    printed, _ = command("arena", "rate", tmp_path, "--table=calls", "--format=csv")
    errors = {row["player"]: int(row["errors"]) for row in csv.DictReader(printed.splitlines())}
    assert errors == {"m": rate(run).errors} and errors["m"] > 0


@pytest.mark.parametrize(
    ("bot", "expected"),
    [({"bot": game("raise_error")}, {"broken"}), (bots(a=["not a number"])["a"], set())],
    ids=["bot", "game"],
)
def test_an_exception_in_a_bot_or_the_game_is_not_charged_to_the_model(tmp_path, bot, expected):
    players = {"m": {"model": "m"}, "broken": bot} | bots(a=0.5)
    model = FunctionModel(lambda _: "<action>0.5</action>")
    run = play(tmp_path, {"m": model}, game=game("Contest"), episodes=1, matches=1, players=players)
    failures = read_failures([run], read_results([run]))
    assert [failure.raised_by for failure in failures] == [expected] * 4
    assert [player.errors for player in rate(run).players] == [0, 0]


def test_no_verdict_on_memory_is_given_while_matches_of_the_agent_have_failed(tmp_path):
    keys = {"players": {"m": {"model": "m", "memory": "history"}}, "opponents": bots(a=0.5), "control": True}
    play(
        tmp_path,
        {"m": FunctionModel(lambda _: "<action>0.5</action>")},
        game=game("Contest"),
        matches=4,
        **keys,
    )
    board = rate(mark_failed(tmp_path, lambda m: "m" in m["players"] and m["tags"]["round"] == 0))
    assert list(verdicts(board))[1].endswith("no conclusion is drawn until 2 failed matches are finished.")
    assert {player.name: player.errors for player in board.players} == {"m": 2, "m (no memory)": 0, "a": 0}
