"""Which commands get the tuned recipe, and that a saved run keeps its own."""

import json

import pytest

from tests.support.commands import ROOT, command
from tests.support.training import metrics, sets
from trainer import load_config
from trainer.tuned import NOTICE, takes_tuned_recipe


def stored(folder):
    return json.loads((folder / "training.json").read_text())["config"]


@pytest.mark.slow
def test_a_game_and_a_model_alone_get_the_recipe_whose_result_is_published(tiny, tmp_path):
    run = ["trainer", "run", "--game=kuhn", "--model", tiny, "--out", tmp_path]
    stdout, stderr = command(*run, *sets("updates=1", "agent.dtype=float32"))
    assert NOTICE in stdout and "has no effect" not in stderr
    keys = [f"agent.model={tiny}", "method=stepwise", "updates=1", "agent.dtype=float32"]
    assert stored(tmp_path) == load_config(ROOT / "examples/kuhn-fresh.toml", keys).model_dump(mode="json")
    command(*run, *sets("updates=2", "agent.dtype=float32", "optimizer.token_budget=4096"))
    assert [row["matches"] for row in metrics(tmp_path)] == [768, 768]


def test_a_run_that_began_with_the_plain_defaults_keeps_them(tiny, tmp_path):
    run = ["trainer", "run", "--game=kuhn", "--model", tiny, "--out", tmp_path, "--set=agent.dtype=float32"]
    command(*run, *sets("updates=1", "method=mage"))
    assert NOTICE not in command(*run, "--set=updates=2")[0]
    assert stored(tmp_path)["method"] == "mage" and [row["matches"] for row in metrics(tmp_path)] == [
        128,
        128,
    ]


@pytest.mark.parametrize(
    "typed",
    [
        {"game": "haggle"},
        {"method": "mage"},
        {"optimizer": {"tune": "full"}},
        {"agent": {"model": "m", "decide": "generate"}},
        {"agent": {"agent": "runs/earlier"}},
    ],
)
def test_another_game_or_any_key_on_how_to_learn_turns_it_off(tmp_path, typed):
    bare = {"game": "kuhn", "agent": {"model": "m"}}
    assert takes_tuned_recipe(bare, tmp_path) and not takes_tuned_recipe(bare | typed, tmp_path)


def test_a_run_that_stopped_before_its_first_checkpoint_decides_nothing(tmp_path):
    manifest = {
        "command": "run",
        "config": {"method": "stepwise"},
        "base_policy": "",
        "opponents": {},
        "versions": {},
    }
    (tmp_path / "training.json").write_text(json.dumps(manifest))
    typed = {"game": "kuhn", "agent": {"model": "m"}, "groups": 4}
    assert not takes_tuned_recipe(typed, tmp_path)
    (tmp_path / "checkpoints/000001").mkdir(parents=True)
    assert takes_tuned_recipe(typed, tmp_path)
