import json
import pkgutil
import shutil
import signal
from math import exp
from statistics import fmean

import anyio
import pytest

from arena import load_run
from mage_sdk import MageError, MetaEpisode, load_agent
from tests.support.commands import TOYS, command, contents, refusal, start, wait_until
from tests.support.tiny import END, OTHER_END, SMOLLM, build_adapter, build_model, plain_logprobs, plain_model
from tests.support.training import metrics, sets, small_run, weights
from trainer import load_config


def play(out, player, *keys):
    keys = sets(player, "matches=3", "repeats=6", "defaults.memory=history", "defaults.dtype=float32", *keys)
    command("arena", "run", "--game", "kuhn", "--bot", "aggressive", *keys, "--out", out)
    return out


@pytest.mark.parametrize("size", ["tiny", "smollm"])
@pytest.mark.slow
def test_an_update_raises_the_better_rewarded_actions_and_peft_loads_it(size, tiny, tmp_path):
    model = tiny if size == "tiny" else SMOLLM
    logs = play(
        tmp_path / "logs", f"players.me.model={model}", "episodes=1", "repeats=16", "players.me.temperature=2"
    )
    command("trainer", "update", logs, "--player", "me", "--out", tmp_path / "out", *sets("loss.entropy=0"))
    assert metrics(tmp_path / "out")[0]["logprob_gap"] < 1e-3

    before, after = plain_model(model), plain_model(model, tmp_path / "out/adapter")
    groups, changes = {}, {}
    for transcript in load_run(logs).transcripts():
        seat = transcript.players.index("me")
        change = 0.0
        for call, prompt in zip(transcript.calls, transcript.prompt_ids(), strict=True):
            if (key := (*prompt, *call.token_ids)) not in changes:
                old, new = (sum(plain_logprobs(each, prompt, call, 2.0)) for each in (before, after))
                changes[key] = new - old
            change += changes[key]
        groups.setdefault((transcript.deal, seat), []).append((transcript.rewards[0][seat], change))
    # Weighted by how much likelier each match has become, a group's mean reward must have risen.
    rises = [
        fmean([reward for reward, _ in group], [exp(change) for _, change in group])
        - fmean(reward for reward, _ in group)
        for group in groups.values()
    ]
    assert fmean(rises) > 0.01


def test_free_text_reflections_and_every_end_token_are_trained_from_the_logged_ids(tmp_path):
    model = build_model(tmp_path / "m", generation={"eos_token_id": [END, OTHER_END, *range(100, 200)]})
    keys = (
        "decide=generate",
        "memory=both",
        "max_tokens=6",
        "reflection.max_tokens=6",
        "temperature=0.5",
        "top_p=0.9",
    )
    logs = play(
        tmp_path / "logs", f"players.me.model={model}", *[f"players.me.{key}" for key in keys], "matches=1"
    )
    command("trainer", "update", logs, "--player", "me", "--out", tmp_path / "out")
    calls = [call for transcript in load_run(logs).transcripts() for call in transcript.calls]
    (measured,) = metrics(tmp_path / "out")
    assert {call.kind for call in calls} == {"play", "reflect"} and {call.truncated for call in calls} == {
        True,
        False,
    }
    assert measured["decisions"] == sum(len(call.token_ids) for call in calls)
    assert measured["logprob_gap"] < 1e-3 and measured["clipped_share"] == 0


