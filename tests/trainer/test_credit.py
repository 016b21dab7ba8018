import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.commands import ROOT
from trainer.credit import Credit, Step, Trajectory

CASES = ROOT.parent / "shared/reference/credit_cases.jsonl"


def play(episode, anchor="s", reward=0.0, valid=True):
    return Step("play", episode, anchor, reward, valid)


def reflect(episode):
    return Step("reflect", episode, "reflection")


@pytest.mark.skipif(
    not CASES.exists(), reason="the outputs of the authors' code are not beside this checkout"
)
def test_the_authors_outputs_are_reproduced():
    checked = 0
    for case in map(json.loads, CASES.read_text().splitlines()):
        credit, groups = Credit(**case["settings"]), {}
        for meta_episode in case["meta_episodes"]:
            groups.setdefault(meta_episode["group"], []).append(meta_episode["calls"])
        for group in groups.values():
            trajectories = [
                Trajectory(
                    [Step(c["kind"], c["episode"], c["anchor"], c["reward"], c["valid"]) for c in calls],
                    [
                        sum(c["reward"] for c in calls if c["episode"] == n)
                        for n in range(calls[-1]["episode"] + 1)
                    ],
                )
                for calls in group
            ]
            for calls, trajectory, advantages in zip(
                group, trajectories, credit.advantages(trajectories), strict=True
            ):
                for call, pair, advantage in zip(
                    calls, credit.scores_and_returns(trajectory), advantages, strict=True
                ):
                    found = dict(zip(("score", "step_return", "advantage"), (*pair, advantage), strict=True))
                    assert found == pytest.approx(call["expected"], abs=1e-4)
                    checked += 1
    assert checked > 100


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ("differential", [(1, -0.45), (1, -0.5), (0, -3), (-3, -3)]),
        ("cumulative", [(1, 0.025), (1, -0.25), (0, -2), (-2, -2)]),
        ("final", [(-2, -0.9), (-2, -1), (0, -2), (-2, -2)]),
    ],
)
def test_scores_and_returns_worked_out_by_hand(returns, expected):
    trajectory = Trajectory(
        [play(0, reward=0.25), play(0, reward=0.75), reflect(1), play(1, reward=-2)], [1, -2]
    )
    found = Credit(returns=returns, step_gamma=0.9, episode_gamma=0.5).scores_and_returns(trajectory)
    assert found == [pytest.approx(pair) for pair in expected]


def test_advantages_worked_out_by_hand():
    group = [
        Trajectory([play(0, "K")], [2]),
        Trajectory([play(0, "K", valid=False)], [1]),
        Trajectory([play(0)], [-1]),
    ]
    # The scores are 2, 0.5 and -1; the first two share an anchor, and the third is alone.
    assert Credit(score_weight=2.0).advantages(group) == [[2 * 1.5 + 0.75], [0 - 0.75], [2 * -1.5]]


@pytest.mark.parametrize("normalize", ["mean", "mean_std"])
def test_equal_rewards_give_exactly_zero(normalize):
    assert (
        Credit(normalize=normalize).advantages([Trajectory([play(0, reward=0.2)], [0.2])] * 7) == [[0.0]] * 7
    )


def test_an_episode_that_ends_before_the_player_moves_enters_the_next_differential():
    (_, last) = Credit().scores_and_returns(Trajectory([play(0), play(2)], [0, 2, -1]))
    assert last == (-3, -3)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 2)), min_size=1, max_size=5))
def test_undiscounted_differentials_add_up_to_the_last_reward(episodes):
    steps = [play(0)] + [play(n) for n, (moves, _) in enumerate(episodes) for _ in range(moves)]
    trajectory = Trajectory(steps, [reward for _, reward in episodes])
    assert Credit(step_gamma=1.0, episode_gamma=1.0).scores_and_returns(trajectory)[0][1] == episodes[-1][1]


def test_the_length_penalty_grows_from_half_the_limit_and_is_not_scaled():
    group = [
        Trajectory([Step("play", 0, "a", length=share)], [reward])
        for share, reward in ((0.2, 0), (0.5, 0), (0.75, 1), (1.0, 0))
    ]
    found = Credit(length_penalty=2.0, reward_scale=5.0).advantages(group)
    # Scores and returns are both 0, 0, 5 - 1 and -2, whose mean is 0.5.
    assert found == [[-1.0], [-1.0], [7.0], [-5.0]]
