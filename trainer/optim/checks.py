"""Checks on the numbers that the learner works with, and the causes that its errors give."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mage_sdk._internal import Sampling
from trainer.batch import Decision, Sample
from trainer.store.integrity import if_diverged

PROBE_SAMPLES = 4
HUGE_ADVANTAGE = 1e9
LARGEST_GROWTH = 1000
"""An update that multiplies the norm of the weights by more has ruined them, though they may be finite."""


def probe_of(samples: Sequence[Sample]) -> list[Sample]:
    """Return a few samples on which to try new weights. Their gradient has about the scale of a step's."""
    few = samples[::-1][:: len(samples) // PROBE_SAMPLES or 1][:PROBE_SAMPLES]
    return [_deciding(sample).with_advantage(len(few) / len(samples)) for sample in few]


def _deciding(sample: Sample) -> Sample:
    """Give a decision to a sample of which only the state was learned from, so that it has a loss."""
    last = Decision(len(sample.row) - 1, sample.row[-1], 0.0, None, Sampling(), 0.0)
    return sample if sample.decisions else replace(sample, decisions=[last])


def rate_too_high(rate: float) -> str:
    return f"lower optimizer.learning_rate from {rate:g}, and the same command makes this update again"


def why_gradient_fails(samples: Sequence[Sample], rate: float, has_stepped: bool, folder: Path | None) -> str:
    """Say why a gradient is not finite. The rate is the cause only once this update has made a step."""
    largest = max((abs(d.advantage) for sample in samples for d in sample.decisions), default=0.0)
    if not largest < HUGE_ADVANTAGE:
        advice = "scale down the game's rewards, or credit.reward_scale in a new run"
        return f"an advantage is {largest:.3g}, so {advice}"
    if has_stepped:
        return rate_too_high(rate)
    advice = "check the terms of the loss and their weights, or try agent.dtype = 'float32' in a new run"
    return advice + if_diverged(folder) if folder else advice
