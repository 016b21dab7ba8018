"""Sokoban's rules and rewards, and its solver."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product
from math import comb
from random import Random
from typing import ClassVar, NamedTuple

from mage_sdk.games.levels import SPLITS, rows_of, with_coordinates
from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.games.sokoban.rooms import DIRECTIONS, Generator, Position, Room, distances
from mage_sdk.support.errors import InvalidMove, MageError
from mage_sdk.support.specs import Factory, one_of, true_or_false, whole_number

MOVE_COST, BOX_REWARD, SOLVED_REWARD = 0.1, 1.0, 10.0
MAX_POSITIONS = 300_000
EFFORT = 500_000

_TILES = {
    "#": Tile("", "solid"),
    "_": Tile(),
    "O": Tile("○", "muted"),
    "B": Tile("■", "second"),
    "*": Tile("■", "good"),
    "P": Tile("●", "first"),
    "+": Tile("◉", "first"),
}


class Warehouse(NamedTuple):
    """What a bot sees: the room, and where the player and the boxes are."""

    room: Room
    position: Position


class SokobanState:
    def __init__(self, game: Sokoban, room: Room, position: Position) -> None:
        self._game, self._room, self._position = game, room, position
        self._solvable = distances(room)
        self._shortest = self._solvable[position]
        self._turns = self._moves = 0
        self._ending = ""
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        rows = self._rows()
        board = with_coordinates(rows) if self._game.coordinates else "\n".join(map(" ".join, rows))
        view = Warehouse(self._room, self._position)
        if not self.to_act:
            return Observation(f"{board}\n{self._ending}", None, board, view)
        return Observation(board, self._game.actions, board, view, self._game.aliases)

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        action = moves[0].action
        if action is None or action not in self._game.actions:
            raise InvalidMove(f"a turn is 1 to {self._game.moves} of up, down, left and right")
        reward = -BOX_REWARD * self._placed()
        for direction in action.split():
            self._position = self._room.after(self._position, direction)
            self._moves += 1
            reward -= MOVE_COST
            if not self._solvable.get(self._position):
                self._ending = "Solved." if self.succeeded(0) else "It can no longer be solved."
                break
        self._turns += 1
        if self._ending or self._turns == self._game.max_turns:
            self.to_act, self._ending = (), self._ending or "No turns are left."
        return [round(reward + BOX_REWARD * self._placed() + SOLVED_REWARD * self.succeeded(0), 9)]

    def succeeded(self, seat: int) -> bool:
        return self._position[1] == self._room.targets

    def metrics(self) -> dict[str, float]:
        return {"moves": self._moves, "shortest": self._shortest, "placed": self._placed()}

    def draw(self) -> Picture:
        return Picture([[_TILES[cell] for cell in row] for row in self._rows()], caption=self._ending)

    def _placed(self) -> int:
        return (self._position[1] & self._room.targets).bit_count()

    def _rows(self) -> list[str]:
        (size, floor, targets), (player, boxes) = self._room, self._position

        def symbol(cell: int) -> str:
            pair = "P+" if cell == player else "B*" if boxes >> cell & 1 else "_O"
            return pair[targets >> cell & 1] if floor >> cell & 1 else "#"

        return rows_of("".join(map(symbol, range(size * size))), size)


def solver(observation: Observation, rng: Random) -> str:
    """Follows a shortest solution."""
    room, position = observation.view
    solvable, most = distances(room), len((observation.actions or [""])[-1].split())
    path: list[str] = []
    while solvable[position] and len(path) < most:
        closer = solvable[position] - 1
        path.append(next(way for way in DIRECTIONS if solvable.get(room.after(position, way)) == closer))
        position = room.after(position, path[-1])
    return " ".join(path)


@lru_cache(maxsize=1024)
def _level(generator: Generator, seed: int) -> tuple[Room, Position]:
    """Generate the level of this seed. It is cached, since a group and its replays start it many times."""
    return generator.level(Random(seed), 20 * EFFORT)


class Sokoban:
    """Push every box onto a target. Every level can be solved in the turns given."""

    seats = 1
    bots: ClassVar[Mapping[str, Factory]] = {"solver": solver}

    def __init__(
        self,
        size: int = 6,
        boxes: int = 2,
        turns: int = 7,
        moves: int = 3,
        min_moves: int = 5,
        split: str = "train",
        coordinates: bool = False,
    ) -> None:
        inside = (whole_number("size", size, 5, 12) - 2) ** 2
        positions = inside * comb(inside - 1, whole_number("boxes", boxes, 1, 4))
        if positions > MAX_POSITIONS:
            raise MageError(
                f"such a room has {positions:,} positions, and the limit is {MAX_POSITIONS:,}; "
                "lower size or boxes"
            )
        self.max_turns = whole_number("turns", turns, 1, 1000)
        self.coordinates = true_or_false("coordinates", coordinates)
        self.moves = whole_number("moves", moves, 1, 4)
        lengths = range(whole_number("min_moves", min_moves, 1, turns * moves), turns * moves + 1)
        self._generator = Generator(size, boxes, lengths, one_of("split", split, SPLITS))
        self._generator.level(Random(0), EFFORT)  # so that hopeless arguments fail before any play

        self.blocks = positions > 10_000
        self.reward_range = (-turns * moves / 10, boxes * BOX_REWARD + SOLVED_REWARD - min_moves / 10)
        paths = [path for length in range(1, moves + 1) for path in product(DIRECTIONS, repeat=length)]
        self.actions = tuple(map(" ".join, paths))
        self.aliases = {comma.join(path): " ".join(path) for path in paths for comma in (",", ", ")}

    def rules(self, seat: int) -> str:
        return (
            "You play Sokoban. Push every box onto a target; you cannot pull one, or push two. "
            "# is a wall, _ floor, P you, B a box, O a target, * a box on a target, + you on a target. "
            f"You have {self.max_turns} turns of up to {self.moves} moves."
        )

    def start(self, rng: Random) -> SokobanState:
        return SokobanState(self, *_level(self._generator, rng.getrandbits(64)))
