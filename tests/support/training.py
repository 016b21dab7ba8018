"""Small training runs, and what they leave behind."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.commands import ROOT, command

FAULTY_GAMES = ROOT / "tests/support/faulty_games.py"
allow_unused_keys = pytest.mark.filterwarnings("ignore:.* has no effect")
"""For a test whose method only probes the session, and so leaves keys of its config unused."""


def sets(*keys):
    return [f"--set={key}" for key in keys]


def small_run(model, out, *keys):
    small = sets("groups=2", "group_size=4", "agent.dtype=float32", *keys)
    return ["run", "--game", "kuhn", "--model", model, *small, "--out", out]


def arena_logs(model, out, player="model"):
    """A run folder that `trainer update` and `trainer imitate` can learn from, as the player `me`."""
    keys = sets(f"players.me.{player}={model}", "matches=3", "repeats=6")
    keys += sets("defaults.memory=history", "defaults.dtype=float32")
    command("arena", "run", "--game=kuhn", "--bot=aggressive", *keys, "--out", out)
    return out


def lend_logs(source, to):
    """Let a new run in `to` learn from the very matches of that in `source`."""
    shutil.copytree(source / "updates", to / "updates")
    shutil.copy(source / "training.json", to)


def metrics(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def weights(folder):
    (path,) = Path(folder).glob("[am]*/*.safetensors")
    return {name: tensor.tolist() for name, tensor in load_file(path).items()}


def numbered(folder):
    return sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
