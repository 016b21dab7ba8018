"""Strategy-Guided Exploration (arXiv 2603.02045): GRPO on plans that are sampled hotter than their moves.

In training, an episode may also be shown the plans of an earlier failure or success at the same task. The
paper calls a plan a strategy.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Literal, NamedTuple, override

from pydantic import BaseModel, Field

from mage_sdk import (
    Agent,
    Answer,
    ContextOverflow,
    Conversation,
    MageError,
    MageWarning,
    Question,
    Transcript,
)
from mage_sdk._internal import (
    PLAN_ROLE,
    Planning,
    derive_seed,
    probability,
    read_file,
    real_number,
    spec_of,
    strategy_of,
    whole_number,
)
from trainer.advantages import with_advantages
from trainer.config.requirements import require_token_policy
from trainer.methods.mage import learn_from
from trainer.protocol import Arena, Session
from trainer.store.metrics import Metrics

BUFFERS_FILE = "buffers.json"
MOST_TASKS = 1024
"""Beyond so many, the task that was played longest ago is forgotten."""
UPDATES_TO_MEET_A_TASK_AGAIN = 10


class Entry(BaseModel):
    """One episode's plans, and what the player was told at its end."""

    plans: list[str]
    outcome: str


class Buffers(BaseModel):
    """One task's entries, oldest first."""

    failures: list[Entry] = []
    successes: list[Entry] = []


class Store(BaseModel):
    format: Literal[1] = 1
    tasks: dict[str, Buffers] = Field(default_factory=dict, repr=False)  # a log describes a strategy by repr


class Attempt(NamedTuple):
    task: str
    succeeded: bool
    entry: Entry


def task_of(first_observation: str) -> str:
    """Name a task by how its episode starts, so that what an agent is shown gives away nothing hidden."""
    return f"{derive_seed(first_observation):012x}"


@dataclass(frozen=True, kw_only=True)
class Guided(Planning):
    """The strategy of training. It may show one entry of its task before an episode's first plan."""

    store: Store
    failure_chance: float
    success_chance: float

    @override
    async def move(self, conversation: Conversation, question: Question) -> Answer:
        if hint := self._hint(conversation):
            with suppress(ContextOverflow):  # a long entry must not end the match
                return await self._plan_and_move(conversation, question, hint)
        return await self._plan_and_move(conversation, question)

    def _hint(self, conversation: Conversation) -> str:
        memory = conversation.memory
        if memory.turns and memory.turns[-1].episode == memory.episode:
            return ""
        buffers = self.store.tasks.get(task_of("".join(memory.news[-1:])), Buffers())
        rng = Random(conversation.seed)
        draw = rng.random()
        if draw < self.failure_chance and buffers.failures:
            entry = rng.choice(buffers.failures)
            return conversation.wording.failed_plans(entry.plans, entry.outcome)
        if draw >= 1 - self.success_chance and buffers.successes:
            return conversation.wording.successful_plans(rng.choice(buffers.successes).plans)
        return ""


@dataclass
class Sge:
    """The method `"sge"`. Its settings hold in training only: the trained agent plays as `[agent]` says.

    Args:
        strategy_temperature: The temperature of a plan.
        token_temperature: That of every other call.
        buffer_size: How many failures, and how many successes, are kept for each task.
        failure_chance: The chance that an episode is shown a failure, if its task has one.
        success_chance: The same for a success. No episode is shown both.

    Raises:
        MageError: A setting has a wrong value.
    """

    _spec = "sge"

    strategy_temperature: float = 1.2
    token_temperature: float = 0.7
    buffer_size: int = 32
    failure_chance: float = 0.25
    success_chance: float = 0.1
    store: Store = field(default_factory=Store, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("strategy_temperature", "token_temperature"):
            real_number(name, getattr(self, name), 0, 100, above=True)
        whole_number("buffer_size", self.buffer_size, 1, 10_000)
        if sum(probability(name, getattr(self, name)) for name in ("failure_chance", "success_chance")) > 1:
            raise MageError("failure_chance and success_chance are one draw, so they may add up to 1 at most")

    async def start(self, session: Session) -> None:
        require_token_policy(session.config)
        strategy = strategy_of(session.config.agent)
        if not (isinstance(strategy, Planning) and strategy.turns):
            given = spec_of(session.config.agent.strategy)
            raise MageError(f"sge explores with plans, and {given} makes none; set agent.strategy = 'plan'")

    async def update(self, session: Session, arena: Arena) -> Metrics:
        rollouts = await arena.play(self._explorer(session.policy))
        # Each decision carries the temperature that drew it, and the step scores it at that one.
        metrics = await learn_from(session, rollouts, with_advantages(rollouts))
        attempts = list(attempts_in(rollouts.transcripts, rollouts.player))
        if attempts and (self.failure_chance or self.success_chance):
            metrics["known_task_share"] = known = fmean(each.task in self.store.tasks for each in attempts)
            if not known and session.done >= UPDATES_TO_MEET_A_TASK_AGAIN:
                cause = "no episode began as an earlier one did, so sge had no failure or success to show"
                warnings.warn(f"{cause}; it needs a game whose tasks come again", MageWarning, 1)
            self.remember(attempts)
        return metrics

    def remember(self, attempts: Sequence[Attempt]) -> None:
        """Add each attempt to a buffer of its task. The oldest entries make room."""
        tasks = dict(self.store.tasks)  # the explorer that has played keeps the store that it played with
        for task, succeeded, entry in attempts:
            buffers, name = tasks.pop(task, Buffers()), "successes" if succeeded else "failures"
            tasks[task] = buffers.model_copy(
                update={name: [*getattr(buffers, name), entry][-self.buffer_size :]}
            )
        self.store = Store(tasks=dict(list(tasks.items())[-MOST_TASKS:]))

    def save(self, folder: Path) -> None:
        (folder / BUFFERS_FILE).write_text(self.store.model_dump_json(), encoding="utf-8")

    def load(self, folder: Path) -> None:
        self.store = read_file(Store, folder / BUFFERS_FILE)

    def _explorer(self, policy: Agent) -> Agent:
        planning = strategy_of(policy)
        settings = {each.name: getattr(planning, each.name) for each in fields(Planning)}
        settings["temperature"] = self.strategy_temperature
        strategy = Guided(
            **settings,
            store=self.store,
            failure_chance=self.failure_chance,
            success_chance=self.success_chance,
        )
        return policy.model_copy(update={"strategy": strategy, "temperature": float(self.token_temperature)})


def attempts_in(transcripts: Sequence[Transcript], player: str) -> Iterator[Attempt]:
    """Yield the player's episodes that have a plan and a move, in an order that is the same on resume."""
    for transcript in sorted(transcripts, key=lambda transcript: transcript.match):
        plans: dict[tuple[int, int], list[str]] = {}
        for call in transcript.calls:
            if call.role == PLAN_ROLE and call.action and transcript.players[call.seat] == player:
                plans.setdefault((call.episode, call.seat), []).append(call.action)
        for (number, seat), own in plans.items():
            episode = transcript.episodes[number]
            seen = (move.seen for step in episode.steps for move in step.moves if move.seat == seat)
            if (first := next(seen, None)) is not None:
                entry = Entry(plans=own, outcome=episode.outcomes[seat])
                yield Attempt(task_of(first), seat in episode.successes, entry)
