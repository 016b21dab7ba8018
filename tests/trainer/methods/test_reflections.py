"""The paper's own path: free text, freely sampled notes, its credit, and nothing but reward."""

import runpy
from random import Random

import anyio
import pytest

import arena
import trainer
from mage_sdk import FunctionModel, Wording
from tests.support.commands import ROOT

pytestmark = pytest.mark.slow

prompts = Wording()
GAME = {"game": f"{ROOT}/tests/support/secret.py:Secret", "episodes": 2, "deals": "replay"}
AGENT = {
    "decide": "generate",
    "memory": "reflection",
    "max_tokens": 2,
    "reflection": {"max_tokens": 2},
    "retries": 0,
}


async def warm_start(folder):
    """As a pretrained model would, the teacher keeps the format and heeds a note. It notes at random."""
    texts = []

    def teach(request):
        door = Random(request.seed).choice("LR")
        texts.extend(message.content for message in request.messages)
        if texts[-1].endswith(prompts.REFLECT):
            texts.append(f"<remark>{door}</remark>")
        else:
            texts.append(f"<action>{texts[-2][-1] if 'notes' in texts[-2] else door}</action>")
        return texts[-1]

    config = arena.Config(**GAME, matches=256, players={"teacher": AGENT | {"model": "teacher"}})
    await arena.run_tournament(config, folder / "logs", models={"teacher": FunctionModel(teach)})
    script = runpy.run_path(str(ROOT / "examples/two_layer.py"))
    script["build"](folder / "model", script["fit_tokenizer"](texts, 1024))
    keys = ["optimizer.tune=full", "optimizer.learning_rate={start=3e-3, end=3e-4, updates=2}"]
    await trainer.imitate(
        [folder / "logs"], "teacher", str(folder / "model"), folder / "warm", overrides=keys
    )
    return {"agent": str(folder / "warm")}


def fading_kl(updates):
    """With a weak KL term from the start, the notes may settle on one door before they mean anything."""
    return {"start": 1.0, "end": 0.15, "updates": updates}


async def trained(agent, folder, *, reflections):
    config = trainer.Config(
        **GAME,
        agent=agent,
        updates=60,
        groups=32,
        group_size=4,
        loss={"entropy": 0.01, "kl": fading_kl(60), "reflections": reflections},
        credit={"reward_scale": 10.0},
        optimizer={"tune": "full", "learning_rate": 3e-4, "minibatches": 4},
    )
    await trainer.train(config, folder)
    return {"agent": str(folder)}


async def second_episodes(folder):
    warm = await warm_start(folder)
    players = {
        "warm": warm,
        "trained": await trained(warm, folder / "trained", reflections=True),
        "masked": await trained(warm, folder / "masked", reflections=False),
    }
    players["forgetful"] = players["trained"] | {"memory": "none"}
    run = await arena.run_tournament(
        arena.Config(**GAME, matches=400, seed=1, players=players), folder / "rated"
    )
    return {player.name: player.reward_by_episode[1] for player in arena.rate(run).players}


def test_reward_alone_teaches_what_to_write_in_a_note(tmp_path):
    won = anyio.run(second_episodes, tmp_path)
    print(won)  # for docs/results.md
    assert won["trained"] > 0.8
    assert won["warm"] == pytest.approx(0.5, abs=0.08)
    assert won["forgetful"] == pytest.approx(0.5, abs=0.08)
    assert won["masked"] < won["trained"] - 0.2
