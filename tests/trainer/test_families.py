"""Today's open families, built tiny, beside plain transformers and peft."""

import json
import warnings
from pathlib import Path

import anyio
import peft
import pytest
import torch
from safetensors.torch import load_file

from mage_sdk import LocalModel, MageError, Message, ModelError, Request, load_agent
from tests.support.architectures import TREE
from tests.support.commands import ROOT, command, refusal
from tests.support.families import FAMILIES, auto_class, build_family
from tests.support.tiny import build_adapter, build_model, plain_logprobs, plain_model
from tests.support.training import metrics, small_run, weights

MESSAGES = [
    Message(role="system", content="You play Kuhn poker."),
    Message(role="user", content="You hold K."),
]
SMALL = ["episodes=2", "agent.memory=history", "optimizer.learning_rate=0.01", "loss.entropy=0.1"]
SMALL += ["groups=1", "group_size=2"]


def sampled(opened):
    """A free reply and a choice of an agent or a model."""

    async def ask():
        async with opened as player:
            model = getattr(player, "model", player)
            requests = (
                Request(MESSAGES, max_tokens=6, seed=0),
                Request(MESSAGES, choices=["pass", "bet"], seed=0),
            )
            return [await model.complete(request) for request in requests]

    return anyio.run(ask)


def gap(replies, model):
    pairs = (zip(r.logprobs, plain_logprobs(model, r.prompt_ids, r), strict=True) for r in replies)
    return max(abs(ours - plain) for pair in pairs for ours, plain in pair)


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mistral"])
def test_a_family_plays_trains_resumes_and_exports(family, tmp_path):
    def plain(folder):
        return auto_class(family).from_pretrained(folder, dtype=torch.float32).eval()

    base, run, whole, out = build_family(tmp_path / "base", family), *map(tmp_path.joinpath, "abc")
    Path(base, "preprocessor_config.json").write_text("{}")
    for folder, updates in ((run, 1), (run, 2), (whole, 2)):
        command("trainer", *small_run(base, folder, *SMALL, "optimizer.top_layers=1", f"updates={updates}"))
    resumed, unbroken = (
        torch.cat([torch.tensor(w).flatten() for w in weights(f).values()]) for f in (run, whole)
    )
    assert (resumed - unbroken).abs().mean() < 1e-4  # a step moves a weight by 1e-2
    assert all(".layers.1." in name and "vis" not in name for name in weights(run))
    assert max(update["logprob_gap"] for update in metrics(run)) < 1e-3

    replies = sampled(load_agent(run))
    with warnings.catch_warnings(action="error"):  # peft only warns of names that it does not find
        adapted = peft.PeftModel.from_pretrained(plain(base), run / "adapter")
    assert gap(replies, adapted) < 1e-3 < gap(replies, plain(base))

    command("trainer", "export", run, "--out", out)
    assert gap(replies, plain(out)) < 1e-3 and gap(sampled(load_agent(out)), adapted) < 1e-3
    assert load_file(out / "model.safetensors").keys() == load_file(Path(base, "model.safetensors")).keys()
    assert (out / "preprocessor_config.json").is_file()


MAMBA_FAMILIES = {
    "mamba": {},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "n_groups": 1,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
}


def train_one_update(base, output_directory):
    """Return what the run wrote to standard error."""
    keys = [*SMALL, "updates=1", "episodes=1"]
    return command("trainer", *small_run(base, output_directory, *keys))[1]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MAMBA_FAMILIES)
def test_peft_loads_the_adapter_of_a_mamba_model(architecture, tmp_path):
    base = build_model(tmp_path / "base", architecture, **MAMBA_FAMILIES[architecture])
    assert "experts" not in train_one_update(base, tmp_path / "run")
    replies = sampled(load_agent(tmp_path / "run"))
    assert gap(replies, plain_model(base, tmp_path / "run/adapter")) < 1e-3 < gap(replies, plain_model(base))


def test_a_stored_mamba_lora_on_every_projection_resumes(tmp_path, monkeypatch):
    base, run = build_model(tmp_path / "base", "mamba"), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("mage_sdk.engine.lora.projections._MAMBA_EXCLUDED", ())
        train_one_update(base, run)
    before = weights(run)
    command("trainer", *small_run(base, run, *SMALL, "updates=2", "episodes=1"))
    after = weights(run)
    assert after.keys() == before.keys() and any(after[n] != before[n] for n in before if "out_proj" in n)


def test_a_lora_on_a_mixture_of_experts_names_the_modules_that_it_trains(tmp_path):
    base = build_model(tmp_path / "base", "qwen3_moe", **TREE["qwen3_moe"])
    modules = ", ".join(f"self_attn.{name}_proj" for name in "koqv")
    assert f"trains only {modules}; the routed experts stay frozen" in train_one_update(
        base, tmp_path / "run"
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "mistral3"])
def test_full_tuning_changes_the_language_model_and_leaves_the_tower(family, tmp_path):
    base = build_family(tmp_path / "base", family)
    keys = [*SMALL, "optimizer.tune=full", "optimizer.weight_decay=0.1"]
    for updates in (1, 2):
        command("trainer", *small_run(base, tmp_path / "run", *keys, f"updates={updates}"))
    before, after = (
        load_file(Path(folder, "model.safetensors")) for folder in (base, tmp_path / "run/model")
    )
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_adapter_on_the_language_model_alone_or_on_the_tower_too_plays(family, tmp_path):
    """`AutoModelForCausalLM` drops the tower of Qwen3.5, and keeps that of Gemma 3."""
    base = build_family(tmp_path / "base", family)
    adapter = build_adapter(base, tmp_path / "adapter", seed=1)
    replies = sampled(LocalModel(base, dtype="float32").with_adapter(adapter))
    assert gap(replies, plain_model(base, adapter)) < 1e-3 < gap(replies, plain_model(base))


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True},
            "quantised with bitsandbytes, cannot be loaded",
        ),
        ({"quant_method": "gptq", "bits": 4}, "quantised with gptq, cannot be loaded"),
        ({"quant_method": "awq", "bits": 4}, "quantised with awq, cannot be loaded"),
        ({"quant_method": "exl3"}, "cannot read: exl3"),
        ({"group_size": 64, "bits": 4}, "quantised in a way that transformers cannot read"),
    ],
)
def test_a_quantised_model_that_cannot_be_loaded_is_refused_with_the_cause(tmp_path, scheme, cause):
    config = Path(build_model(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": scheme}))
    with pytest.raises(MageError, match=cause):
        sampled(LocalModel(tmp_path))


@pytest.mark.parametrize(
    ("tune", "cause"), [("lora", "cannot take a LoRA"), ("full", "cannot be fully tuned")]
)
def test_a_quantised_model_is_refused_for_training(tiny, tmp_path, tune, cause):
    keys = [*SMALL, f"optimizer.tune={tune}", f"agent.backend={ROOT}/tests/support/quantised.py:Quantised"]
    said = refusal("trainer", *small_run(tiny, tmp_path, *keys))
    assert cause in said and "quantised" in said


@pytest.mark.parametrize("cache_mb", [1e12, 1e30])
def test_a_cache_that_cannot_be_allocated_names_its_key(tiny, cache_mb):
    with pytest.raises(ModelError, match="lower cache_mb"):
        sampled(LocalModel(tiny, cache_mb=cache_mb))
