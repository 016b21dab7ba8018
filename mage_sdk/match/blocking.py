"""Offers the SDK without `await`, for scripts, notebooks and threaded servers."""

import atexit
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from functools import partial
from inspect import iscoroutine
from math import isnan
from threading import Event, Lock, get_ident
from typing import Any, Self

import anyio
from anyio.from_thread import start_blocking_portal

from mage_sdk.agents.agent import Agent
from mage_sdk.match.blocking_player import BlockingPlayer
from mage_sdk.match.many import run_many
from mage_sdk.match.meta_episode import MetaEpisode
from mage_sdk.records import Transcript
from mage_sdk.support.cancellation import isolate_cancellation
from mage_sdk.support.errors import MageError

_CLOSED = "this Blocking has been closed"


class Blocking:
    """Runs the SDK's async calls from ordinary code, on an event loop in a thread of its own.

    Any number of threads may call at once, and their calls share batches. Use it in a `with` block, or call
    `close`; one that is left open is closed when Python exits. It cannot be used after a fork, or by a hook
    or a model that it is running.
    """

    def __init__(self) -> None:
        self._opened = ExitStack()
        self._portal = self._opened.enter_context(start_blocking_portal())
        self._opened.callback(self._portal.call, self._portal.stop, True)
        self._process, self._thread = os.getpid(), self._portal.call(get_ident)
        self._lock = Lock()
        self._closed = False
        self._calls: dict[Future[Any], Event] = {}
        """The calls in flight. Each event is set once its task has ended, which is after any cancellation."""
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the calls in flight, close all that was opened, and stop the event loop.

        Raises:
            MageError: It is called after a fork, or from the event loop's own thread.
        """
        self._check_caller()
        with self._lock:
            self._closed, calls = True, dict(self._calls)
        for future, ended in calls.items():
            future.cancel()
            ended.wait()
        atexit.unregister(self._close_at_exit)
        self._opened.close()

    def open[Result](self, resource: AbstractAsyncContextManager[Result]) -> Result:
        """Enter an async context manager, and keep it open until `close`.

        Args:
            resource: A model, or what `load_agent` returns.

        Returns:
            What `async with resource` would give.

        Raises:
            MageError: `resource` is no async context manager, or this `Blocking` is closed or cannot be used
                from here.
        """
        self._check_open()
        if not isinstance(resource, AbstractAsyncContextManager):
            raise MageError(f"open takes a model or load_agent(…), not {type(resource).__name__}")
        return self._opened.enter_context(self._portal.wrap_async_context_manager(resource))

    def call[Result](
        self, function: Callable[..., Awaitable[Result]], *arguments: Any, timeout: float | None = None
    ) -> Result:
        """Run an async function on the event loop, and wait for it. A timeout or Ctrl-C cancels it.

        Args:
            function: The function itself, such as `plan.run` and not `plan.run()`.
            *arguments: Its positional arguments.
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            What the function returns. What it raises is raised here.

        Raises:
            TimeoutError: The timeout has passed.
            MageError: `function` is a coroutine, `timeout` is no number, or this `Blocking` is closed, even
                during the call, or cannot be used from here.
        """
        if iscoroutine(function):
            function.close()
            raise MageError("call takes an async function and its arguments: write plan.run, not plan.run()")
        if not (timeout is None or (isinstance(timeout, int | float) and not isnan(timeout))):
            raise MageError(f"a timeout is a number of seconds, not {timeout!r}")
        ended = Event()

        async def work() -> Result:
            try:
                with anyio.fail_after(timeout), isolate_cancellation("the function", owns_task=True):
                    return await function(*arguments)
            finally:
                ended.set()

        self._check_caller()  # before the lock, whose holder may be waiting for the loop
        with self._lock:
            self._check_open()
            future = self._portal.start_task_soon(work)
            self._calls[future] = ended
        try:
            return future.result()
        except CancelledError:
            if not future.cancelled():  # `function` raised it
                raise
            raise MageError(_CLOSED) from None
        finally:
            future.cancel()
            ended.wait()
            with self._lock:
                del self._calls[future]

    def player(self, agent: Agent, rules: str = "", **options: Any) -> BlockingPlayer:
        """Make a player of `agent` whose methods need no `await`.

        Args:
            agent: The agent that plays.
            rules: The text that tells it the task.
            **options: The keywords of `Agent.player`.

        Returns:
            A new player that runs on this event loop.

        Raises:
            MageError: `agent` is no `Agent`, or `Agent.player` refuses an option.
        """
        if not isinstance(agent, Agent):
            raise MageError(f"player takes an Agent, such as Agent(model), not {type(agent).__name__}")
        return BlockingPlayer(self, agent.player(rules, **options))

    @contextmanager
    def run_many(
        self, plans: Iterable[MetaEpisode], *, concurrency: int = 256
    ) -> Iterator[Iterator[Transcript]]:
        """Play many meta-episodes at once, as `mage_sdk.run_many` does, but with plain `with` and `for`.

        Args:
            plans: The meta-episodes. Each is taken only when there is room for it.
            concurrency: The most matches in play at a time, from 1 to 100,000.

        Yields:
            An iterator of the transcripts, in the order that their matches end. A match that fails has its
            transcript's `error` set.

        Raises:
            MageError: `concurrency` is out of range, or this `Blocking` is closed or cannot be used from
                here.
        """
        with self._block(run_many(plans, concurrency=concurrency)) as stream:
            yield iter(partial(self.call, anext, stream, None), None)

    @contextmanager
    def _block[Result](self, block: AbstractAsyncContextManager[Result]) -> Iterator[Result]:
        self._check_open()
        try:
            with self._portal.wrap_async_context_manager(block) as entered:
                yield entered
        except RuntimeError:
            self._check_open()  # the portal raises this if it has stopped in the meantime
            raise

    def _close_at_exit(self) -> None:
        """Close at exit. Any later, Python has frozen the loop's thread, and anyio would wait for ever."""
        if os.getpid() == self._process:
            self.close()

    def _check_open(self) -> None:
        self._check_caller()
        if self._closed:
            raise MageError(_CLOSED)

    def _check_caller(self) -> None:
        """Refuse a call from a forked process or from the loop's own thread. Either would wait for ever."""
        if os.getpid() != self._process:
            raise MageError("a Blocking does not survive a fork; make one in each worker process")
        if get_ident() == self._thread:
            raise MageError("a hook or a model cannot wait for the Blocking that runs it")
