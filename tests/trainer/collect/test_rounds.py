"""Opponents, the cap on turns, validation, and what a run keeps."""

from unittest.mock import patch

import anyio
import pandas
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from arena import load_run
from arena.runs.storage import write_atomically
from mage_sdk import MageError, load_agent
from mage_sdk.engine.loading import load_backend
from mage_sdk.engine.lora.adapter import read_adapter
from tests.support.commands import TOYS, command, refusal
from tests.support.server import StandIn
from tests.support.tiny import build_model
from tests.support.training import metrics, numbered, small_run
from trainer import load_metrics
from trainer.collect.opponents import priorities
from trainer.optim import learner  # noqa: F401 (imported before its readers are patched)
from trainer.store.metrics import select_best_updates


def log(folder, update, kind="updates"):
    return load_run(folder / kind / f"{update:06}")


def policy_of(source):
    async def open_it():
        async with load_agent(source, dtype="float32") as agent:
            return agent.model.policy

    return anyio.run(open_it)


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.slow
def test_snapshots_play_with_the_weights_that_the_learner_had(tiny, tmp_path, tune):
    keys = ["snapshots={every=2, keep=2, weight=3}", "updates=8", "groups=4", f"optimizer.tune={tune}"]
    command("trainer", *small_run(tiny, tmp_path, *keys))
    assert set(log(tmp_path, 2).config.opponents) == {"conservative", "aggressive", "intermediate"}
    last = log(tmp_path, 8)
    assert {n: o.weight for n, o in last.config.opponents.items() if not o.bot} == {
        "learner@4": 1.5,
        "learner@6": 1.5,
    }
    played = {(t.players[call.seat], call.policy) for t in last.transcripts() for call in t.calls}
    assert played == {
        (name, log(tmp_path, update).manifest.policies["learner"])
        for name, update in (("learner@4", 5), ("learner@6", 7), ("learner", 8))
    }
    assert numbered(tmp_path / "checkpoints") == [6, 7, 8]


def test_priorities_worked_out_by_hand():
    found = priorities({"easy": 10.0, "middling": 8.0, "hard": 4.0, "new": None})
    assert found == {"easy": 0.25, "middling": 0.5, "hard": 1.0, "new": 1.0}


@pytest.mark.slow
def test_priority_goes_to_the_opponent_that_wins_and_survives_a_resume(tiny, tmp_path):
    (bots := tmp_path / "bots.py").write_text(
        "def folder(observation, rng):\n    return 'pass'\n"
        "def shark(observation, rng):\n    return 'pass' if observation.view.card == 'J' else 'bet'\n"
    )
    keys = [f"opponents.{name}.bot={bots}:{name}" for name in ("folder", "shark")]
    for updates in (1, 2):
        command(
            "trainer",
            *small_run(tiny, tmp_path / "out", *keys, "draw=priority", "groups=40", f"updates={updates}"),
        )
    shares = [
        pandas.DataFrame(log(tmp_path / "out", n).rows())
        .query("player == 'learner'")
        .opponent.eq("shark")
        .mean()
        for n in (1, 2)
    ]
    assert shares == pytest.approx([0.5, 0.8], abs=0.05)


def test_a_mixed_group_has_one_deal_and_several_opponents(tiny, tmp_path):
    command("trainer", *small_run(tiny, tmp_path, "updates=1", "credit.group_by=mixed"))
    rows = pandas.DataFrame(log(tmp_path, 1).rows()).query("player == 'learner'")
    assert rows.groupby("deal").opponent.nunique().min() > 1


def test_the_cap_on_turns_rises_in_stages(tiny, tmp_path):
    keys = ["game=tictactoe", "opponents.x.bot=random", "rising_turns={caps=[2, 4], every=2}", "updates=5"]
    command("trainer", *small_run(tiny, tmp_path, *keys))
    lengths = [
        {len(e.steps) for t in log(tmp_path, n).transcripts() for e in t.episodes} for n in range(1, 6)
    ]
    assert lengths == [{2}, {2}, {4}, {4}, {4}]


