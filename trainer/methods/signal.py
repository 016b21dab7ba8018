"""Notices a batch from which little or nothing can be learned, and says why that may be."""

import warnings
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean

from mage_sdk import MageWarning
from trainer.batch import Batch, Sample
from trainer.config.recipe import CreditConfig
from trainer.store.metrics import Metrics

HIGH_ALONE_SHARE = 0.5
HIGH_INVALID_RATE = 0.5
LOW_ENTROPY = 0.02


def signal_share(batch: Batch) -> float:
    """Return the share of the batch's groups in which credit tells one match from another."""
    return fmean(map(_has_signal, batch.groups))


def _has_signal(group: Sequence[Sample]) -> bool:
    # Matches that all go alike can still have advantages, since MAGE compares episodes with one another too.
    matches = groupby(group, lambda sample: sample.match)
    credits = {
        tuple(advantage for sample in own for d in sample.decisions[:1] if (advantage := d.advantage))
        for _, own in matches
    }
    return len(credits) > 1


def warn_of_weak_signal(metrics: Metrics, credit: CreditConfig) -> None:
    """Warn of an update with these `metrics`. No warning has a number in it, so each is shown only once."""
    if not metrics["signal_share"]:
        cause = _likely_cause(metrics, credit)
        warnings.warn(
            f"a batch had no signal, as no match did better than its group; {cause}", MageWarning, 1
        )
    if metrics["alone_share"] > HIGH_ALONE_SHARE and credit.step_weight and not credit.rule:
        advice = "raise the size of groups, or use credit.anchor = 'episode' or 'state'"
        warnings.warn(
            f"most calls are alone in their anchor, and get no step credit; {advice}", MageWarning, 1
        )


def _likely_cause(metrics: Metrics, credit: CreditConfig) -> str:
    if not (credit.rule or credit.score_weight or credit.step_weight):
        return "credit.score_weight and credit.step_weight are both 0"
    if metrics["invalid_rate"] > HIGH_INVALID_RATE:
        advice = "start with `trainer imitate`, or use agent.decide = 'choose' if there is no [serving]"
        return f"most replies were invalid, so {advice}"
    if metrics.get("entropy", LOW_ENTROPY) < LOW_ENTROPY:
        return "the learner hardly explores, so raise loss.entropy, unless it has mastered the game"
    advice = "the game may be too hard or too easy, so change its level or the opponents, or raise group_size"
    return advice + ", or check credit.rule" * bool(credit.rule)
