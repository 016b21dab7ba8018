"""A LoRA for each role, in training and in play, against peft with each of them alone."""

import json
import shutil
from dataclasses import replace

import anyio
import pytest
import torch

import trainer
from arena import load_run
from mage_sdk import LocalModel, MageError, Message, MetaEpisode, Request, load_agent
from mage_sdk.engine.lora.adapter import read_adapter
from tests.support.commands import command
from tests.support.tiny import build_adapter, plain_logprobs, plain_model
from tests.support.training import allow_unused_keys, lend_logs, metrics, sets

GO = [Message(role="user", content="Go.")]


def config(tiny, agent=None, optimizer=None, **keys):
    agent = {"model": tiny, "dtype": "float32", "reflection": {"max_tokens": 3}} | (agent or {})
    optimizer = {"roles": ["reflect"], "learning_rate": 0.02} | (optimizer or {})
    small = {"game": "kuhn", "episodes": 2, "groups": 2, "group_size": 4, "updates": 2}
    return trainer.Config(**small | keys, agent=agent, optimizer=optimizer)


def files(folder):
    return [
        (folder / "adapter" / role / "adapter_model.safetensors").read_bytes() for role in ("", "reflect")
    ]


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    anyio.run(trainer.train, config(tiny), out := tmp_path_factory.mktemp("roles") / "out")
    return out


def test_each_call_is_played_by_the_lora_of_its_role_wherever_the_agent_is_opened(tiny, trained, tmp_path):
    async def play():
        async with load_agent(trained) as agent:
            return await MetaEpisode("kuhn", [agent, "nash"]).run()

    command(
        "arena", "run", "--game=kuhn", "--agent", trained, "--bot=nash", *sets("matches=1"), "--out", tmp_path
    )
    folders = {"play": trained / "adapter", "reflect": trained / "adapter/reflect"}
    plain = {kind: plain_model(tiny, folder) for kind, folder in folders.items()}
    matches = [anyio.run(play), *load_run(tmp_path).transcripts()]
    for match in matches:
        assert {call.kind for call in match.calls} == plain.keys()
        for call, prompt in zip(match.calls, match.prompt_ids(), strict=True):
            for kind, model in plain.items():
                expected = pytest.approx(plain_logprobs(model, prompt, call), abs=1e-4)
                assert (call.logprobs == expected) == (kind == call.kind)
    assert len({call.policy for match in matches for call in match.calls}) == 1
    assert max(line["logprob_gap"] for line in metrics(trained)) < 1e-4


@pytest.mark.parametrize("backend", ["tree", "padded", "rows"])
def test_roles_that_share_a_prompt_do_not_share_its_cache(tiny, trained, backend):
    async def ask():
        async with LocalModel(tiny, dtype="float32", backend=backend).with_adapter(
            trained / "adapter"
        ) as model:
            request = Request(GO, max_tokens=3, seed=0)
            return [await model.complete(replace(request, role=role)) for role in ("other", "reflect")]

    for reply, role in zip(anyio.run(ask), ("", "reflect"), strict=True):
        plain = plain_model(tiny, trained / "adapter" / role)
        assert reply.logprobs == pytest.approx(plain_logprobs(plain, reply.prompt_ids, reply), abs=1e-4)


def test_an_id_covers_the_listed_roles_and_no_other_subfolder(tiny, trained, tmp_path):
    folder = shutil.copytree(trained / "adapter", tmp_path / "adapter")
    build_adapter(tiny, folder / "reflect", 1)
    assert read_adapter(folder).digest != read_adapter(trained / "adapter").digest
    (folder / "adapter_roles.json").unlink()
    beside = read_adapter(folder).digest
    shutil.rmtree(folder / "reflect")
    assert read_adapter(folder).digest == beside
    for listed, cause in ((["reflect"], "reflect holds no adapter"), (["../adapter"], "is damaged")):
        (folder / "adapter_roles.json").write_text(json.dumps({"format": 1, "roles": listed}))
        with pytest.raises(MageError, match=cause):
            read_adapter(folder)


def test_it_resumes_exactly_and_only_with_the_same_roles(tiny, trained, tmp_path):
    lend_logs(trained, tmp_path)
    anyio.run(trainer.train, config(tiny, updates=1), tmp_path)
    for roles in ([], ["plan"], ["plan", "reflect"]):
        with pytest.raises(MageError, match=r"optimizer\.roles.* was"):
            anyio.run(trainer.train, config(tiny, optimizer={"roles": roles}), tmp_path)
    anyio.run(trainer.train, config(tiny), tmp_path)
    assert files(tmp_path) == files(trained)


class InTurns:
    """It trains the role, then the rest, and then the role in the other way."""

    async def update(self, session, arena):
        sample = session.encode(GO, "bet", role="play" if session.done == 1 else "reflect")
        if session.done < 2:
            return await session.step(trainer.Batch([[sample]]), trainer.cross_entropy())
        return await session.descend([sample], lambda outputs: -outputs[0].logprobs.sum())


@pytest.mark.parametrize("whiten", [False, True])
@allow_unused_keys
def test_a_role_starts_as_the_common_lora_and_a_step_leaves_alone_one_without_samples(tiny, tmp_path, whiten):
    start, out = build_adapter(tiny, tmp_path / "start", 1), tmp_path / "out"
    keys = {"method": InTurns(), "updates": 3, "checkpoint_every": 1}
    anyio.run(
        trainer.train, config(tiny, {"adapter": start}, {"whiten": whiten, "weight_decay": 0.1}, **keys), out
    )
    first, second, third = (files(out / f"checkpoints/00000{n}") for n in (1, 2, 3))
    assert first[0] != second[0] == third[0] and first[1] == second[1] != third[1]
    before, after = read_adapter(tmp_path / "start"), read_adapter(out / "checkpoints/000001/adapter")
    for name, lora in before.loras.items():
        assert torch.equal(after.loras[name].up, lora.up)
        assert 0 < (after.roles["reflect"].loras[name].up - lora.up).abs().max() < 0.03


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"optimizer": {"tune": "full"}}, "needs tune = 'lora'"),
        ({"optimizer": {"roles": ["../up"]}}, "a role names a folder"),
        ({"population": {}}, r"\[population\] takes one LoRA"),
        ({"serving": {"base_url": "http://127.0.0.1:1", "server": "vllm"}}, r"\[serving\] takes one LoRA"),
    ],
)
def test_a_config_that_cannot_have_roles_is_refused(tiny, keys, cause):
    with pytest.raises(MageError, match=cause):
        config(tiny, **keys).resolved()


def test_a_roles_lora_is_never_dropped_unsaid(tiny, trained, tmp_path):
    with pytest.raises(MageError, match="LoRA for the role 'reflect', and one model"):
        trainer.export(trained, tmp_path / "export")
    without = config(tiny, {"adapter": str(trained / "adapter")}, {"roles": []})
    with pytest.raises(MageError, match=r"name it in optimizer\.roles"):
        anyio.run(trainer.train, without, tmp_path / "more")
