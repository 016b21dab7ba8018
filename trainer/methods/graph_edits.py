"""How a graph of tasks, paths and strategies grows, and how its weights move."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import NamedTuple

from mage_sdk._internal import MAX_WEIGHT, Edges, Graph, PathNode, Task, TaskNode

FIRST_WEIGHT = 1.0
MOST_PATHS = 4
"""Of one task. A score is a sum over paths, so with many, a common task's draws would soon stop exploring."""


class Draw(NamedTuple):
    """A strategy that was drawn for a task, and how much more was earned with it than without."""

    task: Task
    strategy: int
    gain: float


class Gradient(NamedTuple):
    """The slope of a loss along each edge, by the places of the edge's two nodes."""

    to_paths: dict[tuple[int, int], float]
    to_strategies: dict[tuple[int, int], float]


class GraphBuilder:
    """Adds nodes and edges to a copy of a graph, each in constant time.

    A duplicate node is merged with the existing one, and an existing edge keeps its weight.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tasks = _Layer(graph.tasks, key=attrgetter("seen"))
        self._paths = _Layer(graph.paths, key=attrgetter("steps", "succeeded"))
        self._strategies = _Layer(graph.strategies, key=_plain)

    def add_path(self, task: Task, steps: str, succeeded: bool, strategies: Iterable[str]) -> None:
        """Link `task` to a path, and that path to `strategies`."""
        path_index = self._paths.add_node(PathNode(steps=steps, succeeded=succeeded))
        path = self._paths.nodes[path_index]
        edges = _joined(path.strategies, map(self._strategies.add_node, strategies))
        self._paths.nodes[path_index] = path.model_copy(update={"strategies": edges})
        task_index = self._tasks.add_node(TaskNode(seen=task))
        edges = _joined(self._tasks.nodes[task_index].paths, [path_index])
        self._tasks.nodes[task_index] = TaskNode(seen=task, paths=edges)

    def has_capacity(self, task: Task) -> bool:
        """Return whether `task` has fewer than `MOST_PATHS` paths."""
        index = self._tasks.indices.get(task)
        return index is None or len(self._tasks.nodes[index].paths) < MOST_PATHS

    def build(self) -> Graph:
        nodes = {"tasks": self._tasks.nodes, "paths": self._paths.nodes, "strategies": self._strategies.nodes}
        return self._graph.model_copy(update=nodes)


class _Layer[Node]:
    def __init__(self, nodes: Iterable[Node], key: Callable[[Node], Hashable]) -> None:
        self.nodes = list(nodes)
        self.indices = {key(node): index for index, node in reversed(list(enumerate(self.nodes)))}
        self._key = key

    def add_node(self, node: Node) -> int:
        """Return the index of the first node with the same key. `node` is appended if there is none."""
        index = self.indices.setdefault(self._key(node), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index


def proven(graph: Graph, task: Task) -> list[str]:
    """Return the strategies on the paths by which similar tasks succeeded."""
    routes = (route for route in graph.routes(task) if graph.paths[route.path].succeeded)
    return list(dict.fromkeys(graph.strategies[route.strategy] for route in routes))


def gradient_of(graph: Graph, draws: Iterable[Draw]) -> Gradient:
    """Return the gradient of the sum, over the draws, of `-gain * log p(strategy)`."""
    gradient = Gradient(defaultdict(float), defaultdict(float))
    for task, drawn, gain in draws:
        chances = graph.chances(task)
        for route in graph.routes(task):
            slope = gain * (chances[route.strategy] - (route.strategy == drawn)) * route.similarity
            gradient.to_paths[route.task, route.path] += slope * route.to_strategy
            gradient.to_strategies[route.path, route.strategy] += slope * route.to_path
    return gradient


def descended(graph: Graph, gradient: Gradient, rate: float) -> Graph:
    """Return the graph after one step. No weight falls below 0, where two of them would make a gain."""

    def moved(start: int, edges: Edges, slopes: dict[tuple[int, int], float]) -> Edges:
        weights = ((end, weight - rate * slopes.get((start, end), 0.0)) for end, weight in edges)
        return tuple((end, min(max(weight, 0.0), MAX_WEIGHT)) for end, weight in weights)

    tasks = tuple(
        task.model_copy(update={"paths": moved(place, task.paths, gradient.to_paths)})
        for place, task in enumerate(graph.tasks)
    )
    paths = tuple(
        path.model_copy(update={"strategies": moved(place, path.strategies, gradient.to_strategies)})
        for place, path in enumerate(graph.paths)
    )
    return graph.model_copy(update={"tasks": tasks, "paths": paths})


def _joined(edges: Edges, ends: Iterable[int]) -> Edges:
    return tuple(sorted((dict.fromkeys(ends, FIRST_WEIGHT) | dict(edges)).items()))


def _plain(strategy: str) -> str:
    """Only the same words make a duplicate, since one other word may make the opposite advice."""
    return strategy.casefold().rstrip(".!")
