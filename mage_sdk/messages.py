"""What a model is asked, and what it replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field

from mage_sdk.support.texts import storable

Role = Literal["system", "user", "assistant"]
Distribution = Literal["sampled", "server"]
"""Which distribution a reply's log-probabilities are from.

"sampled" is the one after temperature, top-k, top-p and choices. "server" is the same, as a server computed
it.
"""
ChatFormat = Literal[1, 2]
"""The version of how a local model's prompt becomes token ids."""
CHAT_FORMAT: Final = 2
type OnText = Callable[[str], None]


class ToolCall(BaseModel):
    """A model's call of a tool, with its result once it has been run.

    Attributes:
        name: The tool's name as the model gave it, or empty if the call could not be read.
        arguments: What the model gave, which should be a JSON object.
        result: What the model was told.
        failed: Whether that is an error.
        id: The server's id for the call.
        extra: JSON that the server wants back with the call, such as Gemini's signature of its thinking.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    arguments: str
    result: str = ""
    failed: bool = False
    id: str | None = Field(default=None, exclude_if=lambda id_: id_ is None)
    extra: str | None = Field(default=None, exclude_if=lambda extra: extra is None)


@dataclass(frozen=True)
class ToolDefinition:
    """What a model is told of a tool. Its `parameters` are a JSON schema."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolOffer:
    """An agent's tools, for a model that has a form of its own for them.

    Attributes:
        definitions: The tools.
        prompt: The part of the system message that describes them, which such a model leaves out.
        may_call: Whether this reply may call one.
    """

    definitions: Sequence[ToolDefinition]
    prompt: str
    may_call: bool


class Message(BaseModel):
    """One message of a conversation. It cannot be changed.

    Attributes:
        role: Who speaks: "system", "user" or "assistant".
        content: The text.
        token_ids: The ids that a model sampled for this text. Later prompts hold them unchanged.
        checksum: A hash of the text and the vocabulary. If either has changed, `token_ids` is not used.
        tool_calls: The calls of the message before, whose results this message gives.
        provider_state: Opaque JSON, such as encrypted reasoning, that is sent back with this message to the
            model that produced it, and to no other.
    """

    model_config = ConfigDict(frozen=True)

    role: Role
    content: str
    token_ids: tuple[int, ...] | None = None
    checksum: int | None = None
    tool_calls: tuple[ToolCall, ...] = Field(default=(), exclude_if=lambda calls: not calls)
    provider_state: str | None = Field(default=None, exclude_if=lambda state: state is None)


@dataclass(frozen=True, slots=True)
class Request:
    """What a model is asked: a conversation, and how to sample the next message.

    Attributes:
        messages: An optional system message, then user and assistant in turn, with the user last.
        max_tokens: The most tokens of free text. Under `choices`, the limit is `think` and the longest
            choice.
        temperature: What the logits are divided by. With 0, the likeliest token is taken.
        top_p: Sample only from the likeliest tokens whose probabilities add up to this.
        top_k: Sample only from this many of the likeliest tokens. None is all of them.
        choices: If given, the reply is held to one of these texts.
        think: The most tokens of free text before the choice.
        thinking: The chat template's switch for reasoning. None leaves its default.
        seed: The seed for sampling. None samples anew each time.
        cue: The text that a local model puts between the free text of `think` and the choice.
        follow_up: The user message with which a served model asks for the choice, after the free text of
            `think`.
        tag: Leads the reply into `<tag>…</tag>`, on a model that `leads`. The opening tag is forced after
            `think`, and the content is one of `choices`, or else up to `max_tokens` of free text.
        chat_format: The version of how a local model's prompt becomes token ids.
        tools: The agent's tools. The messages describe them and hold their calls as text too, so a model may
            ignore this.
        schema: The JSON schema that the reply will be checked against. A model may hold its reply to it.
        on_text: A model may call this on the event loop with its whole reply so far, whenever that has grown.
        role: The role of the strategy's question, or else "play" or "reflect". A local model's adapter may
            have a LoRA for it.
        scored: Whether a local model draws among `choices` by the likelihood of each whole reply. Then
            temperature, top-k and top-p apply to whole choices.
    """

    messages: Sequence[Message]
    max_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    choices: Sequence[str] | None = None
    think: int = 0
    thinking: bool | None = None
    seed: int | None = None
    cue: str = "\nAction: "
    follow_up: str = "Now answer with your action."
    tag: str | None = None
    chat_format: ChatFormat = CHAT_FORMAT
    tools: ToolOffer | None = None
    schema: dict[str, Any] | None = None
    on_text: OnText | None = field(default=None, compare=False, repr=False)
    role: str = "play"
    scored: bool = False


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model answers. Only `text` and `policy` are required.

    Attributes:
        text: The whole reply, with any reasoning.
        policy: An id of the weights that replied.
        truncated: Whether the reply was cut off at its limit of tokens.
        choice: Which of the request's choices was drawn.
        prompt_tokens: The number of tokens in the prompt.
        reply_tokens: The number of tokens in the reply.
        prompt_ids: The prompt's token ids.
        token_ids: The reply's token ids, the end token included.
        logprobs: The log-probability of each of `token_ids`.
        distribution: Which distribution `logprobs` are from, "sampled" or "server".
        choice_ids: The sequences that `token_ids` were held to, from the index `restricted_from` on. A led
            reply's free content follows its only sequence.
        restricted_from: The index in `token_ids` at which free text ends.
        message: This reply as a part of later prompts, if that is not just its text.
        seconds: How long the answer took, without earlier attempts.
        tool_calls: The calls that the reply makes in the model's own form. `text` holds them as text too.
        allowed_ids: For each of `token_ids`, the tokens that a schema held it to, or None if it was free.
        cost: What the reply cost, if the model has prices.
        cache_write_tokens: How many of `prompt_tokens` were written to the provider's prompt cache.
        refusal: The model's refusal text, or a notice that the provider's content filter blocked the reply.
            A reply that has one is invalid.
    """

    text: str
    policy: str
    truncated: bool = False
    choice: str | None = None
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    prompt_ids: Sequence[int] | None = None
    token_ids: Sequence[int] | None = None
    logprobs: Sequence[float] | None = None
    distribution: Distribution | None = None
    choice_ids: Sequence[Sequence[int]] | None = None
    restricted_from: int | None = None
    message: Message | None = None
    seconds: float | None = None
    tool_calls: Sequence[ToolCall] = ()
    allowed_ids: Sequence[Sequence[int] | None] | None = None
    cost: float | None = None
    cache_write_tokens: int = 0
    refusal: str | None = None

    def __post_init__(self) -> None:
        """Make the texts storable, since any model's reply goes into memories and logs."""
        for name in ("text", "policy", "choice", "refusal"):
            if isinstance(text := getattr(self, name), str):
                object.__setattr__(self, name, storable(text))
        if self.message and (content := storable(self.message.content)) != self.message.content:
            object.__setattr__(self, "message", Message(role=self.message.role, content=content))
