"""In a general-sum game, ranks follow each player's own reward against the same opponents."""

import pytest

from arena import rate, write_report
from mage_sdk import FunctionModel, MageError
from tests.support.commands import command
from tests.support.runs import play
from tests.support.skill import bots, game

KEYS = {"game": game("Donation"), "episodes": 1, "matches": 30}
PLAYERS, OPPONENTS = bots(generous=1, selfish=0), bots(low=0.2, high=0.6)


@pytest.mark.parametrize("keys", [{}, {"seats": "alternate"}, {"until": "best", "matches": 500}], ids=str)
def test_the_player_that_earns_more_is_best_even_if_its_opponents_earn_more_too(tmp_path, keys):
    board = rate(play(tmp_path, **KEYS | keys, players=PLAYERS, opponents=OPPONENTS))
    generous, selfish, *opponents = board.players
    assert (board.general_sum, board.best, generous.name) == (True, "generous", "generous")
    assert (generous.rank_range, selfish.rank_range) == ((1, 1), (2, 2))
    assert generous.mean_reward - selfish.mean_reward == pytest.approx(1)
    assert [opponent.elo for opponent in opponents] == [None, None]
    assert board.stopped == ("answered" if "until" in keys else None)


@pytest.mark.parametrize("keys", [{}, {"until": "ranking"}], ids=str)
def test_a_round_robin_is_ordered_by_mean_reward(tmp_path, keys):
    players = {bot: {"bot": bot} for bot in ("firm", "bluffer", "conceder", "mirror", "courteous")}
    board = rate(run := play(tmp_path, game="haggle", episodes=1, matches=8, players=players, **keys))
    rewards = {player.name: player.mean_reward for player in board.players}
    assert list(rewards.values()) == sorted(rewards.values(), reverse=True)
    low, high = next(run.transcripts()).reward_range
    for pair in board.pairs:
        assert pair.score == pytest.approx(0.5 + (rewards[pair.a] - rewards[pair.b]) / (high - low) / 2)


def test_directories_compare_players_only_against_their_common_opponents(tmp_path):
    runs = [
        play(tmp_path / "a", **KEYS, players=bots(generous=1), opponents=bots(low=0.2)),
        play(tmp_path / "b", **KEYS, players=bots(selfish=0), opponents=bots(low=0.2, perfect=1)),
    ]
    board = rate(runs)
    assert board.players[0].mean_reward < board.players[1].mean_reward
    assert (board.pairs[0].a, board.pairs[0].score) == ("generous", pytest.approx(0.5 + 1 / 8))


def test_until_is_refused_where_mean_rewards_would_not_be_comparable(tmp_path):
    keys = KEYS | {"matches": 8, "until": "best", "players": PLAYERS}
    runs = [play(tmp_path / name, **keys, opponents={name: bot}) for name, bot in OPPONENTS.items()]
    with pytest.raises(MageError, match="requires the same opponents"):
        rate(runs)
    with pytest.raises(MageError, match=r"until requires at least 2 \[players\] in a general-sum game"):
        play(tmp_path / "one", **KEYS, until={"interval": 5}, players=bots(a=1), opponents=OPPONENTS)


def test_the_terminal_and_the_report_show_mean_reward(tmp_path):
    run = play(tmp_path, **KEYS, players=PLAYERS, opponents=bots(low=0.2))
    printed, warned = command("arena", "rate", tmp_path, "--anchor=low")
    for text in (printed, write_report(run).read_text("utf-8")):
        assert "mean reward" in text and "+1.60" in text and "is general-sum" in text
    assert "generous is shown to be the best of the players, its opponents aside" in printed
    assert "anchor low has no rating" in warned


def test_forfeits_do_not_make_a_zero_sum_game_general_sum(tmp_path):
    models = dict.fromkeys(
        "ab", FunctionModel(lambda request: ("?", "<action>rock</action>")[request.seed % 2])
    )
    players = {name: {"model": "m", "memory": "none", "retries": 0} for name in models}
    run = play(tmp_path, models, game="rps(rounds=1)", matches=4, players=players)
    assert len({sum(rewards) for match in run.transcripts() for rewards in match.rewards}) > 1
    assert not rate(run).general_sum


def test_directories_compare_players_only_in_the_same_seat(tmp_path):
    def play_seat(seat, name):
        players = {name: PLAYERS[name]}
        return play(tmp_path / f"{name}{seat}", **KEYS, seat=seat, players=players, opponents=OPPONENTS)

    generous = play_seat(1, "generous")
    board = rate([generous, play_seat(2, "selfish")])
    assert (board.best, board.pairs) == (None, [])
    assert rate([generous, play_seat(1, "selfish")]).best == "generous"


def test_until_is_refused_across_directories_with_different_seats(tmp_path):
    keys = KEYS | {"matches": 8, "until": "best", "players": PLAYERS, "opponents": OPPONENTS}
    with pytest.raises(MageError, match="requires the same opponents and seat"):
        rate([play(tmp_path / str(seat), **keys, seat=seat) for seat in (1, 2)])