def test_updates_follow_one_another_and_refuse_logs_of_any_other_policy(tiny, tmp_path):
    out = tmp_path / "out"
    first = play(tmp_path / "first", f"players.me.model={tiny}")
    command("trainer", "update", first, "--player", "me", "--out", out)
    assert "nothing changed" in command("trainer", "update", first, "--player", "me", "--out", out)[1]
    second = play(tmp_path / "second", f"players.me.agent={out}")
    command("trainer", "update", second, "--player", "me", "--out", out)
    assert [row["update"] for row in metrics(out)] == [1, 2] and metrics(out)[1]["logprob_gap"] < 1e-3

    before = contents(out)
    assert "played by another policy" in refusal("trainer", "update", first, "--player", "me", "--out", out)
    fresh = ["--out", tmp_path / "fresh"]
    assert "played by another policy" in refusal("trainer", "update", second, "--player", "me", *fresh)
    assert "several policies" in refusal("trainer", "update", first, second, "--player", "me", *fresh)
    assert "is a bot" in refusal("trainer", "update", first, "--player", "aggressive", *fresh)
    assert "did you mean 'me'" in refusal("trainer", "update", first, "--player", "mee", *fresh)
    assert contents(out) == before and contents(tmp_path / "fresh") == {}


def test_training_can_start_from_an_adapter_of_peft(tiny, tmp_path):
    adapter = build_adapter(tiny, tmp_path / "a", 1, target_modules=["q_proj", "v_proj"], use_rslora=True)
    command("trainer", *small_run(tiny, tmp_path / "out", "updates=2", f"agent.adapter={adapter}"))
    transcript = next(load_run(tmp_path / "out/updates/000001").transcripts())
    expected = plain_logprobs(plain_model(tiny, adapter), next(transcript.prompt_ids()), transcript.calls[0])
    assert transcript.calls[0].logprobs == pytest.approx(expected, abs=1e-4)
    assert max(row["logprob_gap"] for row in metrics(tmp_path / "out")) < 1e-3


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.slow
def test_two_updates_and_a_resume_give_the_weights_of_four(tiny, tmp_path, tune):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    keys = [f"optimizer.tune={tune}", "optimizer.minibatches=2", "loss.kl=0.1", "checkpoint_every=3"]
    keys.append("optimizer.learning_rate={start=1e-3, end=1e-4, updates=4}")
    command("trainer", *small_run(tiny, whole, *keys, "updates=4"))
    shutil.copytree(whole / "updates", parts / "updates")
    shutil.copy(whole / "training.json", parts)
    command("trainer", *small_run(tiny, parts, *keys, "updates=2"))
    assert weights(parts) != weights(whole)
    command("trainer", *small_run(tiny, parts, *keys, "updates=4"))
    assert weights(parts) == weights(whole)
    assert [row["learning_rate"] for row in metrics(parts)] == pytest.approx([1e-3, 7.75e-4, 5.5e-4, 3.25e-4])
    assert max(row["logprob_gap"] for row in metrics(whole)) < 1e-3 and metrics(whole)[-1]["kl"] > 0
    assert sorted(path.name for path in (whole / "checkpoints").iterdir()) == ["000003", "000004"]

    async def policy_of(source):
        async with load_agent(source, dtype="float32") as agent:
            assert agent.memory == "history"
            return (await MetaEpisode("kuhn", [agent, "nash"]).run()).calls[0].policy

    assert (
        anyio.run(policy_of, f"{whole}@3") == load_run(whole / "updates/000004").manifest.policies["learner"]
    )
    assert anyio.run(policy_of, whole) == anyio.run(policy_of, f"{whole}@4")
    with pytest.raises(MageError, match="no checkpoint 2; it has: 3, 4"):
        anyio.run(policy_of, f"{whole}@2")


def test_a_tiny_model_learns_a_game_of_the_users(tiny, tmp_path):
    keys = ["updates=12", "episodes=1", "optimizer.learning_rate=3e-3", "loss.entropy=0", "group_size=16"]
    keys += [f"game={TOYS}:SilentOffer", "agent.temperature=3"]
    command("trainer", *small_run(tiny, tmp_path, *keys))
    answers = [
        [
            call.action
            for t in load_run(tmp_path / f"updates/{n:06}").transcripts()
            for call in t.calls
            if call.seat
        ]
        for n in (1, 12)
    ]
    assert answers[0].count("yes") < 14 and answers[1].count("yes") >= 15


