import json
import shutil

import pandas
import pytest

from arena import Config, Unfinished, elo_history, load_config, load_run, rate, run_tournament, verify
from mage_sdk import FunctionModel, MageError, ModelError
from tests.support.commands import ROOT, TOYS, contents
from tests.support.server import completion, error
from tests.support.tiny import build_adapter
from tests.support.toys import scripted

pytestmark = pytest.mark.anyio
BOTS = {name: {"bot": name} for name in ("nash", "random", "aggressive")}


def kuhn(**keys):
    return Config(**{"game": "kuhn", "matches": 4, "players": BOTS} | keys)


def lines(folder):
    return (folder / "matches.jsonl").read_bytes().splitlines(keepends=True)


async def test_the_leaderboard_agrees_with_a_dataframe_of_the_rows(tmp_path):
    players = BOTS | {"mute": {"model": "given", "retries": 1, "memory": "none"}}
    run = await run_tournament(kuhn(players=players), tmp_path, models={"mute": scripted("?")})
    board, rows = rate(run), pandas.DataFrame(run.rows())
    means = rows.groupby(["player", "episode"]).reward.mean()
    assert (board.matches, board.errors, len(rows)) == (48, 0, 48 * 2 * 3)
    for player in board.players:
        assert player.reward_by_episode == pytest.approx(list(means[player.name]))
        assert player.gain == pytest.approx(means[player.name, 2] - means[player.name, 0])
    last = board.players[-1]
    assert (last.name, last.invalid_rate, last.forfeits, last.reward_by_episode) == ("mute", 1, 72, [-2] * 3)
    assert verify(run).problems == []


async def test_the_order_of_the_log_changes_no_figure(tmp_path):
    run = await run_tournament(kuhn(), tmp_path)
    board, history = rate(run), list(elo_history(run))
    (tmp_path / "matches.jsonl").write_bytes(b"".join(reversed(lines(tmp_path))))
    assert (rate(run), list(elo_history(run))) == (board, history)
    assert len(history) == 24


async def test_elo_follows_chips(tmp_path):
    run = await run_tournament(
        kuhn(matches=50, players={name: BOTS[name] for name in ("nash", "random")}), tmp_path
    )
    nash, random = rate(run).players
    score = 0.5 + sum(nash.reward_by_episode) / 3 / 4
    assert 1 / (1 + 10 ** ((random.elo - nash.elo) / 400)) == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize(
    ("game", "players", "matches"),
    [("Guess", {"seer": f"{TOYS}:peek"}, 8), ("Count", {"b": "random", "c": "random"}, 12)],
)
async def test_one_seat_and_three_seats(tmp_path, game, players, matches):
    players = {name: {"bot": bot} for name, bot in players.items()} | {"one": {"model": "given"}}
    config = kuhn(game=f"{TOYS}:{game}", players=players)
    run = await run_tournament(config, tmp_path, models={"one": scripted("<action>1</action>")})
    board = rate(run)
    assert board.matches == matches and all(player.elo for player in board.players)
    assert game != "Guess" or board.players[0].name == "seer"
    with pytest.raises(MageError, match="if you trust it, add --game"):
        verify(run)
    assert verify(run, [f"{TOYS}:{game}"]).problems == []


async def test_several_games_get_a_board_each(tmp_path):
    games = [{"game": "kuhn"}, {"game": "tictactoe", "episodes": 1}]
    players = {name: {"bot": "random"} for name in "ab"}
    board = rate(await run_tournament(Config(games=games, matches=3, players=players), tmp_path))
    assert {game: len(own.players[0].reward_by_episode) for game, own in board.games.items()} == {
        "kuhn": 3,
        "tictactoe": 1,
    }
    assert board.matches == 12


@pytest.mark.parametrize("cut", [1, 2, 200])
async def test_resume_after_a_cut_line_plays_just_the_missing_matches(tmp_path, cut):
    await run_tournament(kuhn(), tmp_path)
    whole = lines(tmp_path)
    (tmp_path / "matches.jsonl").write_bytes(b"".join(whole[:10])[:-cut])
    assert rate(load_run(tmp_path)).matches == (10 if cut == 1 else 9)
    await run_tournament(kuhn(concurrency=3), tmp_path)
    assert lines(tmp_path)[:9] == whole[:9] and sorted(lines(tmp_path)) == sorted(whole)
    assert cut == 1 or (tmp_path / "matches.torn").read_bytes() == whole[9][:-cut] + b"\n"


