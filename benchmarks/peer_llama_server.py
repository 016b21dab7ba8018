"""Play on `llama-server`, started on loopback, with a slot and a prompt cache for each match."""

import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
import openai
import torch

from benchmarks import workloads
from benchmarks.gguf_file import write_gguf
from benchmarks.peer_transformers import fill_in
from benchmarks.timing import Timing
from benchmarks.workloads import NEW_TOKENS
from mage_sdk import Reply, Request
from mage_sdk.engine.chat import Chat
from mage_sdk.engine.hardware import has_bfloat16

SLOT_TOKENS = 768
QUICKEST_TYPE = "BF16" if has_bfloat16(torch.device("cpu")) else "F16"


@dataclass
class Slot:
    client: openai.AsyncOpenAI
    chat: Chat
    number: int
    redrawn: int = 0

    async def complete(self, request: Request) -> Reply:
        generation = self.chat.begin(request, "peer", None)
        body = {
            "prompt": generation.tokens,
            "id_slot": self.number,
            "n_predict": NEW_TOKENS,
            "ignore_eos": True,
            "cache_prompt": True,
            "samplers": ["temperature"],
            "temperature": 1.0,
            "return_tokens": True,
        }
        for _ in range(10):
            try:
                seed = generation.rng.getrandbits(31)
                reply: Any = await self.client.post("/completion", cast_to=object, body=body | {"seed": seed})
            except openai.InternalServerError:  # its answer to a reply that is not valid UTF-8
                self.redrawn += 1
                continue
            fill_in([generation], [reply["tokens"][:NEW_TOKENS]])
            return self.chat.reply(request, generation)
        raise RuntimeError("llama-server failed ten times")


async def free_text(
    matches: int, episodes: int = 3, weight_type: str = QUICKEST_TYPE, options: str = "-fa on"
) -> Timing:
    chat = workloads.never_ending(workloads.make_chat())
    with TemporaryDirectory() as folder:
        write_gguf(model := Path(folder, "model.gguf"), weight_type)
        async with _server(model, matches, options) as client:
            slots = [Slot(client, chat, number) for number in range(matches)]
            timing = await workloads.time_free_text(slots.__getitem__, matches, episodes)
    timing.notes["redrawn"] = sum(slot.redrawn for slot in slots)
    return timing


@asynccontextmanager
async def _server(model: Path, slots: int, options: str) -> AsyncIterator[openai.AsyncOpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = (
        f"--host 127.0.0.1 --port {port} -t {torch.get_num_threads()} -np {slots} -c {slots * SLOT_TOKENS}"
    )
    command = ["llama-server", "-m", str(model), *f"{flags} --cache-ram 0 --no-ui {options}".split()]
    async with (
        await anyio.open_process(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}", api_key="none", max_retries=0) as client,
    ):
        try:
            await client.with_options(max_retries=12).get("/health", cast_to=object)  # until it is up
            yield client
        finally:
            server.kill()
