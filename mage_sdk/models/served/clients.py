"""`openai` clients for one address, each lent to a few requests at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import anyio

from mage_sdk.models.served.chunks import Chunks

if TYPE_CHECKING:
    import httpx2
    import openai

OPENAI_URL = "https://api.openai.com/v1"
REQUESTS_EACH = 8
"""A client looks at all of its connections for each request, so one for hundreds is slow."""
CONNECT_SECONDS = 10
MAX_REPLY_MB = 16
EVENTS = "text/event-stream"


class ReplyTooLarge(Exception):
    """Raised in place of reading more than `MAX_REPLY_MB` of one reply."""


class Clients:
    """A pool of `openai` clients for one address. It belongs to one event loop."""

    def __init__(self, base_url: str, key: str | None, headers: Mapping[str, str] | None = None) -> None:
        import httpx2

        self._base_url = base_url
        self._key = key or "none"  # a client needs some key
        self._headers = dict(headers or {})
        self._certificates = httpx2.create_ssl_context()  # loading them is most of making a client
        self._all: list[openai.AsyncOpenAI] = []
        self._free: list[openai.AsyncOpenAI] = []

    @contextmanager
    def lend(self) -> Iterator[openai.AsyncOpenAI]:
        if not self._free:
            self._all.append(self._new())
            self._free += self._all[-1:] * REQUESTS_EACH
        client = self._free.pop()
        try:
            yield client
        finally:
            self._free.append(client)

    async def close(self) -> None:
        for client in self._all:
            await client.close()

    def _new(self) -> openai.AsyncOpenAI:
        import openai

        # Its retries would multiply ours, and its timeout is for each read, not for the whole reply.
        client = openai.AsyncOpenAI(
            base_url=self._base_url,
            api_key=self._key,
            max_retries=0,
            timeout=openai.Timeout(None, connect=CONNECT_SECONDS),
            http_client=openai.DefaultAsyncHttpxClient(
                verify=self._certificates, event_hooks={"response": [_read_within_limit]}
            ),
        )
        if self._base_url != OPENAI_URL:
            # It has read these from OPENAI_* variables. The headers may hold keys, and would replace ours.
            client.organization, client.project, client._custom_headers = None, None, {}
        client._custom_headers = {**client._custom_headers, **self._headers}
        return client


async def read_events(response: httpx2.Response, chunks: Chunks) -> None:
    """Give `chunks` the data of each event of a streamed reply."""
    import httpx2

    try:
        with anyio.CancelScope() as reading:
            async for event in httpx2.EventSource(response, max_event_size=MAX_REPLY_MB * 10**6):
                chunks.add(event.data)
                if chunks.size > MAX_REPLY_MB * 10**6:
                    reading.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await response.aclose()
    if reading.cancel_called:
        raise ReplyTooLarge


def is_streamed(response: httpx2.Response) -> bool:
    """Say whether events were asked for, and come. A server may ignore `stream`, and answer whole."""
    sends_events = response.headers.get("content-type", "").lower().startswith(EVENTS)
    return sends_events and response.is_success and EVENTS in response.request.headers.get("accept", "")


async def _read_within_limit(response: httpx2.Response) -> None:
    """Read a reply's body before the client does, since it would read one of any size."""
    if is_streamed(response):
        return
    body = bytearray()
    # Cancelling the next read closes every generator beneath this loop, and leaving the loop would not.
    with anyio.CancelScope() as reading:
        async for part in response.aiter_bytes():
            if len(body) + len(part) > MAX_REPLY_MB * 10**6:
                reading.cancel()
            else:
                body += part
    if reading.cancel_called:
        raise ReplyTooLarge
    response._content = bytes(body)  # as `aread` leaves it
