"""SAC-GLAM: soft actor-critic over whole actions, from a replay buffer, with hindsight relabelling.

The policy is a softmax of the legal actions' log-likelihoods. The critic is a head on the hidden vector that
follows an action, so one pass over a prompt and its actions serves both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log
from pathlib import Path
from random import Random
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING

from mage_sdk import MageError, load_game
from mage_sdk._internal import (
    Dealer,
    Sampling,
    closed_after,
    derive_seed,
    portable,
    real_number,
    spec_of,
    whole_number,
)
from trainer.advantages import Rollouts
from trainer.batch import Decision, Output, Sample
from trainer.collect.rewards import reward_metrics
from trainer.config.requirements import require_unsharded_weights
from trainer.config.run import episodes_by_game
from trainer.methods.hindsight import relabelled, why_not_relabel
from trainer.methods.replay_buffer import ReplayBuffer, Situation, Trajectory, Transition, trajectories
from trainer.protocol import Arena, Session
from trainer.store.metrics import Metrics

if TYPE_CHECKING:
    from torch import Tensor

USUAL_GOALS = 4
BUFFER_FILE, CRITIC_FILE, ALPHA_FILE = "buffer.json", "critic.safetensors", "alpha.safetensors"


@dataclass
class SacGlam:
    """The method `"sac-glam"`. Rewards and values are shares of the game's range.

    Args:
        gamma: The discount for each move.
        n_step: How many moves' rewards a target holds before the critic's estimate.
        batch_size: The moves that one step draws from the buffer.
        moves_per_step: An update takes one step for every so many moves that it played, and at least one.
        buffer_size: The most moves that the buffer holds, relabelled ones included.
        relabel: For how many of the goals that it reached an episode is stored again. By default it is 4 in a
            game that names them, and otherwise 0.
        tau: The share of the way that the target copy moves after each step.
        critic_width: That of each of the head's two hidden layers.
        critic_rate: The head's learning rate. The model's is that of `[optimizer]`.
        warm_up: How many steps train the critic alone.
        alpha: The weight of the entropy at the start.
        alpha_rate: The learning rate of its logarithm.
        target_entropy: What `alpha` steers the entropy to, as a share of the most that it can be. At 0 or
            below, `alpha` only falls.

    Raises:
        MageError: A setting has a wrong value.
    """

    _spec = "sac-glam"

    gamma: float = 0.99
    n_step: int = 3
    batch_size: int = 256
    moves_per_step: int = 64
    buffer_size: int = 500_000
    relabel: int | None = None
    tau: float = 0.005
    critic_width: int = 1024
    critic_rate: float = 1e-4
    warm_up: int = 10
    alpha: float = exp(-3)
    alpha_rate: float = 1e-3
    target_entropy: float = -1.0

    def __post_init__(self) -> None:
        for name in ("n_step", "batch_size", "moves_per_step", "buffer_size"):
            whole_number(name, getattr(self, name), 1, 10**8)
        whole_number("critic_width", self.critic_width, 1, 2**14)
        whole_number("warm_up", self.warm_up, 0, 10**7)
        if self.relabel is not None:
            whole_number("relabel", self.relabel, 0, 1000)
        lowest = dict.fromkeys(("gamma", "tau", "critic_rate", "alpha_rate"), 0.0)
        for name, low in (lowest | {"alpha": 1e-9, "target_entropy": -1.0}).items():
            real_number(name, getattr(self, name), low, 1)
        self._buffer = ReplayBuffer(self.buffer_size)
        self._is_loaded = False

    async def start(self, session: Session) -> None:
        config = session.config
        if config.agent.decide != "score":
            raise MageError("sac-glam trains a policy over whole actions; set agent.decide = 'score'")
        if spec_of(config.agent.strategy) != "reflection":
            raise MageError("sac-glam takes each move to be one call; leave out agent.strategy")
        for spec, episodes in episodes_by_game(config).items():
            if not _lists_actions(spec):
                raise MageError(f"sac-glam scores every legal action, and {spec} lists none")
            if self._goals_in(spec) and (cause := why_not_relabel(spec, config.agent, episodes)):
                raise MageError(f"sac-glam cannot relabel: {cause}; or use method = 'sac-glam(relabel=0)'")
        require_unsharded_weights(config)
        if not self._is_loaded:
            outputs = await session.evaluate([Sample([0], [])], states=True)
            self._make_weights(_states(outputs).shape[1], derive_seed("sac-glam critic", config.seed))

    async def update(self, session: Session, arena: Arena) -> Metrics:
        rng = Random(derive_seed("sac-glam", session.config.seed, session.done))
        rollouts = await arena.play(session.policy)
        started = perf_counter()
        played, retold = await self._trajectories(rollouts, session, rng)
        self._buffer.add(played + retold)
        moves, steps = sum(map(len, played)), []
        for _ in range(max(moves // self.moves_per_step, 1) if self._buffer else 0):
            batch = self._buffer.draw(self.batch_size, self.n_step, self.gamma, rng)
            steps.append(await self._step(session, batch))
        metrics = {name: fmean(step[name] for step in steps) for name in (steps[0] if steps else ())}
        metrics |= {"steps": len(steps), "moves": moves, "relabelled_moves": sum(map(len, retold))}
        metrics |= {"buffer_moves": len(self._buffer), "play_seconds": rollouts.seconds}
        metrics |= {"train_seconds": perf_counter() - started}
        return metrics | reward_metrics(rollouts.transcripts, rollouts.player)

    def save(self, folder: Path) -> None:
        self._buffer.save(folder / BUFFER_FILE)
        self._critic.save(folder / CRITIC_FILE)
        self._log_alpha.save(folder / ALPHA_FILE)

    def load(self, folder: Path) -> None:
        from trainer.methods.heads import Head

        self._make_weights(Head.inputs_in(folder / CRITIC_FILE), seed=0)
        self._critic.load(folder / CRITIC_FILE)
        self._log_alpha.load(folder / ALPHA_FILE)
        self._buffer.load(folder / BUFFER_FILE)
        self._is_loaded = True

    async def _step(self, session: Session, batch: Sequence[Transition]) -> dict[str, float]:
        """Take one step for the critic, the actor and alpha, and move the target copies."""
        import torch

        (log_alpha,), situations = self._log_alpha.weights, [each.situation for each in batch]
        alpha, acts = float(log_alpha.detach().exp()), self._critic.steps >= self.warm_up
        targets = await self._targets(session, batch, alpha)
        measured = {"alpha": alpha}

        def objective(outputs: Sequence[Output]) -> Tensor:
            log_pi, q = (
                log_policy(outputs, situations),
                _by_action(self._critic(_states(outputs)), situations),
            )
            taken = q[range(len(batch)), [each.action for each in batch]]
            critic_loss = (taken - targets).square().mean()
            actor_loss = -soft_value(log_pi, q.detach(), alpha).mean()
            entropy = soft_value(log_pi.detach(), torch.zeros_like(q), 1.0).mean()
            wanted = self.target_entropy * fmean(log(len(each.actions)) for each in situations)
            alpha_loss = log_alpha.exp() * (entropy - wanted)
            figures = {"critic_loss": critic_loss, "q": taken.mean(), "entropy": entropy}
            measured.update({name: float(value.detach()) for name, value in figures.items()})
            return critic_loss + actor_loss + alpha_loss if acts else critic_loss

        stepped = await session.descend(_samples(situations), objective, states=True)
        self._critic.step()
        self._log_alpha.step()
        self._critic.move_target(self.tau)
        await session.move_target(self.tau)
        return measured | {name: stepped[name] for name in ("learning_rate", "grad_norm")}

    async def _targets(self, session: Session, batch: Sequence[Transition], alpha: float) -> Tensor:
        """Return R + gamma^n V(s') for each move, where V is 0 once the return has ended."""
        import torch

        if not self._critic.steps:
            await session.move_target(0.0)  # makes the copy
        values = torch.zeros(len(batch))
        if going_on := {place: each.after for place, each in enumerate(batch) if each.after}:
            situations = list(going_on.values())
            samples = _samples(situations)
            log_pi = log_policy(await session.evaluate(samples), situations)
            outputs = await session.evaluate([Sample(s.row, []) for s in samples], states=True, target=True)
            q = _by_action(self._critic(_states(outputs), target=True), situations)
            values[list(going_on)] = soft_value(log_pi, q, alpha)
        return torch.tensor([each.reward for each in batch]) + self.gamma**self.n_step * values

    async def _trajectories(
        self, rollouts: Rollouts, session: Session, rng: Random
    ) -> tuple[list[Trajectory], list[Trajectory]]:
        """Return those that were played, and those of the same matches under other goals."""
        remembers = session.config.agent.memory != "none"
        specs = {portable(spec): spec for spec in episodes_by_game(session.config)}
        played: list[Trajectory] = []
        retold: list[Trajectory] = []
        for match in sorted(rollouts.transcripts, key=lambda match: match.match):
            for seat in (seat for seat, name in enumerate(match.players) if name == rollouts.player):
                played += trajectories(match, seat, remembers=remembers)
            if goals := self._goals_in(spec := specs[match.game]):
                for other in await relabelled(match, spec, session, goals, rng):
                    retold += trajectories(other, 0, remembers=remembers)
        return played, retold

    def _goals_in(self, spec: str) -> int:
        return (
            USUAL_GOALS * hasattr(load_game(spec), "goals_reached") if self.relabel is None else self.relabel
        )

    def _make_weights(self, inputs: int, seed: int) -> None:
        import torch

        from trainer.methods.heads import Head, OwnWeights

        self._critic = Head(inputs, [self.critic_width] * 2, self.critic_rate, seed, target=True)
        self._log_alpha = OwnWeights([torch.tensor(log(self.alpha))], self.alpha_rate)


def log_policy(outputs: Sequence[Output], situations: Sequence[Situation]) -> Tensor:
    """Return log pi as [situation, action]. A situation with fewer actions ends in minus infinity."""
    import torch

    lengths = torch.tensor([len(action) for each in situations for action in each.actions])
    logprobs = torch.cat([output.logprobs for output in outputs])
    likelihoods = torch.zeros(len(lengths)).index_add(0, torch.repeat_interleave(lengths), logprobs)
    return _by_action(likelihoods, situations, -torch.inf).log_softmax(1)


def soft_value(log_pi: Tensor, q: Tensor, alpha: float) -> Tensor:
    """Return the sum of pi (Q - alpha log pi) in each situation. The actor raises it."""
    return (log_pi.exp() * (q - alpha * log_pi.masked_fill(log_pi.isinf(), 0.0))).sum(1)


def _by_action(values: Tensor, situations: Sequence[Situation], rest: float = 0.0) -> Tensor:
    """Lay out one value for each of `_samples` as [situation, action]."""
    import torch

    counts = torch.tensor([len(each.actions) for each in situations])
    is_legal = torch.arange(int(counts.max())) < counts[:, None]
    return torch.full(is_legal.shape, rest).masked_scatter(is_legal, values)


def _samples(situations: Sequence[Situation]) -> list[Sample]:
    """Return a sample for each legal action, which scores it as `decide = "score"` does in play."""
    plain = Sampling()
    return [
        Sample(
            [*prompt, *action[:-1]],
            [Decision(n, token, 0.0, None, plain, 0.0) for n, token in enumerate(action, len(prompt) - 1)],
        )
        for prompt, actions in situations
        for action in actions
    ]


def _states(outputs: Sequence[Output]) -> Tensor:
    import torch

    return torch.stack([output.state for output in outputs])


def _lists_actions(spec: str) -> bool:
    with closed_after(Dealer(load_game(spec), 0, "fresh").start(0)) as state:
        return all(state.observe(seat).actions is not None for seat in state.to_act)
