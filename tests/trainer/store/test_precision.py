"""Runs and agents that move between processors with and without bfloat16."""

import json
import shutil

import anyio
import pytest
import torch

from arena import load_run
from arena.config.player import PlayerConfig
from arena.play.lineup import open_models
from mage_sdk import LocalModel, load_agent
from mage_sdk._internal import engine_of
from tests.support.commands import command, refusal
from tests.support.training import metrics, sets, small_run

AUTO = ["agent.dtype=auto", "agent.device=cpu", "episodes=1"]


@pytest.fixture
def move_to(monkeypatch):
    """Pretends that the processor's best precision is the given one."""

    def move(dtype):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": dtype == "bfloat16"})

    return move


def opened(opening):
    """The dtype of an agent's or a model's weights, and its policy."""

    async def look():
        async with opening as player:
            model = getattr(player, "model", player)
            return str(engine_of(model).backend.model.dtype).removeprefix("torch."), model.policy

    return anyio.run(look)


def tournament(player, out, *keys):
    keys = sets(f"players.me.{player}", "defaults.device=cpu", "episodes=1", "matches=1", *keys)
    return ["run", "--game=kuhn", "--bot=nash", *keys, "--out", out]


def policies(folder):
    return {call.policy for match in load_run(folder).transcripts() for call in match.calls}


def test_precision_is_part_of_a_policys_id(tiny):
    full, *halves = (opened(LocalModel(tiny, dtype=d))[1] for d in ("float32", "bfloat16", "float16"))
    assert halves == [f"{full}-bfloat16", f"{full}-float16"]


def test_a_fully_tuned_model_opens_in_float32_however_it_is_named(tiny, tmp_path, move_to):
    move_to("bfloat16")
    command("trainer", *small_run(tiny, run := tmp_path / "run", *AUTO, "updates=1", "optimizer.tune=full"))
    for dtype in ("float32", "bfloat16"):
        command("trainer", "export", run, "--dtype", dtype, "--out", tmp_path / dtype)
        assert opened(load_agent(tmp_path / dtype, device="cpu"))[0] == dtype
    assert opened(load_agent(run, device="cpu"))[0] == "float32"
    for folder in (run / "model", run / "checkpoints/000001/model", tmp_path / "float32"):
        assert opened(LocalModel(folder, device="cpu"))[0] == "float32"
    assert opened(load_agent(run, dtype="bfloat16"))[0] == opened(LocalModel(tiny, device="cpu"))[0]


@pytest.mark.parametrize(("first", "then"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_lora_opens_plays_and_resumes_as_it_was_trained(tiny, tmp_path, move_to, first, then):
    move_to(first)
    command("trainer", *small_run(tiny, run := tmp_path / "run", *AUTO, "updates=1"))
    move_to(then)
    dtype, policy = opened(load_agent(run, device="cpu"))
    command("arena", *tournament(f"agent={run}", tmp_path / "rated"))
    other = small_run(tiny, run, *AUTO, "updates=2", f"agent.dtype={then}")
    assert f"it trains in {first}" in refusal("trainer", *other)
    command("trainer", *small_run(tiny, run, *AUTO, "updates=2"))
    assert dtype == first and policies(tmp_path / "rated") == policies(run / "updates/000002") == {policy}


@pytest.mark.parametrize(("first", "then"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_tournament_keeps_its_precision_and_is_not_pooled_with_another(
    tiny, tmp_path, move_to, first, then
):
    player, run, other = f"model={tiny}", tmp_path / "run", tmp_path / "other"
    move_to(first)
    command("arena", *tournament(player, run))
    before = policies(run)
    move_to(then)
    changed = f'dtype was "{first}", and is now "{then}"'
    assert changed in refusal("arena", *tournament(player, run, "matches=2", f"players.me.dtype={then}"))
    command("arena", *tournament(player, run, "matches=2"))
    assert policies(run) == before and len(list(load_run(run).transcripts())) == 4
    command("arena", *tournament(player, other, "seed=1"))
    assert f'players.me.dtype is "{first}" in one' in refusal("arena", "rate", run, other)


def test_what_the_first_release_played_in_bfloat16_goes_on(tiny, tmp_path, move_to):
    """It stored no precision, in an id or beside one."""
    move_to("bfloat16")
    command("arena", *tournament(f"model={tiny}", rated := tmp_path / "rated"))
    command("trainer", *small_run(tiny, run := tmp_path / "run", *AUTO, "updates=2"))
    shutil.rmtree(run / "checkpoints/000002")
    for file in tmp_path.rglob("*.json*"):
        text = file.read_text().replace("-bfloat16", "")
        if file.name in ("run.json", "agent.json"):
            text = json.dumps({k: v for k, v in json.loads(text).items() if k not in ("dtypes", "dtype")})
        file.write_text(text)
    assert "it goes on in bfloat16" in command("arena", *tournament(f"model={tiny}", rated, "matches=2"))[1]
    command("trainer", *small_run(tiny, run, *AUTO, "updates=3"))
    command("trainer", "update", run / "updates/000001", "--player=learner", "--out", tmp_path / "updated")
    assert len(list(load_run(rated).transcripts())) == 4
    assert len(metrics(run)) == 3 and len(metrics(tmp_path / "updated")) == 1


@pytest.mark.anyio
async def test_players_share_a_model_if_auto_is_the_others_precision(tiny, move_to):
    move_to("bfloat16")
    players = {d: PlayerConfig(model=tiny, dtype=d, device="cpu") for d in ("auto", "bfloat16", "float32")}
    async with open_models(players) as models:
        assert models["auto"] is models["bfloat16"] is not models["float32"]
