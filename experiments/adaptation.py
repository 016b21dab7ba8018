"""Measures agents on opponents and tasks that training never gave them, beside themselves without memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import arena
from arena.config.player import PlayerConfig
from experiments.roshambo import mean_and_margin
from experiments.trials import AGENT, Lab, Trial


@dataclass(frozen=True)
class Yardstick:
    """What an agent is measured on. Its score is its mean reward from `first_episode` on, over `turns`."""

    opponents: Sequence[str | None] = (None,)
    """Each counts equally. None is the game's own pool, if it has one."""
    first_episode: int = 0
    turns: int = 1
    share: float = 1.0
    """Of the matches that a figure has by default."""

    async def measure(self, lab: Lab, trial: Trial, memory: bool = True) -> str:
        """Return the mean over the seeds with its 95% interval, and then each seed's own, over its deals."""
        by_seed = []
        for seed in lab.seeds(trial):
            label, agent = "trained", await lab.trained(trial, seed)
            if not memory:
                label, agent = "forgetful", agent.model_copy(update={"memory": "none"})
            by_seed.append(await self.score(lab, trial, seed, label, agent))
        each = ", ".join(f"{mean:.3f} ± {margin:.3f}" for mean, margin in by_seed)
        if len(by_seed) == 1:
            return each
        mean, margin = mean_and_margin({"seeds": [mean for mean, _ in by_seed]})
        return f"{mean:.3f} [{mean - margin:.3f}, {mean + margin:.3f}] (seeds: {each})"

    async def score(
        self, lab: Lab, trial: Trial, seed: int, label: str, player: PlayerConfig
    ) -> tuple[float, float]:
        """Return a player's mean on one seed's deals, and half of its 95% interval."""
        share, scores = self.share / len(self.opponents), {}
        for opponent in self.opponents:
            run = await lab.play(trial, seed, label, player, opponent, share=share)
            scores[str(opponent)] = self._by_deal(run)
        return mean_and_margin(scores)

    def _by_deal(self, run: arena.Run) -> list[float]:
        """Return one score for each deal, since its matches from the two seats share their luck."""
        scores: dict[int, list[float]] = {}
        for match in run.transcripts():
            seat = match.players.index(AGENT)
            score = fmean(rewards[seat] for rewards in match.rewards[self.first_episode :]) / self.turns
            scores.setdefault(match.deal, []).append(score)
        return [fmean(own) for own in scores.values()]
