"""The work that every contestant does: real matches, on the shipped prompts."""

import os
from collections.abc import Callable, Iterable
from random import Random
from time import perf_counter

from transformers import AutoTokenizer

from benchmarks.timing import Timing
from mage_sdk import Agent, MetaEpisode, Model, Reflection, Transcript, run_many
from mage_sdk.engine.chat import Chat
from mage_sdk.engine.hardware import pick_device
from mage_sdk.engine.precision import pick_precision
from mage_sdk.engine.settings import LocalSettings
from mage_sdk.games.kuhn import Kuhn

MODEL = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
DEVICE = pick_device("auto")
ON_CPU = DEVICE.type == "cpu"
DTYPE = pick_precision(
    MODEL, LocalSettings.model_validate({"dtype": os.environ.get("BENCHMARK_DTYPE", "auto")})
)
NEW_TOKENS = 32
GROUP_SIZE = 8


def kuhn(model: Model, matches: int) -> list[MetaEpisode]:
    """Fresh deals against the paper's pool, from both seats."""
    agent = Agent(model, memory="history", decide="choose")
    return [MetaEpisode("kuhn", _against_pool(agent, seed), seed=seed) for seed in range(matches)]


def kuhn_groups(model: Model, matches: int) -> list[MetaEpisode]:
    """A training batch as the paper has it: groups of 8, each on one replayed deal."""
    agent = Agent(model, memory="history", decide="choose")
    return [
        MetaEpisode("kuhn", _against_pool(agent, deal), deals="replay", deal=deal, seed=seed)
        for seed in range(matches)
        for deal in [seed // GROUP_SIZE]
    ]


def tictactoe(model_of: Callable[[int], Model], matches: int, episodes: int) -> list[MetaEpisode]:
    """Free text and reflections, in the default memory mode."""
    plans = []
    for seed in range(matches):
        reflection = Reflection(max_tokens=NEW_TOKENS)
        agent = Agent(model_of(seed), decide="generate", max_tokens=NEW_TOKENS, reflection=reflection)
        plans.append(MetaEpisode("tictactoe", _seated(agent, "random", seed), episodes=episodes, seed=seed))
    return plans


async def play(plans: Iterable[MetaEpisode]) -> tuple[list[Transcript], float]:
    started = perf_counter()
    async with run_many(plans) as played:
        transcripts = [transcript async for transcript in played]
    seconds = perf_counter() - started
    for transcript in transcripts:
        if transcript.error:
            raise RuntimeError(transcript.error.message)
    return transcripts, seconds


async def time_free_text(model_of: Callable[[int], Model], matches: int, episodes: int) -> Timing:
    transcripts, seconds = await play(tictactoe(model_of, matches, episodes))
    calls = [call for transcript in transcripts for call in transcript.calls]
    if {call.reply_tokens for call in calls} != {NEW_TOKENS}:
        raise RuntimeError(f"a reply did not have {NEW_TOKENS} tokens")
    notes = {
        "calls": len(calls),
        "mean prompt": sum(call.prompt_tokens or 0 for call in calls) / len(calls),
        "invalid": sum(not call.valid for call in calls),
    }
    return Timing(len(calls) * NEW_TOKENS, seconds, notes)


def make_chat() -> Chat:
    """The peers are given our prompt ids, so that all see the same prompts and none pays for a template."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return Chat(tokenizer, [tokenizer.eos_token_id], context=8192)


def never_ending(chat: Chat) -> Chat:
    """With no end token, every contestant writes the same number of tokens in a call."""
    chat._end_tokens = frozenset()
    return chat


def _against_pool(agent: Agent, seed: int) -> list[Agent | str]:
    (bot,) = Random(seed).choices(list(Kuhn.pool), list(Kuhn.pool.values()))
    return _seated(agent, bot, seed)


def _seated(agent: Agent, bot: str, seed: int) -> list[Agent | str]:
    return [bot, agent] if seed % 2 else [agent, bot]
