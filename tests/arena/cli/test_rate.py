"""What `arena rate` can leave out and take in, and the standings of a run that goes on."""

import json
import re

import numpy as np
import pandas
import pytest

from arena import Config, Outcome, fit_ratings, load_run, rate, verify
from mage_sdk import MageError
from tests.support.commands import command, refusal, start
from tests.support.runs import play
from tests.support.skill import bots, game
from tests.support.tasks import samples

KUHN = {name: {"bot": name} for name in ("nash", "random", "aggressive")}
ROWS = [("Zoë", "bob", 1, "x"), ("bob", "Zoë", 0.5, "x"), ("bob", "c, d", 0.25, "y"), ("Zoë", "c, d", 0, "z")]


def board_of(*arguments):
    return json.loads(command("arena", "rate", *arguments, "--json")[0])


def test_without_a_player_the_board_is_that_of_a_run_that_never_had_it(tmp_path):
    play(tmp_path / "all", game="kuhn", matches=8, players=KUHN)
    play(tmp_path / "two", game="kuhn", matches=8, players={name: KUHN[name] for name in ("nash", "random")})
    assert board_of(tmp_path / "all", "--without", "aggressive") == board_of(tmp_path / "two")
    assert "did you mean 'nash'?" in refusal("arena", "rate", tmp_path / "all", "--without", "nahs")
    assert "no match is left" in refusal("arena", "rate", tmp_path / "two", "--without", "nash")


def test_a_name_that_is_left_out_may_mean_two_players(tmp_path):
    runs = [
        play(tmp_path / bot, game="kuhn", matches=2, seed=seed, players=KUHN | {"x": {"bot": bot}})
        for seed, bot in enumerate(("nash", "random"))
    ]
    assert rate(runs, without="x").matches == 24


def test_an_ordinary_board_names_the_best_only_if_it_is_shown(tmp_path):
    keys = {"game": game("Duel"), "episodes": 1, "matches": 30}
    assert rate(play(tmp_path / "clear", **keys, players=bots(a=0.9, b=0.2, c=0.2))).best == "a"
    assert rate(play(tmp_path / "close", **keys, players=bots(a=0.9, b=0.88, c=0.2))).best is None


