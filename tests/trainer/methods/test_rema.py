"""ReMA."""

from math import exp, log

import anyio
import pytest
import torch
from safetensors.torch import load_file

import trainer
from arena import load_run
from mage_sdk import MageError
from mage_sdk.records import Sampling
from tests.support.training import metrics
from trainer import Decision, Sample
from trainer.config.recipe import LossConfig
from trainer.methods.rema import Rema

TALK = "plan(planner=True, choices=['Wait', 'Go'], turns=2)"


def train(tiny, out, method, strategy="plan(planner=True, max_tokens=2)", **keys):
    agent = {"model": tiny, "dtype": "float32", "memory": "none", "strategy": strategy, "max_tokens": 2}
    game = {"game": "lock(keys=2, digits=1)", "episodes": 1, "updates": 1, "groups": 2, "group_size": 6}
    anyio.run(trainer.train, trainer.Config(method=method, agent=agent, **game | keys), out)
    return out


def call(ratios, advantage=1.0, role="play", match="a"):
    """A sample, and its log-probabilities under weights that give its tokens these ratios."""
    decisions = [Decision(n, 0, -30.0, None, Sampling(), advantage, role) for n in range(len(ratios))]
    logprobs = torch.tensor([log(ratio) - 30 for ratio in ratios], requires_grad=True)
    return Sample([0] * len(ratios), decisions, match), logprobs


def objective(method, *calls, **clips):
    return -method.loss(*zip(*calls, strict=True), LossConfig(**clips))[0]


@pytest.mark.parametrize(("ratio", "expected"), [("turn", 1.0), ("token", 0.85)])
def test_the_objective_of_token_ratios_2_and_a_half(ratio, expected):
    assert objective(Rema(ratio), call([2, 0.5])).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ratios", "advantage", "clips", "expected"),
    [
        ([4, 1], 1, {}, 1.2),
        ([0.25, 1], -1, {}, -0.8),
        ([16, 1], -1, {}, -3),
        ([exp(9), 1], -1, {"dual_clip": 99}, -exp(3)),
    ],
)
def test_the_clips_and_the_cap_act_on_the_whole_call(ratios, advantage, clips, expected):
    sample, logprobs = call(ratios, advantage)
    (value := objective(Rema(), (sample, logprobs), **clips)).backward()
    assert value.item() == pytest.approx(expected) and not logprobs.grad.any()


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [("turn", [1 / 3, 1 / 6, 1 / 6, 1 / 3]), ("token", [16 / 20, 1 / 20, 2 / 20, 1 / 20])],
)
def test_each_role_of_each_match_weighs_the_same_however_much_it_says(ratio, expected):
    calls = [call([1] * 16, role="plan"), call([1]), call([1, 1], role="reason"), call([1], match="b")]
    objective(Rema(ratio), *calls).backward()
    assert [logprobs.grad.sum().item() for _, logprobs in calls] == pytest.approx(expected)


def adapters(out, update):
    folder = out / f"checkpoints/{update:06}/adapter"
    return [load_file(own / "adapter_model.safetensors") for own in (folder / "plan", folder)]


def test_with_token_ratios_it_is_the_usual_step(tiny, tmp_path):
    credit = {"returns": "cumulative", "step_weight": 0, "normalize": "mean_std"}
    keys = {"credit": credit, "loss": {"entropy": 0}, "optimizer": {"epochs": 2, "learning_rate": 0.01}}
    usual = metrics(train(tiny, tmp_path / "usual", "mage", **keys))[0]
    token, turn = (metrics(train(tiny, tmp_path / name, Rema(name), **keys))[0] for name in ("token", "turn"))
    for key in ("loss", "grad_norm", "clipped_share"):
        assert token[key] == pytest.approx(usual[key], rel=1e-3)
    assert turn["grad_norm"] != pytest.approx(usual["grad_norm"], rel=1e-2)


def test_separate_loras_train_in_turns(tiny, tmp_path):
    train(tiny, tmp_path, Rema(switch_every=1), updates=3, checkpoint_every=1, optimizer={"roles": ["plan"]})
    first, second, third = (adapters(tmp_path, update) for update in (1, 2, 3))

    def changed(before, after):
        return [
            any(not old[key].equal(new[key]) for key in old) for old, new in zip(before, after, strict=True)
        ]

    assert (changed(first, second), changed(second, third)) == ([True, False], [False, True])
    assert [line["planner_trains"] for line in metrics(tmp_path)] == [0, 1, 0]


@pytest.mark.parametrize("mask", [True, False])
def test_a_talk_that_runs_out_of_turns_earns_the_lowest_reward(tiny, tmp_path, monkeypatch, mask):
    advantages, loss = {}, Rema.loss

    def noting(self, samples, *others):
        advantages.update({(s.match, s.call): s.decisions[0].advantage for s in samples})
        return loss(self, samples, *others)

    monkeypatch.setattr(Rema, "loss", noting)
    credit = {"returns": "cumulative", "step_weight": 0}
    train(tiny, tmp_path, Rema(mask_unfinished=mask), TALK, groups=1, group_size=24, credit=credit)
    matches = list(load_run(tmp_path / "updates/000001").transcripts())
    won = {match.match: match.rewards[0][0] for match in matches}
    ended = {match.match: match.calls[-2].action == "<ready>" for match in matches}
    assert any(won[m] and ended[m] for m in won) and any(won[m] and not ended[m] for m in won)
    for (match, _), advantage in advantages.items():
        assert (advantage > 0) == bool(won[match] and (ended[match] or not mask))
    (line,) = metrics(tmp_path)
    assert line["unfinished_share"] == pytest.approx(1 - sum(ended.values()) / 24)
    assert line["reward"] == pytest.approx(sum(won.values()) / 24)


def test_it_refuses_an_agent_without_a_planner(tiny, tmp_path):
    with pytest.raises(MageError, match="rema needs a planner, and reflection has none"):
        train(tiny, tmp_path / "none", Rema(), "reflection")
    with pytest.raises(MageError, match="with turns=0 it is never asked"):
        train(tiny, tmp_path / "idle", Rema(), "plan(turns=0)", optimizer={"roles": ["plan"]})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ratio": "turns"}, "did you mean 'turn'"),
        ({"switch_every": 0}, "switch_every must be a whole number from 1"),
        ({"mask_unfinished": 1}, "mask_unfinished must be True or False"),
    ],
)
def test_a_wrong_setting_is_refused(settings, cause):
    with pytest.raises(MageError, match=cause):
        Rema(**settings)
