"""How an agent plays. These are the keywords of `Agent`, and a player's keys in TOML."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from mage_sdk.agents.graph import Graph
from mage_sdk.agents.memory import MemoryMode
from mage_sdk.agents.playbook import lessons_of
from mage_sdk.messages import CHAT_FORMAT, ChatFormat
from mage_sdk.records import Decide
from mage_sdk.support.components import Component, SecretComponent, omitted_at
from mage_sdk.support.errors import MageError
from mage_sdk.support.texts import storable
from mage_sdk.support.validation import Settings

MAX_REPLY_TOKENS = 1_000_000
DEFAULT_MAX_TOKENS = 256
MAX_TOOLS = 128
"""OpenAI takes no more."""
ONLY_LOCAL_LEADS = "only a local model can be led into the format, as decide='lead' and reflection.think ask"
COMPONENTS = ("strategy", "wording")
ReplyLength = Annotated[int, Field(ge=1, le=MAX_REPLY_TOKENS)]
Text = Annotated[str, AfterValidator(storable)]
Note = Annotated[str, Field(min_length=1)]
Lessons = Annotated[tuple[Text, ...], BeforeValidator(lessons_of)]


def _listed_tools(tools: Any) -> Any:
    if isinstance(tools, Iterable) and not isinstance(tools, str | Mapping):
        tools = [*tools]
        if not any(isinstance(tool, int | float | list | dict | None) for tool in tools):
            return tools
    raise ValueError(
        "should be a list of functions or specs, such as ['mine.py:lookup'], "
        f"or what `await mcp_tools(client)` gives, not {tools!r:.60}"
    )


Tools = Annotated[
    tuple[SecretComponent, ...], Field(strict=False, max_length=MAX_TOOLS), BeforeValidator(_listed_tools)
]


class Reflection(Settings):
    """How an agent writes its note between episodes.

    Args:
        instruction: Replaces our request for a note.
        max_tokens: The limit on the reply. The default is the agent's `max_tokens`, and at least 256.
        choices: A fixed list of notes to pick from, in place of free text.
        think: Leads the note into its tags, after so many tokens of free reasoning. `max_tokens` is then
            the limit on the note itself. Under `decide="lead"` it is `max_tokens` by default.

    Raises:
        MageError: A keyword is unknown, or has a wrong value.
    """

    instruction: Text | None = None
    max_tokens: ReplyLength = DEFAULT_MAX_TOKENS
    choices: Annotated[tuple[Note, ...], Field(min_length=1, strict=False)] | None = None
    think: int | None = Field(default=None, ge=0, le=MAX_REPLY_TOKENS, exclude_if=lambda think: think is None)


class AgentSettings(Settings):
    """`Agent` says what each of these means."""

    system: Text | None = None
    instruction: Text | None = None
    memory: MemoryMode = "reflection"
    memory_episodes: int = Field(default=16, ge=2, le=1_000_000)
    decide: Decide | None = None
    think: int = Field(default=0, ge=0, le=MAX_REPLY_TOKENS)
    thinking: bool | None = None
    max_tokens: ReplyLength = DEFAULT_MAX_TOKENS
    reflection: Reflection = Field(default=Reflection(), validate_default=True)
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=1)
    retries: int = Field(default=2, ge=0, le=100)
    tools: Tools = Field(default=(), exclude_if=lambda tools: not tools)
    max_tool_calls: int = Field(default=8, ge=1, le=1000, exclude_if=lambda calls: calls == 8)
    tool_timeout: float = Field(default=30.0, gt=0, exclude_if=lambda seconds: seconds == 30)
    playbook: Lessons = Field(default=(), exclude_if=lambda lessons: not lessons)
    graph: Graph | None = Field(default=None, exclude_if=lambda graph: graph is None)
    # Stored agents leave these two out at their defaults, so the defaults must never change.
    strategy: Component = omitted_at("reflection")
    wording: Component = omitted_at("v1")
    chat_format: ChatFormat = Field(default=CHAT_FORMAT, exclude_if=lambda version: version == CHAT_FORMAT)

    @field_validator("reflection")
    @classmethod
    def _derive_reflection_limit(cls, reflection: Reflection, info: ValidationInfo) -> Reflection:
        """Default `reflection.max_tokens` to `max_tokens`. It stays unset, so it follows a later override."""
        if "max_tokens" in reflection.model_fields_set:
            return reflection
        limit = max(info.data.get("max_tokens", 0), DEFAULT_MAX_TOKENS)
        values: dict[str, Any] = dict(reflection, max_tokens=limit)
        return Reflection.model_construct(reflection.model_fields_set, **values)

    @model_validator(mode="after")
    def _think_needs_choose(self) -> Self:
        if self.think and self.decide not in (None, "choose"):
            raise ValueError(f"think applies to decide='choose'; under {self.decide!r}, use max_tokens")
        return self

    @model_validator(mode="after")
    def _tools_cannot_be_led(self) -> Self:
        if self.tools and self.decide == "lead":
            raise ValueError("decide='lead' forces an action in each reply, so it can call no tools")
        return self

    def _refuse_leading(self) -> None:
        """Check these settings for a model that is not local, and so can neither be led nor score."""
        if self.decide == "lead" or self.reflection.think is not None:
            raise MageError(ONLY_LOCAL_LEADS)
        if self.decide == "score":
            raise MageError("only a local model can score each whole action, as decide='score' asks")

    def settings(self) -> dict[str, Any]:
        """Return these settings alone, as keyword arguments for `Agent`."""
        return {name: getattr(self, name) for name in AgentSettings.model_fields}
