"""Whether opening and closing a model again and again grows the process."""

from time import perf_counter

import psutil

from benchmarks.timing import Timing
from benchmarks.workloads import DTYPE, MODEL
from mage_sdk import LocalModel, Message, Request


async def open_and_close(matches: int = 20) -> Timing:
    started, sizes = perf_counter(), []
    for _ in range(matches):
        async with LocalModel(MODEL, dtype=DTYPE) as model:
            await model.complete(Request([Message(role="user", content="Hello.")], max_tokens=4))
        del model
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    notes = {f"MB after {count}": sizes[count - 1] for count in (1, 2, matches // 2, matches)}
    return Timing(matches, perf_counter() - started, notes)
