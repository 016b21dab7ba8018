"""Numbers that blow up stop a run with their cause, and cost it nothing that was good."""

import json
import shutil

import pytest
import torch

from tests.support.commands import ROOT, command, contents, refusal
from tests.support.training import FAULTY_GAMES, arena_logs, metrics, numbered, sets, small_run, weights

CARELESS = """
from mage_sdk import MageError
from trainer import with_advantages

class Careless:
    async def update(self, session, arena):
        batch = with_advantages(await arena.play(session.policy))
        try:
            await session.step(batch)
            await session.step(batch)
        except MageError:
            pass
        return {}
"""


def kept(out):
    """The files of all the weights in a training folder."""
    return {path: data for path, data in contents(out).items() if path.suffix in (".safetensors", ".pt")}


def changes(out):
    return json.loads((out / "training.json").read_text())["changes"]


@pytest.mark.parametrize("rate", [1e6, 1e12, 1e39])
@pytest.mark.parametrize("tune", ["lora", "full"])
def test_an_update_that_blows_up_is_not_saved_and_a_lower_rate_resumes(tiny, tmp_path, tune, rate):
    def run(*keys):
        return small_run(tiny, tmp_path, f"optimizer.tune={tune}", *keys)

    command("trainer", *run("updates=1"))
    before = kept(tmp_path)
    said = command("trainer", *run("updates=3", f"optimizer.learning_rate={rate}"), status=2)[1]
    assert "error: update 2 made" in said and f"lower optimizer.learning_rate from {rate:g}" in said
    assert kept(tmp_path) == before and len(metrics(tmp_path)) == 1
    played = (log := tmp_path / "updates/000002/matches.jsonl").read_text()

    command("trainer", *run("updates=3", "optimizer.learning_rate=1e-4"))
    assert [row["learning_rate"] for row in metrics(tmp_path)][1:] == [1e-4, 1e-4]
    assert log.read_text() == played
    recorded = [(change["update"], change["key"], change["new"]["start"]) for change in changes(tmp_path)]
    assert recorded == [(2, "optimizer.learning_rate", rate), (2, "optimizer.learning_rate", 1e-4)]


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_weights_that_leap_and_stay_finite_are_not_saved(tiny, tmp_path, tune):
    command("trainer", *small_run(tiny, tmp_path, f"optimizer.tune={tune}", "updates=2"))
    before, keys = kept(tmp_path), [f"optimizer.tune={tune}", "updates=6", "optimizer.learning_rate=1e3"]
    said = command("trainer", *small_run(tiny, tmp_path, *keys), status=2)[1]
    assert "times as large, and is not saved" in said and kept(tmp_path) == before


def test_the_checkpoint_from_before_a_change_is_kept(tiny, tmp_path):
    for updates, rate in ((2, 1e-4), (5, 1e-2), (6, 1e-2)):
        command(
            "trainer", *small_run(tiny, tmp_path, f"updates={updates}", f"optimizer.learning_rate={rate}")
        )
    assert numbered(tmp_path / "checkpoints") == [2, 5, 6]


@pytest.mark.parametrize("way", ["imitate", "update", "population", "example", "careless"])
@pytest.mark.slow
def test_no_method_saves_weights_that_blew_up(tiny, tmp_path, way):
    out, logs = tmp_path / "out", arena_logs(tiny, tmp_path / "logs")
    (tmp_path / "careless.py").write_text(CARELESS)
    own = {
        "population": "population={size=2, every=1, matches=1}",
        "example": f"method={ROOT}/examples/extend/best_of.py:BestOf",
        "careless": f"method={tmp_path}/careless.py:Careless",
    }

    def run(updates, *keys):
        if way == "update":
            played = logs if updates == 1 else arena_logs(out, tmp_path / "next", "agent")
            return ["update", played, "--player=me", *sets(*keys), "--out", out]
        if way == "imitate":
            keys = sets(f"updates={updates}", "agent.dtype=float32", *keys)
            return ["imitate", logs, "--player=me", f"--model={tiny}", *keys, "--out", out]
        return small_run(tiny, out, own[way], f"updates={updates}", *keys)

    command("trainer", *run(1))
    good = weights(out)
    said = command("trainer", *run(2, "optimizer.learning_rate=1e30"), status=2)[1]
    assert "not finite" in said and "lower optimizer.learning_rate" in said
    assert weights(out) == good and not list(out.rglob("checkpoints/000002"))
    command("trainer", *run(2, "optimizer.learning_rate=1e-4"))
    assert weights(out) != good and numbered(out / "checkpoints") == [1, 2]
    assert [change["update"] for change in changes(out)] == [2, 2]


