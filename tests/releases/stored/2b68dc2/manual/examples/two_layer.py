"""Builds a model of two layers, or a few, with random weights. It trains in minutes on one core.

    python examples/two_layer.py runs/two-layer/kuhn-model --game kuhn

Its tokenizer is fitted to the prompts of random play, and to what the game's bot `expert` sees, so that a
turn is a few tokens. No token holds more than a phrase, or with --lines a line, and nothing in it tells a
good move from a bad one.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import Annotated

import anyio
import torch
import typer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from mage_sdk import Agent, FunctionModel, MetaEpisode, Request, Wording, load_game

END = "<|end|>"
TEMPLATE = "{% for m in messages %}{{ m.content }}" + END + "{% endfor %}"
PHRASE = r"[^.\n]+\.?\n?|[.\n]"
MATCHES = 100


async def texts_of_random_play(
    game: str, episodes: int = 3, strategy: str = "reflection", advice: bool = False
) -> list[str]:
    rng = Random(0)
    texts: list[str] = []

    def answer(request: Request) -> str:
        texts.extend(message.content for message in request.messages)
        texts.extend(Wording().lessons([f"Play {action}."]) for action in request.choices or () if advice)
        return rng.choice(request.choices or ["-"])

    model = FunctionModel(answer, chooses=True)
    agents = [Agent(model, memory="history", strategy=strategy), Agent(model, strategy=strategy)]
    for seed in range(MATCHES):
        players = [agents[seed % 2]] * load_game(game).seats
        plan = MetaEpisode(
            game, players, episodes=episodes, deals="replay" if seed % 4 < 2 else "fresh", seed=seed
        )
        await plan.run()
    return texts


async def texts_of_expert_play(game: str, episodes: int) -> list[str]:
    """Return what the game's bot `expert` is told, if it has one."""
    rules, texts = load_game(game), []
    for seed in range(MATCHES if "expert" in getattr(rules, "bots", {}) else 0):
        match = await MetaEpisode(game, ["expert"] * rules.seats, episodes=episodes, seed=seed).run()
        for episode in match.episodes:
            texts += [move.seen for step in episode.steps for move in step.moves] + episode.outcomes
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


def tokenizer_of_lines(texts: Iterable[str], size: int) -> PreTrainedTokenizerFast:
    """Make each common line one token, and spell any other in bytes. No token stands between lines."""
    split = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split("\n", "removed"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    counts = Counter(line for text in texts for line, _ in split.pre_tokenize_str(text))
    known = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(line for line, _ in counts.most_common())]
    vocabulary = {token: id_ for id_, token in enumerate(list(dict.fromkeys(known))[:size])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.content + '\\n' }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=template)


def build(
    out: Path, tokenizer: PreTrainedTokenizerFast, width: int = 64, seed: int = 0, layers: int = 2
) -> None:
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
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
    episodes: Annotated[int, typer.Option(min=1)] = 3,
    layers: Annotated[int, typer.Option(min=1)] = 2,
    lines: Annotated[bool, typer.Option(help="Make each line one token, so that a turn is two.")] = False,
    plans: Annotated[bool, typer.Option(help="Also fit the sentences that ask for a plan.")] = False,
    advice: Annotated[bool, typer.Option(help="Also fit the strategies that heed.py teaches.")] = False,
) -> None:
    texts = anyio.run(texts_of_random_play, game, episodes, "reflection", advice)
    texts += anyio.run(texts_of_expert_play, game, episodes)
    if plans:
        texts += anyio.run(texts_of_random_play, game, episodes, "plan(planner=True)")
        texts += [Wording().failed_plans([], ""), Wording().successful_plans([])] * MATCHES
    if lines:  # good play reaches scores that random play does not
        low, high = map(round, load_game(game).reward_range)
        texts += map(Wording().score, range(low, high + 1)[:vocabulary])
    build(out, (tokenizer_of_lines if lines else fit_tokenizer)(texts, vocabulary), width, seed, layers)


if __name__ == "__main__":
    typer.run(main)
