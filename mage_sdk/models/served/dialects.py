"""The table of what each kind of OpenAI-compatible server accepts, and the requests that follow from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Literal, Self

from mage_sdk.messages import Request
from mage_sdk.models.served.choices import (
    Fields,
    choice_list,
    grammar,
    json_schema,
    plain_labels,
    regex,
    response_format,
)
from mage_sdk.models.served.clients import OPENAI_URL
from mage_sdk.models.served.completion import token_count
from mage_sdk.models.served.tools import tool_fields
from mage_sdk.support.errors import MageError

Server = Literal[
    "openai", "anthropic", "gemini", "mistral", "openrouter", "azure", "vllm", "sglang", "llama.cpp", "ollama"
]

JSON_WRAPPING = 32
"""This many tokens are allowed for what surrounds a choice: an end token, or a JSON object."""
REPLY_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
STREAM_OPTIONS = "stream_options"
NEUTRAL_SAMPLING = {"temperature": 1, "top_p": 1}


@dataclass(frozen=True)
class Switch:
    """The field that turns reasoning off and on, with its two values."""

    name: str
    off: Any
    on: Any


TEMPLATE = Switch("chat_template_kwargs", {"enable_thinking": False}, {"enable_thinking": True})
EFFORT = Switch("reasoning_effort", "none", "medium")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Where one kind of server is found, and the fields in which it is asked."""

    provider: str = "openai"
    """Its name in a trace. An unknown server goes by the API that it speaks."""
    address: str | None = None
    """Its usual `base_url`. A `$VARIABLE` in it is read from the environment."""
    host: str | None = None
    """A pattern for the provider's own hosts. Only these are sent the key in `key_variable` unasked."""
    key_variable: str | None = None
    hold: Callable[[Sequence[str]], Fields] | None = None
    """Returns the fields that hold a reply to choices. It is None if the server has none."""
    plain_choices: bool = False
    """Whether it refuses a choice with a character that JSON escapes."""
    schema: Literal["never", "without tools", "always"] = "without tools"
    """When it holds a reply to a JSON schema. On most servers, such a reply cannot call a tool."""
    call_ids: str = ".+"
    """A pattern for the ids of tool calls that it takes."""
    limit: str = "max_tokens"
    seed: str | None = "seed"
    switch: Switch = TEMPLATE
    guesses_switch: bool = False
    """Whether the server may not know `switch`, which is then left out if it is refused."""
    has_top_k: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values that it takes by itself, which are not sent."""
    neutral: Mapping[str, Any] = field(default_factory=dict)
    """These fields turn off the sampling that this server would otherwise add of its own accord."""
    takes_empty: bool = False
    """Whether it accepts a message with no text."""
    stream_options: bool = True
    """Whether it must be asked for the usage of a streamed reply."""
    concurrency: int | None = None
    """Replaces the default of `max_concurrency`, for a server that answers few requests at once."""
    max_temperature: float = inf
    """The server lowers a higher temperature without an error."""
    clamps_limit: bool = False
    """Whether it lowers the reply limit without an error, to fit the context."""
    truncates_prompt: bool = False
    """Whether it truncates a prompt without an error, to fit the context."""
    uses_responses: bool = False
    """Whether requests are translated to the Responses API."""

    def with_responses_api(self) -> Self:
        """Return the dialect for the Responses API, which has no seed and always streams its usage."""
        return replace(self, uses_responses=True, seed=None, stream_options=False, defaults=NEUTRAL_SAMPLING)

    def check(self, top_k: int | None, temperature: float, chooses: bool) -> None:
        if temperature > self.max_temperature:
            limit = self.max_temperature
            raise MageError(f"temperature must be at most {limit:g} for {self.provider}, got {temperature:g}")
        if top_k is not None and not self.has_top_k:
            raise MageError("this kind of server has no top_k; leave it out")
        if chooses and not self.hold:
            kinds = ", ".join(str(kind) for kind, dialect in DIALECTS.items() if dialect.hold)
            raise MageError(
                f"only a server of a known kind can be held to choices ({kinds}); "
                "set server, or decide = 'generate'"
            )

    def body(self, request: Request, origin: str, *, native_tools: bool = True) -> Fields:
        """Return the body in the chat API's form, with the provider state that belongs to `origin`."""
        self.check(request.top_k, request.temperature, request.choices is not None)
        asked = {
            **self._conversation(request, origin, native_tools),
            self.limit: request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
        }
        body = dict(self.neutral)
        body |= {key: value for key, value in asked.items() if value not in (None, self.defaults.get(key))}
        if self.seed and request.seed is not None:
            body[self.seed] = request.seed % 2**31
        if request.thinking is not None:
            body[self.switch.name] = self.switch.on if request.thinking else self.switch.off
        if request.choices and self.hold:
            labels = list(self.labels(request.choices))
            # A reasoning model thinks before the restriction begins, and keeps `max_tokens` for that.
            body[self.limit] += max(len(label.encode()) for label in labels) + JSON_WRAPPING
            body |= self.hold(labels)
        elif request.on_text:
            body |= {"stream": True} | (
                {STREAM_OPTIONS: {"include_usage": True}} if self.stream_options else {}
            )
        return body

    def labels(self, choices: Sequence[str]) -> dict[str, str]:
        """Return the choices, each under the text that the server is given for it."""
        return plain_labels(choices) if self.plain_choices else {choice: choice for choice in choices}

    def is_optional(self, key: str, value: Any) -> bool:
        """Return whether a request may go without this field, if the server refuses it."""
        is_guess = self.guesses_switch and key == self.switch.name
        return (
            key in (self.seed, STREAM_OPTIONS)
            or is_guess
            or (key, value) in {**NEUTRAL_SAMPLING, **self.neutral}.items()
        )

    def _conversation(self, request: Request, origin: str, native_tools: bool) -> Fields:
        """Return the messages, with the tools and the schema as far as this server can take both."""
        offer, takes_both = request.tools, self.schema == "always" and native_tools
        fields = {}
        if request.schema and self.schema != "never" and (takes_both or not (offer and offer.may_call)):
            fields = response_format("move", request.schema)
        if offer and native_tools and not request.choices and (takes_both or not fields):
            return fields | tool_fields(request.messages, offer, self._sendable, self.call_ids, origin)
        return fields | {
            "messages": [{"role": m.role, "content": self._sendable(m.content)} for m in request.messages]
        }

    def _sendable(self, text: str) -> str:
        if not (self.takes_empty or text.strip()):
            return "(empty)"
        # Servers read <|im_end|> in a message as the token itself; a zero-width space keeps it text.
        return text.replace("<|", "<\u200b|")


