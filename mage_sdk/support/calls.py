"""Calls the code of a game or a bot, which may never return, within a time limit."""

import signal
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from math import inf
from traceback import extract_tb
from types import coroutine
from typing import Any

import anyio
import anyio.to_thread

from mage_sdk.support.cancellation import isolate_cancellation
from mage_sdk.support.errors import MageError
from mage_sdk.support.threads import ThreadLimit, start_thread, until_done
from mage_sdk.support.watchdog import Interruptible, Overdue

GRACE_SECONDS = 2.0
"""How long a match that is cancelled or out of time waits for a call on a thread to end."""


class Caller:
    """Makes one match's calls to its game, or to one of its bots. Each may take `seconds`."""

    def __init__(
        self,
        who: str,
        seconds: float | None,
        thread: Interruptible,
        limit: str = "time_limit",
        thread_limit: ThreadLimit | None = None,
    ) -> None:
        self._who = who
        self._limit = limit
        """The name of the setting that gave `seconds`."""
        self._seconds = seconds or inf
        self._thread = thread
        self._thread_limit = thread_limit
        self._left_behind: Future[Any] | None = None
        self._timeout_scope: anyio.CancelScope | None = None
        """That of the last `finish`. If it encloses a call on a thread, it expires before that call's own."""

    def call[Result](self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work` on this thread. Every step of a match comes through here, so it is kept flat."""
        thread = self._thread
        try:
            try:
                thread.running = self._seconds, arguments
                return work(*arguments)
            finally:
                thread.running = None
                if thread.interrupting:
                    thread.take_interrupt()
        except Overdue as overdue:
            raise self._too_slow(overdue) from None
        except CancelledError:
            with isolate_cancellation(self._who):
                raise
        except SystemExit as end:
            if callable(signal.getsignal(signal.SIGTERM)):  # the host's handler may have raised it here
                raise
            raise MageError(f"{self._who} called sys.exit({end.code!r})") from end

    async def finish[Result](self, result: Awaitable[Result] | Result) -> Result:
        """Await what a call has returned, if it can be awaited."""
        if not isinstance(result, Awaitable):
            return result
        with anyio.move_on_after(self._seconds) as self._timeout_scope:
            return await self._step_through(result.__await__())
        raise self._too_slow()

    async def call_in_thread[Result](self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work` on a thread of its own. The time that it waits for a thread does not count."""
        async with anyio.to_thread.current_default_thread_limiter():
            return await self._in_thread(work, *arguments)

    async def clean_up_in_thread(self, work: Callable[[], object]) -> None:
        """Call `work` even if the match is cancelled. It follows a call left behind, once that returns."""
        if self._left_behind:
            self._left_behind.add_done_callback(lambda _: start_thread(work))
        else:
            await self._in_thread(work)

    async def _in_thread[Result](self, work: Callable[..., Result], *arguments: Any) -> Result:
        calls = Interruptible()
        caller = Caller(self._who, self._seconds, calls, self._limit)
        future: Future[Result]
        if self._thread_limit:  # `finish` bounds this wait
            future, thread = await self._thread_limit.start_thread(caller.call, work, *arguments)
        else:
            future, thread = start_thread(caller.call, work, *arguments)
        calls.thread, is_late = thread.ident or 0, False
        try:
            with anyio.move_on_after(self._seconds):
                await until_done(future)
            is_late = not future.done()
        finally:
            if not future.done():
                if is_late or (self._timeout_scope and self._timeout_scope.cancel_called):
                    calls.interrupt(calls.running)
                self._left_behind = future
                with anyio.move_on_after(GRACE_SECONDS, shield=True):
                    await until_done(future)
            if future.done():
                self._left_behind = None
                thread.join()
        if is_late:
            raise (future.done() and future.exception()) or self._too_slow()
        return future.result()

    @coroutine
    def _step_through[Result](self, steps: Generator[Any, Any, Result]) -> Generator[Any, Any, Result]:
        """Await a coroutine with each step as a call, since no timeout fires while it holds the loop."""
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            try:
                awaited = self.call(resume, value)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            try:
                resume, value = steps.send, (yield awaited)
            except BaseException as error:
                resume, value = steps.throw, error

    def _too_slow(self, interrupt: Overdue | None = None) -> MageError:
        message = f"{self._who} did not return within the {self._limit} of {self._seconds:g} seconds"
        frames = extract_tb(interrupt.__traceback__ if interrupt else None)
        if frame := next((f for f in reversed(frames) if f.filename not in _OUR_FILES), None):
            message += f" ({frame.filename}, line {frame.lineno})"
        return MageError(message)


def finished(result: Any) -> Any:
    """Return what a call returned, after awaiting it if it can be. This is for code with no event loop."""

    async def wait() -> Any:
        return await result

    return anyio.run(wait) if isinstance(result, Awaitable) else result


_OUR_FILES = {function.__code__.co_filename for function in (Caller.call, Interruptible.interrupt)}
