"""A method with a loss over whole matches: DPO, which prefers each group's best match to its worst."""

from dataclasses import dataclass
from typing import Any

import torch

from trainer import Arena, Output, Session, with_advantages


@dataclass
class Dpo:
    beta: float = 0.1

    async def update(self, session: Session, arena: Arena) -> dict[str, Any]:
        rollouts = await arena.play(session.policy)
        played = with_advantages(rollouts)
        earned = {
            each.match: sum(rewards[each.players.index(rollouts.player)] for rewards in each.rewards)
            for each in rollouts.transcripts
        }
        signs = []  # for each pair: 1 for a sample of its best match, -1 for one of its worst, and else 0
        for group in played.groups:
            ranked = sorted((s.match for s in group if s.match), key=lambda match: earned[match])
            best, worst = ranked[-1], ranked[0]
            if earned[best] > earned[worst]:
                signs.append([float(s.match == best) - float(s.match == worst) for s in played.samples])
        if not signs:
            return played.metrics
        base = torch.tensor([sum(row) for row in await session.score(played.samples, reference=True)])

        def objective(outputs: list[Output]) -> torch.Tensor:
            log_ratios = torch.stack([output.logprobs.sum() for output in outputs]) - base
            return -torch.nn.functional.logsigmoid(self.beta * torch.tensor(signs) @ log_ratios).mean()

        measured = await session.descend(played.samples, objective)
        return played.metrics | measured | {"dpo_loss": measured["loss"]}
