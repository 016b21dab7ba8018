"""A model behind an OpenAI-compatible server."""

import json
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import count
from random import SystemRandom
from time import monotonic
from typing import Any, Self

from anyio import sleep

from mage_sdk.messages import Message, Reply, Request
from mage_sdk.models.served.clients import OPENAI_URL
from mage_sdk.models.served.completion import Completion
from mage_sdk.models.served.context import OverflowDetector
from mage_sdk.models.served.dialects import Server, most_reply_tokens
from mage_sdk.models.served.endpoint import Endpoint, Meter, Usage
from mage_sdk.models.served.faults import REJECTED_STATE, Refused, Transient
from mage_sdk.models.served.provider_state import encode_state
from mage_sdk.models.served.request_builder import RequestBuilder
from mage_sdk.models.served.settings import Prices, ServedSettings
from mage_sdk.models.served.throttle import Throttle
from mage_sdk.support.errors import ContextOverflow, EndpointClosed, MageError, MageWarning, ModelError
from mage_sdk.support.logging import log
from mage_sdk.support.thinking import join_thinking
from mage_sdk.tools.plain import write_calls

QUIET_WAIT_SECONDS = 30
LONGEST_BACKOFF = 30.0
LONGEST_RETRY_AFTER = 120.0
ATTEMPTS_AT_A_NEW_ADDRESS = 3
TEMPLATE_TOKENS = 128
"""An allowance for what a chat template adds to a prompt."""
_SUMMED_FIELDS = ("prompt_tokens", "reply_tokens", "cache_write_tokens", "seconds", "cost")
_jitter = SystemRandom()


class _Default(str):
    """The default address, told apart from the same one given on purpose."""


_USUAL_ADDRESS = _Default(OPENAI_URL)


