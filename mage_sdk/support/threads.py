"""Opens task groups and waits for work on other threads, under asyncio and trio alike."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from threading import Lock, Thread
from typing import Any

import anyio
import anyio.abc
import anyio.lowlevel
import anyio.to_thread

TASKS_AT_ONCE = 4
"""The tasks started or woken in one round of the event loop. A whole batch would hold up all else on it."""


class _Waker:
    """Sets one loop's events from any thread, a few in each round of that loop."""

    def __init__(self) -> None:
        self._due: deque[anyio.Event] = deque()
        self._lock = Lock()

    def wake(self, event: anyio.Event, loop: Any) -> None:
        with self._lock:
            self._due.append(event)
            if len(self._due) > 1:
                return
        self._schedule(loop)

    def _schedule(self, loop: Any) -> None:
        # anyio's own way in from a thread blocks until the loop answers, which would stall the engine.
        is_asyncio = isinstance(loop, asyncio.AbstractEventLoop)
        with suppress(RuntimeError):  # the loop has ended, so nobody waits
            (loop.call_soon_threadsafe if is_asyncio else loop.run_sync_soon)(self._wake_some, loop)

    def _wake_some(self, loop: Any) -> None:
        with self._lock:
            for _ in range(min(TASKS_AT_ONCE, len(self._due))):
                self._due.popleft().set()
            if not self._due:
                return
        if isinstance(loop, asyncio.AbstractEventLoop):  # this is the loop's thread, which needs no waking
            loop.call_soon(self._wake_some, loop)
        else:
            self._schedule(loop)


_waker: anyio.lowlevel.RunVar[_Waker | None] = anyio.lowlevel.RunVar("waker", None)


async def until_done(future: Future[Any]) -> None:
    done, loop = anyio.Event(), anyio.lowlevel.current_token().native_token
    if (waker := _waker.get()) is None:
        _waker.set(waker := _Waker())
    future.add_done_callback(lambda _: waker.wake(done, loop))
    await done.wait()


async def result_of[Result](future: Future[Result]) -> Result:
    """Wait for `future`. If the waiting task is cancelled, so is the future."""
    try:
        await until_done(future)
    finally:
        future.cancel()
    return future.result()


def start_thread[Result](work: Callable[..., Result], *arguments: Any) -> tuple[Future[Result], Thread]:
    """Start `work` on a thread that ends with it. A pool's thread would outlive it, and hold up the exit."""
    future = Future[Result]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    thread = Thread(target=copy_context().run, args=(run,), name="mage-blocking", daemon=True)
    thread.start()
    return future, thread


class ThreadLimit:
    """Limits the threads of one function, including those that still run after their call has timed out.

    The limit is the `total_tokens` of anyio's default thread limiter. Hold that limiter during each call, so
    that only a thread which has outlived its call can make `start_thread` wait.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._thread_count = 0
        self._next_exit = Future[None]()

    async def start_thread[Result](
        self, work: Callable[..., Result], *arguments: Any
    ) -> tuple[Future[Result], Thread]:
        """Start `work` once the thread count is below the limit. Await this within the call's timeout."""
        limit = anyio.to_thread.current_default_thread_limiter().total_tokens
        while True:
            with self._lock:
                if self._thread_count < limit:
                    future, thread = start_thread(work, *arguments)
                    self._thread_count += 1
                    break
                next_exit = self._next_exit
            await until_done(next_exit)
        future.add_done_callback(self._release)
        return future, thread

    def _release(self, _: object) -> None:
        with self._lock:
            self._thread_count -= 1
            exited, self._next_exit = self._next_exit, Future()
        exited.set_result(None)


async def run_in_thread[Result](work: Callable[..., Result], *arguments: Any) -> Result:
    """Run blocking work on a thread, and wait for its end even if the enclosing scope is cancelled."""
    future, thread = start_thread(work, *arguments)
    with anyio.CancelScope(shield=True):
        await until_done(future)
    thread.join()
    return future.result()


@asynccontextmanager
async def in_background(work: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Run `work`, which must raise no error, in a task that is cancelled and awaited when the block ends.

    Unlike a task group, this may enclose an async generator's `yield`, as a server's streamed answer needs.
    """
    scope, ended = anyio.CancelScope(), anyio.Event()

    async def run() -> None:
        try:
            with scope:
                await work()
        finally:
            ended.set()

    task: object
    if isinstance(anyio.lowlevel.current_token().native_token, asyncio.AbstractEventLoop):
        task = asyncio.create_task(run())
    else:
        import trio

        task = trio.lowlevel.spawn_system_task(run, context=copy_context())
    try:
        yield
    finally:
        scope.cancel()
        with anyio.CancelScope(shield=True):
            await ended.wait()
        del task  # asyncio keeps only a weak reference to it


@asynccontextmanager
async def task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """Open an anyio task group that raises a lone exception as it is, and not inside a group."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error
