"""Language agents that get better while they play."""

from typing import TYPE_CHECKING

from mage_sdk.agents.agent import Agent
from mage_sdk.agents.bots import Bot
from mage_sdk.agents.events import Event
from mage_sdk.agents.external import ExternalAgent
from mage_sdk.agents.memory import Memory
from mage_sdk.agents.playbook import Playbook
from mage_sdk.agents.player import AgentPlayer
from mage_sdk.agents.reflection import Reflective
from mage_sdk.agents.replies import parse_action
from mage_sdk.agents.saved import load_agent
from mage_sdk.agents.settings import Reflection
from mage_sdk.agents.strategy import Answer, Conversation, Question, Strategy
from mage_sdk.agents.turns import Turn
from mage_sdk.agents.wording import Wording
from mage_sdk.engine.tuning import tune_process
from mage_sdk.games.gym import GymGame
from mage_sdk.games.protocol import Game, Move, Observation, Picture, State, Tile
from mage_sdk.games.registry import load_game
from mage_sdk.match.blocking import Blocking
from mage_sdk.match.blocking_player import BlockingPlayer
from mage_sdk.match.many import run_many
from mage_sdk.match.meta_episode import MetaEpisode
from mage_sdk.messages import Message, Reply, Request
from mage_sdk.models.function import FunctionModel
from mage_sdk.models.local import LocalModel
from mage_sdk.models.protocol import Model
from mage_sdk.models.served.model import ServedModel
from mage_sdk.records import Transcript
from mage_sdk.support.errors import (
    ContextOverflow,
    EndpointClosed,
    InvalidMove,
    MageError,
    MageWarning,
    ModelError,
)
from mage_sdk.tools.errors import ToolError
from mage_sdk.tools.mcp import mcp_tools

__all__ = [
    "Agent",
    "AgentPlayer",
    "Answer",
    "Blocking",
    "BlockingPlayer",
    "Bot",
    "ContextOverflow",
    "Conversation",
    "EndpointClosed",
    "Event",
    "ExternalAgent",
    "FunctionModel",
    "Game",
    "GymGame",
    "InvalidMove",
    "LocalModel",
    "MageError",
    "MageWarning",
    "Memory",
    "Message",
    "MetaEpisode",
    "Model",
    "ModelError",
    "Move",
    "Observation",
    "Picture",
    "Playbook",
    "Question",
    "Reflection",
    "Reflective",
    "Reply",
    "Request",
    "ServedModel",
    "State",
    "Strategy",
    "Tile",
    "ToolError",
    "Transcript",
    "Turn",
    "Wording",
    "load_agent",
    "load_game",
    "mcp_tools",
    "parse_action",
    "run_many",
    "tune_process",
]

if TYPE_CHECKING:
    from mage_sdk.engine.backends.rows import RowBackend

    Backend = RowBackend
    __all__ += ["Backend"]
else:

    def __getattr__(name: str) -> object:
        """Import `Backend` only when it is asked for, since it needs torch."""
        if name != "Backend":
            raise AttributeError(f"module 'mage_sdk' has no attribute {name!r}")
        from mage_sdk.engine.backends.rows import RowBackend

        return RowBackend
