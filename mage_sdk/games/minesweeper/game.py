"""Minesweeper's rules and rewards, and its solver."""

from collections.abc import Mapping, Sequence
from random import Random
from string import ascii_lowercase
from typing import ClassVar, NamedTuple

from mage_sdk.games.levels import SPLITS, rows_of, with_coordinates
from mage_sdk.games.minesweeper.field import HIDDEN, Field, lay, mine_chances, neighbours
from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.support.errors import InvalidMove
from mage_sdk.support.specs import Factory, one_of, true_or_false, whole_number

WIN, REGION, SAFE, MINE, WASTED = 10.0, 2.0, 0.5, -0.1, -1.0
ATTEMPTS = 2000


class Sight(NamedTuple):
    """What a bot sees: the board, and the number of mines."""

    cells: str
    """A digit or `?` for each cell, row by row, which is the order of the actions."""
    size: int
    mines: int


class MinesweeperState:
    def __init__(self, game: Minesweeper, field: Field, opened: set[int]) -> None:
        self._game, self._field, self._opened = game, field, opened
        self._turns = 0
        self._wasted = False
        self._blast: int | None = None
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        cells, size, actions = self._cells(), self._field.size, self._game.actions
        view = Sight(cells, size, len(self._field.mines))
        if self._blast is not None:
            return Observation(f"{actions[self._blast]} is a mine.", None, cells, view)
        if not self.to_act:
            return Observation("Cleared." if self.succeeded(0) else "No turns are left.", None, cells, view)
        board = with_coordinates(rows_of(cells, size))
        if not self._game.coordinates:  # the rows keep their letters
            board = board.partition("\n")[2]
        return Observation("It is open already." if self._wasted else board, actions, cells, view)

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        actions = self._game.actions
        if moves[0].action not in actions:
            raise InvalidMove(f"the cells are {actions[0]} to {actions[-1]}")
        cell = actions.index(moves[0].action)
        self._wasted = cell in self._opened
        if cell in self._field.mines:
            self._blast, reward = cell, MINE
        elif self._wasted:
            reward = WASTED
        else:
            self._opened |= self._field.region(cell)
            reward = WIN if self.succeeded(0) else SAFE if self._field.count(cell) else REGION
        self._turns += 1
        if reward in (MINE, WIN) or self._turns == self._game.max_turns:
            self.to_act = ()
        return [reward]

    def succeeded(self, seat: int) -> bool:
        return len(self._opened) + len(self._field.mines) == self._field.size**2

    def metrics(self) -> dict[str, float]:
        return {"opened": len(self._opened) / (self._field.size**2 - len(self._field.mines))}

    def draw(self) -> Picture:
        size = self._field.size
        tiles = [Tile("", "solid") if shown == HIDDEN else Tile(shown.strip("0")) for shown in self._cells()]
        for mine in self._field.mines:
            tiles[mine] = Tile("✹", "bad" if mine == self._blast else "muted")
        return Picture(
            [tiles[n : n + size] for n in range(0, size**2, size)], labels=list(ascii_lowercase[:size])
        )

    def _cells(self) -> str:
        field = self._field
        return "".join(str(field.count(n)) if n in self._opened else HIDDEN for n in range(field.size**2))


class Solver:
    """Opens the safest cell, by the numbers alone; of equals, the likeliest to open a region."""

    blocks = True

    def act(self, observation: Observation, rng: Random) -> str:
        sight: Sight = observation.view
        chances, near = mine_chances(*sight), neighbours(sight.size)
        best = min(chances, key=lambda cell: (chances[cell], sum(chances.get(n, 0) for n in near[cell])))
        return (observation.actions or ())[best]


class Minesweeper:
    """Open every cell that holds no mine."""

    seats = 1
    bots: ClassVar[Mapping[str, Factory]] = {"solver": Solver}

    def __init__(
        self, size: int = 6, mines: int = 3, turns: int = 7, split: str = "train", coordinates: bool = False
    ) -> None:
        self._size = whole_number("size", size, 3, 9)
        self._mines = whole_number("mines", mines, 1, size * size // 3)
        self.max_turns = whole_number("turns", turns, 1, 1000)
        self._split = one_of("split", split, SPLITS)
        self.coordinates = true_or_false("coordinates", coordinates)
        self._deal(Random(0), ATTEMPTS)  # so that hopeless arguments fail before any play
        self.reward_range = (turns * WASTED, (turns - 1) * REGION + WIN)
        self.actions = tuple(f"{row}{column + 1}" for row in ascii_lowercase[:size] for column in range(size))

    def rules(self, seat: int) -> str:
        return (
            f"You play Minesweeper with {self._mines} hidden mines. Open every other cell within "
            f"{self.max_turns} turns. ? is closed, a number counts the mines in the 8 cells around it, "
            "and a 0 opens them all. a2 is row a, column 2."
        )

    def start(self, rng: Random) -> MinesweeperState:
        return MinesweeperState(self, *self._deal(rng, 500 * ATTEMPTS))

    def _deal(self, rng: Random, attempts: int) -> tuple[Field, set[int]]:
        return lay(rng, self._size, self._mines, self.max_turns, self._split, attempts)
