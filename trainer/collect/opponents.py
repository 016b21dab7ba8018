"""Whom the learner meets in its next update, and how often."""

from collections.abc import Mapping

from arena._internal import OpponentConfig
from trainer.config.run import LEARNER, Config
from trainer.store.folder import TrainingFolder

PRIORITY = 4.0
"""How many times likelier the hardest opponent becomes, beside the easiest."""


def next_panel(config: Config, folder: TrainingFolder) -> dict[str, OpponentConfig]:
    panel = config.opponents | snapshots(config, folder)
    if config.draw == "fixed" or not folder.state:
        return panel
    factors = priorities({name: folder.state.running_rewards.get(name) for name in panel})
    return {
        name: opponent.model_copy(update={"weight": opponent.weight * factors[name]})
        for name, opponent in panel.items()
    }


def snapshots(config: Config, folder: TrainingFolder) -> dict[str, OpponentConfig]:
    if config.snapshots is None:
        return {}
    # A child in a population lacks those from before its birth.
    updates = [
        update for update in config.snapshots.after(folder.done) if folder.checkpoint_at(update).exists()
    ]
    return {
        f"{LEARNER}@{update}": OpponentConfig(
            **folder.agent_at(update).model_dump(), weight=config.snapshots.weight / len(updates)
        )
        for update in updates
    }


def priorities(rewards: Mapping[str, float | None]) -> dict[str, float]:
    """Return a factor for each opponent, up to 1 for the hardest and for any that has not been met."""
    met = [reward for reward in rewards.values() if reward is not None]
    best, spread = (max(met), max(met) - min(met)) if met else (0.0, 0.0)
    return {
        name: (1 + (PRIORITY - 1) * (1 if reward is None or not spread else (best - reward) / spread))
        / PRIORITY
        for name, reward in rewards.items()
    }