@pytest.mark.parametrize("fails", ["torch.save", "shutil.copyfileobj", "trainer.store.metrics.mend_end"])
def test_a_crash_at_any_point_of_a_checkpoint_resumes(tiny, tmp_path, monkeypatch, fails):
    def crash(*_, **__):
        if any((tmp_path / "updates/000002").glob("*")):
            raise OSError("the disk is full")
        return works(*_, **__)

    works = pkgutil.resolve_name(fails)
    with monkeypatch.context() as patch:
        patch.setattr(fails, crash)
        assert "the disk is full" in refusal("trainer", *small_run(tiny, tmp_path, "updates=3"))
    command("trainer", *small_run(tiny, tmp_path, "updates=3"))
    assert [row["update"] for row in metrics(tmp_path)] == [1, 2, 3]
    assert weights(tmp_path) == weights(tmp_path / "checkpoints/000003")


@pytest.mark.slow
def test_a_second_process_is_refused_and_ctrl_c_leaves_a_run_that_resumes(tiny, tmp_path):
    with start("trainer", *small_run(tiny, tmp_path, "updates=9999")) as process:
        try:
            wait_until((tmp_path / "updates/000002").exists, process)
            assert "another process is writing" in refusal("trainer", *small_run(tiny, tmp_path))
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate()[0].endswith("Stopped. The same command resumes.\n")
    done = len(metrics(tmp_path))
    command("trainer", *small_run(tiny, tmp_path, f"updates={done + 1}"))
    assert [row["update"] for row in metrics(tmp_path)] == list(range(1, done + 2))


