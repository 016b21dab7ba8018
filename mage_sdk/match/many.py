"""Plays many meta-episodes at once."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import anyio

from mage_sdk.match.meta_episode import MetaEpisode
from mage_sdk.records import Transcript
from mage_sdk.support.cancellation import check_not_cancelled
from mage_sdk.support.specs import whole_number
from mage_sdk.support.threads import TASKS_AT_ONCE, task_group
from mage_sdk.support.watchdog import watchdog

MAX_CONCURRENCY = 100_000


@asynccontextmanager
async def run_many(
    plans: Iterable[MetaEpisode], *, concurrency: int = 256
) -> AsyncIterator[AsyncIterator[Transcript]]:
    """Play many meta-episodes at once, as `async with run_many(plans) as transcripts`.

    Leaving the block cancels the matches still in play.

    Args:
        plans: The meta-episodes. Each is taken only when there is room for it, so there may be no end to
            them.
        concurrency: The most matches in play at a time, from 1 to 100,000.

    Yields:
        An async iterator of the transcripts, in the order that their matches end. A match that fails raises
        nothing, and has its transcript's `error` set.

    Raises:
        MageError: `concurrency` is not a whole number in that range.
    """
    whole_number("concurrency", concurrency, 1, MAX_CONCURRENCY)
    waiting = iter(plans)
    send, receive = anyio.create_memory_object_stream[Transcript](concurrency)
    workers = 0

    def start_worker() -> None:
        nonlocal workers
        workers += 1
        tasks.start_soon(work)

    async def work() -> None:
        nonlocal workers
        for plan in waiting:
            # Each worker starts the next, so that a few start in each round of the loop.
            for _ in range(min(2 if workers < 2 * TASKS_AT_ONCE else 1, concurrency - workers)):
                start_worker()
            transcript, _ = await play_in_worker(plan)
            await send.send(transcript)
        workers -= 1
        if not workers:
            send.close()

    with send, receive, watchdog(may_signal=True):  # one for all, and none unless a plan has a time limit
        async with task_group() as tasks:
            start_worker()
            yield receive
            tasks.cancel_scope.cancel()
            return
        check_not_cancelled(tasks)


async def play_in_worker(plan: MetaEpisode) -> tuple[Transcript, Exception | None]:
    """Play `plan` in a task that we cancel only through its task group. Return its error, if any."""
    return await plan._attempt(owns_task=True)
