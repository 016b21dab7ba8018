"""Makes minefields, and works out where their mines may be."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from random import Random

from mage_sdk.games.levels import as_bits, split_of
from mage_sdk.support.errors import MageError

HIDDEN = "?"


@cache
def neighbours(size: int) -> list[list[int]]:
    cells = list(product(range(size), repeat=2))
    return [
        [n for n, (r, c) in enumerate(cells) if max(abs(r - row), abs(c - column)) == 1]
        for row, column in cells
    ]


@dataclass(frozen=True)
class Field:
    size: int
    mines: frozenset[int]

    def count(self, cell: int) -> int:
        return len(self.mines.intersection(neighbours(self.size)[cell]))

    def region(self, cell: int) -> set[int]:
        """Return the cells that open with a safe cell: itself, and the neighbours of each 0 reached."""
        found, queue = {cell}, [cell]
        for reached in queue:
            if not self.count(reached):
                queue += (near for near in neighbours(self.size)[reached] if near not in found)
                found.update(neighbours(self.size)[reached])
        return found

    def fewest_turns(self, opened: set[int]) -> int:
        """Return how many turns a player who knows the mines needs to clear the field."""
        left, turns = set(range(self.size**2)) - self.mines - opened, 0
        for cell in sorted(left, key=self.count):
            if cell in left:
                left, turns = left - self.region(cell), turns + 1
        return turns


def lay(rng: Random, size: int, mines: int, turns: int, split: str, attempts: int) -> tuple[Field, set[int]]:
    """Return a field and its open cells. It is not yet cleared, and can be within `turns`."""
    for _ in range(attempts):
        start, *mined = rng.sample(range(size * size), mines + 1)
        if split_of(size, as_bits(mined)) == split:
            field = Field(size, frozenset(mined))
            if 0 < field.fewest_turns(opened := field.region(start)) <= turns:
                return field, opened
    raise MageError(
        f"{split} boards that can be cleared in {turns} turns are too rare; change size, mines or turns"
    )


def mine_chances(cells: str, size: int, mines: int) -> dict[int, float]:
    """Return each hidden cell's chance of a mine, over all the layouts that fit the numbers."""
    hidden = [cell for cell, shown in enumerate(cells) if shown == HIDDEN]
    clues = [cell for cell, shown in enumerate(cells) if shown not in (HIDDEN, "0")]
    areas = [set(hidden), *(set(hidden).intersection(neighbours(size)[cell]) for cell in clues)]
    # For each hidden cell and area: whether the area has it, and how many of the area's cells come later.
    shapes = [[(cell in area, sum(other > cell for other in area)) for area in areas] for cell in hidden]

    @cache
    def layouts(index: int, needs: tuple[int, ...]) -> tuple[int, list[int]]:
        """Count the layouts from `index` on that meet each area's need, and how many mine each cell."""
        if index == len(hidden):
            return 1, []
        total, counts = 0, [0] * (len(hidden) - index)
        for mine in (0, 1):
            left = tuple(need - mine * inside for need, (inside, _) in zip(needs, shapes[index], strict=True))
            if all(0 <= need <= later for need, (_, later) in zip(left, shapes[index], strict=True)):
                ways, rest = layouts(index + 1, left)
                total += ways
                counts = [a + b for a, b in zip(counts, [mine * ways, *rest], strict=True)]
        return total, counts

    total, counts = layouts(0, (mines, *(int(cells[cell]) for cell in clues)))
    return {cell: count / total for cell, count in zip(hidden, counts, strict=True)}
