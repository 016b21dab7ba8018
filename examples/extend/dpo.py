"""A method with a loss over whole matches: DPO, which prefers each group's best match to its worst."""

from dataclasses import dataclass
from math import exp, log
from statistics import fmean
from typing import Any

from trainer import Arena, Batch, Sample, Session, cross_entropy, with_advantages


async def log_ratio(session: Session, samples: list[Sample]) -> float:
    """Return the log of how much likelier these calls are now than under the base model."""
    now, base = await session.score(samples), await session.score(samples, reference=True)
    return sum(map(sum, now)) - sum(map(sum, base))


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
        pairs, losses = [], []
        for group in played.groups:
            ranked = sorted((s.match for s in group if s.match), key=lambda match: earned[match])
            best, worst = ranked[-1], ranked[0]
            if earned[best] > earned[worst]:
                chosen, rejected = ([s for s in group if s.match == match] for match in (best, worst))
                margin = self.beta * (await log_ratio(session, chosen) - await log_ratio(session, rejected))
                losses.append(log(1 + exp(-margin)))
                slope = self.beta / (1 + exp(margin))  # how fast that loss falls as `chosen` gets likelier
                pairs.append(
                    [s.with_advantage(slope) for s in chosen] + [s.with_advantage(-slope) for s in rejected]
                )
        if not pairs:
            return played.metrics
        batch = Batch(pairs, metrics=played.metrics | {"dpo_loss": fmean(losses)})
        return await session.step(batch, cross_entropy())