def test_validation_is_held_out_and_the_best_checkpoint_is_kept(tiny, tmp_path):
    keys = ["validation={every=2, matches=10, opponents.n.bot='nash'}", "optimizer.learning_rate=0.05"]
    out, _ = command("trainer", *small_run(tiny, tmp_path, *keys, "updates=7"))
    assert out.count("  validation ") == 4
    thirds = {}
    for update in (2, 4, 6, 7):
        rows = pandas.DataFrame(log(tmp_path, update, "validation").rows()).query("player == 'learner'")
        assert set(rows.opponent) == {"n"}
        assert set(rows.deal).isdisjoint(t.deal for n in range(1, 8) for t in log(tmp_path, n).transcripts())
        thirds[update] = rows.query("episode == 2").reward.mean()
    frame = pandas.DataFrame(load_metrics(tmp_path)).set_index("update")
    assert frame["validation/reward_by_episode/3"].dropna().to_dict() == pytest.approx(thirds)
    best = max(thirds, key=thirds.get)
    assert numbered(tmp_path / "checkpoints") == sorted({best, 6, 7})
    assert policy_of(f"{tmp_path}@best") == log(tmp_path, best, "validation").manifest.policies["learner"]


def test_validation_is_split_by_opponent_and_seat_beside_the_control(tiny, tmp_path):
    command("trainer", *small_run(tiny, tmp_path, "updates=1", "validation.matches=6"))
    run, (line,) = log(tmp_path, 1, "validation"), metrics(tmp_path, "validation.jsonl")
    control = "learner (no memory)"
    assert run.config.players[control].memory == "none"
    assert run.manifest.policies[control] == run.manifest.policies["learner"]
    lasts = pandas.DataFrame(run.rows()).query("episode == 2").assign(seat=lambda r: (r.seat + 1).astype(str))
    for figures, player in ((line, "learner"), (line["control"], control)):
        for key in ("opponent", "seat"):
            means = lasts[lasts.player == player].groupby(key).reward.mean().to_dict()
            assert {name: own["last"] for name, own in figures[f"by_{key}"].items()} == pytest.approx(means)
    assert line["over_control"]["last"] == pytest.approx(line["last"] - line["control"]["last"])

    keys = ["updates=2", "validation={matches=6, control=false}"]
    command("trainer", *small_run(tiny, tmp_path, *keys))
    assert list(log(tmp_path, 2, "validation").config.players) == ["learner"]


def test_validation_inherits_stop_on_success_and_logs_pass_at_k(tiny, tmp_path):
    keys = ["updates=1", "stop_on_success=true", "validation.matches=6"]
    stdout, _ = command("trainer", *small_run(tiny, tmp_path, *keys))
    (line,) = metrics(tmp_path, "validation.jsonl")
    rows = pandas.DataFrame(log(tmp_path, 1, "validation").rows()).query("player == 'learner'")
    wins = rows[rows.reward > 0]
    assert (wins.episode == rows.groupby("match").episode.transform("max")[wins.index]).all()
    assert line["pass_at"] == pytest.approx([(wins.episode <= k).sum() / 12 for k in range(3)])
    assert f"Pass@3 {line['pass_at'][2]:.1%}" in stdout


def test_the_best_checkpoint_has_the_highest_final_reward_under_the_current_protocol():
    validations = [
        {"update": 1, "reward_by_episode": [0.0, 0.9], "last": 0.9},
        {"update": 2, "reward_by_episode": [0.8, -1.0], "last": 0.8, "pass_at": [0.9, 0.9]},
        {"update": 3, "reward_by_episode": [-1.0, 0.2], "last": 0.2, "pass_at": [0.0, 0.6]},
    ]
    assert select_best_updates(validations) == [1, 2]


def test_a_validation_that_was_cut_off_is_finished_on_resume(tiny, tmp_path, monkeypatch):
    run = small_run(tiny, tmp_path, "validation={every=2, matches=2}", "updates=2")
    with monkeypatch.context() as patch:
        patch.setattr("trainer.collect.validation.rate", lambda _: (tmp_path / "no/such/disk").touch())
        refusal("trainer", *run)
    with pytest.raises(MageError, match="no best checkpoint"):
        policy_of(f"{tmp_path}@best")
    command("trainer", *run)
    assert [line["update"] for line in metrics(tmp_path, "validation.jsonl")] == [2]


