"""A total outside `reward_range` is an error that stops a run, unless it is only rounding error."""

import numpy
import pytest

from arena import Config, Unfinished, load_run, run_tournament, verify
from arena.checks.games import check
from mage_sdk import GymGame, MageError, MetaEpisode, load_game

pytestmark = pytest.mark.anyio


class Payouts:
    """Pays `reward` as a float32 at each of `step_count` steps."""

    def __init__(self, reward=0.1, step_count=10):
        self.reward, self.steps_left = numpy.float32(reward), step_count

    def reset(self, seed=None):
        return "Go.", {"actions": ["go"]}

    def step(self, action):
        self.steps_left -= 1
        return "Go.", self.reward, not self.steps_left, False, {"actions": ["go"]}


class SignedCoin:
    def reset(self, seed=None):
        return "Call it.", {"actions": ["heads", "tails"]}

    def step(self, action):
        return "Heads.", 1.0 if action == "heads" else -1.0, True, False, {}


def build_config(game, **keys):
    return Config(game=f"{__file__}:{game}", episodes=1, players={"me": {"bot": "random"}}, **keys)


async def test_float32_rounding_error_is_clamped_in_play_in_verify_and_in_check(tmp_path):
    run = await run_tournament(build_config("Payouts", matches=1), tmp_path)
    (transcript,) = run.transcripts()
    assert transcript.rewards == [[1.0]] and transcript.episodes[0].successes == [0]
    assert verify(run, [f"{__file__}:Payouts"]).problems == []
    assert check(GymGame(Payouts), playthroughs=1).flaw is None


async def test_a_float32_total_just_below_the_highest_is_a_success():
    transcript = await MetaEpisode(GymGame(Payouts, reward=0.02, step_count=50), ["random"], episodes=1).run()
    assert transcript.rewards[0][0] < 1 and transcript.episodes[0].successes == [0]


@pytest.mark.parametrize(("reward", "reward_range"), [(0.1001, (0, 1)), (-0.1, (0, 1e12))])
async def test_more_than_rounding_error_is_refused(reward, reward_range):
    with pytest.raises(MageError, match="outside its reward_range"):
        await MetaEpisode(GymGame(Payouts, reward=reward, reward_range=reward_range), ["random"]).run()


@pytest.mark.parametrize("concurrency", [1, 16])
async def test_a_tournament_stops_at_the_first_total_outside_the_range(tmp_path, concurrency):
    with pytest.raises(MageError, match=r"SignedCoin: .*\[-1.0\].*reward_range=\(-1, 1\)") as raised:
        await run_tournament(build_config("SignedCoin", matches=200, concurrency=concurrency), tmp_path / "a")
    run = load_run(tmp_path / "a")
    assert not isinstance(raised.value, Unfinished)
    assert len(list(run.failures())) == 1 and len(list(run.transcripts())) < 20

    run = await run_tournament(build_config("SignedCoin(reward_range=(-1, 1))", matches=20), tmp_path / "b")
    assert {transcript.rewards[0][0] for transcript in run.transcripts()} == {-1, 1}


def test_the_range_of_a_textarena_game_can_be_set():
    assert load_game("textarena:Nim-v0(reward_range=(-2, 2))").reward_range == (-2, 2)
