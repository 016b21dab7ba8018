"""The prediction loss: which tokens it predicts, and its gradient against a plain pass."""

import anyio
import pytest
import torch
from transformers import AutoTokenizer

from mage_sdk import Agent, LocalModel, MetaEpisode
from mage_sdk.engine.loading import load_backend
from mage_sdk.engine.settings import LocalSettings
from tests.support.commands import command
from tests.support.tiny import plain_model
from tests.support.training import metrics, small_run
from trainer import cross_entropy, prediction
from trainer.advantages import build_batch
from trainer.config.recipe import OptimizerConfig, Recipe
from trainer.optim.gradient import ForwardBackward


def played(model, memory):
    async def play():
        async with LocalModel(model, dtype="float32") as local:
            players, names = [Agent(local, memory=memory), "random"], ["me", "bot"]
            plans = [
                MetaEpisode(
                    "rps(rounds=2)", players, episodes=2, deal=0, seed=seed, names=names, match=str(seed)
                )
                for seed in range(2)
            ]
            return [await plan.run() for plan in plans]

    matches = anyio.run(play)
    return matches, build_batch(matches, "me", Recipe(agent={"model": model})).samples


@pytest.mark.parametrize(("memory", "told"), [("history", [0, 1, 1, 1]), ("none", [0, 1, 0, 1])])
def test_the_news_is_what_a_prompt_adds_after_the_players_own_reply(tiny, memory, told):
    matches, samples = played(tiny, memory)
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    for sample, messages, has_news in zip(samples[:4], matches[0].prompts(), told, strict=True):
        news = tokenizer.decode([sample.row[place] for place in sample.news])
        assert (
            news
            == f"\n<|im_start|>user\n{messages[-1].content}<|im_end|>\n<|im_start|>assistant\n" * has_news
        )


@pytest.mark.parametrize(("budget", "logits_at_once"), [(1, 2**22), (2048, 2**22), (2048, 3000)])
def test_the_gradient_is_that_of_a_plain_language_model_on_the_news(
    tiny, monkeypatch, budget, logits_at_once
):
    monkeypatch.setattr("mage_sdk.engine.sampling.LOGITS_AT_ONCE", logits_at_once)
    samples = [sample.with_advantage(0.5) for sample in played(tiny, "history")[1]]
    backend, plain = load_backend(tiny, LocalSettings(dtype="float32", device="cpu")), plain_model(tiny)
    backend.model.requires_grad_()
    passes = ForwardBackward(backend, None, OptimizerConfig(token_budget=budget))
    measured = passes.backward(samples, cross_entropy() + prediction(3.0), None, 0)

    surprise = imitation = 0
    for sample in samples:
        logits = plain(input_ids=torch.tensor([sample.row])).logits[0]
        surprise -= sum(logits[place - 1].log_softmax(0)[sample.row[place]] for place in sample.news)
        for d in sample.decisions:
            imitation -= logits[d.position, list(d.allowed)].log_softmax(0)[d.allowed.index(d.token)]
    ((3 * surprise + imitation / 2) / sum(len(sample.decisions) for sample in samples)).backward()
    found, expected = (torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (backend.model, plain))
    assert (found - expected).norm() <= 1e-4 * expected.norm()
    assert measured["surprise"].sum().item() == pytest.approx(surprise.item(), rel=1e-5)


def test_the_key_lowers_the_surprise_and_is_not_stored_unless_set(tiny, tmp_path):
    keys = ["agent.memory=history", "optimizer.tune=full", "optimizer.learning_rate=1e-2"]
    command("trainer", *small_run(tiny, tmp_path / "with", *keys, "updates=6", "loss.prediction=1"))
    command("trainer", *small_run(tiny, tmp_path / "without", *keys, "updates=1"))
    first, *_, last = metrics(tmp_path / "with")
    assert last["surprise"] < 0.7 * first["surprise"] and first["logprob_gap"] < 1e-4
    assert "surprise" not in metrics(tmp_path / "without")[0]
    assert "prediction" not in (tmp_path / "without/training.json").read_text()
