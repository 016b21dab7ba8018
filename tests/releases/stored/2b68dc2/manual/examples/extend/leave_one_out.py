"""A credit: each match is compared with the other matches of its group, as in RLOO."""

from collections.abc import Sequence
from statistics import fmean

from trainer.credit import Trajectory


def leave_one_out(group: Sequence[Trajectory], last_only: bool = False) -> list[list[float]]:
    """Give every call of a match the reward of that match, less the mean reward of the others."""
    rewards = [match.rewards[-1] if last_only else fmean(match.rewards) for match in group]
    advantages = []
    for index, match in enumerate(group):
        others = rewards[:index] + rewards[index + 1 :]
        advantage = rewards[index] - fmean(others) if others else 0.0
        advantages.append([advantage] * len(match.steps))
    return advantages
