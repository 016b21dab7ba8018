"""Play on plain transformers: padded forward passes, `generate`, and `generate_batch`."""

import logging
from collections.abc import Callable
from typing import Any

import anyio
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks import workloads
from benchmarks.timing import Timing
from benchmarks.workloads import DEVICE, DTYPE, MODEL, NEW_TOKENS, ON_CPU
from mage_sdk import Reply, Request
from mage_sdk.engine.chat import Chat
from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.engine.tuning import keep_freed_memory

SAMPLING = {
    "do_sample": True,
    "top_k": 0,
    "max_new_tokens": NEW_TOKENS,
    "eos_token_id": -1,
    "pad_token_id": 0,
}


class InRounds:
    """Waits until every match has asked, and answers in batches of like length, to pad the least."""

    chooses = True

    def __init__(self, chat: Chat, answer: Callable[[list[Generation]], None], batch: int) -> None:
        self._chat, self._answer, self._batch = chat, answer, batch
        self._waiting: list[Generation] = []

    async def complete(self, request: Request) -> Reply:
        generation = self._chat.begin(request, "peer", None)
        self._waiting.append(generation)
        seen = 0
        while seen != len(self._waiting) and not generation.done:
            seen = len(self._waiting)
            await anyio.sleep(0.002)
        if not generation.done:
            # On the event loop's own thread: nothing else has work, and torch keeps its one team of threads.
            waiting, self._waiting = sorted(self._waiting, key=lambda each: len(each.tokens)), []
            with torch.no_grad():
                for start in range(0, len(waiting), self._batch):
                    self._answer(waiting[start : start + self._batch])
        return self._chat.reply(request, generation)


def load_plain(name: str = MODEL, dtype: str = DTYPE) -> Any:
    keep_freed_memory()  # it helps any torch program, so the peers have it too
    torch.backends.cuda.enable_cudnn_sdp(False)  # and so does this
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)


def left_padded(rows: list[list[int]]) -> dict[str, torch.Tensor]:
    width = max(map(len, rows))
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=DEVICE)
    return {
        "input_ids": torch.tensor([[0] * (width - len(row)) + row for row in rows], device=DEVICE),
        "attention_mask": mask,
    }


def last_logits(model: Any, rows: list[list[int]]) -> torch.Tensor:
    inputs = left_padded(rows)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    logits: torch.Tensor = model(**inputs, position_ids=positions, use_cache=False, logits_to_keep=1).logits
    return logits[:, -1]


def padded_chooser(model: Any, batch: int) -> InRounds:
    def choose(generations: list[Generation]) -> None:
        logits = last_logits(model, [generation.tokens for generation in generations])
        legal = logits.gather(1, torch.tensor([g.allowed for g in generations], device=DEVICE))
        for generation, logprobs in zip(generations, legal.float().log_softmax(1).cpu(), strict=True):
            allowed = generation.allowed or ()
            (place,) = generation.rng.choices(range(len(allowed)), logprobs.exp().tolist())
            generation.accept(allowed[place], float(logprobs[place]))

    return InRounds(workloads.make_chat(), choose, batch)


async def kuhn(matches: int, batch: int = 16 if ON_CPU else 256) -> Timing:
    _, seconds = await workloads.play(workloads.kuhn(padded_chooser(load_plain(), batch), matches))
    return Timing(matches, seconds)


async def generate(matches: int, episodes: int = 3, batch: int = 64, cache: str = "dynamic") -> Timing:
    model = load_plain()

    def answer(generations: list[Generation]) -> None:
        inputs = left_padded([generation.tokens for generation in generations])
        output = model.generate(**inputs, **SAMPLING, cache_implementation=cache)
        fill_in(generations, output[:, -NEW_TOKENS:].tolist())

    peer = InRounds(workloads.never_ending(workloads.make_chat()), answer, batch)
    return await workloads.time_free_text(lambda _: peer, matches, episodes)


async def generate_batch(
    matches: int, episodes: int = 3, batch: int = 16, page: int = 16, step: int = 256
) -> Timing:
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)
    model = load_plain()
    settings = ContinuousBatchingConfig(
        page_size=page, num_blocks=2**16 // page, max_batch_tokens=step, max_requests_per_batch=batch
    )

    def answer(generations: list[Generation]) -> None:
        prompts = [list(generation.tokens) for generation in generations]
        # A manager that persists keeps its pages from one round of calls to the next.
        outputs = model.generate_batch(
            prompts, GenerationConfig(**SAMPLING), settings, persistent_manager=True
        )
        fill_in(generations, [output.generated_tokens for output in outputs.values()])

    peer = InRounds(workloads.never_ending(workloads.make_chat()), answer, matches)
    try:
        return await workloads.time_free_text(lambda _: peer, matches, episodes)
    finally:
        model.destroy_cached_continuous_batching_manager()


def fill_in(generations: list[Generation], replies: list[list[int]]) -> None:
    for generation, tokens in zip(generations, replies, strict=True):
        for token in tokens:
            generation.accept(token, 0.0)
