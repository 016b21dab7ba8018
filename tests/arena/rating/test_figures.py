"""The board's figures, against pandas on the same log, and against exact values."""

import json
from dataclasses import replace
from random import Random

import pandas
import pytest
from scipy import stats

from arena import Config, Outcome, fit_ratings, load_run, rate, run_tournament
from arena.reports.tables import rows_of
from arena.reports.verdicts import verdicts
from mage_sdk import FunctionModel, MageError, Reply
from tests.support.commands import TOYS, command, refusal
from tests.support.skill import bots, game
from tests.support.toys import scripted, text_of

BOTS = {name: {"bot": name} for name in ("nash", "random", "aggressive")}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def kuhn(**keys):
    return Config(**{"game": "kuhn", "matches": 6, "players": BOTS} | keys)


def interval(values_by_deal):
    return tuple(stats.ttest_1samp(values_by_deal, 0).confidence_interval())


def named(board, name):
    return next(player for player in board.players if player.name == name)


@pytest.mark.anyio
async def test_results_by_episode_pairs_and_seats_agree_with_pandas(tmp_path):
    players = {"a": {"bot": "random"}, "b": {"bot": "random"}, "c": {"bot": "pattern"}}
    run = await run_tournament(Config(game="tictactoe", matches=30, players=players), tmp_path)
    board, rows = rate(run), pandas.DataFrame(run.rows())
    rows["passed"] = rows.groupby(["match", "seat"]).success.cummax()
    for player in board.players:
        own = rows[rows.player == player.name]
        shares = pandas.crosstab(own.episode, own.reward, normalize="index")
        ours = player.loss_by_episode + player.draw_by_episode + player.win_by_episode
        assert ours == pytest.approx([*shares[-1], *shares[0], *shares[1]])
        assert player.pass_at == pytest.approx(list(own.groupby("episode").passed.mean()))
        assert player.pass_intervals[1] == pytest.approx(
            interval(own[own.episode == 1].groupby("deal").passed.mean())
        )
        by_deal = own.pivot_table("reward", "deal", "episode")
        assert player.gain_interval == pytest.approx(interval(by_deal[2] - by_deal[0]))
    assert len(board.pairs) == 6
    for pair in board.pairs:
        scores = (
            rows[(rows.player == pair.a) & (rows.opponent == pair.b)].groupby("deal").reward.mean() + 1
        ) / 2
        assert (pair.meetings, pair.score, *pair.score_interval) == pytest.approx(
            (60, scores.mean(), *interval(scores))
        )
    assert board.first_seat_interval == pytest.approx(
        interval(rows[rows.seat == 0].groupby("deal").reward.mean())
    )


@pytest.mark.anyio
@pytest.mark.slow
async def test_the_first_seat_loses_an_eighteenth_at_equilibrium(tmp_path):
    config = kuhn(matches=1000, episodes=10, players={name: {"bot": "nash"} for name in "ab"})
    low, high = rate(await run_tournament(config, tmp_path)).first_seat_interval
    assert low < -1 / 18 < high < 0


@pytest.mark.anyio
@pytest.mark.parametrize("game", ["Guess", "Count"])
async def test_ratings_of_one_seat_and_of_three_are_the_fit_to_their_pairs(tmp_path, game):
    model = FunctionModel(lambda request: f"<action>{Random(request.seed).choice('12')}</action>")
    models = dict.fromkeys("abcd", model)
    config = kuhn(game=f"{TOYS}:{game}", repeats=2, players={name: {"model": "given"} for name in models})
    run = await run_tournament(config, tmp_path, models=models)
    table, (low, high) = ("deal", (-1, 1)) if game == "Guess" else ("match", (0, 1))
    rows = pandas.DataFrame(run.rows()).assign(table=lambda rows: rows[table])
    means = rows.groupby(["table", "deal", "player"], as_index=False).reward.mean()
    met = means.merge(means, on=["table", "deal"]).query("player_x < player_y").itertuples()
    ratings = fit_ratings(
        Outcome(m.player_x, m.player_y, 0.5 + (m.reward_x - m.reward_y) / (high - low) / 2, m.deal)
        for m in met
    )
    for player in rate(run).players:
        rating = ratings[player.name]
        assert (player.elo, *player.elo_interval) == pytest.approx((rating.elo, rating.low, rating.high))