def test_disk_use_is_bounded_and_a_new_interval_spares_old_checkpoints(tiny, tmp_path):
    keys = ["keep_logs=3", "keep_checkpoints=2"]
    command("trainer", *small_run(tiny, tmp_path, *keys, "checkpoint_every=2", "updates=7"))
    assert (numbered(tmp_path / "checkpoints"), numbered(tmp_path / "updates")) == ([4, 6, 7], [5, 6, 7])
    command("trainer", *small_run(tiny, tmp_path, *keys, "checkpoint_every=100", "updates=8"))
    assert numbered(tmp_path / "checkpoints") == [4, 6, 7, 8]
    command(
        "trainer",
        *small_run(tiny, tmp_path, "keep_logs=0", "keep_checkpoints=0", "checkpoint_every=1", "updates=10"),
    )
    assert numbered(tmp_path / "checkpoints") == [4, 6, 9, 10]
    assert numbered(tmp_path / "updates") == [6, 7, 8, 9, 10]


def test_tensorboard_gets_every_update_once_even_if_switched_on_late(tiny, tmp_path):
    for keys in (["updates=1"], ["updates=2", "tensorboard=true"], ["updates=3", "tensorboard=true"]):
        command("trainer", *small_run(tiny, tmp_path, *keys))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward_by_episode/1")
    assert [event.step for event in events] == [1, 2, 3]
    assert [e.value for e in events] == pytest.approx([m["reward_by_episode"][0] for m in metrics(tmp_path)])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["validation.opponents.x.bot=nahs"], "validation: opponents.x: unknown bot 'nahs'"),
        (["rising_turns={caps=[2], every=1}", "max_turns=3"], "either max_turns or rising_turns"),
        (["snapshots.every=1", f"game={TOYS}:Guess"], "has one seat"),
        (["population.size=2", "optimizer.tune=full"], "need tune = 'lora'"),
        (["population={size=2, replace=2}"], "at least one learner must survive"),
        (["opponents.learner-1.bot=nash"], "kept for the learner's copies"),
    ],
)
def test_parts_that_do_not_fit_are_refused(tiny, tmp_path, keys, cause):
    assert cause in refusal("trainer", *small_run(tiny, tmp_path, *keys))


def test_nothing_is_read_or_written_again_at_each_update(tiny, tmp_path):
    judge = build_model(tmp_path / "judge", seed=1)
    keys = ["updates=4", "snapshots={every=1, keep=2}", "validation={every=2, matches=1}"]
    keys += [f"validation.opponents.aggressive.model={judge}", "validation.opponents.aggressive.memory=none"]
    with (
        patch("mage_sdk.engine.lora.adapter.read_adapter", wraps=read_adapter) as reads,
        patch("mage_sdk.engine.loading.load_backend", wraps=load_backend) as loads,
        patch("trainer.store.folder.write_atomically", wraps=write_atomically) as writes,
    ):
        command("trainer", *small_run(tiny, tmp_path / "out", *keys))
    assert [int(call.args[0].parent.name) for call in reads.call_args_list] == [1, 2, 3, 4]
    assert sorted(call.args[0] for call in loads.call_args_list) == sorted([tiny, judge])
    bests = [call.args[1] for call in writes.call_args_list if call.args[0].name == "best"]
    assert bests in (["2\n"], ["2\n", "4\n"])
    # In training, that name is still the bot's.
    assert "aggressive" not in log(tmp_path / "out", 4).manifest.policies
    assert "aggressive" in log(tmp_path / "out", 4, "validation").manifest.policies


def test_a_served_opponent_may_move_between_updates(tiny, tmp_path, server):
    def run(address, updates):
        keys = ["opponents.s.model=m", f"opponents.s.base_url={address.url}", f"updates={updates}"]
        command("trainer", *small_run(tiny, tmp_path, *keys))

    run(server, 1)
    with StandIn() as moved:
        run(moved, 2)
    assert moved.requests and len(metrics(tmp_path)) == 2
