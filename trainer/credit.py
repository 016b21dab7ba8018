"""MAGE's credit: from a group's rewards to each call's advantage. `docs/trainer.md` states the rules."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import fsum, hypot, sqrt
from typing import Literal, cast, override

from pydantic import Field

from mage_sdk import MageError
from mage_sdk._internal import CallKind, warn_if_misnamed
from trainer.key_usage import TrackedSettings


@dataclass(frozen=True, slots=True)
class Step:
    """One call to the model, as credit sees it.

    Attributes:
        kind: `"play"` or `"reflect"`.
        episode: Counts from 0. A reflection's is the one that follows it.
        anchor: Names the state. Calls with the same one share a baseline.
        reward: What the game paid from this call until the player's next, and any bonus of the method's.
        valid: Whether the reply was valid.
        length: The reply's tokens, as a share of the agent's `max_tokens`, or of its reflection's.
        role: The name that a strategy gave to this kind of call, if any.
    """

    kind: CallKind
    episode: int
    anchor: Hashable
    reward: float = 0.0
    valid: bool = True
    length: float = 0.0
    role: str | None = None

    @property
    def baseline(self) -> Hashable:
        """A key that is the same for the steps that are compared with one another."""
        return self.kind, self.role, self.anchor


@dataclass(frozen=True, slots=True)
class Trajectory:
    """One player's side of a meta-episode.

    Attributes:
        steps: Its calls, in order.
        rewards: Each episode's total. An episode can end before this player moves.
    """

    steps: Sequence[Step]
    rewards: Sequence[float]


type CreditRule = Callable[[Sequence[Trajectory]], Sequence[Sequence[float]]]
"""Any credit: from a group's trajectories to an advantage for each of their steps."""


class Credit(TrackedSettings):
    """MAGE's credit, and its relatives'. A subclass may replace `advantages` or `scores_and_returns`.

    Args:
        returns: What scores a move: its episode's gain over the one before (`"differential"`), its episode's
            own reward (`"cumulative"`), or the last episode's (`"final"`).
        normalize: Whether a baseline only subtracts the mean, or also divides by the standard deviation.
        step_gamma: The discount from one move to the next.
        episode_gamma: The discount from one episode to the next.
        invalid_penalty: What an invalid reply loses.
        length_penalty: What a reply at its token limit loses. One of half that length loses nothing.
        reward_scale: Multiplies scores and returns, before the penalties.
        score_weight: The weight of a call's score, against those of its whole group.
        step_weight: The weight of a call's return, against those of the calls with its anchor.

    Raises:
        MageError: A keyword is unknown, or has a wrong value.
    """

    returns: Literal["differential", "cumulative", "final"] = "differential"
    normalize: Literal["mean", "mean_std"] = "mean"
    step_gamma: float = Field(default=0.95, ge=0, le=1)
    episode_gamma: float = Field(default=0.6, ge=0, le=1)
    invalid_penalty: float = Field(default=0.5, ge=0)
    length_penalty: float = Field(default=0.0, ge=0)
    reward_scale: float = Field(default=1.0, gt=0)
    score_weight: float = Field(default=1.0, ge=0)
    step_weight: float = Field(default=1.0, ge=0)

    @classmethod
    @override
    def __pydantic_init_subclass__(cls, **keywords: object) -> None:
        super().__pydantic_init_subclass__(**keywords)
        warn_if_misnamed(cls, Credit, ["advantages", "scores_and_returns"])

    def advantages(self, group: Sequence[Trajectory]) -> list[list[float]]:
        """Return an advantage for each step of each trajectory in `group`, which share their baselines."""
        steps, scores, returns = [], [], []
        for trajectory in group:
            for step, (score, value) in zip(
                trajectory.steps, self.scores_and_returns(trajectory), strict=True
            ):
                penalty = self.invalid_penalty * (not step.valid)
                penalty += self.length_penalty * min(max(2 * step.length - 1, 0), 1)
                steps.append(step)
                scores.append(self.reward_scale * score - penalty)
                returns.append(self.reward_scale * value - penalty)

        advantages = [self.score_weight * z for z in self._z(scores)]
        by_anchor: dict[Hashable, list[int]] = {}
        for index, step in enumerate(steps):
            by_anchor.setdefault(step.baseline, []).append(index)
        for members in by_anchor.values():
            for index, z in zip(members, self._z([returns[index] for index in members]), strict=True):
                advantages[index] += self.step_weight * z

        in_order = iter(advantages)
        return [[next(in_order) for _ in trajectory.steps] for trajectory in group]

    def scores_and_returns(self, trajectory: Trajectory) -> list[tuple[float, float]]:
        """Return the score and the return of each step, before the scale and the penalties.

        Raises:
            MageError: A step is in an episode that has no reward.
        """
        steps, totals = trajectory.steps, trajectory.rewards
        calls_in: list[list[int]] = [[] for _ in totals]
        for index, step in enumerate(steps):
            if not 0 <= step.episode < len(totals):
                raise MageError(f"a step is in episode {step.episode}, and there are {len(totals)} rewards")
            calls_in[step.episode].append(index)

        results = [(0.0, 0.0)] * len(steps)
        following = 0.0
        step_gamma, episode_gamma = self.step_gamma, self.episode_gamma if len(totals) > 1 else 0.0
        for episode in reversed(range(len(totals))):
            score, closing_reward = self._score(totals, episode)
            moves = [index for index in calls_in[episode] if steps[index].kind == "play"]
            if not moves:  # its reward still reaches the calls before it
                following = closing_reward + episode_gamma * following
            for index in reversed(moves):
                is_last = index == moves[-1]
                reward = steps[index].reward if self.returns == "cumulative" else closing_reward * is_last
                following = reward + (episode_gamma if is_last else step_gamma) * following
                results[index] = (score, following)
            for index in calls_in[episode]:
                if steps[index].kind == "reflect":
                    results[index] = (0.0, following)
        return results

    def _score(self, totals: Sequence[float], episode: int) -> tuple[float, float]:
        """Return the score of this episode's moves, and the reward that the episode as a whole brings."""
        if self.returns == "final":
            return totals[-1], totals[-1] if episode == len(totals) - 1 else 0.0
        before = totals[episode - 1] if episode and self.returns == "differential" else 0.0
        return totals[episode] - before, totals[episode] - before

    def _z(self, values: Sequence[float]) -> list[float]:
        normalize = self.normalize  # read before any return, so that it counts as used
        if len(set(values)) <= 1:  # exactly zero, where rounding would leave a speck to be blown up
            return [0.0] * len(values)
        mean = fsum(values) / len(values)
        centred = [value - mean for value in values]
        if normalize == "mean":
            return centred
        deviation = hypot(*centred) / sqrt(len(values) - 1)
        return [value / (deviation + 1e-6) for value in centred]


def as_rule(credit: Credit | CreditRule) -> CreditRule:
    """Return the function that gives a credit's advantages."""
    return cast(CreditRule, getattr(credit, "advantages", credit))
