"""ReMA (arXiv 2503.09501): a planner and a reasoner learn from one reward, with one ratio for each call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING, Literal, cast

from mage_sdk import MageError, Transcript
from mage_sdk._internal import (
    PLAN_ROLE,
    Planning,
    one_of,
    spec_of,
    strategy_of,
    true_or_false,
    whole_number,
)
from trainer.advantages import Rollouts, with_advantages
from trainer.batch import Output, Sample
from trainer.collect.rewards import reward_metrics
from trainer.config.recipe import LossConfig
from trainer.config.requirements import require_token_policy
from trainer.loss import Tokens, ppo
from trainer.methods.balance import with_games_balanced
from trainer.methods.epochs import in_minibatches
from trainer.methods.signal import signal_share, warn_of_weak_signal
from trainer.protocol import Arena, Session
from trainer.store.metrics import Metrics

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 3.0


@dataclass
class Rema:
    """The method `"rema"`. The roles share their weights, unless `optimizer.roles` has `"plan"`.

    Args:
        ratio: Whether each call has one ratio (`"turn"`), or each token has its own, as in GRPO (`"token"`).
        switch_every: With separate LoRAs, one role trains for so many updates, and then the other.
        mask_unfinished: Whether an episode earns the game's lowest reward if one of its talks runs out of
            turns.

    Raises:
        MageError: A setting has a wrong value.
    """

    _spec = "rema"

    ratio: Literal["turn", "token"] = "turn"
    switch_every: int = 10
    mask_unfinished: bool = True

    def __post_init__(self) -> None:
        one_of("ratio", self.ratio, ("turn", "token"))
        whole_number("switch_every", self.switch_every, 1, 10**6)
        true_or_false("mask_unfinished", self.mask_unfinished)

    async def start(self, session: Session) -> None:
        config = session.config
        require_token_policy(config)
        if not isinstance(strategy := strategy_of(config.agent), Planning):
            advice = "set agent.strategy = 'plan(planner=True)'"
            raise MageError(f"rema needs a planner, and {spec_of(config.agent.strategy)} has none; {advice}")
        if PLAN_ROLE in config.optimizer.roles and not strategy.turns:
            raise MageError("optimizer.roles gives the planner a LoRA, and with turns=0 it is never asked")

    async def update(self, session: Session, arena: Arena) -> Metrics:
        config, rollouts = session.config, await arena.play(session.policy)
        credited, unfinished_share = self._masked(rollouts)
        batch = with_games_balanced(with_advantages(credited), rollouts)
        metrics = batch.metrics | {"signal_share": signal_share(batch)}
        warn_of_weak_signal(metrics, config.credit)
        if unfinished_share is not None:
            metrics["unfinished_share"] = unfinished_share
        groups = batch.groups
        if PLAN_ROLE in config.optimizer.roles:  # the reasoner goes first
            planner_trains = session.done // self.switch_every % 2 == 1
            groups = [[sample for sample in group if _is_plan(sample) == planner_trains] for group in groups]
            metrics["planner_trains"] = int(planner_trains)
        if groups := [group for group in groups if group]:
            metrics |= await self._train(session, groups)
        return metrics | reward_metrics(rollouts.transcripts, rollouts.player)

    def loss(
        self, samples: Sequence[Sample], logprobs: Sequence[Tensor], clips: LossConfig
    ) -> tuple[Tensor, float]:
        """Return the loss of these calls under their present `logprobs`, and the share of clipped ratios."""
        import torch

        decisions = [decision for sample in samples for decision in sample.decisions]
        log_ratio = torch.cat([*logprobs]) - torch.tensor([d.logprob for d in decisions])
        if self.ratio == "token":
            advantage = torch.tensor([d.advantage for d in decisions])
            weight = torch.full_like(advantage, 1 / len(decisions))
        else:
            lengths = torch.tensor([len(sample.decisions) for sample in samples])
            sums = log_ratio.new_zeros(len(samples)).index_add(0, torch.repeat_interleave(lengths), log_ratio)
            log_ratio = (sums / lengths).clamp(max=MAX_LOG_RATIO)
            advantage = torch.tensor([sample.decisions[0].advantage for sample in samples])
            # A mean over each role's calls in a match, and then over those means.
            sides = [(sample.match, _is_plan(sample)) for sample in samples]
            calls = Counter(sides)
            weight = torch.tensor([1 / (calls[side] * len(calls)) for side in sides])
        # PPO reads only the ratio and the advantage, so a whole call can stand in for a token.
        ratios = Tokens(log_ratio[:, None], log_ratio, torch.zeros_like(advantage), advantage)
        losses = ppo(clips.clip, clips.dual_clip)(ratios)
        return losses @ weight, float(cast("Tensor", ratios.metrics["clipped_share"]).mean())

    async def _train(self, session: Session, groups: Sequence[list[Sample]]) -> Metrics:
        started = perf_counter()
        metrics = await in_minibatches(session, groups, partial(self._step, session))
        # An estimate, from the tokens that were drawn.
        entropy = -fmean(d.logprob for group in groups for sample in group for d in sample.decisions)
        return metrics | {"entropy": entropy, "train_seconds": perf_counter() - started}

    async def _step(self, session: Session, groups: Sequence[list[Sample]]) -> Metrics:
        samples = [sample for group in groups for sample in group]
        own: Metrics = {}

        def objective(outputs: Sequence[Output]) -> Tensor:
            logprobs = [output.logprobs for output in outputs]
            loss, own["clipped_share"] = self.loss(samples, logprobs, session.config.loss)
            return loss

        return await session.descend(samples, objective) | own

    def _masked(self, rollouts: Rollouts) -> tuple[Rollouts, float | None]:
        """Return the matches as they are credited, and the share of episodes with a talk that was cut off."""
        planning = cast(Planning, strategy_of(rollouts.config.agent))
        if planning.turns < 2:
            return rollouts, None
        transcripts, count, total = [], 0, 0
        for transcript in rollouts.transcripts:
            cut = _unfinished(transcript, rollouts.player, planning)
            count += len(cut)
            total += len(transcript.episodes) * transcript.players.count(rollouts.player)
            transcripts.append(_with_lowest_reward(transcript, cut) if self.mask_unfinished else transcript)
        return replace(rollouts, transcripts=transcripts), count / total


def _is_plan(sample: Sample) -> bool:
    return sample.decisions[0].role == PLAN_ROLE


def _unfinished(transcript: Transcript, player: str, planning: Planning) -> set[tuple[int, int]]:
    """Return the episode and the seat of each of the player's talks that ran out of turns."""
    last_plans = {
        (call.episode, call.seat, call.step): call
        for call in transcript.calls
        if call.role == PLAN_ROLE and transcript.players[call.seat] == player
    }
    return {(plan.episode, plan.seat) for plan in last_plans.values() if planning.is_unfinished(plan)}


def _with_lowest_reward(transcript: Transcript, places: set[tuple[int, int]]) -> Transcript:
    lowest, episodes = transcript.reward_range[0], []
    for number, episode in enumerate(transcript.episodes):
        rewards = [lowest if (number, seat) in places else own for seat, own in enumerate(episode.rewards)]
        episodes.append(episode.model_copy(update={"rewards": rewards}))
    return transcript.model_copy(update={"episodes": episodes})
