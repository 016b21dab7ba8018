from itertools import combinations, product

import pytest

from mage_sdk import load_game
from mage_sdk.agents.replies import parse_action
from mage_sdk.games.levels import as_bits
from mage_sdk.games.minesweeper.field import Field, mine_chances
from mage_sdk.games.minesweeper.game import MinesweeperState
from mage_sdk.games.sokoban.game import SokobanState
from mage_sdk.games.sokoban.rooms import Room
from tests.sdk.games.playing import episode, play, start


def fewest_moves(board):
    """A plain forward search over the text that a player sees; None if there is no solution."""
    cells = {complex(x, y): c for y, row in enumerate(board.split("\n")) for x, c in enumerate(row.split())}
    walls, targets, boxes, players = (
        frozenset(at for at in cells if cells[at] in marks) for marks in ("#", "O*+", "B*", "P+")
    )
    layer, seen, moves = {(*players, boxes)}, set(), 0
    while layer:
        if any(boxes == targets for _, boxes in layer):
            return moves
        seen |= layer
        layer = {
            (at + way, boxes - {at + way} | {at + 2 * way} if at + way in boxes else boxes)
            for (at, boxes), way in product(layer, (1, -1, 1j, -1j))
            if at + way not in walls and not (at + way in boxes and at + 2 * way in walls | boxes)
        } - seen
        moves += 1
    return None


def warehouse(*rows):
    cells = "".join(["######", *(f"#{row}#" for row in rows), "######"])
    floor, targets, boxes = (as_bits([n for n, c in enumerate(cells) if c in m]) for m in ("_OBP", "O", "B"))
    return SokobanState(load_game("sokoban"), Room(6, floor, targets), (cells.index("P"), boxes))


@pytest.mark.parametrize(
    ("arguments", "levels"), [("", 100), ("boxes=1", 30), ("boxes=3", 15), ("size=7", 8)]
)
def test_every_sokoban_level_has_a_solution_of_5_to_21_moves_which_the_solver_finds(arguments, levels):
    for seed in range(levels):
        solved = episode(f"sokoban({arguments})", ["solver"], seed)
        board = solved.steps[0].moves[0].seen
        assert 5 <= fewest_moves(board) == solved.metrics["moves"] <= 21 and "*" not in board
        assert solved.successes == [0]
        assert solved.rewards[0] == pytest.approx(10 + board.count("B") - solved.metrics["moves"] / 10)


def test_sokoban_ends_at_a_deadlock_and_only_there():
    episodes = [episode("sokoban", ["random"], seed) for seed in range(60)]
    boards = [played.outcomes[0].rpartition("\n") for played in episodes]
    assert {(fewest_moves(board) is None, "no longer" in ending) for board, _, ending in boards} == {
        (True, True),
        (False, False),
    }
    assert max(len(played.steps) for played in episodes) == 7


def test_sokoban_rewards():
    state = warehouse("____", "PBO_", "_BO_", "____")
    assert play(state, "left up", "down right", "left down right") == [[-0.2], [0.8], [10.7]]
    state = warehouse("_P__", "_BO_", "_OB_", "____")
    assert play(state, "down", "down up up") == [[0.9], [-1.1]]
    assert not state.to_act and not state.succeeded(0)


def test_sokoban_moves_may_have_commas():
    seen = start("sokoban").observe(0)
    assert parse_action("<action>Up, Left,  down</action>", seen.actions, seen.aliases) == "up left down"


@pytest.mark.parametrize("spec", ["sokoban(size=5, boxes=1, min_moves=2, ", "minesweeper(size=3, mines=2, "])
def test_no_level_is_in_both_splits_even_where_levels_are_few(spec):
    train, test = (
        {repr(start(f"{spec}split={split!r})", seed).draw()) for seed in range(400)}
        for split in ("train", "test")
    )
    assert len(test) > 20 and train.isdisjoint(test)


def minefield():
    """Mines at a1 and a3, and b2 open."""
    return MinesweeperState(load_game("minesweeper(size=4, mines=2)"), Field(4, frozenset({0, 2})), {5})


def test_minesweeper_rewards_and_texts():
    state = minefield()
    assert play(state, "b2", "a4", "d1") == [[-1], [0.5], [2]]
    assert state.observe(0).text == "a: ? ? ? 1\nb: 1 2 1 1\nc: 0 0 0 0\nd: 0 0 0 0"
    assert play(state, "a2") == [[10]] and state.succeeded(0) and not state.to_act
    state = minefield()
    assert play(state, "a3") == [[-0.1]] and not state.to_act and not state.succeeded(0)
    assert state.observe(0).text == "a3 is a mine."
    state = minefield()
    assert play(state, *["b2"] * 7) == [[-1]] * 7 and not state.to_act


def test_minesweeper_shows_nothing_of_the_mines_but_the_numbers():
    game = load_game("minesweeper(size=4, mines=2)")
    assert minefield().observe(0) == MinesweeperState(game, Field(4, frozenset({1, 8})), {5}).observe(0)


def test_the_chances_of_mines_agree_with_counting_every_layout():
    for seed in range(15):
        cells, size, mines = start("minesweeper(size=4, mines=3)", seed).observe(0).view
        hidden = [n for n, shown in enumerate(cells) if shown == "?"]

        def count(layout, cell):
            return sum(abs(m // 4 - cell // 4) <= 1 and abs(m % 4 - cell % 4) <= 1 for m in layout)

        fitting = [
            layout
            for layout in combinations(hidden, mines)
            if all(shown in ("?", str(count(layout, n))) for n, shown in enumerate(cells))
        ]
        expected = {n: sum(n in layout for layout in fitting) / len(fitting) for n in hidden}
        assert mine_chances(cells, size, mines) == expected


def test_the_minesweeper_solver_wins_most_boards():
    assert sum(len(episode("minesweeper", ["solver"], seed).successes) for seed in range(40)) > 25


@pytest.mark.parametrize(
    ("game", "size", "header"),
    [("minesweeper", 4, "   1 2 3 4"), ("sokoban", 6, "   1 2 3 4 5 6"), ("sokoban", 10, "    1  2  3  4")],
)
def test_coordinates_label_the_same_board(game, size, header):
    keys = f"size={size}" + ", boxes=1" * (size == 10)
    plain, labelled = (start(f"{game}({keys}, coordinates={on})").observe(0).text for on in (False, True))
    first, *rows = labelled.split("\n")
    assert first.startswith(header) and {len(row) for row in rows} == {len(first)}
    assert [row[:2] for row in rows] == [f"{letter}:" for letter in "abcdefghij"[:size]]
    assert [row.split()[1:] for row in rows] == [row.split()[-size:] for row in plain.split("\n")]