@pytest.mark.parametrize(("tune", "status"), [("lora", 1), ("full", 2)])
def test_weights_that_fail_only_in_play_leave_the_checkpoint_before(
    tiny, tmp_path, monkeypatch, tune, status
):
    def run(*keys):
        return small_run(tiny, tmp_path / "out", f"optimizer.tune={tune}", *keys)

    monkeypatch.setattr("trainer.optim.learner.probe_of", lambda samples: [])  # it missed those prompts
    command("trainer", *run("updates=1"))
    command("trainer", *run("updates=2", "optimizer.learning_rate=1e30"))
    said = command("trainer", *run("updates=3"), status=status)[1]
    bad = tmp_path / "out/checkpoints/000002"
    assert "output is not a number" in said
    assert f"move {bad} away, and the same command goes on from checkpoint 1" in said
    shutil.move(bad, tmp_path)
    command("trainer", *run("updates=3"))
    assert [row["update"] for row in metrics(tmp_path / "out")] == [1, 2, 3]
    assert {change["update"] for change in changes(tmp_path / "out")} == {2}


def test_a_gradient_that_fails_before_any_step_is_not_blamed_on_the_present_rate(tiny, tmp_path):
    command("trainer", *small_run(tiny, tmp_path, "updates=2"))
    said = command("trainer", *small_run(tiny, tmp_path, "loss.entropy=1e30"), status=2)[1]
    assert "the gradient of update 3 is not finite; check the terms of the loss" in said
    assert "goes on from checkpoint 1" in said
    command("trainer", *small_run(tiny, tmp_path, "updates=3"))


def test_changed_settings_take_effect_and_are_recorded_once(tiny, tmp_path):
    command("trainer", *small_run(tiny, tmp_path, "updates=1", "loss.clip=0.3"))
    assert changes(tmp_path) == []
    keys = ["optimizer.beta1=0.0", "optimizer.max_grad_norm=1e9", "loss.kl=0.5", "optimizer.token_budget=999"]
    said = command("trainer", *small_run(tiny, tmp_path, "updates=2", *keys))[1]
    assert "warning: loss.clip has changed" in said
    assert "has changed" not in command("trainer", *small_run(tiny, tmp_path, "updates=3", *keys))[1]
    recorded = {change.pop("key"): change for change in changes(tmp_path)}
    assert recorded.keys() == {"optimizer.beta1", "optimizer.max_grad_norm", "loss.kl", "loss.clip"}
    assert recorded["loss.clip"] == {"update": 2, "old": 0.3, "new": 0.2}
    # With beta1 = 0, Adam's first moment is the last gradient alone.
    state = torch.load(tmp_path / "checkpoints/000003/optimizer.pt")["state"].values()
    norm, last = torch.cat([each["exp_avg"].flatten() for each in state]).norm(), metrics(tmp_path)[-1]
    assert float(norm) == pytest.approx(last["grad_norm"], rel=1e-4) and last["kl_weight"] == 0.5


def test_a_term_of_the_users_may_be_tuned_on_resume(tiny, tmp_path):
    for updates, floor in ((1, 0), (2, 9)):
        term = f"loss.terms.floor={ROOT}/examples/extend/entropy_floor.py:entropy_floor(floor={floor})"
        command("trainer", *small_run(tiny, tmp_path, term, f"updates={updates}"))
    assert [row["loss_terms"]["floor"] > 0 for row in metrics(tmp_path)] == [False, True]
    assert [(change["update"], change["key"]) for change in changes(tmp_path)] == [(2, "loss.terms")]


@pytest.mark.parametrize("key", ["rank=4", "alpha=8", "top_layers=1", "tune=full"])
def test_the_shape_of_the_weights_may_not_change(tiny, tmp_path, key):
    command("trainer", *small_run(tiny, tmp_path, "updates=1"))
    assert "holds another run" in refusal("trainer", *small_run(tiny, tmp_path, f"optimizer.{key}"))


@pytest.mark.parametrize(
    ("stake", "key", "cause"),
    [
        (1e200, "credit.normalize=mean", "reward_range must lie within ±1e+100"),
        (1e100, "credit.normalize=mean", "so scale down the game's rewards, or credit.reward_scale"),
        (1e30, "optimizer.whiten=true", "so scale down the game's rewards, or credit.reward_scale"),
        (1.0, "credit.reward_scale=1e200", "so scale down the game's rewards, or credit.reward_scale"),
    ],
)
def test_huge_rewards_are_named_as_the_cause(tiny, tmp_path, stake, key, cause):
    keys = [f"game={FAULTY_GAMES}:Coin(stake={stake})", "agent.temperature=9", "group_size=16", key]
    assert cause in refusal("trainer", *small_run(tiny, tmp_path, *keys))
    assert not list(tmp_path.glob("checkpoints/*"))
