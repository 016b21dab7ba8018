"""Sends one request to one address, and turns each way in which it can fail into an exception."""

import json
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio
import anyio.lowlevel

from mage_sdk.messages import OnText
from mage_sdk.models.served import faults
from mage_sdk.models.served.choices import Fields
from mage_sdk.models.served.chunks import ChatChunks, Chunks
from mage_sdk.models.served.clients import (
    EVENTS,
    MAX_REPLY_MB,
    Clients,
    ReplyTooLarge,
    is_streamed,
    read_events,
)
from mage_sdk.models.served.completion import FILTER_NOTICE, MALFORMED, Completion
from mage_sdk.models.served.faults import Filtered, Refused, Transient, Unreadable
from mage_sdk.models.served.responses import ResponseChunks, to_chat_completion
from mage_sdk.models.served.settings import ServedSettings, provider_at, read_headers, read_key
from mage_sdk.models.served.throttle import Throttle
from mage_sdk.support.errors import ContextOverflow, EndpointClosed, ModelError, OutOfQuota
from mage_sdk.support.redaction import is_credential_name
from mage_sdk.support.texts import storable

if TYPE_CHECKING:
    import openai

SHORTEST_SECRET = 8
"""A shorter key is a placeholder, such as EMPTY, and may well be a word of a reply."""
_GATEWAY_TIMEOUTS = (504, 524)
"""The model behind the gateway may have gone on, and been billed."""


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    reply_tokens: int
    cache_write_tokens: int = 0


type Meter = Callable[[Usage], AbstractAsyncContextManager[object]]
"""A meter encloses each request. The usage starts as the most possible, and is lowered once it is known."""


