"""Checks of a config that several methods make in `start`, before any match is played."""

from mage_sdk import MageError
from trainer.config.run import Config


def require_token_policy(config: Config) -> None:
    """Refuse an agent that draws whole actions, for a method whose loss is over tokens."""
    if config.agent.decide == "score":
        raise MageError(
            "agent.decide = 'score' draws whole actions, which a loss over tokens cannot train; "
            "use agent.decide = 'choose', or method = 'sac-glam'"
        )


def require_unsharded_weights(config: Config) -> None:
    """Refuse FSDP, for a method that keeps a target copy of the weights."""
    if config.optimizer.fsdp:
        raise MageError("this method keeps a copy of the weights, which optimizer.fsdp cannot shard")
