"""Muon, by what its steps must look like, and through a run's checkpoints."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import command, refusal
from tests.support.training import lend_logs, metrics, small_run, weights

MUON = ["optimizer.tune=full", "optimizer.algorithm=muon"]


def test_muon_orthogonalises_the_step_of_a_layers_matrix_and_adamw_steps_the_rest(tiny, tmp_path):
    steps, start = {}, load_file(f"{tiny}/model.safetensors")
    for algorithm in ("adamw", "muon"):
        out = tmp_path / algorithm
        if steps:
            lend_logs(tmp_path / "adamw", out)
        keys = ["optimizer.tune=full", f"optimizer.algorithm={algorithm}", "optimizer.learning_rate=0.01"]
        command("trainer", *small_run(tiny, out, *keys, "updates=1"))
        after = load_file(out / "model/model.safetensors")
        steps[algorithm] = {name: after[name] - start[name] for name in start}
    moments = torch.load(tmp_path / "adamw/checkpoints/000001/optimizer.pt")["state"].values()

    matrices = [name for name in start if name.endswith("proj.weight")]
    assert matrices
    for name in start.keys() - matrices:
        assert torch.equal(steps["muon"][name], steps["adamw"][name])
    for name in matrices:
        # After one step, AdamW's first moment is the gradient, and the step has the opposite signs.
        signs = -steps["adamw"][name].sign()
        alike = (own["exp_avg"] for own in moments if own["exp_avg"].shape == signs.shape)
        gradient = max(alike, key=lambda moment: (moment.sign() == signs).sum())
        left, sizes, right = torch.linalg.svd(gradient, full_matrices=False)
        strong = sizes > sizes.norm() / 50
        along = (left.T @ -steps["muon"][name] @ right.T).diagonal()[strong]
        in_units = along / (0.01 * max(gradient.shape) ** 0.5)
        assert strong.sum() >= 2 and 0.6 < in_units.min() < in_units.max() < 1.3, name


def test_a_resume_gives_the_weights_of_an_unbroken_run_and_keeps_its_algorithm(tiny, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    command("trainer", *small_run(tiny, whole, *MUON, "updates=2"))
    lend_logs(whole, parts)
    command("trainer", *small_run(tiny, parts, *MUON, "updates=1"))
    said = refusal("trainer", *small_run(tiny, parts, MUON[0], "optimizer.algorithm=adamw", "updates=2"))
    assert 'optimizer.algorithm was "muon", and is now absent or at its default' in said
    command("trainer", *small_run(tiny, parts, *MUON, "updates=2"))
    assert weights(parts) == weights(whole)
    assert max(row["logprob_gap"] for row in metrics(whole)) < 1e-3


def test_momentum_that_does_not_fit_is_refused(tiny, tmp_path):
    command("trainer", *small_run(tiny, tmp_path, *MUON, "updates=1"))
    (tmp_path / "checkpoints/000001/SHA256SUMS").unlink()
    saved = torch.load(path := tmp_path / "checkpoints/000001/optimizer.pt")
    saved["state"][1]["momentum_buffer"] = torch.zeros(3)
    torch.save(saved, path)
    said = refusal("trainer", *small_run(tiny, tmp_path, *MUON, "updates=2"))
    assert "the momentum_buffer of weight 1 has the shape [3]" in said


@pytest.mark.parametrize("rate", [1e6, 1e39])
def test_a_step_that_blows_up_is_not_saved(tiny, tmp_path, rate):
    keys = [*MUON, f"optimizer.learning_rate={rate}", "updates=1"]
    said = command("trainer", *small_run(tiny, tmp_path, *keys), status=2)[1]
    assert "lower optimizer.learning_rate" in said and not (tmp_path / "model").exists()


@pytest.mark.parametrize("key", ["optimizer.tune=lora", "optimizer.fsdp=true"])
def test_muon_needs_whole_matrices(tiny, tmp_path, key):
    assert "needs tune = 'full' and no fsdp" in refusal("trainer", *small_run(tiny, tmp_path, *MUON, key))
