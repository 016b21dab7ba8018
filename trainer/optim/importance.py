"""Truncated importance weights, for tokens that a server drew with other arithmetic than the learner's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import exp, log
from statistics import fmean

from trainer.batch import Decision, Sample


def importance_weighted(
    groups: Sequence[list[Sample]], logprobs: Iterator[float], cap: float
) -> tuple[list[list[Sample]], dict[str, float]]:
    """Return the samples with importance weights, and metrics of those weights.

    `logprobs` are the learner's own, before any step, decision after decision. They replace the server's, so
    PPO's ratio starts at 1 and its clip bounds the update alone. The weight min(own / server's, cap) goes
    into the advantage, which scales every branch of the clipped objective.
    """
    gaps: list[float] = []
    weights: list[float] = []

    def correct(decision: Decision) -> Decision:
        own = next(logprobs)
        gaps.append(own - decision.logprob)
        weights.append(exp(min(gaps[-1], log(cap))))
        return replace(decision, logprob=own, advantage=decision.advantage * weights[-1])

    weighted = [[replace(s, decisions=list(map(correct, s.decisions))) for s in group] for group in groups]
    return weighted, {
        "logprob_gap": max(map(abs, gaps)),
        "logprob_gap_mean": fmean(map(abs, gaps)),
        "importance_weight": fmean(weights),
        "importance_capped_share": fmean(gap > log(cap) for gap in gaps),
    }
