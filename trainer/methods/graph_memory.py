"""Trainable Graph Memory (arXiv 2511.07800): learn which strategy to tell the agent for which task.

The first updates build a graph of tasks, paths and strategies. The next learn its weights, from play with and
without a drawn strategy. Any later ones train the model, with the best strategies in its prompts.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import fmean
from textwrap import shorten
from time import perf_counter

from arena import Unfinished
from mage_sdk import ContextOverflow, MageError, MageWarning, ModelError, Playbook
from mage_sdk._internal import (
    MAX_LESSONS,
    MAX_NEAREST,
    Call,
    Graph,
    Task,
    derive_seed,
    last_seen,
    real_number,
    task_group,
    true_or_false,
    whole_number,
    wording_of,
)
from trainer.advantages import Rollouts
from trainer.collect.rewards import reward_metrics
from trainer.config.requirements import require_token_policy
from trainer.config.run import GRAPH_MEMORY, MAX_UPDATES, Config
from trainer.methods.graph_edits import Draw, GraphBuilder, descended, gradient_of, proven
from trainer.methods.mage import Mage
from trainer.methods.playbook.contrasts import Contrast, Side, played_groups, sides_of
from trainer.methods.playbook.editor import Editor
from trainer.protocol import Arena, Session
from trainer.session import BaseSession
from trainer.store.metrics import Metrics
from trainer.store.rewind import UPDATES

LONGEST_PATH = 1000
WRITE = (
    "The last episode of the better match succeeded, and that of the worse one failed. Work out briefly what "
    "the player did differently. Then write one strategy for tasks like this one, between <add> and </add>. "
    "It is one sentence that says what to do and when, with no names and no personal details. "
    "If a lesson of the playbook says so already, repeat that one word for word."
)


@dataclass(frozen=True)
class Attempt:
    """One seat's play of one episode."""

    side: Side
    episode: int
    remembers: bool

    @property
    def task(self) -> Task:
        """What it had seen at its first move, as the player puts that to its graph."""
        now = last_seen(*self._seen(self.episode)[:1])
        if not (self.remembers and self.episode):
            return Task("", now)
        outcome = self.side.match.episodes[self.episode - 1].outcomes[self.side.seat]
        return Task(last_seen(*self._seen(self.episode - 1), outcome), now)

    @property
    def calls(self) -> list[Call]:
        return [c for c in self.side.match.calls if _is_move(c, self.side.seat) and c.episode == self.episode]

    @property
    def path(self) -> str:
        moves = {call.step: call for call in self.calls}.values()  # a step's last call gave its move
        return shorten("; ".join(f"{call.anchor} > {call.action}" for call in moves), LONGEST_PATH)

    @property
    def succeeded(self) -> bool:
        return self.side.seat in self.side.match.episodes[self.episode].successes

    @property
    def reward(self) -> float:
        return self.side.match.rewards[self.episode][self.side.seat]

    @property
    def to_come(self) -> float:
        """Its reward and that of all later episodes, as a share of one episode's range."""
        return sum(row[self.side.seat] for row in self.side.match.rewards[self.episode :]) / self.side.width

    def add_to_graph(self, builder: GraphBuilder, strategies: Sequence[str]) -> None:
        """Add its task and its path, which leads to `strategies`."""
        builder.add_path(self.task, self.path, self.succeeded, strategies)

    def so_far(self) -> Side:
        """Return the side, with its match cut after this episode."""
        episodes = self.side.match.episodes[: self.episode + 1]
        return replace(self.side, match=self.side.match.model_copy(update={"episodes": episodes}))

    def _seen(self, episode: int) -> list[str]:
        steps = self.side.match.episodes[episode].steps
        return [move.seen for step in steps for move in step.moves if move.seat == self.side.seat]


