"""Builds a model of two layers with the habits that SGE expects of a pretrained one, for the game `lock`.

    python examples/lock_model.py runs/methods/sge/model

It has a favourite key, whatever the lock, and sometimes slips as it enters the key that it has planned. It
avoids a plan that it is told has failed, and repeats one that has succeeded. It never learns here which key
fits which lock.
"""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from random import Random
from typing import NamedTuple

import anyio
import torch
import typer
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from two_layer import build, tokenizer_of_lines

from mage_sdk import Agent, FunctionModel, Observation, Request, Wording
from mage_sdk.games.lock import Lock

FAVOURITE = 0.85
"""The chance of the plan that it likes best."""
FAILED = 0.05
"""The chance of a plan that it is told has failed."""
ACCURACY = 0.9
"""The chance that it enters a digit as planned."""
STEPS = 200


class Lesson(NamedTuple):
    prompt: str
    chances: dict[str, float]


def liking(keys: list[str], key: str, chance: float) -> dict[str, float]:
    """Give one key this chance, and share the rest evenly."""
    return {each: chance if each == key else (1 - chance) / (len(keys) - 1) for each in keys}


def habits(keys: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each hint that training may show, and the chances of the plans after it."""
    wording, usual = Wording(), liking(keys, keys[0], FAVOURITE)
    yield "", usual
    for key in keys:
        others = {each: chance * (1 - FAILED) / (1 - usual[key]) for each, chance in usual.items()}
        yield wording.failed_plans([key], "It stays shut.") + "\n", others | {key: FAILED}
        yield wording.successful_plans([key]) + "\n", liking(keys, key, FAVOURITE)


async def prompts(game: Lock, observation: Observation, key: str) -> list[str]:
    """Return what an agent is asked for its plan, and then for its move after planning `key`."""
    asked = []

    def answer(request: Request) -> str:
        asked.append("\n".join(message.content for message in request.messages))
        return key if key in (request.choices or ()) else game.keys[key]

    agent = Agent(FunctionModel(answer, chooses=True), strategy=f"plan(choices={list(game.keys)})")
    await agent.player(game.rules(0)).act(observation)
    return asked


async def lessons() -> list[Lesson]:
    game, found = Lock(), {}
    starts = {(seen := game.start(Random(deal)).observe(0)).text: seen for deal in range(100)}
    for observation in starts.values():
        for key, planned in game.keys.items():
            plan, move = await prompts(game, observation, key)
            codes = {
                code: prod(ACCURACY if a == b else 1 - ACCURACY for a, b in zip(code, planned, strict=True))
                for code in observation.actions or ()
            }
            for hint, plans in habits(list(game.keys)):
                for prompt, chances in ((plan, plans), (move, codes)):
                    found[prompt.replace(Wording.PICK_PLAN, hint + Wording.PICK_PLAN)] = chances
    return [Lesson(*lesson) for lesson in found.items()]


def teach(folder: Path, tokenizer: PreTrainedTokenizerFast, taught: list[Lesson]) -> float:
    """Fit the model in `folder` to the lessons. Return the mean KL divergence that is left."""
    rows = [torch.tensor(tokenizer.encode(lesson.prompt)) for lesson in taught]
    ids, ends = pad_sequence(rows, batch_first=True), torch.tensor([len(row) - 1 for row in rows])
    targets = torch.zeros(len(rows), len(tokenizer))
    for target, lesson in zip(targets, taught, strict=True):
        for reply, chance in lesson.chances.items():
            target[tokenizer.encode(reply)] = chance
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for _ in range(STEPS):
        states = model.model(input_ids=ids).last_hidden_state[torch.arange(len(rows)), ends]
        loss = torch.nn.functional.kl_div(
            model.lm_head(states).log_softmax(1), targets, reduction="batchmean"
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    model.save_pretrained(folder)
    return loss.item()


def main(out: Path) -> None:
    taught = anyio.run(lessons)
    tokenizer = tokenizer_of_lines([text for each in taught for text in (each.prompt, *each.chances)], 1024)
    build(out, tokenizer)
    print(f"The model is in {out}, {teach(out, tokenizer, taught):.4f} nats from its habits.")


if __name__ == "__main__":
    typer.run(main)
