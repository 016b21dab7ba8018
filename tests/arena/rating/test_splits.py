"""Rewards by opponent and by seat, against pandas and scipy."""

import csv
from random import Random

import pandas
import pytest
from scipy import stats

from arena import rate, write_report
from arena.terminal import printable
from mage_sdk import FunctionModel
from tests.support.browser import NASTY, fits_the_screen, visit
from tests.support.commands import command
from tests.support.runs import play

CONTROL = "me (no memory)"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model = FunctionModel(lambda request: Random(request.seed).choice(request.choices), chooses=True)
    return play(
        tmp_path_factory.mktemp("run"),
        {"me": model, CONTROL: model},
        game="kuhn",
        matches=40,
        self_play=0.3,
        control=True,
        players={"me": {"model": "m", "memory": "history"}},
        opponents={"nash": {"bot": "nash"}, NASTY[0]: {"bot": "aggressive"}},
    )


def standing(run, name):
    return next(player for player in rate(run).players if player.name == name)


def test_each_split_has_the_means_of_its_own_matches(run):
    rows, me = pandas.DataFrame(run.rows()).query("player == 'me'"), standing(run, "me")
    others = rows.query("opponent != 'me'")
    parts = [(me.by_opponent[name], own) for name, own in rows.groupby("opponent")]
    parts += [(me.by_seat[seat + 1], own) for seat, own in others.groupby("seat")]
    assert (len(me.by_opponent), list(me.by_seat)) == (3, [1, 2])
    for split, own in parts:
        by_deal = own.query("episode == 2").groupby("deal").reward.mean()
        assert split.matches == own.match.nunique()
        assert split.reward_by_episode == pytest.approx(own.groupby("episode").reward.mean().tolist())
        assert split.last == pytest.approx(by_deal.mean())
        if by_deal.std():
            assert split.last_interval == pytest.approx(stats.ttest_1samp(by_deal, 0).confidence_interval())


def test_matches_against_itself_count_in_no_reward_and_no_comparison(run):
    rows, board = pandas.DataFrame(run.rows()), rate(run)
    others = rows.query("player != opponent and episode == 2")
    lasts = others.groupby("player").reward.mean()
    assert standing(run, "me").last == pytest.approx(lasts["me"])
    assert standing(run, "me").matches == rows.query("player == 'me'").match.nunique()
    assert board.controls[0].last == pytest.approx(lasts["me"] - lasts[CONTROL])
    assert board.controls[0].deals == others.deal.nunique()
    assert any("against itself" in warning for warning in board.warnings)


def test_self_play_alone_gives_each_seats_reward_and_no_rating(tmp_path):
    run = play(tmp_path, game="kuhn", self_play=True, episodes=1, matches=30, players={"n": {"bot": "nash"}})
    (nash,), first = rate(run).players, [match.rewards[0][0] for match in run.transcripts()]
    assert (nash.elo, nash.last, nash.matches) == (None, 0, 30)
    assert nash.by_seat[1].last == -nash.by_seat[2].last == pytest.approx(sum(first) / 30)
    assert "30 matches" in command("arena", "rate", tmp_path, "--table=all")[0]
    assert write_report(run).is_file()


def test_a_game_of_one_seat_is_in_neither_split(tmp_path):
    games = [{"game": "kuhn"}, {"game": "minesweeper"}]
    bots = {"players": {"me": {"bot": "random"}}, "opponents": {"nash": {"bot": "nash"}}}
    me = standing(play(tmp_path, games=games, matches=3, **bots), "me")
    assert (me.matches, me.by_opponent["nash"].matches, me.by_seat[1].matches) == (9, 6, 3)
    assert list(me.by_opponent) == ["nash"]


def test_the_tables_put_the_control_beside_its_agent(run):
    out, _ = command("arena", "rate", run.folder, "--table=opponents", "--format=csv")
    rows = {(row["player"], row["opponent"]): row for row in csv.DictReader(out.splitlines())}
    assert CONTROL not in {player for player, _ in rows}
    for column, name in (("last episode", "me"), ("with no memory", CONTROL)):
        assert float(rows["me", "nash"][column]) == standing(run, name).by_opponent["nash"].last


@pytest.mark.slow
def test_the_report_has_both_tables_and_names_stay_text(run, browser):
    with visit(browser, write_report(run), viewport={"width": 360, "height": 700}) as page:
        for title in ("By opponent", "By seat"):
            page.get_by_role("heading", name=title).click()
        assert printable(NASTY[0]) in page.get_by_role("region", name="By opponent").inner_text()
        low, high = standing(run, "me").by_seat[2].last_interval
        assert f"[{low:+z.2f}, {high:+z.2f}]" in page.get_by_role("region", name="By seat").inner_text()
        assert page.locator("img").count() == 0 and fits_the_screen(page)