class ServedModel:
    """A model behind an OpenAI-compatible server. Use it with `async with`, which closes its connections.

    Args:
        name: The model's name on the server.
        base_url: The server's address, such as "http://127.0.0.1:8000/v1". By default it is the usual address
            of `server`, or OpenAI's if there is no `server`. It is required for "vllm", "sglang" and
            "llama.cpp".
        server: Its kind: "openai", "anthropic", "gemini", "mistral", "openrouter", "azure", "vllm", "sglang",
            "llama.cpp" or "ollama". A provider's address implies its kind, but only OpenAI's also turns on
            choices. An unknown server is sent what most kinds share.
        api_key_env: The environment variable that holds the key. By default a provider's own address is sent
            the key in its usual variable, such as ANTHROPIC_API_KEY, and no other address is sent a key.
        header_env: Additional HTTP headers, each with the environment variable that holds its value, such as
            `{"anthropic-workspace-id": "WORKSPACE_ID"}`. The values are never stored.
        timeout: The most seconds to wait for one reply.
        attempts: How often a request is tried before it fails.
        patience: The most seconds to wait for a server that has answered, and then gone away.
        max_concurrency: The most requests in flight. Fewer are sent while the server answers 429. The
            default is 1,000, or 4 for "ollama".
        requests_per_minute: A limit on the rate of requests, or None.
        extra_body: Fields that are added to each request, or replace ours. A value of None removes a field.
        native_tools: Whether an agent's tools go through the chat API's tool calls. With False they are plain
            text, for a server or a chat template that has none.
        prompt_price: What a million tokens of prompts cost, in any currency, for a player's `usage`.
        reply_price: What a million tokens of replies cost.
        cache_write_price: What a million prompt tokens cost if the server reports them as written to its
            cache. The default is 1.25 times `prompt_price`.

    Attributes:
        chooses: Whether this kind of server can hold a reply to `Request.choices`.
        provider: The kind of server, for traces.
        refusal: The error with which every request fails, once the server has refused the key or stayed away
            for good. It is None until then, and again when the model is opened anew.

    Raises:
        MageError: A setting is invalid, or the key's variable is not set.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str = _USUAL_ADDRESS,
        server: Server | None = None,
        api_key_env: str | None = None,
        header_env: Mapping[str, str] | None = None,
        timeout: float = 300.0,
        attempts: int = 8,
        patience: float = 1800.0,
        max_concurrency: int | None = None,
        requests_per_minute: float | None = None,
        extra_body: Mapping[str, Any] | None = None,
        native_tools: bool = True,
        prompt_price: float | None = None,
        reply_price: float | None = None,
        cache_write_price: float | None = None,
    ) -> None:
        if not (base_url or server):  # as `os.environ.get` gives for an unset variable
            raise MageError(f"base_url must be an address, got {base_url!r}; for OpenAI, set server='openai'")
        self.name = name
        self._settings = ServedSettings(
            base_url=None if base_url is _USUAL_ADDRESS else base_url,
            server=server,
            api_key_env=api_key_env,
            header_env=dict(header_env) if header_env else None,
            timeout=timeout,
            attempts=attempts,
            patience=patience,
            requests_per_minute=requests_per_minute,
            extra_body=dict(extra_body or {}),
            native_tools=native_tools,
            **({} if max_concurrency is None else {"max_concurrency": max_concurrency}),
        ).with_server_defaults()
        self._prices = Prices(
            prompt_price=prompt_price, reply_price=reply_price, cache_write_price=cache_write_price
        )
        self._prices.check_prices()
        self._endpoint = Endpoint(name, self._settings)
        self._builder = RequestBuilder(name, self._settings, self._warn_once)
        self._overflows = OverflowDetector()
        self.base_url = self._endpoint.base_url
        self.chooses = self._builder.dialect.hold is not None
        self.provider = self._builder.dialect.provider
        self.refusal: EndpointClosed | None = None
        self._meter: Meter = nullcontext
        self._answers = 0
        self._model_id = name
        """As the server last gave it."""
        self._warned: set[str] = set()

    def _share(self, throttle: Throttle, meter: Meter) -> Self:
        """Use this throttle and meter. The arena has one throttle for each endpoint, and one budget."""
        self._endpoint.throttle, self._meter = throttle, meter
        return self

    async def __aenter__(self) -> Self:
        self.refusal = None
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._endpoint.close()

    async def complete(self, request: Request) -> Reply:
        """Ask the server for a reply, and try again after a fault that may pass.

        Args:
            request: The conversation, and how to sample the reply. With both `choices` and `think`, it takes
                two requests to the server.

        Returns:
            The reply, with the server's counts of tokens if it gave any. It has no token ids.

        Raises:
            ContextOverflow: The request does not fit the context, as the server's error or its usage shows.
            EndpointClosed: The key is refused or out of quota, or the server stayed away beyond `patience`.
            ModelError: The server refused the request, or every attempt failed.
            MageError: This kind of server does not support the `top_k`, `temperature` or `choices`.
        """
        if not (request.choices and request.think):
            return await self._answer(request)
        # No server can begin a restriction after so many tokens, so the thinking is a request of its own.
        thinking = replace(request, choices=None, think=0, max_tokens=request.think, tools=None)
        thought = await self._with_retries(partial(self._ask, thinking))
        assert thought.message
        messages = [*request.messages, thought.message, Message(role="user", content=request.follow_up)]
        return _joined(thought, await self._answer(replace(request, messages=messages, think=0)))

    async def _answer(self, request: Request) -> Reply:
        reply = await self._with_retries(partial(self._ask, request))
        if reply.truncated and reply.message and not reply.message.content.strip():
            self._warn_once(
                f"it spent all {request.max_tokens:,} tokens of a reply on reasoning, and gave no answer; "
                "raise max_tokens (and reflection.max_tokens, if it is set), or set thinking = false"
            )
        return reply

    async def _with_retries[Answer](
        self, ask: Callable[[], Awaitable[Answer]], attempts: int | None = None
    ) -> Answer:
        """Call `ask` until it answers, with a growing pause after each transient fault."""
        failures, answers, silent_since = 0, self._answers, None
        for attempt in count(1):
            try:
                return await ask()
            except Transient as transient:
                fault, cause = transient, self._endpoint.describe(transient.cause)
            if fault.kind == "gone" and self._answers == answers > 0:  # and not for this request alone
                silent_since = silent_since or monotonic()
                if monotonic() - silent_since >= self._settings.patience:
                    self.refusal = EndpointClosed(f"{cause} (for {self._settings.patience:g} s)")
                    continue
                if monotonic() - silent_since >= QUIET_WAIT_SECONDS:
                    self._warn_once(f"it does not answer; waiting for up to {self._settings.patience:g} s")
            elif fault.kind != "ours":
                failures, answers, silent_since = failures + 1, self._answers, None
                mistyped = fault.kind == "gone" and not answers and failures == ATTEMPTS_AT_A_NEW_ADDRESS
                if mistyped or failures == (attempts or self._settings.attempts):
                    break
            wait = min(0.25 * 2 ** min(attempt, 10), LONGEST_BACKOFF) if fault.wait is None else fault.wait
            log.info("retry", cause=cause, attempt=attempt, wait=wait)
            await sleep(min(wait, LONGEST_RETRY_AFTER) * _jitter.uniform(1, 1.25))
        raise ModelError(f"{cause} ({failures} attempts)")

    async def _ask(self, request: Request) -> Reply:
        body = self._builder.build_body(request)
        # No token is shorter than a byte, and the whole prompt may be written to the cache.
        prompt_limit = len(json.dumps(body, default=str)) + TEMPLATE_TOKENS
        usage = Usage(prompt_limit, most_reply_tokens(body) or request.max_tokens, prompt_limit)
        try:
            async with self._attempt(), self._meter(usage):
                sent_at = monotonic()
                completion = await self._endpoint.chat(body, usage, request.on_text)
        except Refused as refused:
            if REJECTED_STATE.search(refused.said) and any(m.provider_state for m in request.messages):
                messages = [m.model_copy(update={"provider_state": None}) for m in request.messages]
                return await self._ask(replace(request, messages=messages))
            self._builder.adapt_to(refused, request, body)
            if self._builder.build_body(request) == body:
                raise ModelError(f"{refused}{self._builder.suggest_remedy(refused, request, body)}") from None
            raise Transient("a field is refused", "ours", wait=0) from None
        seconds = monotonic() - sent_at
        may_drop_tools = "tools" in body and completion.is_from_llama_cpp and not completion.tool_calls
        if may_drop_tools and await self._endpoint.fetch_drops_tools():
            self._builder.disable_native_tools()
            if self._builder.build_body(request) != body:  # the tools may be in `extra_body`
                return await self._ask(request)
        reply = self._build_reply(request, completion, seconds, has_tools="tools" in body)
        completion = replace(completion, truncated=reply.truncated)
        if evidence := self._overflows.detect_overflow(self._builder.dialect, body, completion):
            raise ContextOverflow(self._endpoint.describe(evidence))
        if request.thinking is False and (completion.reasoning.strip() or completion.reasoning_tokens):
            self._warn_once("thinking = false has no effect: the replies still contain reasoning")
        return reply

    def _build_reply(
        self, request: Request, completion: Completion, seconds: float, *, has_tools: bool
    ) -> Reply:
        without_key, dialect = self._endpoint.without_key, self._builder.dialect
        self._model_id = without_key(completion.model) or self._model_id
        choice = completion.choice_among(dialect.labels(request.choices)) if request.choices else None
        content = without_key(completion.content) if choice is None else choice
        reasoning, made = without_key(completion.reasoning), completion.tool_calls if request.tools else ()
        if calls := [call.model_copy(update={"arguments": without_key(call.arguments)}) for call in made]:
            content = f"{content}\n{write_calls(calls)}".lstrip()
        # Providers require their reasoning back only in a conversation with tools.
        state = encode_state(self._builder.origin, content, completion.state) if has_tools else None
        tokens = completion.prompt_tokens, completion.reply_tokens, completion.cache_write_tokens
        return Reply(
            join_thinking(reasoning, content),
            message=Message(role="assistant", content=content, provider_state=state and without_key(state)),
            policy=f"served:{self._model_id}",
            truncated=completion.truncated and choice is None,
            choice=choice,
            prompt_tokens=completion.prompt_tokens,
            reply_tokens=completion.reply_tokens,
            cache_write_tokens=completion.cache_write_tokens,
            seconds=round(seconds, 4),
            tool_calls=tuple(calls),
            cost=self._prices.cost(*tokens),
            refusal=completion.refusal and without_key(completion.refusal),
        )

    def _warn_once(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(self._endpoint.describe(cause), MageWarning, 1)

    @asynccontextmanager
    async def _attempt(self) -> AsyncIterator[None]:
        """Enclose one attempt within the throttle's limits. It counts as answered unless it raises."""
        async with self._endpoint.throttle.turn():
            if self.refusal:
                raise copy(self.refusal)
            try:
                yield
            except EndpointClosed as closed:
                self.refusal = copy(closed)
                raise
            self._answers += 1
            self._endpoint.throttle.widen()


def _joined(thought: Reply, answer: Reply) -> Reply:
    """Join the reply that thought and the reply that chose into one."""

    def total(field: str) -> Any:
        parts = getattr(thought, field), getattr(answer, field)
        return None if None in parts else sum(parts)

    assert thought.message and answer.message
    return replace(
        answer,
        text=f"{thought.text}\n{answer.text}",
        message=Message(role="assistant", content=f"{thought.message.content}\n{answer.message.content}"),
        **{field: total(field) for field in _SUMMED_FIELDS},
    )
