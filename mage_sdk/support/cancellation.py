"""Distinguishes the cancellation of the current task from a cancellation that user code only raises.

On asyncio, awaiting a task that its owner cancels raises `CancelledError` in a task that nobody cancelled.
If that exception reaches a task group, the group cancels all of its other tasks and reports no error.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

import anyio
import anyio.abc

from mage_sdk.support.errors import MageError


class CallCancelled(MageError):
    """Raised in place of a cancellation that the caller did not request."""


@contextmanager
def isolate_cancellation(
    callee: str, error_type: type[Exception] = CallCancelled, *, owns_task: bool = False
) -> Iterator[None]:
    """Convert a `CancelledError` from the block to `error_type`, unless the current task is being cancelled.

    Args:
        callee: The subject of the error message, such as "the tool".
        error_type: The exception to raise. It is constructed from the message.
        owns_task: Whether we created the current task and cancel it only through a cancel scope. A call to
            its `Task.cancel` then came from user code, and is converted too. Set this only on the outermost
            block of the task, because an `asyncio.timeout` around the block also calls `Task.cancel`.
    """
    try:
        yield
    except asyncio.CancelledError as error:
        if task := _get_current_task():
            if anyio.current_effective_deadline() == -inf or (task.cancelling() and not owns_task):
                raise
            while task.cancelling():
                task.uncancel()
        raise error_type(f"{callee} raised CancelledError, but its caller was not cancelled") from error


def check_not_cancelled(tasks: anyio.abc.TaskGroup) -> None:
    """Raise `CallCancelled` if `tasks`, which has exited and which we did not cancel, was cancelled."""
    if tasks.cancel_scope.cancel_called:
        raise CallCancelled("code outside a match raised CancelledError, but its caller was not cancelled")


def _get_current_task() -> asyncio.Task[object] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # under trio, or on a thread without an event loop
        return None
