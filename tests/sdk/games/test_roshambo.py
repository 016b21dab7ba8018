"""The 43 RoShamBo bots, against OpenSpiel's own play of them and their published returns."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import anyio
import pyspiel
import pytest

from experiments.roshambo import PUBLISHED, mean_and_margin, returns_against_all
from mage_sdk import Agent, Bot, MageError, MetaEpisode, load_game, run_many
from mage_sdk.agents.bots import new_bot
from mage_sdk.games.rps.roshambo import Roshambo, names
from mage_sdk.games.rps.throws import THROWS
from tests.support.commands import ROOT, refusal, start
from tests.support.toys import scripted

LIBC = ctypes.CDLL(None)


def spec(name):
    return f"roshambo(name={name!r})"


def run(*arguments, **keywords):
    return anyio.run(MetaEpisode(*arguments, **keywords).run)


def thrown(match, seat):
    return [THROWS.index(step.moves[seat].action) for episode in match.episodes for step in episode.steps]


def in_openspiel(name, seat, others):
    """What the bot throws in one repeated game of OpenSpiel's, against these throws."""
    game = pyspiel.load_game("repeated_game(stage_game=matrix_rps(),num_repetitions=1000)")
    state, bot, throws = game.new_initial_state(), pyspiel.make_roshambo_bot(seat, name), []
    for other in others:
        throws.append(bot.step(state))
        state.apply_actions([other, throws[-1]] if seat else [throws[-1], other])
    return throws


def test_there_are_43_and_each_has_a_published_return():
    assert len(names()) == 43 and set(names()) == set(PUBLISHED)


@pytest.mark.parametrize("seat", [0, 1])
@pytest.mark.parametrize("name", ["rotatebot", "copybot", "freqbot2", "pibot", "debruijn81", "textbot"])
def test_a_bot_without_chance_plays_over_all_episodes_as_in_one_game_of_openspiels(name, seat):
    match = run("rps(rounds=7)", ["random", spec(name)] if seat else [spec(name), "random"], episodes=6)
    assert thrown(match, seat) == in_openspiel(name, seat, thrown(match, 1 - seat))


def test_a_forfeit_leaves_the_run_of_throws_unbroken():
    replies = [f"<action>{word}</action>" for word in ["no", "paper", "no", "no", *THROWS * 3]]
    agent = Agent(scripted(*replies), memory="none", retries=0)
    match = run("rps(rounds=4)", [spec("pibot"), agent], episodes=5)
    assert [len(episode.steps) for episode in match.episodes] == [0, 1, 0, 4, 4]
    assert thrown(match, 0) == in_openspiel("pibot", 0, thrown(match, 1))


@pytest.mark.slow
def test_matches_go_the_same_way_alone_interleaved_and_on_threads():
    # A match lets the others run after 64 steps. Each bot is in four, and twice in two of them.
    tables = [[spec(name), spec(other)] for name in names() for other in (name, "randbot")] * 2
    plans = [MetaEpisode("rps(rounds=70)", table, episodes=2, seed=n) for n, table in enumerate(tables)]
    alone = {match.seed: match for match in (anyio.run(plan.run) for plan in plans)}

    async def interleaved():
        async with run_many(plans) as matches:
            return {match.seed: match async for match in matches}

    assert anyio.run(interleaved) == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda plan: anyio.run(plan.run), plans)) == list(alone.values())


@pytest.mark.slow
def test_no_bot_depends_on_what_its_memory_held_before():
    code = (
        "from tests.sdk.games.test_roshambo import *\n"
        "for name in names():\n"
        "    for other in ('random', 'cycle', 'tally'):\n"
        "        print(name, hash(tuple(thrown(run('rps(rounds=100)', [spec(name), other]), 0))))"
    )
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"MALLOC_PERTURB_": byte}, text=True
        ).splitlines()
        for byte in ("0", "90", "165")
    ]
    assert len(outputs[0]) == 3 * 43 and outputs[0] == outputs[1] == outputs[2]


def test_a_bots_noise_is_the_matchs_own_and_cs_generator_is_left_as_it_was():
    LIBC.srandom(5)
    expected = LIBC.random()
    LIBC.srandom(5)
    first, second = (run("rps(rounds=50)", [spec("randbot"), "cycle"], deal=0, seed=n) for n in (1, 2))
    assert thrown(first, 0) != thrown(second, 0) and LIBC.random() == expected


def test_without_a_name_the_deals_draw_all_43(monkeypatch):
    drawn = []
    monkeypatch.setattr(pyspiel, "make_roshambo_bot", lambda seat, name: drawn.append(name))
    make = Bot("roshambo").maker(load_game("rps"))
    for deal in [*range(400), 0]:
        new_bot(make, deal)
    assert set(drawn) == set(names()) and drawn[0] == drawn[-1]


def test_more_than_1000_throws_are_refused_before_play():
    with pytest.raises(MageError, match="at most 1,000 throws in a match, and this one has 1,002"):
        MetaEpisode("rps(rounds=334)", ["roshambo", "random"])
    assert len(thrown(run("rps(rounds=1000)", ["roshambo", "random"], episodes=2, max_turns=500), 0)) == 1000


def test_a_tournament_of_more_than_1000_throws_a_match_is_refused_in_one_line(tmp_path):
    flags = ("--game", "rps(rounds=500)", "--bot", "roshambo", "--bot", "random", "--out", tmp_path / "run")
    assert "this one has 1,500" in refusal("arena", "run", *flags)


def test_a_bot_that_is_driven_by_hand_stops_at_1000_throws_too():
    bot, rng = new_bot(Roshambo, 0), Random(0)
    for _ in range(1000):
        bot.record(bot.throw(rng), 0)
    with pytest.raises(MageError, match="at most 1,000 throws"):
        bot.throw(rng)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(MageError, match="did you mean 'greenberg'"):
        MetaEpisode("rps", [spec("greenburg"), "random"])


@pytest.mark.slow
def test_the_command_that_compares_returns_takes_a_bots_name():
    output, _ = start("experiments.roshambo", "greenburg").communicate()
    assert "did you mean 'greenberg'" in output


def test_the_interval_counts_only_the_spread_within_opponents():
    assert mean_and_margin({"a": [1000, 1000], "b": [0, 0]}) == (500, 0)
    assert mean_and_margin({"a": [1, 3], "b": [0, 0]}) == pytest.approx((1, 12.706 / 2), abs=1e-3)


@pytest.mark.slow
def test_greenberg_earns_its_published_return_in_the_arena():
    mean, _ = mean_and_margin(returns_against_all("greenberg", 2, 0))
    assert mean == pytest.approx(288.15, abs=20)