@pytest.mark.anyio
async def test_calls_are_counted_for_the_player_that_made_them(tmp_path):
    good = Reply("bet", "p", prompt_tokens=10, reply_tokens=2, seconds=1.0)
    cut = replace(good, text="<think>", truncated=True, seconds=3.0)
    players = {"m": {"model": "given", "memory": "none"}, "nash": BOTS["nash"]}
    config = kuhn(matches=2, episodes=1, players=players)
    board = rate(await run_tournament(config, tmp_path, models={"m": scripted(cut, good)}))
    agent, bot = named(board, "m"), named(board, "nash")
    assert (agent.calls, agent.invalid_rate, agent.truncated_rate) == (5, 0.2, 0.2)
    assert (agent.prompt_tokens, agent.reply_tokens, agent.cost, agent.latency) == (50, 10, None, 1)
    assert (bot.calls, bot.latency) == (0, None)


@pytest.mark.anyio
async def test_cost_includes_the_price_of_cache_writes(tmp_path, server):
    prices = {"prompt_price": 1e6, "reply_price": 0}
    player = {"model": "m", "base_url": server.url, "memory": "none", **prices}
    run = await run_tournament(kuhn(matches=1, players={"m": player, "nash": BOTS["nash"]}), tmp_path)
    before = named(rate(run), "m")
    log = tmp_path / "matches.jsonl"
    log.write_text(log.read_text().replace('"prompt_tokens":', '"cache_write_tokens":4,"prompt_tokens":'))
    assert named(rate(run), "m").cost == pytest.approx(before.cost + before.calls * 4 * 0.25)


@pytest.mark.anyio
async def test_the_control_tells_memory_from_an_opponent_that_changes(tmp_path):
    (tmp_path / "tiring.py").write_text(
        "class Tiring:\n"
        "    action = 'bet'\n"
        "    def act(self, observation, rng): return self.action\n"
        "    def end_episode(self, reward, outcome): self.action = 'pass'\n"
    )
    learner = FunctionModel(lambda request: "bet" if "Score" in text_of(request.messages) else "pass")
    models = {"learner": learner, "steady": scripted("bet")}
    keys = {"matches": 40, "defaults": {"memory": "history"}, "control": True}
    players, panel = (
        {name: {"model": "given"} for name in models},
        {"t": {"bot": f"{tmp_path}/tiring.py:Tiring"}},
    )
    run = await run_tournament(
        kuhn(players=players, opponents=panel, **keys), tmp_path / "run", models=models
    )
    board = rate(run)
    controls = {control.name: control for control in board.controls}
    assert named(board, "steady").gain_interval[0] > 0 and controls["steady"].gain == 0
    last = pandas.DataFrame(run.rows()).query("episode == 2").pivot_table("reward", "deal", "player")
    assert controls["learner"].last == pytest.approx((last["learner"] - last["learner (no memory)"]).mean())
    assert controls["learner"].last_interval[0] > 0 and controls["learner"].deals == 40
    sides = controls["learner"].with_memory, controls["learner"].without_memory
    assert sides == pytest.approx((last["learner"].mean(), last["learner (no memory)"].mean()))
    said = dict(zip(controls, list(verdicts(board))[1::2], strict=True))
    assert "so it adapts" in said["learner"] and "do not show" in said["steady"]


def test_a_control_that_met_only_its_agent_says_what_is_missing(tmp_path, server):
    keys = [f"--set={key}" for key in ("players.s.model=m", f"players.s.base_url={server.url}", "matches=2")]
    out, _ = command("arena", "run", "--game=kuhn", *keys, "--control", "--out", tmp_path)
    assert out.endswith("s cannot be compared with its control until both have met another player.\n")


def test_a_control_can_join_a_finished_round_robin(tmp_path, server):
    keys = ["players.s.model=m", f"players.s.base_url={server.url}", "matches=3"]
    arguments = [
        "run",
        "--game",
        "kuhn",
        "--bot",
        "aggressive",
        *(f"--set={key}" for key in keys),
        "--out",
        tmp_path,
    ]
    command("arena", *arguments)
    out, _ = command("arena", *arguments, "--control")
    assert "18 matches" in out and "over no memory" in out
    assert out.endswith("so these matches do not show that it adapts.\n")
    run = load_run(tmp_path)
    (control,) = rate(run).controls
    assert (control.control, control.last, control.gain) == ("s (no memory)", 0, 0)
    assert {c.kind for t in run.transcripts() if "s" not in t.players for c in t.calls} == {"play"}
    assert "control was true" in refusal("arena", *arguments)


