"""A batch without signal is reported, with its likely cause."""

import pytest

from mage_sdk import MageWarning
from mage_sdk.records import Sampling
from tests.support.commands import command
from tests.support.training import metrics, small_run
from trainer import Batch, Decision, Sample
from trainer.config.recipe import CreditConfig
from trainer.methods.signal import signal_share, warn_of_weak_signal


def group(*matches):
    return [
        Sample([0], [Decision(0, 0, 0.0, None, Sampling(), advantage)], str(number))
        for number, advantages in enumerate(matches)
        for advantage in advantages
    ]


def test_a_group_has_signal_only_if_its_matches_differ():
    silent = [group([0, 0], [0]), group([-1, 0.5, 0.5], [-1, 0.5, 0.5]), group([1, -1])]
    assert signal_share(Batch([*silent, group([1], [-1])])) == 0.25


@pytest.mark.parametrize(
    ("measured", "credit", "cause"),
    [
        ({"invalid_rate": 1}, {}, "most replies were invalid"),
        ({"entropy": 0.001}, {}, "hardly explores"),
        ({}, {"score_weight": 0, "step_weight": 0}, "both 0"),
        ({}, {}, "too hard or too easy"),
    ],
)
def test_the_warning_names_a_cause(measured, credit, cause):
    usual = {"signal_share": 0, "alone_share": 0, "invalid_rate": 0, "entropy": 0.5}
    with pytest.warns(MageWarning, match=cause):
        warn_of_weak_signal(usual | measured, CreditConfig(**credit))


def test_a_model_that_forfeits_every_match_is_told_so_once_and_each_update_is_marked(tiny, tmp_path):
    keys = ["agent.decide=generate", "agent.max_tokens=1", "agent.retries=0", "seat=1", "updates=2"]
    out, err = command("trainer", *small_run(tiny, tmp_path, *keys, "credit.anchor=episode"))
    assert [line["signal_share"] for line in metrics(tmp_path)] == [0, 0]
    assert out.count("  no signal  ") == 2 and err.count("most replies were invalid") == 1
