"""Runs that stop when their question is answered, in games whose true ratings are known."""

import json
import re
from collections import Counter
from itertools import combinations
from random import Random

import anyio
import pytest

from arena import Config, Outcome, Unfinished, fit_ratings, load_run, rate, run_tournament, verify
from arena.rating.questions import stages
from mage_sdk import FunctionModel, MageError
from tests.support.commands import command, refusal
from tests.support.runs import play
from tests.support.server import completion
from tests.support.skill import bots, game
from tests.support.training import sets

CHANCES = {"a": 0.9, "b": 0.65, "c": 0.3, "d": 0.05}
KEYS = {"game": game("Contest"), "episodes": 1, "matches": 1000, "until": "best", "players": bots(**CHANCES)}


def ids(run):
    return {transcript.match for transcript in run.transcripts()}


def deals_by_table(run):
    return Counter(table for table, _ in {("".join(sorted(t.players)), t.deal) for t in run.transcripts()})


def true_elo(chances):
    pairs = combinations(chances.items(), 2)
    met = [Outcome(a, b, (1 + own - other) / 2) for (a, own), (b, other) in pairs]
    return {name: rating.elo for name, rating in fit_ratings(met * 500).items()}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return play(tmp_path_factory.mktemp("whole"), **KEYS)


def test_it_stops_with_the_best_and_spends_on_those_in_question(whole):
    board, deals = rate(whole), deals_by_table(whole)
    assert (board.best, board.stopped, board.warnings) == ("a", "answered", [])
    assert board.players[0].rank_range == (1, 1)
    assert deals["cd"] < deals["ab"] == deals["ad"] == deals["bc"] < 1000
    assert (verify(whole, [KEYS["game"]]).problems, whole.manifest.scheduled) == ([], board.matches)


def test_its_ratings_are_those_of_a_round_robin_with_the_same_mean_scores(whole):
    board = rate(whole)
    met = [Outcome(pair.a, pair.b, pair.score) for pair in board.pairs]
    expected = fit_ratings(met * deals_by_table(whole)["ab"])
    assert {p.name: p.elo for p in board.players} == pytest.approx({n: r.elo for n, r in expected.items()})


def test_a_dropped_players_rewards_are_of_the_deals_on_which_it_met_everyone(whole):
    shared = {t.deal for t in whole.transcripts() if set(t.players) == {"c", "d"}}
    rows = [row for row in whole.rows() if row["player"] == "d"]
    rewards = [row["reward"] for row in rows if row["deal"] in shared]
    last = rate(whole).players[-1]
    assert last.reward_by_episode == pytest.approx([sum(rewards) / len(rewards)])
    assert last.matches == len(rows) > len(rewards)


@pytest.mark.parametrize(
    "keys",
    [
        {"game": game("Solo")},
        {"game": game("Duel")},
        {"game": game("Trio")},
        {"opponents": bots(weak=0.2, strong=0.8)},
        {"game": None, "games": [{"game": game("Solo")}, {"game": game("Contest")}]},
    ],
    ids=["one seat", "general-sum", "three seats", "a panel", "two games"],
)
def test_every_kind_of_schedule_finds_the_best_and_covers_the_true_ratings(tmp_path, keys):
    board = rate(play(tmp_path, **KEYS | keys))
    players, truth = {player.name: player for player in board.players}, true_elo(CHANCES)
    assert (board.best, board.stopped) == ("a", "answered")
    assert players["d"].matches < players["a"].matches or keys.get("game") == game("Trio")
    for name in () if "opponents" in keys else CHANCES:
        assert players[name].elo_interval[0] < truth[name] < players[name].elo_interval[1]


def test_an_opponent_does_not_compete(tmp_path):
    run = play(tmp_path, **KEYS | {"players": bots(a=0.6, b=0.1), "opponents": bots(perfect=1)})
    assert "a is shown to be the best of the players" in command("arena", "rate", run.folder)[0]


def test_a_player_that_never_loses_is_found_soon(tmp_path):
    board = rate(play(tmp_path, **KEYS | {"players": bots(a=1, b=0)}))
    assert board.best == "a" and board.matches <= 2 * 20


def test_a_ranking_and_an_interval_go_on_from_the_same_folder(tmp_path):
    keys = KEYS | {"game": game("Solo")}
    first = ids(play(tmp_path, **keys))
    board = rate(run := play(tmp_path, **keys | {"until": "ranking"}))
    assert first <= ids(run) and board.stopped == "answered"
    assert [(p.name, p.rank_range) for p in board.players] == [(n, (r, r)) for r, n in enumerate("abcd", 1)]
    board = rate(play(tmp_path, **keys | {"until": {"interval": 40}}))
    assert 33 < max(p.elo_interval[1] - p.elo for p in board.players) <= 40 and board.stopped == "answered"
    board = rate(play(tmp_path, **keys | {"until": None}))
    assert (board.matches, board.stopped, board.warnings) == (4000, None, [])


