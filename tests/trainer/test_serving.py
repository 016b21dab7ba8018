"""Play on a stand-in for vLLM or SGLang, while the learner trains here."""

import json
from math import exp, log
from pathlib import Path
from statistics import fmean

import anyio
import pytest
import torch

import arena
import trainer
from tests.support.commands import command, contents, refusal
from tests.support.tiny import build_adapter, build_model, plain_logprobs, plain_model
from tests.support.token_server import TokenStandIn
from tests.support.training import metrics, sets, small_run
from tests.trainer.methods.test_reflections import GAME, fading_kl, warm_start


def served_run(model, server, out, *keys):
    serving = [f"serving.base_url={server.url}", f"serving.server={server.kind}"]
    small = ["agent.max_tokens=4", "agent.retries=0", "episodes=2", "optimizer.learning_rate=1e-2"]
    return small_run(model, out, *serving, *small, *keys)


def calls_in(log):
    for transcript in arena.load_run(log).transcripts():
        yield from zip(transcript.calls, transcript.prompt_ids(), strict=True)


@pytest.mark.slow
def test_reward_alone_teaches_the_memory_game_through_a_server_with_other_arithmetic(tmp_path):
    warm = anyio.run(warm_start, tmp_path)
    with TokenStandIn("vllm", tmp_path / "warm/model", dtype="bfloat16") as server:
        config = trainer.Config(
            **GAME,
            agent=warm | {"dtype": "float32"},
            updates=45,
            groups=32,
            group_size=4,
            loss={"entropy": 0.01, "kl": fading_kl(45)},
            credit={"reward_scale": 10.0},
            optimizer={"learning_rate": 3e-3, "minibatches": 4, "rank": 16, "alpha": 32},
            serving={"base_url": server.url, "server": "vllm"},
        )
        anyio.run(trainer.train, config, tmp_path / "trained")
    rows = metrics(tmp_path / "trained")
    assert len(server.drawn) > sum(row["calls"] for row in rows)

    players = {"warm": warm, "trained": {"agent": str(tmp_path / "trained")}}
    players["forgetful"] = players["trained"] | {"memory": "none"}
    rating = arena.Config(**GAME, matches=400, seed=1, players=players)
    run = anyio.run(arena.run_tournament, rating, tmp_path / "rated")
    won = {player.name: player.reward_by_episode[1] for player in arena.rate(run).players}
    gap = fmean(row["logprob_gap_mean"] for row in rows)
    print(won, gap)  # for docs/scaling.md
    assert won["trained"] > 0.8 and 1e-4 < gap < 0.1
    assert won["warm"] == pytest.approx(0.5, abs=0.08)
    assert won["forgetful"] == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(("kind", "temperature"), [("vllm", 1.0), ("vllm", 0.5), ("sglang", 0.5)])
@pytest.mark.slow
def test_each_update_plays_its_own_adapter_and_the_log_has_the_servers_ids(tiny, tmp_path, kind, temperature):
    with TokenStandIn(kind, tiny, processed=temperature != 1) as server:
        keys = ["updates=3", "checkpoint_every=1", f"agent.temperature={temperature}", "agent.memory=both"]
        keys += ["agent.reflection.max_tokens=4", "validation={every=3, matches=1}"]
        said, _ = command("trainer", *served_run(tiny, server, tmp_path, *keys))
    actions, names, paths = zip(*server.events, strict=True)
    assert actions == ("load", "unload") * 3 and names[::2] == names[1::2] and len(set(names)) == 3
    assert paths[::2] == tuple(str(tmp_path / f"checkpoints/{n:06}/adapter") for n in (1, 2, 3))

    for update, adapter in enumerate([None, *paths[:4:2]], start=1):
        model = plain_model(tiny, adapter)
        for call, prompt in calls_in(tmp_path / f"updates/{update:06}"):
            assert (prompt, call.token_ids, call.logprobs) in server.drawn and call.distribution == "server"
            assert call.logprobs == pytest.approx(plain_logprobs(model, prompt, call, temperature), abs=1e-3)
    for row in metrics(tmp_path):
        assert row["logprob_gap"] < 1e-3 and row["importance_weight"] == pytest.approx(1, abs=1e-3)
    assert "importance weight 1.000, capped for 0.0%" in said
    assert json.loads((tmp_path / "agent.json").read_text())["settings"]["decide"] == "generate"
    assert "Importance weight" in Path(command("trainer", "report", tmp_path)[0].strip()).read_text("utf-8")