@dataclass(frozen=True)
class GraphMemory:
    """The method `"graph-memory"`. All that it learns is in its agent, so it has no state of its own.

    Args:
        build: How many updates build the graph. Those after them learn its weights.
        train_after: After so many updates the graph stays as it is, and the model trains under `[credit]`. By
            default the model is frozen, and may be served.
        top: The paper's k, which is how many strategies the trained agent is told.
        nearest: The paper's K, which is how many known tasks a new one is compared with.
        rate: The weights' learning rate, for each draw. At 0 they stay uniform.
        strategies: Your own strategies. Each is linked to every path.
        write: Whether a model writes strategies. It is that of `[writer]`, or else the agent's own.

    Raises:
        MageError: A setting has a wrong value.
    """

    _spec = GRAPH_MEMORY

    build: int = 2
    train_after: int | None = None
    top: int = 3
    nearest: int = 5
    rate: float = 0.2
    strategies: Sequence[str] = ()
    write: bool = True

    def __post_init__(self) -> None:
        whole_number("build", self.build, 0, MAX_UPDATES)
        if self.train_after is not None:
            whole_number("train_after", self.train_after, self.build, MAX_UPDATES)
        whole_number("top", self.top, 1, MAX_LESSONS)
        whole_number("nearest", self.nearest, 1, MAX_NEAREST)
        real_number("rate", self.rate, 0)
        try:
            Playbook(self.strategies)
        except MageError as error:
            raise MageError(str(error).replace("Playbook", "strategies", 1)) from None
        if not (true_or_false("write", self.write) or self.strategies) and self.build:
            raise MageError("with write=False, give strategies, or the graph would have none")

    def trains_model(self, config: Config) -> bool:
        """Return whether a run changes its model's weights. Refuse a config that needs the other answer."""
        if self.train_after is not None and config.agent.kind != "local":
            raise MageError("train_after trains the model, so it must be local; a served one can stay frozen")
        for key in ("snapshots", "serving") if self.train_after is None else ():
            if getattr(config, key):
                raise MageError(f"{key} does not apply to a frozen model; leave it out, or set train_after")
        return self.train_after is not None

    async def start(self, session: Session) -> None:
        config = session.config
        if config.writer and not (self.write and self.build):
            raise MageError("[writer] would write nothing, with write=False or build=0; leave it out")
        if not (self.build or config.agent.graph or self.train_after == 0):
            raise MageError("with build=0 there are no weights to learn, unless the agent has a graph")
        if self.train_after is not None:
            require_token_policy(config)

    async def update(self, session: Session, arena: Arena) -> Metrics:
        assert isinstance(session, BaseSession)
        graph, started = session.folder.agent.graph, perf_counter()
        has_strategies = graph and graph.strategies
        if session.done >= self.build and self.train_after != 0 and not has_strategies:
            raise MageError(
                "the graph has no strategy, since no group had both a success and a failure, or the writer "
                "gave none; in another --out, raise build, or give strategies or a stronger [writer]"
            )
        if self.train_after is not None and session.done >= self.train_after:
            return await Mage().update(session, arena)
        graph = (graph or Graph()).model_copy(update={"top": self.top, "nearest": self.nearest})
        stage = self._build if session.done < self.build else self._weigh
        graph, metrics = await stage(session, arena, graph)
        session.folder.revise(graph=graph)
        sizes = {"tasks": len(graph.tasks), "paths": len(graph.paths), "strategies": len(graph.strategies)}
        return metrics | sizes | {"graph": graph.id, "play_seconds": perf_counter() - started}

    async def _build(self, session: BaseSession, arena: Arena, graph: Graph) -> tuple[Graph, Metrics]:
        """Add each group's best and worst attempt at each episode, with the strategies that they suggest."""
        rollouts = await arena.play(session.policy.model_copy(update={"graph": None}))
        builder, given = GraphBuilder(graph), Playbook(self.strategies).lessons
        contrasts, alone = [], []
        for attempts in _attempts_together(rollouts):
            best, worst = (pick(attempts, key=attrgetter("succeeded", "reward")) for pick in (max, min))
            if not builder.has_capacity(best.task):
                continue
            best.add_to_graph(builder, given)
            if best.succeeded != worst.succeeded and builder.has_capacity(worst.task):
                worst.add_to_graph(builder, given)
                contrasts.append((best, worst))
            else:
                alone.append(best)

        written = await _write(session, rollouts, graph, contrasts) if self.write else {}
        for number, pair in enumerate(contrasts):
            for attempt in pair:
                attempt.add_to_graph(builder, written.get(number, ()))
        lender = builder.build()
        for attempt in alone:
            attempt.add_to_graph(builder, proven(lender, attempt.task))
        return builder.build(), reward_metrics(rollouts.transcripts, rollouts.player)

    async def _weigh(self, session: BaseSession, arena: Arena, graph: Graph) -> tuple[Graph, Metrics]:
        """Play the same matches with a drawn strategy and with none, and take one step of REINFORCE."""
        policy, repeats = session.policy, session.config.group_size // 2
        drawing = graph.model_copy(update={"draws": True})
        advised = await arena.play(policy.model_copy(update={"graph": drawing}), repeats=repeats)
        plain = await arena.play(policy.model_copy(update={"graph": None}), repeats=repeats)
        draws = list(_draws(graph, advised, plain))
        metrics = reward_metrics(advised.transcripts + plain.transcripts, advised.player)
        metrics |= {"strategy_gain": fmean(draw.gain for draw in draws)} if draws else {}
        return descended(graph, gradient_of(graph, draws), self.rate), metrics