def test_equals_reach_the_cap_with_no_winner(tmp_path):
    flags = ["--game=kuhn", "--bot=nash", "--bot=nash", *sets("until=best", "matches=30"), "--out", tmp_path]
    printed, warned = command("arena", "run", *flags)
    assert "reached its cap before the best player was known" in printed and not warned
    assert "No player is shown to be the best" in printed
    board = json.loads(command("arena", "rate", tmp_path, "--json")[0])
    assert (board["best"], board["until"], board["stopped"], board["matches"]) == (None, "best", "cap", 60)


def test_the_same_matches_are_played_however_a_run_is_cut_up(whole, tmp_path):
    class Killed(Exception):
        pass

    def killed_at(count):
        def progress(done, total):
            if done >= count:
                raise Killed

        with pytest.raises((Killed, ExceptionGroup)):
            anyio.run(lambda: run_tournament(Config(**KEYS, concurrency=3), tmp_path, progress=progress))
        return rate(load_run(tmp_path))

    assert killed_at(0).matches == 0
    assert killed_at(5).best is None
    assert anyio.run(lambda: run_tournament(Config(**KEYS), tmp_path, pilot=9)).manifest.stopped is None
    assert rate(play(tmp_path, **KEYS, concurrency=1)).stopped == "answered"
    lines = (tmp_path / "matches.jsonl").read_text().splitlines(keepends=True)
    Random(0).shuffle(lines)
    (tmp_path / "matches.jsonl").write_text("".join(lines[: len(lines) // 2]))
    board = killed_at(len(lines) - 20)
    assert board.stopped is None and "of at most 12,000 matches" in board.warnings[0]
    assert ids(play(tmp_path, **KEYS)) == ids(whole)
    assert rate(play(tmp_path, **KEYS)) == rate(whole)


def test_a_raised_cap_goes_on_as_if_it_had_always_been_there(whole, tmp_path):
    assert rate(play(tmp_path, **KEYS | {"matches": 20})).stopped == "cap"
    assert ids(play(tmp_path, **KEYS)) == ids(whole)


@pytest.mark.anyio
async def test_no_choice_is_made_while_a_match_of_the_stage_is_missing(tmp_path):
    faults = [ZeroDivisionError()]

    def answer(request):
        if faults:
            raise faults.pop()
        return "<action>0.9</action>"

    config = Config(**KEYS | {"players": bots(b=0.1) | {"a": {"model": "given"}}})
    with pytest.raises(Unfinished, match="1 matches before the next look") as raised:
        await run_tournament(config, tmp_path, models={"a": FunctionModel(answer)})
    assert (rate(raised.value.run).matches, rate(raised.value.run).stopped) == (15, None)
    assert rate(await run_tournament(config, tmp_path, models={"a": FunctionModel(answer)})).best == "a"


def test_a_budget_stops_it_on_a_whole_deal_and_the_board_says_so(tmp_path, server):
    server.answer = lambda body: completion("<action>0.8</action>")
    keys = KEYS | {"players": bots(b=0.3) | {"a": {"model": "m", "base_url": server.url}}}
    board = rate(play(tmp_path, **keys, budget_tokens=100_000))
    assert board.best == "a"
    entries = map(json.loads, (tmp_path / "spending.jsonl").read_text().splitlines())
    budget = max(entry["prompt_tokens"] + entry["reply_tokens"] for entry in entries) + 16 * 23
    run = play(tmp_path / "short", **keys, budget_tokens=budget)
    assert 16 < rate(run).matches <= 22 and rate(run).matches % 2 == 0
    assert "used up its budget before" in command("arena", "rate", run.folder)[0]
    assert rate(play(run.folder, **keys)).matches == board.matches


def test_stages_hold_each_deal_once():
    assert all([deal for stage in stages(cap) for deal in stage] == list(range(cap)) for cap in range(1, 200))


@pytest.mark.parametrize(
    "value", ["first", "20", "true", "[]", "{interval=0}", "{width=20}", "{interval='a'}"]
)
def test_a_wrong_question_is_refused(value):
    message = refusal("arena", "run", "--game=kuhn", "--bot=nash", "--bot=random", f"--set=until={value}")
    assert re.search(r'until: should be "best", "ranking" or \{ interval', message)


def test_a_question_needs_players_to_compare():
    with pytest.raises(MageError, match="there is only one"):
        Config(**KEYS | {"players": bots(a=1), "opponents": bots(b=0)}).resolved()
    games = [{"game": game("Contest"), "guests": ["a"]}, {"game": game("Duel"), "guests": ["b"]}]
    with pytest.raises(MageError, match="cannot compare a and b, which share no game"):
        Config(**KEYS | {"game": None, "games": games}).resolved()
    with pytest.raises(MageError, match="nobody is rated"):
        Config(**KEYS, self_play=True).resolved()
