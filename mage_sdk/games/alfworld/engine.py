"""A script that answers questions about tasks, a line of JSON for each.

It has a process to itself, since the engine keeps its state in C globals, replaces `sys.argv` and
`sys.stdout`, and holds the interpreter for seconds. Each question brings the whole path from the task's
start, so one engine serves any number of matches and none can disturb another.
"""

import json
import os
import sys
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import fast_downward
from textworld import GameState
from textworld.envs.pddl import PddlEnv, logic, textgen
from textworld.logic import Rule

TASKS_KEPT = 160

_translate = fast_downward.pddl2sas


@lru_cache(maxsize=TASKS_KEPT)
def translate_for_play(domain: str, problem: str) -> Any:
    return _translate(domain, problem)


def translate(domain: str, problem: str, verbose: bool = False, optimize: bool = False) -> Any:
    """Translate a task for play, and skip TextWorld's second translation, for a planner that is unused."""
    return (None, "") if optimize else translate_for_play(domain, problem)


def copy_context(context: dict[str, Any]) -> dict[str, Any]:
    """Copy a context but not its things, which never change. TextWorld's deep copy takes half of a turn."""
    return context | {"variables": dict(context["variables"]), "mapping": dict(context["mapping"])}


@lru_cache(maxsize=TASKS_KEPT)
def load(task: str) -> Any:
    env = PddlEnv()
    env.load(json.loads(Path(task).read_bytes()))
    name_things(env._entity_infos)
    env._moves = 0
    return env


def name_things(things: dict[str, Any]) -> None:
    """Rename `cabinet_bar__minus_01…` to `cabinet 1`, numbering backwards by id as the benchmark does."""
    counts: Counter[str] = Counter()
    for key in sorted(things, reverse=True):
        kind, placed, _ = key.partition("_bar_")
        if placed:
            kind += "basin" * ("basin" in key)
            counts[kind] += 1
            things[key].name = f"{kind} {counts[kind]}"


def rewind(env: Any) -> Any:
    env._pddl_state = logic.PddlState(env.downward_lib, env._game_data["pddl_problem"], env._logic)
    return env._pddl_state


def scene(task: str, operators: list[int]) -> dict[str, Any]:
    env = load(task)
    if operators:
        world = rewind(env)
        for done, operator in enumerate(operators, start=1):  # without the costly texts of earlier steps
            (action,) = (action for action in world.all_applicable_actions() if action.id == operator)
            if done < len(operators):
                world.apply(action)
        env.state = GameState(_valid_commands=[""], _valid_actions=[action])
        state = env.step("")[0]
    else:
        state = env.reset()
    commands: dict[str, int] = {}
    for command, action in zip(state["_valid_commands"], state["_valid_actions"], strict=True):
        commands.setdefault(command, action.id)
    return {"text": state.feedback, "commands": dict(sorted(commands.items())), "won": bool(state["won"])}


def plan(task: str) -> list[str]:
    env = load(task)
    world = rewind(env)
    _, optimized = _translate(env._logic.domain, world.pddl_problem, optimize=True)
    env.downward_lib.load_sas_replan(optimized.encode())
    return list(world.replan(env._entity_infos))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engine prints, from C too
    fast_downward.pddl2sas = translate
    fast_downward.load_lib = cache(fast_downward.load_lib)
    # TextWorld parses the same few rules again for every command of every turn.
    Rule.parse_conjunctive_query = cache(Rule.parse_conjunctive_query)
    textgen._PARSER.parse = cache(textgen._PARSER.parse)
    textgen.copy_context = copy_context
    for line in sys.stdin:
        question, *arguments = json.loads(line)
        try:
            answer = {"answer": scene(*arguments) if question == "scene" else plan(*arguments)}
        except (Exception, SystemExit) as error:
            answer = {"error": f"{type(error).__name__}: {error}"}  # type: ignore[dict-item]
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
