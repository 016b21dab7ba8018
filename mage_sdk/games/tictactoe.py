"""Tic-tac-toe on OpenSpiel's rules, and its bots. Cells are 0 to 8, row by row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar

from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.games.spiel import Mcts, Position, require_openspiel, spiel_game
from mage_sdk.support.errors import InvalidMove
from mage_sdk.support.specs import Factory, whole_number

MARKS = "XO"
ORDERS = ("402681357", "026841357", "135740268", "048261357", "246081357", "862047531")


@dataclass(slots=True)
class Board(Position):
    """What a bot sees: the position, and its cells as text."""

    cells: str
    """Nine characters: `X`, `O`, or the number of a free cell."""


class TicTacToeState:
    def __init__(self) -> None:
        self._state = spiel_game("tic_tac_toe").new_initial_state()
        self._cells = "012345678"
        self._free = tuple(self._cells)
        self._history: tuple[int, ...] = ()
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        cells, history = self._cells, self._history
        text = f"They take {history[-1]}.\n" if history and len(history) % 2 == seat else ""
        view = Board("tic_tac_toe", history, cells)
        if self.to_act:
            return Observation(f"{text}{cells[:3]}\n{cells[3:6]}\n{cells[6:]}", self._free, cells, view)
        result = {1: "You win.", 0: "A draw.", -1: "You lose."}[self._state.returns()[seat]]
        return Observation(text + result, None, cells, view)

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        (seat,) = self.to_act
        cell = moves[seat].action
        if cell not in self._free:
            raise InvalidMove(f"the free cells are {', '.join(self._free)}")
        place = self._free.index(cell)
        self._free = self._free[:place] + self._free[place + 1 :]
        self._cells = self._cells.replace(cell, MARKS[seat])
        self._history += (int(cell),)
        self._state.apply_action(int(cell))
        if not self._state.is_terminal():
            self.to_act = (1 - seat,)
            return (0.0, 0.0)
        self.to_act = ()
        rewards: list[float] = self._state.returns()
        return rewards

    def draw(self) -> Picture:
        marks = {"X": Tile("X", "first"), "O": Tile("O", "second")}
        tiles = [marks.get(cell, Tile(cell, "muted")) for cell in self._cells]
        return Picture([tiles[:3], tiles[3:6], tiles[6:]])


class Pattern:
    """Takes the first free cell in one of six fixed orders."""

    def __init__(self, order: int = 0) -> None:
        self._order = ORDERS[whole_number("order", order, 0, len(ORDERS) - 1)]

    def act(self, observation: Observation, rng: Random) -> str:
        return next(cell for cell in self._order if cell in observation.view.cells)


class Perfect:
    """Minimax, with ties drawn at random."""

    blocks = True
    _values: ClassVar[dict[str, float]] = {}

    def act(self, observation: Observation, rng: Random) -> str:
        values = self._action_values(observation.view.state())
        best = max(values.values())
        return str(rng.choice([cell for cell, value in values.items() if value == best]))

    def _action_values(self, state: Any) -> dict[int, float]:
        values = {}
        for cell in state.legal_actions():
            after = state.child(cell)
            if (board := str(after)) not in self._values:
                self._values[board] = (
                    after.returns()[state.current_player()]
                    if after.is_terminal()
                    else -max(self._action_values(after).values())
                )
            values[cell] = self._values[board]
        return values


class TicTacToe:
    """Three in a row. The reward is +1, 0 or -1."""

    seats = 2
    reward_range = (-1.0, 1.0)
    bots: ClassVar[Mapping[str, Factory]] = {"mcts": Mcts, "pattern": Pattern, "perfect": Perfect}
    pool: ClassVar[Mapping[str, float]] = {
        "mcts(simulations=100)": 0.5,
        **{f"pattern(order={order})": 0.06 for order in range(len(ORDERS))},
        "random": 0.14,
    }

    def __init__(self) -> None:
        require_openspiel()

    def rules(self, seat: int) -> str:
        return (
            "You play tic-tac-toe. Cells are numbered 0 to 8, row by row, and the board shows the number "
            "of each free cell. In turn, take one free cell. Three in a row, column or diagonal wins. "
            f"X moves first. You are {MARKS[seat]}."
        )

    def start(self, rng: Random) -> TicTacToeState:
        return TicTacToeState()
