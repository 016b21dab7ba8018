"""Helps the games that generate levels: it handles square grids, and splits levels into train and test."""

from collections.abc import Sequence
from string import ascii_lowercase

from mage_sdk.support.seeds import derive_seed

SPLITS = ("train", "test")


def split_of(*layout: int) -> str:
    """Return a layout's split; a fifth are for tests. Separate seeds would not do, as small levels recur."""
    return "test" if derive_seed("split", *layout) % 5 == 0 else "train"


def as_bits(cells: list[int]) -> int:
    """Return a set of cells, which are numbered row by row, as a bit mask."""
    return sum(1 << cell for cell in cells)


def rows_of(cells: str, size: int) -> list[str]:
    return [cells[start : start + size] for start in range(0, len(cells), size)]


def with_coordinates(rows: Sequence[str]) -> str:
    """Return a board whose columns are numbered from 1, and whose rows are lettered from a."""
    numbers = [str(column + 1) for column in range(len(rows))]
    labelled = [("  ", numbers), *((f"{ascii_lowercase[n]}:", list(row)) for n, row in enumerate(rows))]
    width = len(numbers[-1])
    return "\n".join(" ".join([label, *(cell.rjust(width) for cell in cells)]) for label, cells in labelled)
