import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

from arena import load_run
from mage_sdk import LocalModel, MageError, Message, Request
from mage_sdk.agents.saved import SavedAgent
from mage_sdk.agents.settings import AgentSettings
from tests.support.commands import command, contents, refusal
from tests.support.tiny import END, OTHER_END, SMOLLM, build_adapter, build_model, plain_logprobs, plain_model
from tests.support.training import sets, small_run
from trainer import export

PERSONA = "You are bold.\n```\n# <script>alert(1)</script> \x9b2J\u202e"


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    keys = ["updates=2", "checkpoint_every=1", "optimizer.learning_rate=0.03", "optimizer.top_layers=1"]
    keys += ["agent.temperature=0.8", f"agent.system={json.dumps(PERSONA)}", "validation.matches=1"]
    command("trainer", *small_run(tiny, out, *keys))
    return out


def agent_with(base, folder, **options):
    build_adapter(base, folder / "adapter", seed=1, **options)
    saved = SavedAgent(base_model=str(base), tune="lora", settings=AgentSettings())
    (folder / "agent.json").write_text(saved.model_dump_json())
    return folder


@torch.no_grad()
def logprobs(model, adapter=None):
    return plain_model(model, adapter)(input_ids=torch.arange(3, 300, 7)[None]).logits.log_softmax(-1)


def gap(one, other):
    return (one - other).abs().max().item()


@pytest.mark.parametrize(("suffix", "kept"), [("", "."), ("@1", "checkpoints/000001"), ("@best", ".")])
def test_plain_transformers_gives_the_probabilities_of_the_adapter(trained, tiny, tmp_path, suffix, kept):
    command("trainer", "export", f"{trained}{suffix}", "--out", tmp_path)
    assert gap(logprobs(tmp_path), logprobs(tiny, trained / kept / "adapter")) < 1e-4
    assert gap(logprobs(tmp_path), logprobs(tiny)) > 0.1
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (tiny, tmp_path))
    assert before.keys() == after.keys()
    assert {name.split(".")[2] for name in before if not before[name].equal(after[name])} == {"1"}


def test_whoever_may_read_the_settings_may_read_the_weights(trained, tmp_path):
    for folder in (trained, export(trained, tmp_path)):
        modes = {file.stat().st_mode for file in folder.rglob("*.safetensors")}
        assert modes == {(folder / "agent.json").stat().st_mode}


@pytest.mark.parametrize("model_type", ["gpt2", "qwen3", "gemma2"])
def test_other_architectures_and_rank_stabilised_adapters_merge(model_type, tmp_path):
    base = build_model(tmp_path / "base", model_type, tie_word_embeddings=True)
    out = export(agent_with(base, tmp_path / "agent", use_rslora=True), tmp_path / "new/out")
    assert gap(logprobs(out), logprobs(base, tmp_path / "agent/adapter")) < 1e-3


def test_a_fully_tuned_agent_is_exported_without_its_base_model(tmp_path):
    base = build_model(tmp_path / "base")
    command("trainer", *small_run(base, tmp_path / "run", "updates=1", "optimizer.tune=full"))
    shutil.rmtree(base)
    out = export(tmp_path / "run", tmp_path / "out")
    assert gap(logprobs(out), logprobs(tmp_path / "run/model")) == 0
    assert AutoTokenizer.from_pretrained(out).chat_template


def test_the_arena_plays_a_moved_export_as_it_was_trained(trained, tiny, tmp_path):
    moved = export(trained, tmp_path / "out").rename(tmp_path / "moved")
    flags = [
        "--game",
        "kuhn",
        "--agent",
        moved,
        "--bot",
        "nash",
        *sets("matches=2", "defaults.dtype=float32"),
    ]
    command("arena", "run", *flags, "--out", tmp_path / "run")
    unmerged = plain_model(tiny, trained / "adapter")
    for transcript in load_run(tmp_path / "run").transcripts():
        assert next(transcript.prompts())[0].content.startswith(PERSONA)
        for call, prompt in zip(transcript.calls, transcript.prompt_ids(), strict=True):
            assert call.logprobs == pytest.approx(plain_logprobs(unmerged, prompt, call, 0.8), abs=1e-4)


def test_the_card_tells_the_training_and_no_file_holds_a_path(trained, tiny, tmp_path):
    export(f"{trained}@1", tmp_path)
    blocks = MarkdownIt().parse((tmp_path / "README.md").read_text())
    training, settings = (json.loads(block.content) for block in blocks if block.info == "json")
    assert (training["game"], training["update"], training["base_model"]) == ("kuhn", 1, Path(tiny).name)
    assert (settings["system"], settings["memory"]) == (PERSONA, "history")
    assert (tmp_path / "README.md").read_text().replace("\n", "").isprintable()
    assert not any(str(Path(tiny).parent).encode() in data for data in contents(tmp_path).values())


