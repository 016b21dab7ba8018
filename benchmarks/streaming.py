"""How the CPU time of a streamed reply grows with its chunk count. The reader receives every chunk.

Each function streams `TOTAL_CHUNK_COUNT` chunks in replies of `chunk_count`, so linear growth is equal speed.
"""

import json
from time import process_time

import anyio.lowlevel
from pydantic import BaseModel

from benchmarks.timing import Timing
from mage_sdk import Agent, FunctionModel, Request

TOTAL_CHUNK_COUNT = 30_000
CHUNK_LENGTH = 4
SENTENCE = 'If a < b, use "x[0]" and `f(y)`.\n'


class Answer(BaseModel):
    text: str = ""
    items: list[dict[str, int]] = []


async def measure_plain(chunk_count: int) -> Timing:
    return await _time_stream(_build_prose(chunk_count), chunk_count)


async def measure_thinking(chunk_count: int) -> Timing:
    return await _time_stream(f"<think>{_build_prose(chunk_count)}</think>Done.", chunk_count)


async def measure_typed_string(chunk_count: int) -> Timing:
    return await _time_stream(json.dumps({"text": _build_prose(chunk_count)}), chunk_count, Answer)


async def measure_typed_list(chunk_count: int) -> Timing:
    items = [{"price": 1000}] * (chunk_count // 4)
    return await _time_stream(json.dumps({"items": items}), chunk_count, Answer)


def _build_prose(chunk_count: int) -> str:
    return SENTENCE * (chunk_count * CHUNK_LENGTH // len(SENTENCE))


async def _time_stream(reply: str, chunk_count: int, output: type[Answer] | None = None) -> Timing:
    async def write(request: Request) -> str:
        assert request.on_text
        for index in range(1, chunk_count + 1):
            request.on_text(reply[: len(reply) * index // chunk_count])
            for _ in range(2):  # the reader needs two event loop iterations per chunk
                await anyio.lowlevel.checkpoint()
        return reply

    agent, reply_count = Agent(FunctionModel(write), decide="reply"), max(TOTAL_CHUNK_COUNT // chunk_count, 1)
    delta_count, started = 0, process_time()
    for _ in range(reply_count):
        async with agent.player().stream("Go.", output=output) as stream:
            async for _ in stream:
                delta_count += 1
                if output:
                    _ = stream.fields
            assert (await stream.move()).action
    seconds = process_time() - started
    notes = {"seconds per reply": seconds / reply_count, "deltas per reply": delta_count / reply_count}
    return Timing(reply_count * chunk_count, seconds, notes)