@pytest.mark.parametrize(("ratio", "weight"), [(0.5, 0.5), (1.5, 1.5), (5.0, 2.0)])
def test_a_token_counts_by_the_learners_probability_over_the_servers_up_to_the_cap(
    tiny, tmp_path, ratio, weight
):
    """A gap that PPO's own clip would cut off scales the whole gradient of the same matches."""
    keys = [f"players.me.model={tiny}", "defaults.dtype=float32", "matches=2", "repeats=4", "episodes=1"]
    keys += ["defaults.decide=generate", "defaults.max_tokens=4", "defaults.retries=0"]
    command("arena", "run", "--game=kuhn", "--bot=nash", *sets(*keys), "--out", tmp_path / "logs")
    file = tmp_path / "logs/matches.jsonl"
    matches = [json.loads(line) for line in file.read_text().splitlines()]
    calls = [call for match in matches for call in match["calls"]]

    def update(out):
        file.write_text("".join(json.dumps(match) + "\n" for match in matches))
        keys = sets("loss.entropy=0", "optimizer.max_grad_norm=1e9")
        command("trainer", "update", file.parent, "--player=me", *keys, "--out", out)
        moments = torch.load(out / "checkpoints/000001/optimizer.pt")["state"].values()
        return torch.cat([moment["exp_avg"].flatten() for moment in moments])

    for call in calls[::3]:  # a random model is always invalid, which would leave no advantage
        call["fault"] = None
    local = update(tmp_path / "local")
    for call in calls:
        call |= {"distribution": "server", "logprobs": [logprob - log(ratio) for logprob in call["logprobs"]]}
    assert (update(tmp_path / "served") - weight * local).norm() < 1e-3 * local.norm()
    (row,) = metrics(tmp_path / "served")
    assert (row["importance_weight"], exp(row["logprob_gap_mean"])) == pytest.approx(
        (weight, max(ratio, 1 / ratio)), rel=1e-3
    )
    assert row["importance_capped_share"] == (ratio > 2) and row["clipped_share"] == 0

    calls[0]["decide"] = "choose"
    file.write_text("".join(json.dumps(match) + "\n" for match in matches))
    assert "grammar" in refusal("trainer", "update", file.parent, "--player=me", "--out", tmp_path / "held")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.slow
def test_a_run_goes_on_when_the_server_loses_its_adapter_or_has_kept_one(tiny, tmp_path, kind):
    with TokenStandIn(kind, tiny) as server:

        def restart_once():
            if len(server.events) == 1:
                server.events.append(("restart", None, None))
                server.adapters.clear()

        server.before_draw = restart_once
        command("trainer", *served_run(tiny, server, tmp_path, "updates=2", "concurrency=1"))
        assert [event[0] for event in server.events] == ["load", "restart", "load", "unload"]

        # As a run that was killed would leave the server.
        adapter = build_adapter(tiny, tmp_path / "start", 1)
        again = served_run(tiny, server, tmp_path / "again", "updates=1", f"agent.adapter={adapter}")
        command("trainer", *again)
        _, name, path = server.events[-2]
        server.load({"lora_name": name, "lora_path": path})
        command("trainer", *again[:-1], tmp_path / "once more")
        assert server.events[-1][:2] == ("unload", name) and not server.adapters
    assert max(row["logprob_gap"] for row in metrics(tmp_path)) < 1e-3


def test_a_run_may_move_from_a_server_to_local_play(tiny, tmp_path):
    with TokenStandIn("vllm", tiny) as server:
        run = served_run(tiny, server, tmp_path, "agent.decide=generate")
        command("trainer", *run, "--set=updates=1")
    command("trainer", *[word for word in run if "=serving." not in str(word)], "--set=updates=2")
    assert ["importance_weight" in row for row in metrics(tmp_path)] == [True, False]


@pytest.mark.parametrize(
    ("kind", "key", "cause"),
    [
        ("vllm", "agent.decide=choose", "grammar holds to choices cannot be trained on"),
        ("vllm", "optimizer.tune=full", "needs tune = 'lora'"),
        ("vllm", "serving.server=ollama", "serving.server"),
        ("vllm", "serving.extra_body.min_p=0.1", "serving.extra_body: it could change the sampling"),
        ("vllm", "serving.model=other", "`other` does not exist"),
        ("vllm", "agent.temperature=0.9", "--logprobs-mode processed_logprobs"),
        ("sglang", "agent.top_p=0.9", "from before top_k and top_p"),
    ],
)
def test_what_would_train_on_wrong_probabilities_is_refused_before_any_match(
    tiny, tmp_path, kind, key, cause
):
    with TokenStandIn(kind, tiny) as server:
        assert cause in refusal("trainer", *served_run(tiny, server, tmp_path, key))
    assert contents(tmp_path) == {}


def test_a_server_with_other_weights_is_refused(tiny, tmp_path):
    with TokenStandIn("sglang", build_model(tmp_path / "other", seed=1)) as server:
        assert "serves other weights" in refusal("trainer", *served_run(tiny, server, tmp_path / "out"))


@pytest.mark.parametrize(("options", "cause"), [({"updating": False}, "404"), ({"max_rank": 4}, "rank 8")])
def test_a_server_that_takes_no_adapter_is_told_how_to_start(tiny, tmp_path, options, cause, waits):
    with TokenStandIn("vllm", tiny, **options) as server:
        _, complaints = command("trainer", *served_run(tiny, server, tmp_path, "updates=2"), status=2)
    said = complaints.splitlines()[-1]  # its first batch has no signal, and gets a warning
    assert cause in said and "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in said and len(metrics(tmp_path)) == 1