@pytest.mark.anyio
async def test_several_folders_rate_as_the_one_run_that_holds_them_all(tmp_path):
    whole = rate(await run_tournament(kuhn(), tmp_path / "whole"))
    parts = [
        await run_tournament(kuhn(players={name: BOTS[name] for name in BOTS if name != out}), tmp_path / out)
        for out in BOTS
    ]
    assert rate(parts) == whole
    doubled = rate([*parts, load_run(tmp_path / "whole")])
    assert doubled.players == whole.players
    assert doubled.warnings == ["36 matches are in several folders, and count once"]
    assert (
        json.loads(command("arena", "rate", *(part.folder for part in parts), "--json")[0])["matches"] == 36
    )


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"players": BOTS | {"nash": {"bot": "cfr"}}}, 'players.nash.bot is "nash" in one, and "cfr"'),
        ({"episodes": 2}, "games.kuhn.episodes is 3 in one, and 2"),
    ],
)
async def test_folders_in_which_a_name_differs_are_not_rated_together(tmp_path, keys, cause):
    runs = [await run_tournament(kuhn(), tmp_path / "a"), await run_tournament(kuhn(**keys), tmp_path / "b")]
    with pytest.raises(MageError, match=cause):
        rate(runs)


@pytest.mark.anyio
async def test_a_game_may_be_added_and_a_player_that_never_played_may_change(tmp_path):
    pair, broken = {name: {"bot": "random"} for name in "ab"}, {"c": {"bot": f"{TOYS}:peek"}}
    with pytest.raises(MageError, match="unfinished"):
        await run_tournament(kuhn(players=pair | broken), tmp_path)
    assert "errors and no finished match: c" in rate(load_run(tmp_path)).warnings[0]
    games = [{"game": "kuhn"}, {"game": "tictactoe"}]
    board = rate(await run_tournament(kuhn(game=None, games=games, players=pair), tmp_path))
    assert (board.matches, board.errors, board.warnings) == (24, 0, [])
    assert named(board, "a").reward_by_episode[0] == pytest.approx(
        0.5
        + named(board.games["kuhn"], "a").reward_by_episode[0] / 8
        + named(board.games["tictactoe"], "a").reward_by_episode[0] / 4
    )


@pytest.mark.anyio
async def test_directories_with_different_results_for_one_match_are_refused_in_either_order(tmp_path):
    config = kuhn(players={"m": {"model": "given"}} | BOTS)
    runs = [
        await run_tournament(config, tmp_path / action, models={"m": scripted(action)})
        for action in ("bet", "pass")
    ]
    for ordered in (runs, runs[::-1]):
        with pytest.raises(
            MageError, match=r"line \d+ and .* have different results for match \w+ \(.*\bm\b"
        ):
            rate(ordered)
    assert rate(runs, without="m").matches == 36


@pytest.mark.anyio
async def test_guests_that_share_no_game_are_not_ranked_against_each_other(tmp_path):
    games = [{"game": game("Contest"), "guests": ["a"]}, {"game": game("Duel"), "guests": ["b"]}]
    config = Config(games=games, episodes=1, matches=40, players=bots(a=1, b=0.2, host=0))
    board = rate(await run_tournament(config, tmp_path))
    assert named(board, "a").elo_interval[0] > named(board, "b").elo_interval[1]
    assert (board.best, named(board, "a").rank_range) == (None, (1, 2))
    assert {"a", "b"} not in [{pair.a, pair.b} for pair in board.pairs]
    assert sorted(own.best for own in board.games.values()) == ["a", "b"]


@pytest.mark.anyio
async def test_the_verdict_names_both_no_memory_figures_where_they_differ(tmp_path):
    model = FunctionModel(lambda request: "bet" if "Score" in text_of(request.messages) else "pass")
    players = {"m": {"model": "given", "memory": "history"}, "nash": BOTS["nash"]}
    board = rate(await run_tournament(kuhn(players=players, control=True), tmp_path, models={"m": model}))
    paired, overall = board.controls[0].without_memory, named(board, "m (no memory)").last
    headline = next(verdicts(board))
    assert paired != overall and f"and {paired:+.2f} [" in headline
    assert headline.endswith(f"all matches of m (no memory), where it earns {overall:+.2f}.")
    assert rows_of(board, "control")[0]["no memory"].value == paired
