"""A method: expert iteration. The agent imitates its own best matches, from this update and earlier ones."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer import Arena, Batch, Sample, Session, cross_entropy, entropy, with_advantages
from trainer.credit import Trajectory


def best_of_group(group: Sequence[Trajectory]) -> list[list[float]]:
    """Mark the calls of each group's best matches with 1, and all others with 0."""
    best = max(sum(match.rewards) for match in group)
    return [[float(sum(match.rewards) == best)] * len(match.steps) for match in group]


@dataclass
class BestOf:
    keep: int = 64
    """How many groups the buffer holds."""
    buffer: list[list[Sample]] = field(default_factory=list, init=False)

    async def update(self, session: Session, arena: Arena) -> dict[str, Any]:
        played = with_advantages(await arena.play(session.policy), credit=best_of_group)
        for group in played.groups:
            if best := [sample for sample in group if sample.decisions[0].advantage]:
                self.buffer = [*self.buffer, best][-self.keep :]
        batch = Batch(self.buffer, metrics=played.metrics | {"buffer": len(self.buffer)})
        return await session.step(batch, cross_entropy() + entropy(0.05))

    def save(self, folder: Path) -> None:
        (folder / "buffer.pickle").write_bytes(pickle.dumps(self.buffer))

    def load(self, folder: Path) -> None:
        # A pickle can run code, so resume only a folder that you trust.
        self.buffer = pickle.loads((folder / "buffer.pickle").read_bytes())
