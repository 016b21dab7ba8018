"""An agent is a model, and how it plays."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from mage_sdk.agents.drafts import Draft
from mage_sdk.agents.events import EventEmitter, Hook, check_hook
from mage_sdk.agents.graph import Graph
from mage_sdk.agents.memory import Memory, MemoryMode
from mage_sdk.agents.player import AgentPlayer
from mage_sdk.agents.registry import strategy_of, toolbox_of, wording_of
from mage_sdk.agents.settings import AgentSettings, Reflection
from mage_sdk.agents.strategy import Strategy
from mage_sdk.agents.wording import Wording
from mage_sdk.messages import ChatFormat
from mage_sdk.models.protocol import Model
from mage_sdk.models.served.model import ServedModel
from mage_sdk.records import Decide
from mage_sdk.support.errors import MageError, MageWarning
from mage_sdk.tools.tool import Tool


class Agent(AgentSettings):
    """A model, and how it plays. It is frozen, so any number of matches can share it.

    The keywords are also a player's keys in TOML.

    Args:
        model: What replies, such as a `LocalModel` or a `ServedModel`.
        system: A persona, placed before the rules.
        instruction: Replaces our sentence on how to reply.
        memory: What the next episode sees: notes (`"reflection"`), earlier play (`"history"`), `"both"`,
            or `"none"`.
        memory_episodes: At so many episodes or notes, the older half is folded into a note and forgotten.
        reflection: How the agent writes its notes.
        decide: How a reply becomes a move. It is held to the legal actions (`"choose"`), read from free
            text (`"generate"`), led from free reasoning into the action's tags (`"lead"`), or taken whole
            (`"reply"`). `"score"` draws a legal action by the likelihood of its whole text. By default the
            agent chooses where it can.
        think: Free tokens before a choice.
        thinking: The chat template's `enable_thinking` switch. None leaves the template's default.
        max_tokens: The limit on a free reply, or on a led one's reasoning.
        temperature: Divides the logits. At 0 the likeliest token is taken.
        top_p: Keeps the likeliest tokens that together have this probability. It is applied last.
        top_k: Keeps so many of the likeliest tokens.
        retries: How often the agent is asked again after an invalid reply.
        tools: Functions, plain or async, that the model may call before it moves; or their specs, or what
            `mcp_tools` returns. A function's signature and docstring describe it.
        max_tool_calls: The most tool calls for one move.
        tool_timeout: The most seconds for one tool call.
        playbook: Lessons that every prompt states: a `Playbook`, the path of its file, or a list of texts.
        graph: What `method = "graph-memory"` learned, such as another agent's `graph`. In each episode, it
            adds the lessons that suit what the agent has seen.
        strategy: Which calls make a move or end an episode, as an object or a spec.
        wording: Our sentences in its prompts, as an object or a spec.
        chat_format: The version of how a local model's prompt becomes token ids. A saved agent keeps its own.

    Raises:
        MageError: `model` is no model, or a keyword is unknown or has a wrong value.
    """

    if TYPE_CHECKING:  # at run time, pydantic must see which keywords were given
        model: Model

        def __init__(
            self,
            model: Model,
            *,
            system: str | None = None,
            instruction: str | None = None,
            memory: MemoryMode = "reflection",
            memory_episodes: int = 16,
            reflection: Reflection = ...,
            decide: Decide | None = None,
            think: int = 0,
            thinking: bool | None = None,
            max_tokens: int = 256,
            temperature: float = 1.0,
            top_p: float = 1.0,
            top_k: int | None = None,
            retries: int = 2,
            tools: Sequence[Callable[..., Any] | Tool | str] = (),
            max_tool_calls: int = 8,
            tool_timeout: float = 30.0,
            playbook: PathLike[str] | str | Iterable[str] = (),
            graph: Graph | None = None,
            strategy: Strategy | str = "reflection",
            wording: Wording | str = "v1",
            chat_format: ChatFormat = 2,
        ) -> None: ...

    else:
        model: Any = Field(exclude=True)

        def __init__(self, model: Model, **settings: Any) -> None:
            if not hasattr(model, "complete"):
                raise MageError(f"Agent needs a model, such as LocalModel(NAME), not {model!r}")
            if isinstance(playbook := settings.get("playbook"), str):  # a stored text is never a path
                settings["playbook"] = Path(playbook)
            super().__init__(model=model, **settings)
            strategy_of(self), wording_of(self), toolbox_of(self)  # a bad spec fails here, before any play
            if not getattr(model, "leads", False):
                self._refuse_leading()
            if self.think and isinstance(model, ServedModel) and not model.chooses:
                cause = "it applies to decide='choose', which this kind of server does not support"
                warnings.warn(f"think = {self.think} has no effect: {cause}", MageWarning, 2)

    def player(
        self,
        rules: str = "",
        *,
        recall: Memory | None = None,
        seed: int | None = None,
        talk: bool = False,
        on_event: Hook | None = None,
        record: bool = False,
    ) -> AgentPlayer:
        """Put this agent to play in your own loop.

        Args:
            rules: What the agent is told before all else, after its `system`.
            recall: A memory to go on from.
            seed: Fixes the player's draws.
            talk: Whether a move may carry a message.
            on_event: A plain function that is given an `Event` for each call, move, episode and note.
            record: Whether to keep each episode's calls, for `last_episode`.

        Returns:
            A player with a memory of its own.

        Raises:
            MageError: `recall` is no `Memory`, or `on_event` is no plain function.
        """
        if not isinstance(recall, Memory | None):
            raise MageError(
                f"recall takes a Memory, not a {type(recall).__name__}; "
                "Memory.model_validate_json reads a saved one"
            )
        check_hook(on_event)
        memory = recall or Memory()
        memory = memory.model_copy(update={"draft": (memory.draft or Draft()) if record else None})
        emit = EventEmitter(on_event)
        return AgentPlayer(self.model, self, rules, recall=memory, seed=seed, talk=talk, herald=emit)
