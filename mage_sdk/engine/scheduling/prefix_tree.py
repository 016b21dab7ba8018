"""Records which KV cache slot holds which token after which prefix."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

type Key = tuple[int | str, int]
"""A slot's key is its parent and its token. The parent is the slot before, or at the start a policy's id."""
RUN = 16
"""New slots are taken this many at a time."""


class PrefixTree:
    """Gives each prefix of each policy a slot, and evicts the least recently used leaf when it is full.

    A *path* is the slots of one sequence. Slots on no path stay cached until their room is needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.computed: list[bool] = []
        """Whether each slot has been filled. A slot is given out before the pass that fills it."""
        self._slots: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._holders: list[int] = []
        self._unused: set[int] = set()
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def room(self) -> int:
        """The number of slots that no path holds."""
        return self.capacity - len(self._keys) + len(self._idle)

    def room_needed(self, policy: str, tokens: Sequence[int]) -> int:
        """Return how many of `tokens` are on no path yet."""
        parent: int | str = policy
        for held, token in enumerate(tokens):
            slot = self._slots.get((parent, token))
            if slot is None or not self._holders[slot]:
                return len(tokens) - held
            parent = slot
        return 0

    def extend(self, path: list[int], policy: str, tokens: Sequence[int]) -> None:
        """Grow `path` until it covers `tokens`. The caller has made sure of the room."""
        parent: int | str = path[-1] if path else policy
        slots, holders = self._slots, self._holders
        for token in tokens[len(path) :]:
            slot = slots.get((parent, token))
            if slot is None:
                slot = self._allocate((parent, token))
            elif not holders[slot]:
                del self._idle[slot]
            holders[slot] += 1
            path.append(slot)
            parent = slot

    def claim(self, path: Sequence[int], most: int) -> range:
        """Return up to `most` of the first places on `path` that are not computed, and mark them computed."""
        start = bisect_left(path, True, key=lambda slot: not self.computed[slot])
        places = range(start, min(len(path), start + most))
        for place in places:
            self.computed[path[place]] = True
        return places

    def release(self, path: Sequence[int]) -> None:
        # From the leaf up, so a slot is always evicted before its parent.
        holders = self._holders
        for slot in reversed(path):
            holders[slot] -= 1
            if not holders[slot]:
                self._idle[slot] = None

    def _allocate(self, key: Key) -> int:
        """Take a slot for `key`, beside its parent if possible: attention reads adjacent slots quicker."""
        parent, _ = key
        if isinstance(parent, int) and parent + 1 in self._unused:
            slot = parent + 1
            self._unused.remove(slot)
        elif (slot := len(self._holders)) < self.capacity:
            run = range(slot, min(slot + RUN, self.capacity))
            self._unused.update(run[1:])
            self._holders += [0] * len(run)
            self.computed += [False] * len(run)
        elif self._unused:
            slot = self._unused.pop()
        else:
            slot, _ = self._idle.popitem(last=False)
            del self._slots[self._keys[slot]]
            self.computed[slot] = False
        self._keys[slot], self._slots[key] = key, slot
        return slot
