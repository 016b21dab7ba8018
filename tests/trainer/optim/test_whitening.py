"""Whitened steps against plain Adam on inputs that were whitened beforehand."""

import pytest
import torch

from mage_sdk.engine.lora.adapter import Lora
from tests.support.commands import command, refusal
from tests.support.tiny import build_model
from tests.support.training import metrics, small_run, weights
from trainer.optim.whitening import DAMPING, Whitener, Whitening

TOP = ["optimizer.top_layers=1", "optimizer.minibatches=2", "agent.device=cpu"]


def lopsided(tokens):
    torch.manual_seed(0)
    return torch.randn(tokens, 12) + 5 * torch.randn(12)


def whitening_matrix(inputs):
    moment = inputs.double().T @ inputs.double()
    values, vectors = torch.linalg.eigh(torch.eye(12) + moment / (DAMPING * moment.diagonal().mean()))
    return (vectors * values.rsqrt() @ vectors.T).float()


@pytest.mark.parametrize("tokens", [5, 200])
def test_steps_are_those_of_adam_on_whitened_inputs(tokens):
    inputs = lopsided(tokens)
    targets, start = torch.randn(tokens, 3), torch.randn(2, 12)
    ours, plain = (
        Lora(start.clone().requires_grad_(), torch.zeros(3, 2).requires_grad_(), 1.0) for _ in "ab"
    )
    optimizers = [torch.optim.Adam(lora[:2], lr=0.05) for lora in (ours, plain)]
    whitening, matrix = Whitening({"x": ours}, {"x": Whitener(inputs)}), whitening_matrix(inputs)
    for _ in range(10):
        for lora, seen, optimizer in zip((ours, plain), (inputs, inputs @ matrix), optimizers, strict=True):
            optimizer.zero_grad()
            (seen @ lora.down.T @ lora.up.T - targets).square().mean().backward()
        whitening.step(optimizers[0].step)
        optimizers[1].step()
    assert plain.up.abs().max() > 0.05
    torch.testing.assert_close(ours.up @ ours.down, plain.up @ plain.down @ matrix, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("tokens", "value"), [(4, 0.0), (0, 1.0), (4, torch.nan), (4, torch.inf), (4, 1e30)])
def test_inputs_that_cannot_be_measured_change_nothing(tokens, value):
    assert torch.equal(Whitener(torch.full((tokens, 12), value))(lopsided(3)), lopsided(3))


def test_a_whitened_lora_on_the_top_layer_stays_on_policy_and_resumes(tmp_path):
    model, whitened = build_model(tmp_path / "model"), [*TOP, "optimizer.whiten=true"]
    command("trainer", *small_run(model, tmp_path / "plain", *TOP, "updates=2"))
    command("trainer", *small_run(model, tmp_path / "whole", *whitened, "updates=2"))
    for updates in (1, 2):
        command("trainer", *small_run(model, tmp_path / "resumed", *whitened, f"updates={updates}"))
    plain, whole, resumed = (weights(tmp_path / name) for name in ("plain", "whole", "resumed"))
    assert len(whole) == 14 and all(".layers.1." in name for name in whole)
    assert max(line["logprob_gap"] for line in metrics(tmp_path / "whole")) < 1e-4

    def distance(one, other):
        return max((torch.tensor(one[name]) - torch.tensor(other[name])).abs().max() for name in one)

    assert distance(whole, resumed) < 1e-4 < 1e-2 < distance(whole, plain)


@pytest.mark.parametrize("key", ["top_layers=1", "whiten=true"])
def test_full_tuning_refuses_the_keys_of_a_lora(tmp_path, key):
    run = small_run(
        build_model(tmp_path / "model"), tmp_path / "out", "optimizer.tune=full", f"optimizer.{key}"
    )
    assert "are for a LoRA" in refusal("trainer", *run)
