"""StepAgent (arXiv 2411.03817): learn from how the learner's move differs from an expert's at each step.

The paper's outline is followed: a supervised start, inspection, and reflection by an implicit reward or by
inverse RL. The formulas are a reconstruction, from those of DPO and GAIL.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Literal

from mage_sdk import Bot, MageError, load_game
from mage_sdk._internal import (
    AgentSettings,
    bots_of,
    derive_seed,
    one_of,
    portable,
    real_number,
    spec_of,
    whole_number,
)
from trainer.batch import Batch, Output, Sample
from trainer.config.requirements import require_token_policy, require_unsharded_weights
from trainer.config.run import MAX_UPDATES, Config, episodes_by_game
from trainer.methods.epochs import in_minibatches
from trainer.methods.imitation import check_bot_can_teach
from trainer.methods.inspection import Turn, inspect
from trainer.protocol import Arena, Session
from trainer.store.metrics import Metrics

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.methods.heads import Head

EXPERTS = ("expert", "perfect", "solver", "planner", "shopper", "locksmith", "bayes", "nash", "cfr", "mcts")
"""The names that games give to their strongest bots, the best first."""
DISCRIMINATOR_FILE = "discriminator.safetensors"


@dataclass
class StepAgent:
    """The method `"stepagent"`.

    Args:
        expert: A bot's spec. By default it is the game's first of `EXPERTS`.
        reflection: How to learn from the comparison: by the "implicit" reward, or by "inverse" RL.
        warm_start: So many first updates only imitate the expert. Their result is the reference policy.
        draws: How many moves the learner draws at each of the expert's turns.
        beta: The scale of the implicit reward. A higher one keeps the policy nearer the reference.
        discriminator_width: That of its one hidden layer.
        discriminator_rate: Its learning rate.
        discriminator_steps: Its steps in each update.

    Raises:
        MageError: A setting has a wrong value.
    """

    _spec = "stepagent"

    expert: str | None = None
    reflection: Literal["implicit", "inverse"] = "implicit"
    warm_start: int = 10
    draws: int = 4
    beta: float = 0.1
    discriminator_width: int = 256
    discriminator_rate: float = 3e-3
    discriminator_steps: int = 20
    _bot: str = field(default="", init=False, repr=False)
    _discriminator: Head | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.expert, str | None):
            raise MageError(f"expert must be a bot's spec, such as 'perfect', not {self.expert!r:.60}")
        one_of("reflection", self.reflection, ("implicit", "inverse"))
        whole_number("warm_start", self.warm_start, 0, MAX_UPDATES)
        # Under inverse RL, a move's baseline is the mean of those drawn at its turn.
        whole_number("draws", self.draws, 2 if self.reflection == "inverse" else 1, 1000)
        whole_number("discriminator_width", self.discriminator_width, 1, 100_000)
        whole_number("discriminator_steps", self.discriminator_steps, 1, 100_000)
        for name in ("beta", "discriminator_rate"):
            real_number(name, getattr(self, name), 0, above=True)

    async def start(self, session: Session) -> None:
        config = session.config
        self._bot = _expert_of(config, self.expert)
        _check_agent(self._bot, config.agent)
        require_token_policy(config)
        if self.reflection == "implicit":
            require_unsharded_weights(config)
        elif config.updates > self.warm_start:
            config.loss.total()  # its keys apply after the warm start, so they must not be reported before

    async def update(self, session: Session, arena: Arena) -> Metrics:
        started, is_warming = perf_counter(), session.done < self.warm_start
        turns, metrics = await inspect(session, arena, self._bot, 1 if is_warming else self.draws)
        inspected = perf_counter()
        if is_warming:
            metrics |= await in_minibatches(session, turns, partial(_imitate, session))
        elif self.reflection == "implicit":
            await session.move_target(0)  # the first call freezes the reference
            metrics |= await in_minibatches(session, turns, partial(self._prefer_expert, session))
        else:
            metrics |= await self._learn_from_discriminator(session, turns)
        return metrics | {"play_seconds": inspected - started, "train_seconds": perf_counter() - inspected}

    def save(self, folder: Path) -> None:
        if self._discriminator:
            self._discriminator.save(folder / DISCRIMINATOR_FILE)

    def load(self, folder: Path) -> None:
        from trainer.methods.heads import Head

        if (file := folder / DISCRIMINATOR_FILE).exists():  # the warm start has none
            self._discriminator = self._new_discriminator(Head.inputs_in(file), 0)
            self._discriminator.load(file)

    async def _prefer_expert(self, session: Session, turns: list[Turn]) -> Metrics:
        samples = _samples(turns)
        reference = _sums(await session.evaluate(samples, target=True))

        def objective(outputs: list[Output]) -> Tensor:
            return implicit_loss((_sums(outputs) - reference).view(len(turns), -1), self.beta)

        return await session.descend(samples, objective)

    async def _learn_from_discriminator(self, session: Session, turns: list[Turn]) -> Metrics:
        """Teach the discriminator on this update's moves, and then let PPO raise those that it likes."""
        import torch

        samples = _samples(turns)
        outputs = await session.evaluate(samples, states=True)
        states = torch.stack([output.state for output in outputs]).view(len(turns), 1 + self.draws, -1)
        seed = derive_seed("discriminator", session.config.seed)
        head = self._discriminator = self._discriminator or self._new_discriminator(states.shape[2], seed)
        losses = []
        for _ in range(self.discriminator_steps):
            torch.autograd.backward(loss := discriminator_loss(head(states)))
            head.step()
            losses.append(loss.item())
        rewards = inverse_reward(head(states).detach()[:, 1:])
        advantages = rewards - rewards.mean(1, keepdim=True)
        advantages /= advantages.square().mean().sqrt() + 1e-6

        scored = [_with_logprobs(sample, output) for sample, output in zip(samples, outputs, strict=True)]
        groups = [
            [scored[start + draw].with_advantage(advantage) for draw, advantage in enumerate(row, start=1)]
            for start, row in zip(range(0, len(scored), 1 + self.draws), advantages.tolist(), strict=True)
        ]
        # The first loss is on moves that the discriminator has not seen.
        measured = {"discriminator_loss": losses[0], "step_reward": rewards.mean().item()}
        return await session.step(Batch(groups, metrics=measured))

    def _new_discriminator(self, inputs: int, seed: int) -> Head:
        from trainer.methods.heads import Head

        return Head(inputs, [self.discriminator_width], self.discriminator_rate, seed)


