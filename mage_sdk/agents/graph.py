"""A graph of tasks, paths and strategies, which says what an agent is told for the task at hand."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from hashlib import sha256
from heapq import nlargest
from math import exp, fsum
from random import Random
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self, override

from pydantic import BaseModel, ConfigDict, Field, model_validator

from mage_sdk.agents.playbook import MAX_LESSON_LENGTH, MAX_LESSONS, as_lesson
from mage_sdk.agents.wording import lines

if TYPE_CHECKING:
    from mage_sdk.agents.similarity import Index

MAX_SEEN = 2000
"""In characters, for each part of a task."""
MAX_NEAREST = 1000
MAX_WEIGHT = 10.0
Edges = tuple[tuple[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=0, le=MAX_WEIGHT)]], ...]
"""Each is the place of a node in the next layer, and a weight."""


class Task(NamedTuple):
    """What a player has seen when it is first asked to move in an episode."""

    before: str
    """Its observations in the last episode, and how that ended. An agent without memory has none."""
    now: str
    """The observation that it is to answer."""


def last_seen(*texts: str) -> str:
    """Join observations into one part of a task, which keeps only their end."""
    return lines(*texts)[-MAX_SEEN:]


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TaskNode(_Data):
    seen: Task
    paths: Edges = ()


class PathNode(_Data):
    steps: str
    """The anchors and the moves of one episode."""
    succeeded: bool
    strategies: Edges = ()


class Route(NamedTuple):
    """A way from the task at hand, through a known task and one of its paths, to a strategy."""

    similarity: float
    task: int
    path: int
    strategy: int
    to_path: float
    to_strategy: float


class Graph(_Data):
    """What `method = "graph-memory"` learns. It is plain data, and cannot be changed.

    Attributes:
        tasks: The known tasks, with their edges to paths.
        paths: How they were played, with their edges to strategies.
        strategies: Sentences of advice. A prompt states them as it does the lessons of a playbook.
        nearest: How many known tasks a new one is compared with.
        top: How many strategies the agent is told.
        draws: Whether it is told one that is drawn by its score instead, as it is while weights are learned.
    """

    tasks: tuple[TaskNode, ...] = ()
    paths: tuple[PathNode, ...] = ()
    strategies: tuple[Annotated[str, Field(min_length=1, max_length=MAX_LESSON_LENGTH)], ...] = ()
    nearest: int = Field(default=5, ge=1, le=MAX_NEAREST)
    top: int = Field(default=3, ge=1, le=MAX_LESSONS)
    draws: bool = Field(default=False, exclude_if=lambda draws: not draws)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if any(path >= len(self.paths) for task in self.tasks for path, _ in task.paths):
            raise ValueError("a task has an edge to no path")
        if any(place >= len(self.strategies) for path in self.paths for place, _ in path.strategies):
            raise ValueError("a path has an edge to no strategy")
        if any(strategy != as_lesson(strategy) for strategy in self.strategies):
            raise ValueError("a strategy is not one line of text")
        return self

    @override
    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a checked copy. It is built anew, since the id and the index of this one are cached."""
        return type(self)(**{key: getattr(self, key) for key in Graph.model_fields} | dict(update or {}))

    @cached_property
    def _index(self) -> Index:
        from mage_sdk.agents.similarity import Index  # `import mage_sdk` does not load numpy

        return Index([node.seen for node in self.tasks])

    @cached_property
    def id(self) -> str:
        """A hash of all that it holds."""
        return sha256(self.model_dump_json().encode()).hexdigest()[:12]

    def routes(self, task: Task) -> Iterator[Route]:
        """Yield each route to a strategy from the known tasks that are nearest to this one."""
        for known, similarity in self._index.nearest(task, self.nearest):
            for path, to_path in self.tasks[known].paths:
                for strategy, to_strategy in self.paths[path].strategies:
                    yield Route(similarity, known, path, strategy, to_path, to_strategy)

    def scores(self, task: Task) -> dict[int, float]:
        """Return the paper's rho for each strategy that a route leads to, by its place."""
        products = defaultdict(list)
        for route in self.routes(task):
            products[route.strategy].append(route.similarity * route.to_path * route.to_strategy)
        return {strategy: fsum(products[strategy]) for strategy in sorted(products)}

    def chances(self, task: Task) -> dict[int, float]:
        """Return the softmax of the scores."""
        scores = self.scores(task)
        highest = max(scores.values(), default=0.0)
        shares = {strategy: exp(score - highest) for strategy, score in scores.items()}
        total = fsum(shares.values())
        return {strategy: share / total for strategy, share in shares.items()}

    def advice(self, task: Task, seed: int | None = None) -> tuple[str, ...]:
        """Return the strategies to tell for this task, best first. Of equal ones, the older comes first."""
        if self.draws and (chances := self.chances(task)):
            chosen = Random(seed).choices(list(chances), list(chances.values()))
        else:
            scores = self.scores(task)
            chosen = nlargest(self.top, scores, key=scores.__getitem__)
        return tuple(self.strategies[place] for place in chosen)
