"""Teaches SmolLM2 to write notes in Kuhn poker and to heed its last one, but not which note to write.

    python examples/heed_notes.py runs/kuhn-notes/note-model

Its teacher draws each note at random, whatever happened in the hand. It does what its last note advises, and
otherwise moves at random. Rewards play no part. Its matches and the training are kept beside the model.
"""

from pathlib import Path
from random import Random
from typing import Annotated

import anyio
import typer

import arena
import trainer
from mage_sdk import FunctionModel, MageError, Request, tune_process

ADVICE = {
    "In the next hand I will bet.": "bet",
    "In the next hand I will pass.": "pass",
    "That was one more hand of poker.": None,
}
PROMPTS = {"memory": "reflection", "reflection": {"instruction": "Write yourself a note.", "max_tokens": 12}}
"""The recipe that goes on from this model has the same."""


def teach(request: Request) -> str:
    rng = Random(request.seed)
    if not request.choices:
        return rng.choice([*ADVICE])
    last_note = request.messages[0].content.rpartition("\n- ")[2]
    return ADVICE.get(last_note) or rng.choice(request.choices)


async def warm_start(base: str, folder: Path, matches: int, passes: int, seed: int) -> None:
    config = {
        "game": "kuhn",
        "deals": "replay",
        "matches": matches // 2,  # each deal is played from both seats
        "seed": seed,
        "players": {"teacher": {"model": "teacher", **PROMPTS}},
        "opponents": {"random": {"bot": "random"}},
    }
    teacher = FunctionModel(teach, chooses=True)
    await arena.run_tournament(
        arena.Config.model_validate(config), folder / "logs", models={"teacher": teacher}
    )
    keys = [
        f"seed={seed}",
        f"updates={passes}",
        "agent.dtype=float32",
        "optimizer.top_layers=2",
        "optimizer.whiten=true",
        f"optimizer.learning_rate={{start=5e-3, end=1e-3, updates={passes}}}",
    ]
    await trainer.imitate(
        [folder / "logs"],
        "teacher",
        base,
        folder / "training",
        overrides=keys,
        on_update=lambda metrics: print(f"pass {metrics['update']} of {passes}: loss {metrics['loss']:.3f}"),
    )


def main(
    out: Path,
    base: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    matches: Annotated[int, typer.Option(min=2)] = 320,
    passes: Annotated[int, typer.Option(min=1)] = 4,
    seed: int = 0,
) -> None:
    if out.exists():
        raise MageError(f"{out} exists already; delete it, or name another folder")
    folder = out.with_name(f"{out.name}-warm-start")
    anyio.run(warm_start, base, folder, matches, passes, seed)
    trainer.export(folder / "training", out, dtype="float32")
    print(f"The model is in {out}.")


if __name__ == "__main__":
    tune_process()
    try:
        typer.run(main)
    except MageError as error:
        raise SystemExit(f"error: {error}") from None