def implicit_loss(log_ratios: Tensor, beta: float) -> Tensor:
    """Return the mean of `-log sigmoid(beta * (h(expert's) - h(learner's)))` over all pairs of moves.

    A row has `h`, the log of the policy over the reference, for one turn: the expert's move comes first.
    """
    return _softplus(beta * (log_ratios[:, 1:] - log_ratios[:, :1])).mean()


def discriminator_loss(logits: Tensor) -> Tensor:
    """Return the cross-entropy of 1 for each row's first move, which is the expert's, and 0 for the rest."""
    return _softplus(-logits[:, 0]).mean() + _softplus(logits[:, 1:]).mean()


def inverse_reward(logits: Tensor) -> Tensor:
    """Return `-log(1 - D)`, where `D` is the sigmoid of the discriminator's logits."""
    return _softplus(logits)


def _expert_of(config: Config, given: str | None) -> str:
    """Return the spec of the one bot that teaches in all of the run's games."""
    games = {portable(spec): load_game(spec) for spec in episodes_by_game(config)}
    usual = (name for name in EXPERTS if all(name in bots_of(game) for game in games.values()))
    if not (bot := given or next(usual, None)):
        listed = "; ".join(f"{name} has {', '.join(bots_of(game))}" for name, game in games.items())
        which = "a bot" if len(games) == 1 else "one bot that plays all of the games"
        raise MageError(
            f"stepagent needs an expert; name {which}, as in method = \"stepagent(expert='NAME')\": {listed}"
        )
    for game in games.values():
        Bot(bot).maker(game)
    return bot


def _check_agent(bot: str, agent: AgentSettings) -> None:
    """Refuse an agent that says more than its move, since the expert gives nothing to compare that with."""
    check_bot_can_teach(bot, agent)
    for is_set, remedy in (
        (agent.think, "agent.think = 0"),
        (agent.decide == "lead", "agent.decide = 'choose' or 'generate'"),
        (agent.tools, "agent.tools = []"),
        (spec_of(agent.strategy) != "reflection", "agent.strategy = 'reflection'"),
    ):
        if is_set:
            raise MageError(f"{bot} is a bot and shows only its moves, so stepagent needs {remedy}")


async def _imitate(session: Session, turns: list[Turn]) -> Metrics:
    return await session.descend([turn.expert for turn in turns], lambda outputs: -_sums(outputs).mean())


def _samples(turns: Sequence[Turn]) -> list[Sample]:
    return [sample for turn in turns for sample in (turn.expert, *turn.own)]


def _with_logprobs(sample: Sample, output: Output) -> Sample:
    pairs = zip(sample.decisions, output.logprobs.tolist(), strict=True)
    return replace(sample, decisions=[replace(decision, logprob=logprob) for decision, logprob in pairs])


def _sums(outputs: Sequence[Output]) -> Tensor:
    """Return the log-probability of each whole move."""
    import torch

    return torch.stack([output.logprobs.sum() for output in outputs])


def _softplus(values: Tensor) -> Tensor:
    return values.logaddexp(values.new_zeros(()))
