"""ALFWorld's tasks, their rewards, and a planner."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import ClassVar, NamedTuple

from mage_sdk.games.alfworld import workers
from mage_sdk.games.data import data_folder
from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.support.errors import InvalidMove, MageError, require_extra
from mage_sdk.support.specs import Factory, one_of, whole_number

SPLITS = {"train": "train", "seen": "valid_seen", "unseen": "valid_unseen"}
REWARD = 10.0
REMEDY = "get the files with alfworld-download (package alfworld), and name the folder that holds json_2.1.1"

_BANNER = re.compile(r"\A\s*-=.*=-")
_TAKEN = re.compile(r"take (.+) from (.+)")


class Errand(NamedTuple):
    """What a bot sees: the commands so far, and the task's file, which holds more than a player sees."""

    task: str
    done: tuple[str, ...]


class AlfWorldState:
    def __init__(self, task: str, turns: int) -> None:
        self._task, self._turns = task, turns
        self._done: tuple[str, ...] = ()
        self._operators: tuple[int, ...] = ()
        self._scene = workers.scene(task, ())
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        text = _BANNER.sub("", self._scene.text).strip().replace("\n\n", "\n")
        view = Errand(self._task, self._done)
        if self.to_act:
            return Observation(text, self._commands(), view=view)
        return Observation(
            f"{text}\n{'The task is done.' if self._scene.won else 'No turns are left.'}", view=view
        )

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        command = moves[0].action
        if command is None or command not in self._commands():
            raise InvalidMove("it is not one of the listed commands")
        operators = (*self._operators, self._scene.commands[command])
        self._scene = workers.scene(self._task, operators)
        self._operators, self._done = operators, (*self._done, command)
        if self._scene.won or len(self._done) == self._turns:
            self.to_act = ()
        return [REWARD * self._scene.won]

    def succeeded(self, seat: int) -> bool:
        return self._scene.won

    def draw(self) -> Picture:
        visited, held = ["start"], ""
        for command in self._done:
            if command.startswith("go to "):
                visited.append(command.removeprefix("go to "))
            elif taken := _TAKEN.fullmatch(command):
                held = taken[1]
            elif command.startswith(("put ", "move ")):
                held = ""
        path = [*(Tile(place, "muted") for place in visited[-4:-1]), Tile(visited[-1], "first")]
        near = [Tile(found[1]) for found in map(_TAKEN.fullmatch, self._scene.commands) if found]
        rows = [path, near or [Tile()], [Tile(held, "second" if held else "plain")]]
        return Picture(rows, "cards", ["path", "can take", "holds"], "Done" if self._scene.won else "")

    def _commands(self) -> tuple[str, ...]:
        return tuple(command for command in self._scene.commands if command != "help")


class Planner:
    """Follows Fast Downward's plan. It knows where everything is, so it is a ceiling and not a rival."""

    blocks = True

    def act(self, observation: Observation, rng: Random) -> str:
        errand: Errand = observation.view
        plan = workers.plan(errand.task)
        if len(plan) <= len(errand.done):
            raise MageError(f"the planner has no solution to {errand.task}")
        return plan[len(errand.done)]


@cache
def tasks_in(folder: Path) -> list[str]:
    """Return the tasks that the benchmark plays: solvable, with no slicing and no movable receptacle."""
    tasks = []
    for file in sorted(folder.glob("*/*/game.tw-pddl"), key=Path.as_posix):
        if not re.search("movable|Sliced", file.parts[-3]):
            try:
                content = json.loads(file.read_bytes())
            except ValueError as error:
                raise MageError(f"{file} is not JSON: {error}") from None
            for key in ("pddl_domain", "pddl_problem", "grammar"):
                if not isinstance(content, dict) or not isinstance(content.get(key), str):
                    raise MageError(f"{file} is not a task: it has no {key}")
            if content.get("solvable"):
                tasks.append(str(file))
    if not tasks:
        raise MageError(f"{folder} has no solvable TASK/TRIAL/game.tw-pddl; {REMEDY}")
    return tasks


class AlfWorld:
    """Household tasks, from the files under ALFWORLD_DATA. The reward is 10 for success."""

    seats = 1
    reward_range = (0.0, REWARD)
    blocks = True
    data_variable = "ALFWORLD_DATA"
    bots: ClassVar[Mapping[str, Factory]] = {"planner": Planner}

    def __init__(self, split: str = "train", turns: int = 10, task: int | None = None) -> None:
        self.max_turns = whole_number("turns", turns, 1, 1000)
        name = SPLITS[one_of("split", split, SPLITS)]
        require_extra("alfworld", "textworld", "fast_downward")
        root = data_folder(self.data_variable, REMEDY) / "json_2.1.1"
        present = [other for other, folder in SPLITS.items() if (root / folder).is_dir()]
        if present and split not in present:
            raise MageError(
                f"{root} has no {name}; add it, or set split to {' or '.join(map(repr, present))}"
            )
        self.tasks = tasks_in(root / name)
        if task is not None:
            self.tasks = [self.tasks[whole_number("task", task, 0, len(self.tasks) - 1)]]

    def rules(self, seat: int) -> str:
        return (
            f"You do a task in a house, with one listed command a turn and {self.max_turns} turns. "
            "You can hold one thing. To see what is at a place, go there, and open it if it is closed."
        )

    def start(self, rng: Random) -> AlfWorldState:
        return AlfWorldState(rng.choice(self.tasks), self.max_turns)
