"""The tuned recipe that `trainer run` uses when it is given only a game and a model."""

from pathlib import Path
from typing import Any

from mage_sdk._internal import TRAINING_FILE, checkpoints_in, read_file
from trainer.store.manifest import Manifest

type Settings = dict[str, Any]
NOTICE = "This is the recipe that was tuned for Kuhn poker, with the method stepwise."
_BESIDE_LEARNING = {
    *("game", "deals", "updates", "seed", "validation", "concurrency", "max_failed_share", "time_limit"),
    *("ray_workers", "accept_code_changes"),
    *("checkpoint_every", "keep_checkpoints", "keep_logs", "tensorboard"),
}
_BESIDE_PLAY = {"model", "device", "dtype", "cache_mb"}


def tuned_recipe() -> Settings:
    """Return the keys of `examples/kuhn-fresh.toml`. Saved runs resume with these, so they never change."""
    return {
        "method": "stepwise",
        "updates": 100,
        "groups": 192,
        "group_size": 4,
        "agent": {"memory": "history", "temperature": 3.0},
        "credit": {"episode_gamma": 0.0},
        "loss": {"entropy": {"start": 0.25, "end": 0.005, "updates": 100}},
        "optimizer": {
            "top_layers": 2,
            "whiten": True,
            "learning_rate": {"start": 4e-3, "end": 7e-4, "updates": 100},
            "minibatches": 3,
            "token_budget": 1024,
        },
    }


def takes_tuned_recipe(typed: Settings, out: Path) -> bool:
    """Say whether a command without a config file, with these `typed` settings, gets the tuned recipe.

    Its keys were tuned together, so any key on how to learn turns all of it off. A saved run keeps its own.
    """
    agent = typed["agent"]
    if typed["game"] != "kuhn" or "method" in typed or not isinstance(agent, dict) or "agent" in agent:
        return False
    if checkpoints_in(out) and (out / TRAINING_FILE).is_file():
        return bool(read_file(Manifest, out / TRAINING_FILE).config.get("method") == tuned_recipe()["method"])
    return typed.keys() - {"agent"} <= _BESIDE_LEARNING and agent.keys() <= _BESIDE_PLAY
