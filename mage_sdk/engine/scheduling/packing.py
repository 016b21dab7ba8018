"""Packs sequences into one forward pass, so that a prefix which they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mage_sdk.support.sequences import shared_length

if TYPE_CHECKING:
    from mage_sdk.engine.lora.adapter import Adapter


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's part in a forward pass: many new tokens in prefill, and one in decode."""

    path: list[int]
    """The KV cache slot of each of its tokens, from the first."""
    row: list[int]
    """The token in each of those slots."""
    new: int
    """The number of tokens, at its end, that this pass computes."""
    adapter: Adapter | None = None

    @property
    def tokens(self) -> list[int]:
        return self.row[-self.new :]

    @property
    def slots(self) -> list[int]:
        return self.path[-self.new :]


def as_tree(
    rows: Sequence[list[int]], adapter: Adapter | None
) -> tuple[list[ScheduledSequence], list[list[int]]]:
    """Merge rows where they start alike. Return the sequences of the pass, and each row's path.

    A slot here is a token's place in the pass. Rows that are sorted share all that they can.
    """
    seqs: list[ScheduledSequence] = []
    paths = []
    last_row: list[int] = []
    path: list[int] = []
    size = 0
    for row in rows:
        shared = shared_length(last_row, row)
        new = len(row) - shared
        if seqs and shared == len(path):  # the calls of one conversation make one sequence
            path = [*path, *range(size, size + new)]
            seqs[-1] = ScheduledSequence(path, row, seqs[-1].new + new, adapter)
        elif new:
            path = [*path[:shared], *range(size, size + new)]
            seqs.append(ScheduledSequence(path, row, new, adapter))
        paths.append(path)
        last_row, size = row, size + new
    return seqs, paths


def into_pieces(rows: Sequence[list[int]], token_budget: int) -> list[list[int]]:
    """Sort the indices of `rows`, and split them into groups whose trees are within the budget.

    A group with a long row may exceed that row's length by a quarter of the budget, or it would share
    nothing. Rows that continue one another stay together, or each group would compute their start again.
    """
    pieces: list[list[int]] = []
    last_row: list[int] = []
    size = 0
    for chain in _chains(rows):
        row = rows[chain[-1]]
        new = len(row) - shared_length(last_row, row)
        if not pieces or size + new > max(token_budget, len(row) + token_budget // 4):
            pieces.append([])
            size, new = 0, len(row)
        pieces[-1] += chain
        last_row, size = row, size + new
    return pieces


def _chains(rows: Sequence[list[int]]) -> list[list[int]]:
    """Sort the indices of `rows` into runs in which each row continues the one before."""
    chains: list[list[int]] = []
    last_row: list[int] = []
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        if not chains or rows[index][: len(last_row)] != last_row:
            chains.append([])
        chains[-1].append(index)
        last_row = rows[index]
    return chains


def right_padded(rows: list[list[int]]) -> list[list[int]]:
    """Make rows equally long. No token sees the padding, since it comes after them all."""
    width = max(map(len, rows))
    return [row + row[-1:] * (width - len(row)) for row in rows]
