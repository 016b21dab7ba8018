"""Builds a two-layer model with random weights, which trains in minutes on one core.

    python examples/two_layer.py runs/two-layer/kuhn-model --game kuhn

Its tokenizer is fitted to the prompts of random play, so that a turn is a few tokens. No token holds
more than a phrase, and nothing in it tells a good move from a bad one.
"""

from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import Annotated

import anyio
import torch
import typer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from mage_sdk import Agent, FunctionModel, MetaEpisode, Request, load_game

END = "<|end|>"
TEMPLATE = "{% for m in messages %}{{ m.content }}" + END + "{% endfor %}"
PHRASE = r"[^.\n]+\.?\n?|[.\n]"
MATCHES = 100


async def texts_of_random_play(game: str) -> list[str]:
    rng = Random(0)
    texts: list[str] = []

    def answer(request: Request) -> str:
        texts.extend(message.content for message in request.messages)
        return rng.choice(request.choices or ["-"])

    model = FunctionModel(answer, chooses=True)
    agents = [Agent(model, memory="history"), Agent(model, memory="reflection")]
    for seed in range(MATCHES):
        players = [agents[seed % 2]] * load_game(game).seats
        await MetaEpisode(game, players, deals="replay" if seed % 4 < 2 else "fresh", seed=seed).run()
    return texts


def fit_tokenizer(texts: Iterable[str], size: int) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PHRASE), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts,
        trainers.BpeTrainer(
            vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
        ),
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE)


def build(out: Path, tokenizer: PreTrainedTokenizerFast, width: int = 64, seed: int = 0) -> None:
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.06,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(out)
    tokenizer.save_pretrained(out)


def main(
    out: Path,
    game: Annotated[str, typer.Option(metavar="SPEC")] = "kuhn",
    vocabulary: Annotated[int, typer.Option(min=257)] = 1024,
    width: Annotated[int, typer.Option(min=8)] = 64,
    seed: int = 0,
) -> None:
    build(out, fit_tokenizer(anyio.run(texts_of_random_play, game), vocabulary), width, seed)


if __name__ == "__main__":
    typer.run(main)
