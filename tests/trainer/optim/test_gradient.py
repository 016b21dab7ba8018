"""The gradient over a prefix tree against that of plain training, one row for each call."""

from math import exp, log
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_sdk.engine.loading import load_backend
from mage_sdk.engine.lora.adapter import read_adapter
from mage_sdk.engine.settings import LocalSettings
from mage_sdk.records import Sampling
from tests.support.tiny import TOP_LAYER, build_adapter, build_model, plain_model
from trainer import Tokens
from trainer.batch import Decision, Sample
from trainer.config.recipe import LossConfig, OptimizerConfig
from trainer.optim.gradient import ForwardBackward

DONE, ENTROPY = 2, 0.1
LOSS = LossConfig(kl={"start": 0.6, "end": 0.0, "updates": 2 * DONE}, entropy=ENTROPY)  # so kl is 0.3
FLOAT32 = LocalSettings(dtype="float32", device="cpu")


@st.composite
def samples(draw):
    tokens = draw(st.lists(st.integers(3, 5), min_size=2, max_size=12))
    places = draw(st.sets(st.integers(1, len(tokens) - 1), min_size=1, max_size=3))
    sampling, advantage = Sampling(draw(st.sampled_from([0.5, 1.0]))), draw(st.sampled_from([-1.5, 0.0, 2.0]))
    decisions = []
    for place in sorted(places):
        allowed = draw(st.sampled_from([None, (3, 4, 5), (tokens[place], 9)]))
        logged = draw(st.sampled_from([-0.5, -2.0])) - (0 if allowed else 5)
        decisions.append(Decision(place - 1, tokens[place], logged, allowed, sampling, advantage))
    return Sample(tokens[: max(places)], decisions)


def plain_backward(model, base, batch):
    def distribution(of, sample, decision):
        logits = of(input_ids=torch.tensor([sample.row])).logits[0, decision.position]
        tokens = decision.allowed or range(len(logits))
        policy = torch.distributions.Categorical(logits=logits[list(tokens)] / decision.sampling.temperature)
        return policy, policy.logits[tokens.index(decision.token)]

    losses = []
    for sample in batch:
        for decision in sample.decisions:
            policy, logprob = distribution(model, sample, decision)
            ratio, advantage = (logprob - decision.logprob).exp(), decision.advantage
            gain = min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            if advantage < 0:
                gain = max(gain, 3 * advantage)
            d = distribution(base, sample, decision)[1].detach() - logprob
            losses.append(-gain + 0.3 * (d.exp() - d - 1) - ENTROPY * policy.entropy())
    model.zero_grad()
    (sum(losses) / len(losses)).backward()


@pytest.mark.parametrize(
    ("architecture", "tune"),
    [
        *[(name, "lora") for name in ("llama", "qwen2", "qwen3", "mistral", "gpt2", "gemma2", "bloom")],
        ("llama", "top"),
        ("gpt2", "top"),
        ("llama", "full"),
        ("gpt2", "full"),
    ],
)
@pytest.mark.slow
def test_the_gradient_is_that_of_per_call_training_however_the_tree_is_cut(tmp_path, architecture, tune):
    folder = build_model(tmp_path / "base", architecture)
    backend = {"gemma2": "rows", "bloom": "padded"}.get(architecture, "tree")
    network = reference = load_backend(folder, FLOAT32.model_copy(update={"backend": backend}))
    if tune != "full":
        network.frozen_slots = 20  # fewer than a batch has
        layers = TOP_LAYER if tune == "top" else "all-linear"
        adapter = read_adapter(Path(build_adapter(folder, tmp_path / "lora", 1, target_modules=layers)))
        plain, base = plain_model(folder, tmp_path / "lora", trainable=True), plain_model(folder)
        pairs = [
            (weight, plain.get_parameter(f"base_model.model.{name}.lora_{side}.default.weight"))
            for name, lora in adapter.loras.items()
            for side, weight in (("A", lora.down), ("B", lora.up))
        ]
    else:
        other = build_model(tmp_path / "other", architecture, seed=1)
        adapter, reference, plain, base = (
            None,
            load_backend(other, FLOAT32),
            plain_model(folder),
            plain_model(other),
        )
        pairs = list(zip(network.model.parameters(), plain.parameters(), strict=True))

    @settings(max_examples=12)
    @given(st.lists(samples(), min_size=1, max_size=8), st.sampled_from([1, 15, 1000]), st.booleans())
    def check(batch, budget, checkpointing):
        for ours, _ in pairs:
            ours.requires_grad_().grad = None
        options = OptimizerConfig(token_budget=budget, gradient_checkpointing=checkpointing)
        ForwardBackward(network, adapter, options).backward(batch, LOSS.total(), reference, DONE)
        plain_backward(plain, base, batch)
        found, expected = (torch.cat([pair[side].grad.flatten() for pair in pairs]) for side in (0, 1))
        assert (found - expected).norm() <= 1e-4 * expected.norm()

    check()


def test_logits_are_made_only_where_tokens_are_trained_and_in_chunks(tmp_path):
    network = load_backend(build_model(tmp_path, vocab_size=150_000), FLOAT32)
    network.model.requires_grad_()
    shapes, logits = [], network.logits
    network.logits = lambda *arguments: shapes.append((made := logits(*arguments)).shape) or made
    decisions = [
        Decision(place, 5, -9.0, None if place < 1990 else (4, 5), Sampling(), 1.0)
        for place in range(1870, 2000)
    ]
    ForwardBackward(network, None, OptimizerConfig()).backward(
        [Sample([5] * 2000, decisions)], LossConfig().total(), None, 0
    )
    assert shapes == [(27, 150_000)] * 4 + [(12, 150_000), (10, 2)]


@pytest.mark.parametrize(
    ("ratio", "advantage", "gain", "clipped"),
    [
        (1.0, 2, 2, 0),
        (1.5, 2, 2.4, 1),
        (0.5, 2, 1, 0),
        (0.5, -2, -1.6, 1),
        (2.0, -2, -4, 0),
        (5.0, -2, -6, 1),
    ],
)
def test_the_loss_worked_out_by_hand(ratio, advantage, gain, clipped):
    distribution = torch.tensor([[0.1, 0.0, 0.9]]).log()
    logged, reference = torch.tensor([log(0.1 / ratio)]), torch.tensor([log(0.1) + 1])
    tokens = Tokens(distribution, distribution[:, 0], logged, torch.tensor([advantage]), reference, done=DONE)
    terms = SimpleNamespace(loss=LOSS.total()(tokens), clipped=tokens.metrics["clipped_share"])
    entropy = -0.1 * log(0.1) - 0.9 * log(0.9)
    assert terms.loss.item() == pytest.approx(-gain + 0.3 * (exp(1) - 2) - ENTROPY * entropy, abs=1e-5)
    assert terms.clipped.item() == clipped
