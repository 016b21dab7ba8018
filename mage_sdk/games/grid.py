"""A walk to a named cell of a grid. It pays only there, and names the other goals that a walk reached."""

from collections.abc import Mapping, Sequence
from random import Random
from string import ascii_lowercase
from typing import ClassVar, NamedTuple, override

from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.support.errors import InvalidMove
from mage_sdk.support.specs import Factory, whole_number

STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
ACTIONS = tuple(STEPS)


class Cell(NamedTuple):
    row: int
    column: int

    @override
    def __str__(self) -> str:
        return f"{ascii_lowercase[self.row]}{self.column + 1}"

    def distance(self, other: Cell) -> int:
        return abs(self.row - other.row) + abs(self.column - other.column)


class Whereabouts(NamedTuple):
    """What a bot sees."""

    here: Cell
    goal: Cell


class GridState:
    def __init__(self, size: int, turns: int, first: Cell, goal: Cell) -> None:
        self._size, self._turns, self._goal = size, turns, goal
        self.path = [first]

    @property
    def to_act(self) -> tuple[int, ...]:
        return () if self.path[-1] == self._goal or len(self.path) > self._turns else (0,)

    def observe(self, seat: int) -> Observation:
        here, goal = self.path[-1], self._goal
        if not self.to_act:
            return Observation("You have arrived." if here == goal else "You have no moves left.")
        task = f"Go to {goal}.\n" if len(self.path) == 1 else ""
        return Observation(f"{task}You are at {here}.", ACTIONS, f"{here} {goal}", Whereabouts(here, goal))

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        if (action := moves[0].action) not in STEPS:
            raise InvalidMove(f"the actions are {', '.join(ACTIONS)}")
        here, (down, right) = self.path[-1], STEPS[action]
        there = Cell(here.row + down, here.column + right)
        self.path.append(there if min(there) >= 0 and max(there) < self._size else here)
        return [float(self.path[-1] == self._goal)]

    def draw(self) -> Picture:
        tiles = dict.fromkeys(self.path, Tile("·", "muted"))
        tiles |= {self._goal: Tile(str(self._goal), "good"), self.path[-1]: Tile("@", "first")}
        span = range(self._size)
        rows = [[tiles.get(Cell(row, column), Tile()) for column in span] for row in span]
        return Picture(rows, caption=f"{len(self.path) - 1} of {self._turns} moves")


def solver(observation: Observation, rng: Random) -> str:
    """Takes a shortest way to the goal."""
    here, goal = observation.view
    left = {name: goal.distance(Cell(here.row + d, here.column + r)) for name, (d, r) in STEPS.items()}
    return rng.choice([name for name in ACTIONS if left[name] < goal.distance(here)])


class Grid:
    """A walk from a random cell to a named one. It pays 1 on arrival, and nothing on the way."""

    seats = 1
    reward_range = (0.0, 1.0)
    bots: ClassVar[Mapping[str, Factory]] = {"solver": solver}

    def __init__(self, size: int = 5, turns: int = 8) -> None:
        self._size = whole_number("size", size, 2, len(ascii_lowercase))
        self.max_turns = whole_number("turns", turns, 1, 1000)

    def rules(self, seat: int) -> str:
        last_row = ascii_lowercase[self._size - 1]
        return (
            f"You walk on a grid with rows a to {last_row} from the top, and columns 1 to {self._size} from "
            f"the left. Reach the named cell within {self.max_turns} moves to earn 1. "
            "A move into the edge leaves you where you are."
        )

    def start(self, rng: Random, *, goal: Cell | None = None) -> GridState:
        cells = [Cell(row, column) for row in range(self._size) for column in range(self._size)]
        first = rng.choice(cells)
        drawn = rng.choice([cell for cell in cells if 0 < cell.distance(first) <= self.max_turns])
        return GridState(self._size, self.max_turns, first, goal or drawn)

    def goals_reached(self, state: GridState) -> list[Cell]:
        return list(dict.fromkeys(state.path))[1:]
