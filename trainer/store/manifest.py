"""`training.json`, which says what run a training folder holds."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from arena._internal import Identity, PlayerConfig
from mage_sdk._internal import (
    AGENT_FILE,
    TRAINING_FILE,
    checkpoints_in,
    derive_seed,
    read_file,
    run_of,
    weights_of,
)
from trainer.config.recipe import Command


class ChangedSetting(BaseModel):
    """A setting of the optimiser, the loss or the playbook that a resume changed."""

    update: int
    """The first update that had the new value."""
    key: str
    old: Any
    new: Any


class Manifest(BaseModel):
    format: Literal[1] = 1
    command: Command
    config: dict[str, Any]
    base_policy: str
    opponents: dict[str, str]
    """The policies of the local ones."""
    validation_opponents: dict[str, str] = Field(default_factory=dict)
    sources: dict[str, str] = Field(default_factory=dict)
    """The digests of the user's code and data, as `arena.runs.code_digests` describes them."""
    accepted_code_changes: list[str] = Field(default_factory=list, exclude_if=lambda files: not files)
    """The files that were edited between updates, under `accept_code_changes`."""
    earlier_updates: int = 0
    """Those behind its first weights. Its deals go on from there."""
    changes: list[ChangedSetting] = Field(default_factory=list)
    versions: dict[str, str]

    @property
    def identity(self) -> Identity:
        tables = {("opponents",): self.opponents, ("validation", "opponents"): self.validation_opponents}
        policies = {(*table, name): policy for table, own in tables.items() for name, policy in own.items()}
        return Identity(self.config, policies, self.sources)


def updates_behind(agent: PlayerConfig, policy: str) -> int:
    """Return how many updates of `trainer run` made an agent's weights, whose id is `policy`."""
    if agent.playbook or agent.graph:  # neither says which deals made it, so deals jump far ahead
        return derive_seed(weights_of(policy), *agent.playbook, *([agent.graph.id] if agent.graph else []))
    weights = Path(str(agent.adapter or agent.model))
    saved = next((path for path in (weights, weights.parent) if (path / AGENT_FILE).is_file()), None)
    if saved is None or not weights.is_absolute():
        return 0
    if not ((run := run_of(saved)) / TRAINING_FILE).is_file():
        return derive_seed(weights_of(policy))  # a copy or an export does not say, so deals jump far ahead
    manifest = read_file(Manifest, run / TRAINING_FILE)
    done = int(saved.name) if saved != run and saved.name.isdecimal() else max(checkpoints_in(run), default=0)
    return manifest.earlier_updates + (done if manifest.command == "run" else 0)
