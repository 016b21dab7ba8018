"""Calls a second against a stand-in that takes 200 ms to answer: the arena, and a bare `openai` client."""

import asyncio
import json
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any

import anyio
import openai

from arena import Config, rate, run_tournament
from benchmarks.timing import Timing
from mage_sdk import load_game

LATENCY = 0.2
CONCURRENCY = 256
CHOICE = {"message": {"role": "assistant", "content": "<action>bet</action>"}, "finish_reason": "stop"}
BODY = json.dumps({"model": "m", "choices": [CHOICE], "usage": {"prompt_tokens": 90, "completion_tokens": 6}})
RESPONSE = f"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {len(BODY)}\r\n\r\n{BODY}"


async def arena(calls: int) -> Timing:
    """All of a tournament, from its first call to its closed log. A match makes five calls."""
    with _stand_in() as url, TemporaryDirectory() as folder:
        players = {"served": {"model": "m", "base_url": url}, "bot": {"bot": "nash"}}
        settings = {"game": "kuhn", "matches": calls // 10, "concurrency": CONCURRENCY, "players": players}
        config = Config.model_validate(settings).resolved()
        started, cpu = perf_counter(), process_time()
        run = await run_tournament(config, folder)
        seconds, cpu = perf_counter() - started, process_time() - cpu
        made = sum(player.calls for player in rate(run).players)
    return Timing(made, seconds, {"CPU ms a call": 1000 * cpu / made})


async def bare(calls: int, raw: bool = False) -> Timing:
    """With `raw`, the client does not even parse the reply."""
    messages = [
        {"role": "system", "content": load_game("kuhn").rules(0)},
        {"role": "user", "content": "You hold K.\nActions: pass, bet"},
    ]
    body: Any = {"model": "m", "messages": messages, "max_tokens": 256}
    waiting = iter(range(calls))

    async def work() -> None:
        for _ in waiting:
            if raw:
                await client.post("/chat/completions", cast_to=bytes, body=body)
            else:
                await client.chat.completions.create(**body)

    with _stand_in() as url:
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            await client.chat.completions.create(**body)  # it imports much on first use
            started, cpu = perf_counter(), process_time()
            async with anyio.create_task_group() as tasks:
                for _ in range(CONCURRENCY):
                    tasks.start_soon(work)
            seconds, cpu = perf_counter() - started, process_time() - cpu
    return Timing(calls, seconds, {"CPU ms a call": 1000 * cpu / calls})


@contextmanager
def _stand_in() -> Iterator[str]:
    """In a process of its own, so that it takes none of the client's time."""
    context = get_context("spawn")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = context.Process(target=_serve, args=(listener, ready := context.Event()))
        process.start()
        try:
            ready.wait()
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, ready: Any) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while length := re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n")):
                await reader.readexactly(int(length[1]))
                await asyncio.sleep(LATENCY)
                writer.write(RESPONSE.encode())
        writer.close()

    async def main() -> None:
        server = await asyncio.start_server(answer, sock=listener, backlog=1024)
        ready.set()
        await server.serve_forever()

    asyncio.run(main())
