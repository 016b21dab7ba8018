"""Makes and solves rooms with one search, backwards from the solved positions."""

from dataclasses import dataclass
from functools import lru_cache
from random import Random
from typing import NamedTuple

from mage_sdk.games.levels import as_bits, split_of
from mage_sdk.support.errors import MageError

DIRECTIONS = ("up", "down", "left", "right")

type Position = tuple[int, int]
"""The player's cell, and the boxes' cells as bits."""


class Room(NamedTuple):
    """The fixed part of a level. `floor` and `targets` have a bit for each cell; the outermost are walls."""

    size: int
    floor: int
    targets: int

    def after(self, position: Position, direction: str) -> Position:
        """Return the position after one move. A blocked move changes nothing."""
        player, boxes = position
        step = _steps(self.size)[DIRECTIONS.index(direction)]
        ahead = player + step
        if not boxes >> ahead & 1:
            return (ahead, boxes) if self.floor >> ahead & 1 else position
        if (self.floor & ~boxes) >> (ahead + step) & 1:
            return ahead, boxes ^ (1 << ahead) ^ (1 << ahead + step)
        return position


@lru_cache(maxsize=256)
def distances(room: Room) -> dict[Position, int]:
    """Return the fewest moves that solve each position. A position that is missing is a deadlock."""
    size, floor, targets = room
    steps = _steps(size)
    queue = [(cell, targets) for cell in range(size * size) if (floor & ~targets) >> cell & 1]
    found = dict.fromkeys(queue, 0)
    for position in queue:
        player, boxes = position
        free, moves = floor & ~boxes, found[position] + 1
        for step in steps:
            if free >> (behind := player - step) & 1:
                earlier = [(behind, boxes)]
                if boxes >> (player + step) & 1:
                    earlier.append((behind, boxes ^ (1 << player + step) ^ (1 << player)))
                for before in earlier:
                    if before not in found:
                        found[before] = moves
                        queue.append(before)
    return found


@dataclass(frozen=True)
class Generator:
    size: int
    boxes: int
    lengths: range
    """The lengths that the shortest solution may have."""
    split: str

    def level(self, rng: Random, effort: int) -> tuple[Room, Position]:
        """Return a room and a start with no box on a target. `effort` bounds the positions searched."""
        while effort > 0:
            floor = self._carve(rng)
            room = Room(self.size, as_bits(floor), as_bits(rng.sample(floor, self.boxes)))
            effort -= len(floor)
            if split_of(*room) != self.split:
                continue
            solvable = distances(room)
            effort -= len(solvable)
            starts = [
                at for at, moves in solvable.items() if moves in self.lengths and not at[1] & room.targets
            ]
            if starts:
                return room, rng.choice(starts)
        raise MageError(
            f"levels with a shortest solution of {self.lengths[0]} to {self.lengths[-1]} moves are too rare "
            "at this size; change size, boxes, min_moves or turns"
        )

    def _carve(self, rng: Random) -> list[int]:
        """Pick the floor's cells by a random walk, so that the floor is in one piece."""
        size, steps = self.size, _steps(self.size)
        inside = {row * size + column for row in range(1, size - 1) for column in range(1, size - 1)}
        wanted = round(len(inside) * rng.uniform(0.7, 1.0))
        cell = rng.choice(sorted(inside))
        floor = {cell}
        while len(floor) < wanted:
            if (ahead := cell + rng.choice(steps)) in inside:
                floor.add(cell := ahead)
        return sorted(floor)


def _steps(size: int) -> tuple[int, ...]:
    return -size, size, -1, 1