class Endpoint:
    """The address of one model, with its key, its connections and its throttle."""

    def __init__(self, model: str, settings: ServedSettings) -> None:
        self.base_url = str(settings.base_url)
        self.throttle = Throttle(settings.max_concurrency, settings.requests_per_minute)
        self._model = model
        self._timeout = settings.timeout
        self._key = read_key(self.base_url, settings.api_key_env)
        self._headers = read_headers(settings.header_env)
        self._secrets = _list_secrets([self._key or "", *self._headers.values()])
        credentials = (value for name, value in self._headers.items() if is_credential_name(name))
        self._credentials = _list_secrets([self._key or "", *credentials])
        self._drops_tools: bool | None = None
        self._latency = 0.0
        """The seconds that the last answer took."""
        self._clients: anyio.lowlevel.RunVar[Clients | None] = anyio.lowlevel.RunVar("clients", None)

    async def close(self) -> None:
        if clients := self._clients.get():
            self._clients.set(None)
            with anyio.CancelScope(shield=True):
                await clients.close()

    async def chat(self, body: Fields, usage: Usage, on_text: OnText | None = None) -> Completion:
        """Send a body of the chat API or the Responses API, and lower `usage` to what was billed."""
        is_chat, chunks = "messages" in body, None
        if on_text and body.get("stream"):
            chunks = (ChatChunks if is_chat else ResponseChunks)(lambda text: on_text(self.without_key(text)))
        try:
            data = await self.post("/chat/completions" if is_chat else "/responses", body, usage, chunks)
        except Unreadable:
            return Completion()
        except Filtered:
            return Completion(refusal=FILTER_NOTICE, prompt_tokens=0, reply_tokens=0)
        except Refused as refused:
            if faults.OUTPUT_LIMIT not in refused.said:
                raise
            return Completion(truncated=True)
        if chunks and chunks.has_begun:
            completion = chunks.build_completion()
        else:
            completion = Completion.parse(data) if is_chat else Completion.parse(data, to_chat_completion)
        if not completion:
            raise Transient(f"the reply is not a chat completion{self._address_hint()}")
        if completion.error:
            return self._handle_body_error(completion.error)
        if completion.prompt_tokens is not None and completion.reply_tokens is not None:
            usage.prompt_tokens, usage.reply_tokens = completion.prompt_tokens, completion.reply_tokens
            usage.cache_write_tokens = completion.cache_write_tokens
        return completion

    def _handle_body_error(self, error: str) -> Completion:
        """Return the invalid reply that an `error` under the status 200 stands for, or else raise it."""
        if faults.FILTERED.search(error):
            return Completion(refusal=FILTER_NOTICE)
        if faults.NO_QUOTA.search(error):
            raise OutOfQuota(self.describe(f"out of quota, {error}"))
        if faults.OVERFLOW.search(error):
            raise ContextOverflow(self.describe(error))
        if faults.UNREADABLE in error:
            return Completion()
        raise Transient(f"the server gave up on the reply: {error}")

    async def post(self, url: str, body: Fields, usage: Usage, chunks: Chunks | None = None) -> bytes:
        """Return the body of the server's answer, unless that is streamed into `chunks`.

        `usage` is set to zero if nothing can have been billed.
        """
        import httpx2
        import openai

        sent_at = monotonic()
        try:
            with self._get_clients().lend() as client, anyio.fail_after(self._timeout):
                data = await (
                    _stream(client, url, body, chunks)
                    if chunks
                    else client.post(url, cast_to=bytes, body=body)
                )
        except TimeoutError:
            if self._latency > self._timeout / 2:  # answers, too, come late, so requests wait in its queue
                self.throttle.narrow(sent_at)
            raise Transient(f"no reply in {self._timeout:g} s") from None
        except ReplyTooLarge:
            raise ModelError(self.describe(f"its reply is larger than {MAX_REPLY_MB} MB")) from None
        except httpx2.RequestError, httpx2.SSEError:  # in the middle of a stream
            raise Transient("the connection was cut") from None
        except openai.APIConnectionError as error:
            if not isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise Transient("the connection was cut") from None
            usage.prompt_tokens = usage.reply_tokens = usage.cache_write_tokens = 0
            raise Transient("cannot connect", "gone") from None
        except openai.APIStatusError as error:
            if error.status_code == 500 and faults.UNREADABLE in error.response.text:
                raise Unreadable("the model wrote bytes that are no text") from None
            if error.status_code not in _GATEWAY_TIMEOUTS and faults.OUTPUT_LIMIT not in error.response.text:
                usage.prompt_tokens = usage.reply_tokens = usage.cache_write_tokens = 0
            raise self._classify(error, sent_at) from None
        self._latency = monotonic() - sent_at
        return data

    async def fetch_drops_tools(self) -> bool:
        """Return whether llama.cpp reports that its chat template omits tools. False if it does not say."""
        import openai

        if self._drops_tools is not None:
            return self._drops_tools
        url, drops_tools = f"{self.base_url.removesuffix('/v1')}/props", False
        try:
            with (
                suppress(openai.APIStatusError, ReplyTooLarge, *MALFORMED),  # a proxy may not serve this path
                self._get_clients().lend() as client,
                anyio.fail_after(self._timeout),
            ):
                data = await client.get(url, cast_to=bytes, options={"params": {"model": self._model}})
                capabilities = json.loads(data)["chat_template_caps"]
                drops_tools = not capabilities["supports_tools"]
        except TimeoutError, openai.APIConnectionError:  # the next reply tries again
            return False
        self._drops_tools = drops_tools
        return drops_tools

    def _get_clients(self) -> Clients:
        self._clients.set(clients := self._clients.get() or Clients(self.base_url, self._key, self._headers))
        return clients

    def without_key(self, text: str) -> str:
        """Redact the credentials in a reply. Another header's value may be ordinary text."""
        return _redact_secrets(text, self._credentials)

    def describe(self, cause: str) -> str:
        """Return `cause` as one short line that names the model and its address, with secrets redacted."""
        cause = storable(" ".join(_redact_secrets(cause, self._secrets).split())[:300])
        return f"{self._model} at {self.base_url}: {cause}"

    def _classify(self, error: openai.APIStatusError, sent_at: float) -> Exception:
        """Return the exception for an HTTP error: a `Transient` if another attempt may succeed."""
        status, said = error.status_code, error.response.text
        detail = error.body.get("message", said) if isinstance(error.body, dict) else said
        cause, wait = f"HTTP {status}: {detail}", faults.retry_after(error.response.headers, said)
        if status < 500 and faults.FILTERED.search(said):
            return Filtered(self.describe(cause))
        if (status == 402 and wait is None) or faults.NO_QUOTA.search(said):
            return OutOfQuota(self.describe(f"out of quota, {cause}"))
        if status == 401 or faults.BAD_KEY.search(said):
            hint = "" if self._key else "; none was sent, so name its variable in api_key_env"
            return EndpointClosed(self.describe(f"the key is refused, {cause}") + hint)
        if status in (402, 429):
            return Transient(cause, "ours" if self.throttle.narrow(sent_at) else "failed", wait)
        if faults.OVERFLOW.search(said):
            return ContextOverflow(self.describe(cause))
        if status in (408, 409) or status >= 500:
            return Transient(cause, "gone" if status in (502, 503) else "failed", wait)
        if status in (400, 422) or faults.NEEDS_RESPONSES.search(said):
            return Refused(self.describe(cause), _redact_secrets(said, self._secrets))
        return ModelError(self.describe(cause) + (self._address_hint() if status in (404, 405) else ""))

    def _address_hint(self) -> str:
        """Return advice on `base_url` if its path is not the usual one, and else an empty text."""
        path = "/" + (provider_at(self.base_url).address or "/v1").split("//")[-1].partition("/")[2]
        return "" if urlsplit(self.base_url).path.endswith(path) else f"; base_url usually ends in {path}"


def _list_secrets(values: Iterable[str]) -> list[str]:
    """Return the texts to redact, longest first: each value, its part after `Bearer`, and JSON escapes."""
    texts = {text for value in values for text in (value, value.rpartition(" ")[2])}
    forms = {
        form for text in texts if len(text) >= SHORTEST_SECRET for form in (text, text.replace("/", "\\/"))
    }
    return sorted(forms, key=len, reverse=True)


def _redact_secrets(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "[key]")
    return text


async def _stream(client: openai.AsyncOpenAI, url: str, body: Fields, chunks: Chunks) -> bytes:
    import httpx2

    options: openai.RequestOptions = {"headers": {"Accept": f"application/json, {EVENTS}"}}
    response = await client.post(url, cast_to=httpx2.Response, body=body, options=options, stream=True)
    if not is_streamed(response):
        return response.content
    await read_events(response, chunks)
    return b""