@pytest.mark.parametrize(
    "saved",
    [{}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"}, {"sep": "\t"}],
)
def test_outcomes_in_a_csv_file_are_rated_as_fit_ratings_does(tmp_path, saved):
    pandas.DataFrame(ROWS, columns=["A", "B", "Score", "deal"]).to_csv(path := tmp_path / "o.csv", **saved)
    board, expected = (
        board_of(path, "--anchor=bob"),
        fit_ratings([Outcome(*row) for row in ROWS], anchor="bob"),
    )
    assert (board["matches"], board["first_seat"], board["warnings"]) == (4, None, [])
    assert {p["name"]: (p["elo"], *p["elo_interval"]) for p in board["players"]} == {
        name: pytest.approx((rating.elo, rating.low, rating.high)) for name, rating in expected.items()
    }
    assert board_of(path, "--without=bob")["matches"] == 1
    assert "Zoë" in command("arena", "rate", path, "--table=all")[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "nor a CSV file with one of these sets of columns: a, b, score;"),
        (b"a,b,score\n", "no outcomes"),
        (b"a,b,score,score\nx,y,1,0\n", "the column score twice"),
        (b"Results\n\na,b,score\nx,y,1\n\nx,y,2\n", "line 6: the score of a runs from 0"),
        (b"a,b,score\nx,y,nan\n", "is not 'nan'"),
        (b"a,b,score\nx,y,0,5\n", "line 2 has more cells"),
        (b"a,b,score\nx,,1\n", "a and b must be names of 1 to 200 characters"),
        (b"left,right,winner\nx,y,z\n", "line 2: winner must be 'left', 'right', 'tie', 'x' or 'y', got 'z'"),
        (b"left,right,winner\nright,y,right\n", "both a player's name and a label"),
        (
            b"left,right,winner,score\nx,y,left,0\n",
            "as in --column a=left --column b=right --column score=score",
        ),
        (b'a,b,score\n"x,y,1\n', "not valid CSV"),
        (b"a,b,score\nZo\xeb,y,1\n", "not UTF-8"),
        (
            b"a,b,score\n" + b"".join(b"x,%d,1\n" % n for n in range(200)),
            "line 201: the limits are 200 players",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_csv_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "o.csv").write_bytes(content)
    assert cause in refusal("arena", "rate", tmp_path / "o.csv")


@pytest.mark.parametrize(
    ("header", "labels", "columns"),
    [
        ("left,right,winner", ["left", "right", "tie"], []),
        ("model_a,model_b,winner", ["model_a", "model_b", "tie (bothbad)"], []),
        ("Model A,Model B,Winner", ["A", "Model B", "Draw"], []),
        ("a,b,winner", ["x", "y", "tie"], []),
        ("old,new,Best One", ["old", "new", "tie"], ["a=old", "b=new", "winner=Best One"]),
        ("left,right,p", ["1", "0", "0.5"], ["score=p"]),
    ],
)
def test_a_vote_file_is_rated_like_the_equivalent_scores(tmp_path, header, labels, columns):
    win, loss, tie = labels
    rows = [f"x,y,{label},{'z' * 150_000}" for label in (win, win, win, loss, tie)]
    (tmp_path / "votes.csv").write_text("\n".join([f"{header},conversation", *rows]))
    (tmp_path / "scores.csv").write_text("a,b,score\nx,y,1\nx,y,1\nx,y,1\nx,y,0\nx,y,0.5")
    options = [f"--column={column}" for column in columns]
    assert board_of(tmp_path / "votes.csv", *options) == board_of(tmp_path / "scores.csv")


def test_a_named_deal_column_clusters_votes_and_self_play_moves_no_rating(tmp_path):
    rows = "".join(f"x,y,{int(n % 3 > 0)},{n}\n" * 3 for n in range(9))
    (tmp_path / "votes.csv").write_text(f"a,b,score,prompt\n{rows}x,x,1,0\n")
    (tmp_path / "scores.csv").write_text(f"a,b,score,deal\n{rows}")
    board, expected = (
        board_of(tmp_path / "votes.csv", "--column=deal=prompt"),
        board_of(tmp_path / "scores.csv"),
    )
    assert board["players"][0]["elo_interval"] == expected["players"][0]["elo_interval"]
    assert (
        "votes.report.html" in command("arena", "report", tmp_path / "votes.csv", "--column=score=score")[0]
    )
    assert board["warnings"] == ["1 matches are of a player against itself, and move no rating"]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (["winer=x"], "did you mean 'winner'"),
        (["winner"], "must be ROLE=HEADING"),
        (["winner=x", "score=y"], "either score or winner"),
        (["deal=prompt"], "a, b, score, prompt;"),
    ],
)
def test_an_invalid_column_option_is_refused(tmp_path, columns, cause):
    (path := tmp_path / "o.csv").write_text("a,b,score\nx,y,1\n")
    options = [f"--column={column}" for column in columns]
    assert cause in refusal("arena", "rate", path, *options)
    assert "applies only to CSV files" in refusal("arena", "rate", tmp_path, *options)


def test_llmfao_votes_give_the_published_bradley_terry_ratings():
    directory = samples("llmfao")
    scores = pandas.read_csv(directory / "llmfao-golden.csv").query("algorithm == 'bradley_terry'")
    expected = 400 * np.log10(scores.set_index("item").score).sort_values(ascending=False)
    ratings = {player["name"]: player["elo"] for player in board_of(directory / "llmfao.csv")["players"]}
    assert list(ratings) == list(expected.index)
    assert ratings == pytest.approx(dict(1000 + expected - expected.mean()), abs=1)


def test_names_that_look_alike_are_one_player_or_get_a_warning(tmp_path):
    (path := tmp_path / "o.csv").write_text("a,b,score\nZo\u00eb,bob,1\nZoe\u0308,BOB,0\n", "utf-8")
    board = board_of(path)
    assert [player["name"] for player in board["players"]] == ["BOB", "Zoë", "bob"]
    assert board["warnings"] == ["BOB and bob are rated as two players; if they are one, spell them alike"]


