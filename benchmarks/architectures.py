"""48 requests on a shared prompt, for each kind of architecture, beside batched `generate`.

The models have random weights, SmolLM2-135M's width and vocabulary, and 8 layers.
"""

from collections.abc import Awaitable, Callable
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import anyio
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import workloads
from benchmarks.peer_transformers import SAMPLING, left_padded, load_plain
from benchmarks.timing import Timing
from benchmarks.workloads import DTYPE, MODEL, NEW_TOKENS
from mage_sdk import LocalModel, Message, Request, load_game

SHAPE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gemma3_text": {"sliding_window": 128},
    "smollm3": {},
    "phi3": {},
    "olmo2": {},
    "granite": {"logits_scaling": 8.0, "residual_multiplier": 0.22},
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384},
    "gpt_oss": {"num_local_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 384},
    "qwen3_5_text": {"linear_num_key_heads": 4, "linear_num_value_heads": 4},
}


async def beside_generate(matches: int = 48, rounds: int = 3, only: str = "") -> Timing:
    """The notes have our speed over the peer's, for each architecture. The two take turns in one process."""
    started, ratios = perf_counter(), {}
    rules = Message(role="system", content=load_game("tictactoe").rules(0))
    turns = [Message(role="user", content=f"Your move at table {number}.") for number in range(matches)]
    requests = [Request([rules, turn], max_tokens=NEW_TOKENS, seed=seed) for seed, turn in enumerate(turns)]
    for name in only.split() or ARCHITECTURES:
        with TemporaryDirectory() as folder:
            _save_model(name, folder)
            ratios[name] = await _ratio(folder, requests, rounds)
    return Timing(len(ratios), perf_counter() - started, ratios)


def _save_model(name: str, folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **SHAPE | tokens | ARCHITECTURES[name])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


async def _ratio(folder: str, requests: list[Request], rounds: int) -> float:
    async def ours() -> None:
        await model._run(lambda engine: engine.runner.forget())  # or a round would find its prompts cached
        async with anyio.create_task_group() as tasks:
            for request in requests:
                tasks.start_soon(model.complete, request)

    async def theirs() -> None:  # on the engine's thread, so that torch keeps one team of threads
        await model._run(lambda _: peer.generate(**left_padded(prompts), **SAMPLING))

    async with LocalModel(folder, dtype=DTYPE) as model:
        chat = workloads.never_ending(model._engine.backend.chat)
        prompts = [chat.begin(request, "peer", None).tokens for request in requests]
        peer = await model._run(lambda _: load_plain(folder))
        return median([await _seconds(theirs) / await _seconds(ours) for _ in range(rounds)])


async def _seconds(work: Callable[[], Awaitable[None]]) -> float:
    started = perf_counter()
    await work()
    return perf_counter() - started