async def test_more_players_and_deals_play_only_what_is_missing(tmp_path):
    await run_tournament(
        kuhn(matches=2, players={name: BOTS[name] for name in ("random", "nash")}), tmp_path / "a"
    )
    await run_tournament(kuhn(), tmp_path / "a")
    await run_tournament(kuhn(), tmp_path / "b")
    assert sorted(lines(tmp_path / "a")) == sorted(lines(tmp_path / "b"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"matches": 3}, "matches was 4, and is now 3"),
        ({"players": BOTS | {"nash": {"bot": "cfr"}}}, 'players.nash.bot was "nash", and is now "cfr"'),
        ({"players": dict(list(BOTS.items())[1:])}, "players.nash was .* now absent"),
    ],
)
async def test_a_folder_that_holds_another_run_is_left_alone(tmp_path, keys, message):
    await run_tournament(kuhn(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(MageError, match=f"holds another run: {message}"):
        await run_tournament(kuhn(**keys), tmp_path)
    assert contents(tmp_path) == before


async def test_resume_follows_a_moved_adapter_and_refuses_a_changed_one(tiny, tmp_path):
    def config(adapter):
        return kuhn(
            matches=1, players={"a": {"model": tiny, "adapter": str(adapter), "memory": "none"}} | BOTS
        )

    await run_tournament(config(build_adapter(tiny, tmp_path / "a", 1)), tmp_path / "run")
    await run_tournament(config(shutil.move(tmp_path / "a", tmp_path / "b")), tmp_path / "run")
    with pytest.raises(MageError, match="the weights of a have changed"):
        await run_tournament(config(build_adapter(tiny, tmp_path / "b", 2)), tmp_path / "run")


async def test_an_error_is_no_loss_and_is_played_again(tmp_path):
    def answer(request):
        if down:
            raise ModelError("the server is down")
        return "bet"

    config, models = kuhn(players=BOTS | {"m": {"model": "given"}}), {"m": FunctionModel(answer)}
    down = True
    with pytest.raises(Unfinished, match=r"24 of 48 matches .* the server is down") as raised:
        await run_tournament(config, tmp_path / "a", models=models)
    board, without = rate(raised.value.run), rate(await run_tournament(kuhn(), tmp_path / "b"))
    assert (board.errors, board.players[0].errors) == (24, 0)
    assert [player.elo for player in board.players] == [player.elo for player in without.players]
    down = False
    board = rate(await run_tournament(config, tmp_path / "a", models=models))
    assert (board.matches, board.errors) == (48, 0)


async def test_a_refused_key_stops_the_run_before_any_match(tmp_path, server):
    server.answer_in_turn(error(401, "no"))
    with pytest.raises(MageError, match=r"player s: .* the key is refused"):
        await run_tournament(kuhn(players=BOTS | {"s": {"model": "m", "base_url": server.url}}), tmp_path)
    assert [path.name for path in contents(tmp_path)] == ["spending.jsonl"] and len(server.requests) == 1


@pytest.mark.parametrize("good_calls", [0, 3])
@pytest.mark.slow
async def test_a_player_out_of_quota_is_set_aside_and_the_rest_finish(
    tmp_path, server, monkeypatch, good_calls
):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    server.answer_in_turn(*[completion("bet")] * good_calls, error(429, "sk-secret", "insufficient_quota"))
    config = kuhn(
        concurrency=1, players=BOTS | {"s": {"model": "m", "base_url": server.url, "api_key_env": "MY_KEY"}}
    )
    with pytest.raises(Unfinished, match="out of quota"):
        await run_tournament(config, tmp_path)
    assert (len(lines(tmp_path)), len(server.requests)) == (24, good_calls + 1)
    server.answer_in_turn(completion("bet"))
    assert rate(await run_tournament(config, tmp_path)).matches == 48
    assert not any(b"sk-secret" in data for data in contents(tmp_path).values())


async def test_the_board_warns_of_unlike_deciding_and_of_sets_that_never_met(tmp_path):
    models = {"a": scripted("bet"), "b": scripted("bet", chooses=True)}
    run = await run_tournament(
        kuhn(players=BOTS | {name: {"model": "m"} for name in "ab"}), tmp_path, models=models
    )
    kept = [
        line for line in lines(tmp_path) if len({name in "ab" for name in json.loads(line)["players"]}) == 1
    ]
    (tmp_path / "matches.jsonl").write_bytes(b"".join(kept))
    apart, unlike, partial = rate(run).warnings
    assert partial == "only 32 of 80 matches have been played"
    assert "never met" in apart and "a by generate" in unlike and "b by choose" in unlike


@pytest.mark.parametrize(
    ("tamper", "problem"),
    [
        (lambda match: match["episodes"][1]["rewards"].reverse(), "episode 2: the log has the rewards"),
        (lambda match: match["episodes"][0]["steps"].pop(), "end it at different points"),
        (
            lambda match: match["episodes"][0]["steps"][0]["moves"][0].update(action="raise"),
            "'raise' is not legal",
        ),
        (
            lambda match: match["episodes"][0]["steps"][0]["moves"][0].update(seat=1),
            "seats that were to move",
        ),
        (lambda match: match["episodes"].pop(), "number of episodes"),
        (lambda match: match["players"].reverse(), "as its players"),
        (lambda match: match.update(deal=1), "as its deal"),
        (lambda match: match.update(match="new"), "not in the schedule"),
    ],
)
async def test_verify_finds_a_changed_log(tmp_path, tamper, problem):
    run = await run_tournament(kuhn(), tmp_path)
    first, *rest = lines(tmp_path)
    tamper(match := json.loads(first))
    (tmp_path / "matches.jsonl").write_bytes(b"".join([json.dumps(match).encode() + b"\n", *rest]))
    (found,) = verify(run).problems
    assert problem in found


async def test_a_moved_project_resumes_and_an_edited_file_is_flagged(tmp_path):
    here = shutil.copytree(ROOT / "examples", tmp_path / "here")
    await run_tournament(load_config(here / "nim.toml", ["matches=4"]), tmp_path / "whole")
    await run_tournament(load_config(here / "nim.toml", ["matches=2"]), here / "run")
    there = here.rename(tmp_path / "there")
    config = load_config(there / "nim.toml", ["matches=4"])
    await run_tournament(config, there / "run")
    assert sorted(lines(there / "run")) == sorted(lines(tmp_path / "whole"))
    (there / "nim.py").write_text((there / "nim.py").read_text() + "# edited")
    with pytest.raises(MageError, match=r"nim\.py has changed"):
        await run_tournament(config, there / "run")


async def test_a_served_model_named_by_a_path_may_not_change(tmp_path, server):
    def config(name):
        return kuhn(matches=1, players=BOTS | {"s": {"model": name, "base_url": server.url}})

    await run_tournament(config("/models/a"), tmp_path)
    with pytest.raises(MageError, match="holds another run"):
        await run_tournament(config("/models/b"), tmp_path)


async def test_a_line_from_another_run_is_not_counted(tmp_path):
    for seed in (0, 1):
        await run_tournament(kuhn(seed=seed), tmp_path / str(seed))
    (tmp_path / "0/matches.jsonl").write_bytes(
        b"".join(lines(tmp_path / "0")[1:] + lines(tmp_path / "1")[:1])
    )
    with pytest.raises(MageError, match="which is of another run"):
        await run_tournament(kuhn(), tmp_path / "0")


async def test_a_config_that_finished_no_match_may_be_mended(tmp_path):
    with pytest.raises(Unfinished, match=r"played .*; the actions are"):
        await run_tournament(kuhn(players={n: {"bot": f"{TOYS}:peek"} for n in "ab"}), tmp_path)
    assert rate(await run_tournament(kuhn(), tmp_path)).errors == 0


async def test_only_a_players_success_stops_a_match_and_repeats_can_mix_opponents(tmp_path):
    panel = {name: {"bot": name} for name in ("conservative", "aggressive")}
    keys = {"matches": 8, "repeats": 4, "stop_on_success": True, "opponent_per": "match"}
    run = await run_tournament(kuhn(players={"me": {"bot": "random"}}, opponents=panel, **keys), tmp_path)
    rows = pandas.DataFrame(run.rows()).query("player == 'me'")
    won = rows.groupby("match").reward.apply(lambda rewards: tuple(rewards > 0))
    assert set(won) == {(True,), (False, True), (False, False, True), (False, False, False)}
    assert set(rows.groupby(["deal", "seat"]).opponent.nunique()) == {2}
    assert verify(run).problems == []
