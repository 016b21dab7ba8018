"""Compares players by their own reward, where beating the opponent is not the goal.

That applies to single-player games, and to general-sum games: those in which the seats' rewards do not have
a constant sum.
"""

from typing import Any

import numpy as np

from arena.rating.results import Results


def find_general_sum_rows(seats: Any) -> Any:
    """Return, for each row of `Results.seats`, whether its game's reward sum varies within `seats`."""
    return np.isin(seats.game, np.unique(seats.game[seats.sum_differs]))


def select_payoff_rows(results: Results) -> Any:
    """Return the indices of the rows of `results.seats` that are compared by their own reward.

    Self-play is excluded. So are `[opponents]`, since they do not face the opponents that `[players]` face.
    """
    seats = results.seats
    is_player = np.array([name not in results.opponents for name in results.names], dtype=bool)
    is_eligible = is_player[seats.player] & ~results.is_self_play[seats.table]
    return np.flatnonzero(((seats.seats == 1) | find_general_sum_rows(seats)) & is_eligible)


def group_by_deal(seats: Any, rows: Any) -> tuple[Any, Any]:
    """Group `rows` by deal, game and player. Return each group's first row, and each row's group index."""
    key = _index_game_deals(seats, rows) * (seats.player.max(initial=0) + 1) + seats.player[rows]
    _, first, group = np.unique(key, return_index=True, return_inverse=True)
    return rows[first], group


def compare_payoffs(results: Results, scores: Any) -> tuple[Any, Any, Any]:
    """Compare each two players on each deal, over the opponents that both faced and their mutual matches.

    Returns a row of `results.seats` for each of the two, and the difference of their mean `scores`.
    """
    from scipy.sparse import csr_array, triu

    rows = select_payoff_rows(results)
    if not len(rows):
        return rows, rows, np.zeros(0)
    first_rows, group = group_by_deal(results.seats, rows)
    cells = np.tile(group, 2), _index_contexts(results, rows)
    present, means = csr_array((np.ones(2 * len(rows)), cells)), csr_array((np.tile(scores[rows], 2), cells))
    means.data /= present.data
    present.data[:] = 1
    shared, sums = triu(present @ present.T, 1), means @ present.T
    if not shared.nnz:
        return rows[:0], rows[:0], np.zeros(0)
    a, b = shared.row, shared.col
    return first_rows[a], first_rows[b], (sums[a, b] - sums[b, a]) / shared.data


def _index_contexts(results: Results, rows: Any) -> Any:
    """Return two context indices for each row: all those by its opponents, then all those by its table.

    Two players' rows are comparable if they share a context, which implies the same deal and game. Against
    `[opponents]` it implies the same seat too, since a run may fix that. A round robin rotates the seats.
    """
    seats = results.seats
    width = int(seats.seats.max())
    positions, position = np.unique(seats.table[rows] * width + seats.seat[rows], return_inverse=True)
    indices: dict[tuple[str | int | None, ...], int] = {}
    contexts = []
    for table_index, seat in (divmod(key, width) for key in positions.tolist()):
        table = results.tables[table_index]
        others = table[:seat] + table[seat + 1 :]
        matched_seat = seat if results.opponents.issuperset(others) else None
        rosters = ((matched_seat, *sorted(others)), (None, *sorted(table)))
        contexts.append([indices.setdefault(roster, len(indices)) for roster in rosters])
    keys = _index_game_deals(seats, rows) * len(indices) + np.array(contexts)[position].T
    return np.unique(keys.ravel(), return_inverse=True)[1]


def _index_game_deals(seats: Any, rows: Any) -> Any:
    return seats.deal[rows] * (seats.game.max(initial=0) + 1) + seats.game[rows]
