"""Self-play, a fixed seat, and opponents for each game."""

from collections import Counter
from itertools import product

import pytest

from arena import Config, verify
from arena.config.schedule import count_matches, fixtures
from mage_sdk import MageError
from tests.support.commands import TOYS
from tests.support.runs import play

ME = {"me": {"bot": "random"}}
PANEL = {"a": {"bot": "random"}, "b": {"bot": "random", "weight": 3}}
ALONE = f"{TOYS}:Guess"


def resolved(**keys):
    return Config(**{"players": ME} | ({} if "games" in keys else {"game": "kuhn"}) | keys).resolved()


def tables(**keys):
    return Counter(fixture.players for fixture in fixtures(resolved(**keys)))


def test_each_player_meets_only_itself_and_once_on_each_deal():
    both = ME | {"you": {"bot": "nash"}}
    assert tables(self_play=True, matches=5, players=both) == {("me", "me"): 5, ("you", "you"): 5}


def test_self_play_gets_its_share_of_the_deals_and_the_panel_the_rest_by_weight():
    found = tables(self_play=0.2, opponents=PANEL, matches=1000)
    wanted = {("me", "me"): 200, ("me", "a"): 200, ("a", "me"): 200, ("me", "b"): 600, ("b", "me"): 600}
    assert found == pytest.approx(wanted, abs=5)


@pytest.mark.parametrize(("seat", "table"), [(1, ("me", "a")), (2, ("a", "me"))])
def test_a_fixed_seat(seat, table):
    assert tables(seat=seat, opponents={"a": PANEL["a"]}, matches=4) == {table: 4}


def test_a_game_meets_the_opponents_that_it_names_with_its_own_weights():
    games = [
        {"game": "kuhn", "opponents": {"a": 3, "b": 1, "nash": 6}},
        {"game": "tictactoe", "opponents": {"a": 1}},
        {"game": ALONE},
    ]
    config = resolved(games=games, opponents=PANEL | {"nash": {"bot": "nash"}}, seat=2, matches=400)
    found = Counter((fixture.game.game, fixture.players[0]) for fixture in fixtures(config))
    wanted = {("kuhn", "a"): 100, ("kuhn", "b"): 100, ("kuhn", "nash"): 200, ("tictactoe", "a"): 400}
    assert found == pytest.approx(wanted | {(ALONE, "me"): 400}, abs=4)


@pytest.mark.parametrize("seating", [{}, {"seats": "alternate"}, {"seat": 2}])
def test_the_count_is_that_of_the_schedule(seating):
    for share, per in product((0, 0.3, 1), ("deal", "match")):
        if share < 1 or "seat" not in seating:
            keys = {"self_play": share, "opponents": PANEL if share < 1 else {}, "opponent_per": per}
            config = resolved(
                games=[{"game": "kuhn"}, {"game": ALONE}], matches=7, repeats=3, **keys | seating
            )
            assert count_matches(config) == len({fixture.match for fixture in fixtures(config)})


def test_the_new_keys_are_stored_only_where_they_are_used():
    stored = resolved(opponents=PANEL).model_dump(mode="json")
    assert not {"self_play", "seat"} & stored.keys() and "opponents" not in stored["games"][0]


def test_self_play_verifies_and_resumes_and_its_share_cannot_change(tmp_path):
    keys = {"game": "kuhn", "players": ME, "opponents": PANEL, "seat": 2}
    play(tmp_path, matches=3, self_play=0.5, **keys)
    verdict = verify(play(tmp_path, matches=8, self_play=0.5, **keys))
    assert (verdict.matches, verdict.problems) == (8, [])
    with pytest.raises(MageError, match=r"self_play was 0\.5, and is now absent"):
        play(tmp_path, matches=8, **keys)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"self_play": 1.5}, "self_play"),
        ({"self_play": 0.5}, r"below 1 it needs \[opponents\]"),
        ({"self_play": 1, "opponents": PANEL}, "leaves no deal to"),
        ({"self_play": 1, "game": ALONE}, "has one seat"),
        ({"self_play": 1, "stop_on_success": True}, "first win of either seat"),
        ({"self_play": 1, "seat": 1}, "holds every seat"),
        ({"seat": 0, "opponents": PANEL}, "seat"),
        ({"seat": 3, "opponents": PANEL}, "kuhn has no seat 3"),
        ({"seat": 1, "seats": "alternate", "opponents": PANEL}, "either seat or seats"),
        ({"seat": 1, "players": ME | {"you": {"bot": "nash"}}}, "cannot all hold it"),
        ({"games": [{"game": "kuhn", "opponents": {"nash": 1}}]}, "unknown opponent 'nash'"),
        ({"games": [{"game": "kuhn", "opponents": {"a": 1}}], "opponents": PANEL}, "opponents.b: none of"),
        (
            {"games": [{"game": "kuhn"}, {"game": ALONE, "opponents": {"a": 1}}], "opponents": PANEL},
            "one seat",
        ),
    ],
)
def test_seatings_that_cannot_be_are_refused(keys, cause):
    with pytest.raises(MageError, match=cause):
        resolved(**keys)