def _is_move(call: Call, seat: int) -> bool:
    return call.seat == seat and call.kind == "play"


def _sides(rollouts: Rollouts) -> list[Side]:
    return sides_of(rollouts.transcripts, rollouts.player, rollouts.config.agent.playbook)


def _attempts(side: Side, rollouts: Rollouts) -> Iterator[Attempt]:
    """Yield one for each episode in which the player was asked to move."""
    remembers = rollouts.config.agent.memory != "none"
    attempts = (Attempt(side, episode, remembers) for episode in range(len(side.match.episodes)))
    return (attempt for attempt in attempts if attempt.calls)


def _attempts_together(rollouts: Rollouts) -> Iterator[list[Attempt]]:
    """Yield the attempts that share an episode of one deal, a seat and an opponent."""
    for group in played_groups(_sides(rollouts)):
        attempts = [attempt for side in group for attempt in _attempts(side, rollouts)]
        for episode in sorted({attempt.episode for attempt in attempts}):
            yield [attempt for attempt in attempts if attempt.episode == episode]


def _draws(graph: Graph, advised: Rollouts, plain: Rollouts) -> Iterator[Draw]:
    """Yield what was drawn in each episode, which its prompts say."""
    stated = wording_of(advised.config.agent).lessons
    twins = {side.match.match: side for side in _sides(plain)}
    for side in (side for side in _sides(advised) if side.match.match in twins):
        prompts = zip(side.match.calls, side.match.prompts(), strict=True)
        told = {c.episode: prompt[0].content for c, prompt in prompts if _is_move(c, side.seat)}
        for attempt in _attempts(side, advised):
            task, twin = attempt.task, replace(attempt, side=twins[side.match.match])
            texts = {place: stated((*side.lessons, graph.strategies[place])) for place in graph.scores(task)}
            if found := [place for place, text in texts.items() if text in told[attempt.episode]]:
                # In a wording that does not quote them, one strategy may be the start of another.
                yield Draw(task, max(found, key=lambda p: len(texts[p])), attempt.to_come - twin.to_come)


async def _write(
    session: BaseSession, rollouts: Rollouts, graph: Graph, contrasts: Sequence[tuple[Attempt, Attempt]]
) -> dict[int, list[str]]:
    """Return the strategy that the writer drew from each success and failure, by the place of that pair."""
    writer, update = replace(Editor.of(session, WRITE), table="writer"), session.done + 1
    written: dict[int, list[str]] = {}
    errors: list[MageError] = []

    async def ask(number: int, success: Attempt, failure: Attempt) -> None:
        known, contrast = proven(graph, success.task), Contrast(success.so_far(), failure.so_far())
        seed = derive_seed("writer", session.config.seed, update, number)
        file = session.folder.log(UPDATES, update) / "strategies" / f"{number}.json"
        try:
            proposal = await writer.propose(known[:MAX_LESSONS], [contrast], seed, file)
            written[number] = [edit.new for edit in proposal.edits if edit.new][-1:]
        except ContextOverflow:
            warnings.warn("two matches do not fit the writer's context, and are left out", MageWarning, 1)
        except MageError as error:
            errors.append(error)
            tasks.cancel_scope.cancel()

    async with task_group() as tasks:
        for number, pair in enumerate(contrasts):
            tasks.start_soon(ask, number, *pair)
    if errors and isinstance(errors[0], ModelError):
        raise Unfinished(f"the writer gave no reply, and is asked again on resume: {errors[0]}", rollouts.run)
    if errors:
        raise errors[0]
    return written
