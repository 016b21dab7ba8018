"""Keeps a game with large rewards from drowning the other games of a batch."""

from dataclasses import replace

from trainer.advantages import Rollouts
from trainer.batch import Batch, Sample
from trainer.credit import Credit


def with_games_balanced(batch: Batch, rollouts: Rollouts) -> Batch:
    """Scale each game's advantages as if its range of rewards were that of the narrowest game.

    Advantages stay as they are if they were divided by their deviation, or came from the user's function.
    """
    widths = {t.match: t.reward_range[1] - t.reward_range[0] for t in rollouts.transcripts}
    credit, narrowest = rollouts.credit, min(widths.values())
    if narrowest == max(widths.values()) or not isinstance(credit, Credit) or credit.normalize != "mean":
        return batch
    groups = [[_times(s, narrowest / widths[str(s.match)]) for s in group] for group in batch.groups]
    return replace(batch, groups=groups)


def _times(sample: Sample, factor: float) -> Sample:
    if factor == 1:
        return sample
    return replace(sample, decisions=[replace(d, advantage=d.advantage * factor) for d in sample.decisions])