DIALECTS: dict[Server | None, Dialect] = {
    None: Dialect(has_top_k=True, guesses_switch=True, schema="never"),
    "openai": Dialect(
        address=OPENAI_URL,
        host=r"api\.openai\.com",
        key_variable="OPENAI_API_KEY",
        call_ids=".{1,40}",
        schema="always",
        hold=json_schema,
        plain_choices=True,
        limit="max_completion_tokens",
        switch=EFFORT,
        takes_empty=True,
    ),
    "azure": Dialect(
        address="$AZURE_OPENAI_ENDPOINT/openai/v1",
        host=r"[a-z0-9-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
        key_variable="AZURE_OPENAI_API_KEY",
        call_ids=".{1,40}",
        schema="always",
        hold=json_schema,
        plain_choices=True,
        limit="max_completion_tokens",
        switch=EFFORT,
        defaults=NEUTRAL_SAMPLING,
    ),
    "anthropic": Dialect(  # it ignores `response_format`, `seed` and `reasoning_effort`
        address="https://api.anthropic.com/v1",
        host=r"api\.anthropic\.com",
        key_variable="ANTHROPIC_API_KEY",
        call_ids="[a-zA-Z0-9_-]+",
        schema="never",
        seed=None,
        # Its OpenAI-style address refuses the type "adaptive".
        switch=Switch("thinking", {"type": "disabled"}, {"type": "enabled", "budget_tokens": 1024}),
        max_temperature=1,
        defaults=NEUTRAL_SAMPLING,
    ),
    "gemini": Dialect(
        address="https://generativelanguage.googleapis.com/v1beta/openai",
        host=r"generativelanguage\.googleapis\.com",
        key_variable="GEMINI_API_KEY",
        hold=json_schema,
        seed=None,
        switch=EFFORT,
    ),
    "mistral": Dialect(
        address="https://api.mistral.ai/v1",
        host=r"api\.mistral\.ai",
        key_variable="MISTRAL_API_KEY",
        call_ids="[a-zA-Z0-9]{9}",
        hold=json_schema,
        seed="random_seed",
        stream_options=False,
        switch=replace(EFFORT, on="high"),
    ),
    "openrouter": Dialect(  # only some of its models keep to a schema, and the others ignore it
        address="https://openrouter.ai/api/v1",
        host=r"openrouter\.ai",
        key_variable="OPENROUTER_API_KEY",
        switch=Switch("reasoning", {"effort": "none"}, {"effort": "medium"}),
        has_top_k=True,
        defaults=NEUTRAL_SAMPLING,
    ),
    "ollama": Dialect(
        address="http://127.0.0.1:11434/v1",
        hold=json_schema,
        switch=EFFORT,
        takes_empty=True,
        concurrency=4,
        truncates_prompt=True,
    ),
    "vllm": Dialect(
        hold=choice_list,
        clamps_limit=True,
        has_top_k=True,
        neutral={"top_k": -1, "min_p": 0, "repetition_penalty": 1},
        takes_empty=True,
    ),
    "sglang": Dialect(
        hold=regex,
        clamps_limit=True,
        has_top_k=True,
        neutral={"top_k": -1, "min_p": 0, "repetition_penalty": 1},
        takes_empty=True,
    ),
    "llama.cpp": Dialect(
        hold=grammar,
        clamps_limit=True,
        has_top_k=True,
        neutral={"top_k": 0, "min_p": 0, "repeat_penalty": 1},
        takes_empty=True,
    ),
}
DIALECTS |= {kind: replace(dialect, provider=kind) for kind, dialect in DIALECTS.items() if kind}
REMOVABLE_FIELDS = frozenset(
    key
    for dialect in DIALECTS.values()
    for key in (*NEUTRAL_SAMPLING, *dialect.neutral, dialect.limit, dialect.seed, dialect.switch.name)
    if key
)


def most_reply_tokens(body: Mapping[str, Any]) -> int | None:
    """Return the most reply tokens that a request body allows, or None if it has no limit, as with -1."""
    limits = [body[key] for key in REPLY_LIMITS if body.get(key) is not None]
    if not limits or not all(map(token_count, limits)):
        return None
    return int(max(limits)) * max(token_count(body.get(key)) or 1 for key in ("n", "best_of"))
