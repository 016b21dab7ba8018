"""Holds the requests to one endpoint within its limits, and backs off when it says that they are too many."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

import anyio


class Throttle:
    """As in TCP, the limit halves at a refusal, and grows by one for each limit's worth of answers.

    It holds nothing of an event loop's while it is idle, so one loop after another may use it.
    """

    def __init__(self, max_concurrency: int, requests_per_minute: float | None) -> None:
        self.limit = float(max_concurrency)
        self._most = max_concurrency
        self._gap = 60 / requests_per_minute if requests_per_minute else 0.0
        self._in_flight = 0
        self._waiting: deque[anyio.Event] = deque()
        self._next_start = 0.0
        self._halved_at = float("-inf")

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await self._enter()
        try:
            if self._gap:
                start = max(self._next_start, monotonic())
                self._next_start = start + self._gap
                await anyio.sleep(max(start - monotonic(), 0))
            yield
        finally:
            self._leave()

    def widen(self) -> None:
        self.limit = min(self.limit + 1 / self.limit, self._most)

    def narrow(self, sent_at: float) -> bool:
        """Halve the limit after a refusal, and return whether there was any concurrency to give up.

        Requests that were sent together count as one refusal.
        """
        if sent_at <= self._halved_at:
            return True
        width = min(self.limit, self._in_flight)
        self.limit, self._halved_at = max(width / 2, 1), monotonic()
        return width >= 2

    async def _enter(self) -> None:
        if not self._waiting and self._in_flight + 1 <= self.limit:
            self._in_flight += 1
            return
        self._waiting.append(admitted := anyio.Event())
        try:
            await admitted.wait()
        except BaseException:
            if admitted.is_set():
                self._leave()
            else:
                self._waiting.remove(admitted)
            raise

    def _leave(self) -> None:
        self._in_flight -= 1
        while self._waiting and self._in_flight + 1 <= self.limit:
            self._in_flight += 1
            self._waiting.popleft().set()
