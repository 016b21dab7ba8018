"""Decides which requests are running, and which tokens the next forward pass computes."""

from collections import OrderedDict, deque
from typing import NamedTuple

from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.engine.scheduling.packing import ScheduledSequence
from mage_sdk.engine.scheduling.prefix_tree import PrefixTree
from mage_sdk.support.errors import ModelError
from mage_sdk.support.sequences import shared_length

MOST_PARKED_TOKENS = 2**19
"""Bounds the memory of the parked paths themselves, which may all share their slots."""


class _Parked(NamedTuple):
    """A finished request's path. It stays held, so that the next of its conversation need not walk it."""

    policy: str
    tokens: list[int]
    path: list[int]


class Scheduler:
    """Admits requests in order. Each enters with room for its longest reply, so none is preempted."""

    def __init__(self, capacity: int, tokens_per_pass: int) -> None:
        self.tree = PrefixTree(capacity)
        self.waiting: deque[Generation] = deque()
        self.paths: dict[Generation, list[int]] = {}
        self._tokens_per_pass = tokens_per_pass
        self._promised = 0
        self._parked: OrderedDict[object, _Parked] = OrderedDict()
        self._parked_tokens = 0

    def add(self, generation: Generation) -> None:
        if generation.longest > self.tree.capacity:
            need, have = generation.longest, self.tree.capacity
            generation.settle(
                ModelError(f"a request needs {need} tokens, and the cache holds {have}; raise cache_mb")
            )
        else:
            self.waiting.append(generation)

    def plan(self) -> list[ScheduledSequence]:
        """Return the next pass, sorted so that neighbours are alike. Its slots count as computed from now."""
        for generation in [generation for generation in self.paths if generation.future.cancelled()]:
            self.remove(generation)
        self._admit()
        budget = self._tokens_per_pass
        planned = []
        for generation, path in self.paths.items():
            if budget and not self.tree.computed[path[-1]]:
                new = self.tree.claim(path, budget)
                budget -= len(new)
                seq = ScheduledSequence(
                    path[: new.stop], generation.tokens[: new.stop], len(new), generation.adapter
                )
                planned.append((generation.policy, seq))
        planned.sort(key=lambda entry: (entry[0], entry[1].new > 1, entry[1].path))
        return [seq for _, seq in planned]

    def ready(self) -> list[Generation]:
        """Return the requests whose next token can be sampled."""
        return [generation for generation, path in self.paths.items() if self.tree.computed[path[-1]]]

    def grow(self, generation: Generation) -> None:
        """Give slots to the tokens that `generation` has gained."""
        path = self.paths[generation]
        self._promised -= len(generation.tokens) - len(path)
        self.tree.extend(path, generation.policy, generation.tokens)

    def remove(self, generation: Generation) -> None:
        path = self.paths.pop(generation)
        self._promised -= generation.longest - len(path)
        if generation.mark is None:
            self.tree.release(path)
            return
        self._parked[generation.mark] = _Parked(generation.policy, generation.tokens, path)
        self._parked_tokens += len(path)
        while self._parked_tokens > MOST_PARKED_TOKENS:
            self._release_oldest()

    def _admit(self) -> None:
        while self.waiting:
            generation = self.waiting[0]
            if not generation.future.cancelled():
                while self._parked and generation.longest > self.tree.room - self._promised:
                    self._release_oldest()
                if not self._fits(generation):
                    return
                path = self.paths[generation] = self._inherited_path(generation)
                self._promised += generation.longest - len(path)
                self.grow(generation)
            self.waiting.popleft()

    def _inherited_path(self, generation: Generation) -> list[int]:
        """Take over as much of the parked path that `generation` follows as its prompt shares."""
        if (parked := self._parked.pop(generation.follows, None)) is None:
            return []
        policy, tokens, path = parked
        self._parked_tokens -= len(path)
        shared = shared_length(tokens[: len(path)], generation.tokens) if policy == generation.policy else 0
        self.tree.release(path[shared:])
        return path[:shared]

    def _release_oldest(self) -> None:
        _, parked = self._parked.popitem(last=False)
        self._parked_tokens -= len(parked.path)
        self.tree.release(parked.path)

    def _fits(self, generation: Generation) -> bool:
        room = self.tree.room - self._promised
        if generation.longest <= room:  # spares the walk below
            return True
        reply = generation.longest - len(generation.tokens)
        return self.tree.room_needed(generation.policy, generation.tokens) + reply <= room