def test_a_no_break_space_and_fullwidth_labels_are_normalised(tmp_path):
    (path := tmp_path / "o.csv").write_text("a,b,winner\nGPT 4,x,\uff21\nGPT\u00a04,x,GPT  4\n", "utf-8")
    assert [(p["name"], p["mean_reward"]) for p in board_of(path)["players"]] == [("GPT 4", 1), ("x", 0)]


def test_a_guest_plays_only_its_game_and_may_join_on_resume(tmp_path):
    def config(*guests):
        games = [{"game": "kuhn", "guests": list(guests)}, {"game": "tictactoe", "guests": ["pattern"]}]
        players = {name: {"bot": name} for name in ("random", "pattern", *guests)}
        return {"games": games, "matches": 2, "players": players}

    with pytest.raises(MageError, match="to play only kuhn, name it in that game's guests"):
        Config(**config("nash") | {"games": [{"game": "kuhn"}, {"game": "rps"}], "players": KUHN}).resolved()
    play(tmp_path, **config("nash"))
    board = rate(run := play(tmp_path, **config("nash", "aggressive")))
    names = {game: {player.name for player in own.players} for game, own in board.games.items()}
    assert names == {"kuhn": {"random", "nash", "aggressive"}, "tictactoe": {"random", "pattern"}}
    assert (board.matches, verify(run).problems) == (16, [])
    (warning,) = board.warnings
    assert "pattern" in warning and "have no game in common" in warning and "random" not in warning
    assert rate(run, without=["pattern"]).warnings == []
    wrong = config("nash", "aggressive")
    wrong["games"][0]["guests"].append("random")
    with pytest.raises(MageError, match="tictactoe needs at least 2, and has 1"):
        Config(**wrong).resolved()
    wrong["games"][1]["guests"].append("random")
    with pytest.raises(MageError, match="holds another run"):
        play(tmp_path, **wrong)
    wrong["games"][1]["guests"].append("patern")
    with pytest.raises(MageError, match="did you mean 'pattern'"):
        Config(**wrong).resolved()


def test_games_of_different_lengths_show_no_adaptation_where_there_is_none(tmp_path):
    games = [{"game": game("Solo"), "episodes": 2}, {"game": game("Unlucky"), "episodes": 4}]
    board = rate(play(tmp_path, games=games, matches=2, players=bots(a=1)))
    assert sorted(own.players[0].reward_by_episode for own in board.games.values()) == [[0] * 4, [1] * 2]
    assert (board.players[0].reward_by_episode, board.players[0].gain) == ([0.5, 0.5], 0)
    assert board.warnings == [
        "games differ in length, so the overall board follows only the first 2 episodes"
    ]


@pytest.mark.slow
def test_a_terminal_shows_standings_while_the_run_goes_on(tmp_path, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    flags = [
        "--game=kuhn",
        "--bot=random",
        '--set=players."[red]x\\u001b[2J".bot=nash',
        "--set=matches=100000",
    ]
    with start("arena", "run", *flags, "--out", tmp_path) as process:
        row = next(line for line in process.stdout if "[red]x" in line)
        process.kill()
    assert re.search(r"\[red\]x\\x1b\[2J.* \d+ \[\d+, \d+\]", row)
    assert "only" in rate(load_run(tmp_path)).warnings[0]


def test_the_best_player_is_not_said_to_be_above_an_opponent_that_it_only_leads(tmp_path):
    players = {name: {"bot": name} for name in ("nash", "conservative")}
    opponents = {name: {"bot": name} for name in ("random", "aggressive")}
    board = rate(play(tmp_path, game="kuhn", matches=100, players=players, opponents=opponents))
    assert board.best == board.players[0].name and board.players[0].rank_range != (1, 1)
    assert "the best of the players, its opponents aside" in command("arena", "rate", tmp_path)[0]
