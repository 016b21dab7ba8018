"""An explicit key takes effect or is reported, under built-in and user-defined methods."""

import re
import warnings
from dataclasses import dataclass

import anyio
import pytest

from tests.support.commands import command
from tests.support.training import arena_logs, sets
from trainer import Config, ppo, train, with_advantages
from trainer.credit import Credit

SAC = "sac-glam(batch_size=4, critic_width=8)"


def find_reported_keys(text):
    return set(re.findall(r"(\S+) has no effect", text))


def train_and_get_reported_keys(model, output_directory, agent=None, **keys):
    agent = {"model": model, "dtype": "float32", "memory": "history", "max_tokens": 2} | (agent or {})
    small = {"game": "kuhn", "episodes": 2, "updates": 1, "groups": 1, "group_size": 2}
    with warnings.catch_warnings(record=True, action="always") as caught:
        anyio.run(train, Config(agent=agent, **small | keys), output_directory)
    return find_reported_keys("\n".join(str(warning.message) for warning in caught))


@dataclass
class Descend:
    """Applies `optimizer.epochs` itself, and overrides `groups`."""

    async def update(self, session, arena):
        samples = with_advantages(await arena.play(session.policy, matches=1)).samples
        for _ in range(session.config.optimizer.epochs):
            metrics = await session.descend(samples, lambda outputs: outputs[0].logprobs.sum())
        return metrics


@dataclass
class OwnCreditAndLoss:
    async def update(self, session, arena):
        return await session.step(with_advantages(await arena.play(session.policy), Credit()), ppo())


@dataclass
class LateStep:
    """Takes its first optimiser step in the second update."""

    async def update(self, session, arena):
        rollouts = await arena.play(session.policy)
        batch = with_advantages(rollouts, rollouts.credit)
        return await session.step(batch, session.config.loss.total()) if session.done else {}


def compute_zero_loss(tokens):
    return 0 * tokens.logprob


CASES = {
    "sac-glam": (
        {
            "method": SAC,
            "optimizer": {"epochs": 2, "minibatches": 1, "beta1": 0.5},
            "loss": {"kl": 0.1, "entropy": 0},
            "credit": {"step_gamma": 0.5},
        },
        "optimizer.epochs optimizer.minibatches loss.kl credit.step_gamma",
    ),
    "full tuning": (
        {"optimizer": {"tune": "full", "rank": 8, "alpha": 4.0, "fsdp": True}, "ray_workers": 2},
        "optimizer.rank optimizer.alpha optimizer.fsdp ray_workers",
    ),
    "no server, no reflections, replaced term": (
        {
            "loss": {
                "importance_cap": 3.0,
                "reflections": False,
                "entropy": 0.1,
                "clip": 0.1,
                "terms": {"entropy": compute_zero_loss},
            }
        },
        "loss.importance_cap loss.reflections loss.entropy",
    ),
    "grpo": (
        {"method": "grpo", "episodes": 1, "credit": {"step_gamma": 0.5, "invalid_penalty": 1.0}},
        "credit.step_gamma",
    ),
    "one episode": ({"episodes": 1, "credit": {"episode_gamma": 0.5}}, "credit.episode_gamma"),
    "credit subclass": (
        {"credit": {"rule": Credit(step_gamma=0.1), "step_gamma": 0.5, "reward_scale": 2.0}},
        "credit.step_gamma",
    ),
    "rema": ({"method": "rema", "loss": {"entropy": 0.05, "clip": 0.1}}, "loss.entropy"),
    "stepagent": ({"method": "stepagent", "loss": {"clip": 0.1}}, "loss.clip"),
    "stepagent, inverse": (
        {
            "method": "stepagent(reflection='inverse', warm_start=1, draws=2)",
            "updates": 2,
            "loss": {"clip": 0.1},
            "credit": {"returns": "final"},
        },
        "credit.returns",
    ),
    "frozen model": (
        {
            "method": "graph-memory(write=False, strategies=['Play bet.'])",
            "optimizer": {"tune": "full", "learning_rate": 1e-3},
        },
        "optimizer.tune optimizer.learning_rate",
    ),
    "user's descend": (
        {"method": Descend(), "loss": {"entropy": 0.05}, "optimizer": {"epochs": 2, "minibatches": 2}},
        "groups loss.entropy optimizer.minibatches",
    ),
    "user's credit and loss": (
        {
            "method": OwnCreditAndLoss(),
            "credit": {"rule": Credit(), "anchor": "episode"},
            "loss": {"clip": 0.1, "terms": {"zero": compute_zero_loss}},
        },
        "credit.rule loss.clip loss.terms",
    ),
    "user's late step": (
        {"method": LateStep(), "updates": 2, "loss": {"clip": 0.1}, "credit": {"rule": Credit()}},
        "",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_exactly_the_unused_keys_are_reported(tiny, tmp_path, case):
    keys, expected = CASES[case]
    assert train_and_get_reported_keys(tiny, tmp_path, **keys) == set(expected.split())


def test_rank_applies_to_a_new_lora_and_its_resume_but_not_to_a_given_adapter(tiny, tmp_path):
    keys = {"optimizer": {"rank": 2}}
    for updates in (1, 2):
        assert not train_and_get_reported_keys(tiny, tmp_path / "first", updates=updates, **keys)
    agent = {"adapter": str(tmp_path / "first/adapter")}
    assert train_and_get_reported_keys(tiny, tmp_path / "second", agent, **keys) == {"optimizer.rank"}


def test_update_and_imitate_report_unused_keys(tiny, tmp_path):
    arguments = [arena_logs(tiny, tmp_path / "logs"), "--player=me", *sets("loss.clip=0.1", "method=lamer")]
    _, stderr = command("trainer", "update", *arguments, "--out", tmp_path / "updated")
    assert not find_reported_keys(stderr)
    arguments += [f"--model={tiny}", "--set=updates=1"]
    _, stderr = command("trainer", "imitate", *arguments, "--out", tmp_path / "imitated")
    assert find_reported_keys(stderr) == {"loss.clip", "method"}