def test_a_folder_that_holds_another_run_is_left_alone(tiny, tmp_path):
    logs, out = play(tmp_path / "logs", f"players.me.model={tiny}"), tmp_path / "out"
    command("trainer", *small_run(tiny, out, "updates=1"))
    before = contents(tmp_path)
    assert "credit.episode_gamma was 0.6" in refusal(
        "trainer", *small_run(tiny, out, "credit.episode_gamma=1")
    )
    assert "holds another run" in refusal("trainer", *small_run(tiny, logs))
    assert "holds another run" in refusal("trainer", "update", logs, "--player", "me", "--out", out)
    assert "holds another run" in refusal(
        "arena", "run", "--game", "kuhn", "--bot", "nash", "--bot", "cfr", "--out", out
    )
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("optimizer.learning_rat=1", "optimizer: unknown key 'learning_rat'; did you mean 'learning_rate'"),
        ("optimizer.learning_rate=fast", "optimizer.learning_rate: should be a number"),
        ("group_size=1", "a group of one has no baseline"),
        ("agent.temperature=0", "greedy play explores nothing"),
        ("agent.model=./absent", "absent was not found"),
        ("opponents.x.bot=nahs", "opponents.x: unknown bot 'nahs'; did you mean 'nash'"),
        ("game=khun", "did you mean 'kuhn'"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(tiny, tmp_path, key, cause):
    assert cause in refusal("trainer", *small_run(tiny, tmp_path, key))
    assert contents(tmp_path) == {}


def test_a_method_is_a_preset_that_keys_override(tmp_path):
    (path := tmp_path / "c.toml").write_text('game = "kuhn"\nmethod = "grpo"\nagent.model = "m"')
    config = load_config(path, ["credit.normalize=mean_std"])
    assert (config.episodes, config.credit.step_weight, config.credit.normalize) == (1, 0, "mean_std")
    assert {name: o.weight for name, o in config.opponents.items()} == {
        "conservative": 0.3,
        "aggressive": 0.3,
        "intermediate": 0.4,
    }
    with pytest.raises(MageError, match="grpo trains on single episodes"):
        load_config(path, ["episodes=3"])


def test_damaged_files_and_doubled_logs_are_named(tiny, tmp_path):
    logs, out = play(tmp_path / "logs", f"players.me.model={tiny}"), tmp_path / "out"
    update = ["update", logs, "--player", "me", "--out", tmp_path / "updated"]
    assert "repeats the match" in refusal("trainer", *update, shutil.copytree(logs, tmp_path / "copy"))
    whole = (logs / "matches.jsonl").read_text()
    for old, new, cause in (
        ('"ids":[', '"ids":[999999,', "a token id outside"),
        ('"shared_messages":3', '"shared_messages":30', "does not follow an earlier call"),
    ):
        (logs / "matches.jsonl").write_text(whole.replace(old, new, 1))
        assert cause in refusal("trainer", *update)

    command("trainer", *small_run(tiny, out, "updates=1"))
    (out / "checkpoints/000001/optimizer.pt").write_bytes(b"cut short")
    assert "optimizer.pt is damaged" in refusal("trainer", *small_run(tiny, out, "updates=2"))
    (out / "training.json").write_text(
        (out / "training.json").read_text().replace('"groups": 2', '"groups": "x"')
    )
    assert "training.json is damaged: groups" in refusal("trainer", *small_run(tiny, out))


def test_a_config_that_could_not_train_may_be_mended_and_a_project_may_move(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "here/model")
    _, said = command("trainer", *small_run(model, tmp_path / "here/out", "agent.context=20"), status=1)
    assert "do not fit the context of 20" in said
    command("trainer", *small_run(model, tmp_path / "here/out", "updates=1"))
    there = (tmp_path / "here").rename(tmp_path / "there")
    command("trainer", *small_run(there / "model", there / "out", "updates=2"))
    assert json.loads((there / "out/agent.json").read_text())["base_model"] == str(there / "model")


def test_a_first_update_that_failed_after_playing_may_be_mended(tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("torch.save", lambda *_: (tmp_path / "no/such/disk").touch())
        refusal("trainer", *small_run(tiny, tmp_path, "updates=1"))
    command("trainer", *small_run(tiny, tmp_path, "updates=1", "group_size=2"))
    assert metrics(tmp_path)[0]["matches"] == 4
    assert len(list(load_run(next(tmp_path.glob("updates/set-aside-*"))).transcripts())) == 8


def test_a_served_opponent_named_by_a_path_may_not_change(tiny, tmp_path, server):
    served = ["updates=1", f"opponents.s.base_url={server.url}"]
    command("trainer", *small_run(tiny, tmp_path, *served, "opponents.s.model=/models/a"))
    assert "holds another run" in refusal(
        "trainer", *small_run(tiny, tmp_path, *served, "opponents.s.model=/models/b")
    )


def test_an_agent_named_by_a_flag_replaces_the_files_model_and_a_changed_base_is_noticed(tiny, tmp_path):
    base, lora, config = tmp_path / "base", tmp_path / "lora", tmp_path / "c.toml"
    command("trainer", *small_run(tiny, base, "optimizer.tune=full", "updates=1"))
    config.write_text('game = "kuhn"\nupdates = 1\ngroups = 2\nagent.model = "absent"')
    assert "warning" not in command("trainer", "run", config, "--agent", base, "--out", lora)[1]
    assert json.loads((lora / "agent.json").read_text())["base_model"] == str(base / "model")
    command("trainer", *small_run(tiny, base, "optimizer.tune=full", "updates=2"))
    rated = [
        "run",
        "--game=kuhn",
        "--agent",
        lora,
        "--bot=nash",
        "--set=matches=1",
        "--out",
        tmp_path / "rated",
    ]
    assert "was trained on revision" in refusal("arena", *rated)


def test_full_tuning_does_not_resume_against_another_reference(tmp_path):
    model, keys = build_model(tmp_path / "model"), ["optimizer.tune=full", "loss.kl=0.1"]
    command("trainer", *small_run(model, tmp_path / "out", *keys, "updates=1"))
    resume = small_run(model, tmp_path / "out", *keys, "updates=2")
    build_model(model, seed=1)
    assert "has changed since this run began" in refusal("trainer", *resume)
    build_model(model)
    command("trainer", *resume)
    assert [row["update"] for row in metrics(tmp_path / "out")] == [1, 2]