def test_servers_get_the_agents_sampling_a_chat_template_and_the_base_models_own_files(tmp_path):
    sampling = {"do_sample": True, "top_k": 5, "repetition_penalty": 1.5, "eos_token_id": [END, OTHER_END]}
    base = Path(build_model(tmp_path / "base", template=None, generation=sampling))
    (base / "LICENSE").write_text("Its licence.")
    config = json.loads((base / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"] * 2  # as transformers 4 wrote it
    (base / "config.json").write_text(json.dumps(config))
    out = export(agent_with(base, tmp_path / "agent"), tmp_path / "out", dtype="bfloat16")

    own = GenerationConfig.from_pretrained(out)
    assert (own.top_k, own.temperature, own.eos_token_id) == (0, 1.0, [END, OTHER_END])
    assert own.repetition_penalty in (None, 1.0) and (out / "LICENSE").read_text() == "Its licence."
    assert json.loads((out / "config.json").read_text()) == config | dict.fromkeys(
        ("dtype", "torch_dtype"), "bfloat16"
    )
    assert {weight.dtype for weight in load_file(out / "model.safetensors").values()} == {torch.bfloat16}

    roles = ("system", "user", "assistant", "user")
    messages = [Message(role=role, content=f"I am the {role}") for role in roles]

    async def prompt_in_training():
        async with LocalModel(base) as model:
            return (await model.complete(Request(messages, max_tokens=1))).prompt_ids

    tokenizer = AutoTokenizer.from_pretrained(out)
    served = tokenizer.apply_chat_template([m.model_dump() for m in messages], tokenize=False)
    assert served == tokenizer.decode(anyio.run(prompt_in_training))


def test_mistakes_are_refused_and_leave_nothing_behind(trained, tmp_path):
    before, out = contents(trained), tmp_path / "exports/out"
    assert "exists already" in refusal("trainer", "export", trained, "--out", trained)
    assert "has no checkpoint 7" in refusal("trainer", "export", f"{trained}@7", "--out", out)
    assert "holds no trained agent" in refusal("trainer", "export", tmp_path, "--out", out)
    agent = agent_with(build_model(tmp_path / "base"), tmp_path / "agent")
    moved, other = (tmp_path / "base").rename(tmp_path / "moved"), build_model(tmp_path / "m", hidden_size=16)
    assert "no such folder" in refusal("trainer", "export", agent, "--out", out)
    assert "does not fit" in refusal("trainer", "export", agent, "--out", out, "--base-model", other)
    assert contents(trained) == before and not list(out.parent.iterdir())
    command("trainer", "export", agent, "--out", out, "--base-model", moved)


def test_a_base_model_of_the_same_shape_with_other_weights_is_refused(trained, tiny, tmp_path):
    other = build_model(tmp_path / "other", seed=5)
    arguments = ["trainer", "export", trained, "--out", tmp_path / "out", "--base-model"]
    assert "was trained on revision" in refusal(*arguments, other)
    assert not (tmp_path / "out").exists()
    command(*arguments, shutil.copytree(tiny, tmp_path / "copy"))


def test_a_hub_snapshot_is_the_base_model_of_its_commit(tiny, tmp_path):
    agent = agent_with(tiny, tmp_path / "agent", revision="a" * 40)
    with pytest.raises(MageError, match="hf download"):
        export(agent, tmp_path / "out", base_model=str(shutil.copytree(tiny, tmp_path / ("b" * 40))))
    output = export(agent, tmp_path / "out", base_model=str(shutil.copytree(tiny, tmp_path / ("a" * 40))))
    assert gap(logprobs(output), logprobs(tiny, agent / "adapter")) < 1e-3


def test_the_converter_of_llama_cpp_accepts_an_export(tmp_path):
    if not (converter := os.environ.get("LLAMA_CONVERTER")):
        pytest.skip("LLAMA_CONVERTER does not name llama.cpp's convert_hf_to_gguf.py")
    from gguf import GGUFReader

    out = export(agent_with(SMOLLM, tmp_path / "agent"), tmp_path / "out")
    argv = [sys.executable, converter, out, "--outfile", tmp_path / "agent.gguf", "--outtype", "f32"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reader = GGUFReader(tmp_path / "agent.gguf")
    assert [reader.fields[f"general.sampling.{key}"].contents() for key in ("top_k", "min_p")] == [0, 0]
    converted = {tensor.name: tensor.data for tensor in reader.tensors}
    merged = plain_model(SMOLLM, tmp_path / "agent/adapter").merge_and_unload().model.layers[29]
    assert torch.allclose(
        torch.tensor(converted["blk.29.ffn_up.weight"]), merged.mlp.up_proj.weight, atol=1e-6
    )
