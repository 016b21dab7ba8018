"""User code that raises a cancellation although its caller was not cancelled."""

import asyncio

import anyio
import pytest


def raise_cancellation(*arguments, **keywords):
    """Raise what `result()` raises on a cancelled asyncio future."""
    raise asyncio.CancelledError


async def await_cancelled_task(*arguments, **keywords):
    """Await an asyncio task that its owner cancels. Under trio, only raise the same exception."""
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        raise_cancellation()
    task = asyncio.create_task(asyncio.Event().wait())
    asyncio.get_running_loop().call_soon(task.cancel)
    await task


async def cancel_current_task(*arguments):
    """Call `Task.cancel` on the caller's task, as a library's own timeout may."""
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        pytest.skip("trio has no Task.cancel")
    asyncio.current_task().cancel()
    await asyncio.sleep(0)
