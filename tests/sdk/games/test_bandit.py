"""The bandit, and what any game with a hidden task gets."""

from io import StringIO
from math import sqrt
from random import Random
from statistics import correlation, mean, stdev

import anyio
import pytest

from arena import verify
from arena.checks.games import check
from arena.reports.pictures import pictures
from mage_sdk import Bot, MageError, MetaEpisode, load_game
from mage_sdk.games.bandit import Bandit, best_value
from tests.sdk.games.playing import play
from tests.support.commands import command
from tests.support.runs import play as play_tournament

FIRST_ARM = Bot(lambda observation, rng: "A")


def run(*arguments, **keywords):
    return anyio.run(MetaEpisode(*arguments, **keywords).run)


async def totals(game, bot, matches, episodes):
    """Each episode's totals, over the matches."""
    played = [await MetaEpisode(game, [bot], episodes=episodes, seed=seed).run() for seed in range(matches)]
    return [[match.rewards[episode][0] for match in played] for episode in range(episodes)]


def luck(match):
    return [[step.rewards[0] for step in episode.steps] for episode in match.episodes]


def test_the_best_values():
    assert best_value(((0, 0),) * 2, 2) == pytest.approx(1 / 2 + (2 / 3 + 1 / 2) / 2)
    assert best_value(((0, 0),) * 5, 10) == pytest.approx(6.660, abs=5e-4)


@pytest.mark.parametrize(("bot", "value"), [("bayes", 6.660), ("random", 5.0)])
@pytest.mark.slow
def test_a_bot_earns_its_exact_value(bot, value):
    (earned,) = anyio.run(totals, "bandit", bot, 5000, 1)
    assert mean(earned) == pytest.approx(value, abs=3 * stdev(earned) / sqrt(5000))


def test_the_chances_last_for_a_match():
    first, second = anyio.run(totals, "bandit", FIRST_ARM, 600, 2)
    # Of a total's variance of 10, the uniform chance gives 100/12, and the pulls' noise the rest.
    assert correlation(first, second) == pytest.approx(10 / 12, abs=0.04)


def test_the_deal_fixes_the_noise_which_is_new_in_each_episode_unless_it_is_replayed():
    fresh = luck(run("bandit(pulls=200)", [FIRST_ARM], deal=1, seed=1))
    assert fresh == luck(run("bandit(pulls=200)", [FIRST_ARM], deal=1, seed=2))
    assert fresh[0] != fresh[1] != fresh[2]
    assert luck(run("bandit(pulls=200)", [FIRST_ARM], deal=1, deals="replay")) == [fresh[0]] * 3


def test_thompson_learns_across_episodes():
    first, *_, last = anyio.run(totals, "bandit", "thompson", 200, 5)
    assert mean(first) < 6.66 < 7.2 < mean(last) < 10 * 5 / 6


def test_a_player_sees_what_its_pull_paid_and_nothing_of_the_chances():
    state, other = (Bandit(2, 2).start(Random(0), task) for task in [(1.0, 0.0), (0.999, 0.001)])
    seen = [state.observe(0)]
    for arm in "AB":
        assert play(state, arm) == play(other, arm) and state.observe(0) == other.observe(0)
        seen.append(state.observe(0))
    assert [(o.text, o.anchor) for o in seen] == [
        ("First pull.", "0"),
        ("A pays 1.", "1"),
        ("B pays 0.", "2"),
    ]
    assert seen[-1].view == (((1, 0), (0, 1)), 0) and not state.to_act


def test_a_task_is_drawn_once_for_a_match():
    drawn = []

    class Counted(Bandit):
        def draw_task(self, rng):
            drawn.append(task := super().draw_task(rng))
            return task

    run(Counted(), ["random"], episodes=4)
    assert len(drawn) == 1


def test_a_game_whose_start_needs_no_task_keeps_its_own_draw_task_to_itself():
    class Forgetful(Bandit):
        def start(self, rng, task=None):
            return super().start(rng, task or self.draw_task(rng))

    first, second = anyio.run(totals, Forgetful(), FIRST_ARM, 600, 2)
    assert abs(correlation(first, second)) < 0.2 and not check(Forgetful()).flaw


@pytest.mark.parametrize("deals", ["fresh", "replay"])
def test_a_log_is_verified_and_drawn_with_its_task(tmp_path, deals):
    played = play_tournament(
        tmp_path, game="bandit", deals=deals, matches=5, players={"t": {"bot": "thompson"}}
    )
    assert (verify(played).matches, verify(played).problems) == (5, [])
    for match in played.transcripts():
        drawn = pictures(match)
        assert list(map(len, drawn)) == [11] * 3 and drawn[0][0] == drawn[2][0]


def test_a_person_gets_the_task_of_the_seed(monkeypatch):
    monkeypatch.setattr("sys.stdin", StringIO("a\n" * 30))
    out, _ = command("arena", "play", "--game", "bandit", "--seed", 4)
    assert out.count("A pays 1.") == sum(map(sum, run("bandit", [FIRST_ARM], seed=4).rewards))


def test_the_check_finds_an_episode_that_changes_the_task():
    class Wearing(Bandit):
        def draw_task(self, rng):
            return [1.0] * 5

        def start(self, rng, task):
            state = super().start(rng, tuple(task))
            task[:] = [0.0] * 5
            return state

    assert "an episode changes the task" in check(Wearing()).flaw


def test_bad_input_is_refused_before_play():
    with pytest.raises(MageError, match="arms must be a whole number from 2 to 26"):
        load_game("bandit(arms=1)")
    with pytest.raises(MageError, match="bayes plans up to 15 pulls, not 16"):
        MetaEpisode("bandit(pulls=16)", ["bayes"])
    with pytest.raises(MageError, match="draw_task must be a method"):
        MetaEpisode(type("Faulty", (Bandit,), {"draw_task": 3})(), ["random"])
