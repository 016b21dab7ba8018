"""Describes the documented surface: an agent's keywords, commands and config keys."""

import re
from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from typing import Literal, get_args, get_origin, get_type_hints

import typer.main

from mage_sdk import Agent, FunctionModel, MageError, Reflection
from tests.releases.storage import plain
from tests.support.commands import ROOT

PACKAGES = ("mage_sdk", "arena", "trainer")
PROGRAMS = ("arena", "trainer")
AGENT_KEYWORDS = {
    "system": "You are terse.",
    "instruction": "Name a move.",
    "memory": "both",
    "memory_episodes": 4,
    "reflection": {"instruction": "Look back.", "max_tokens": 9, "choices": ["Bet more.", "Bet less."]},
    "decide": "choose",
    "think": 3,
    "thinking": True,
    "max_tokens": 7,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "retries": 1,
    "max_tool_calls": 3,
    "tool_timeout": 5.0,
    "playbook": ["Bet with K."],
    "strategy": "plan",
    "wording": "v2",
}
"""A value other than the default, for each."""
SPEC_VALUES = {
    "backend": ["padded"],
    "external": ["mine.py:play"],
    "method": [
        "mage",
        "final",
        "lamer",
        "stepwise",
        "grpo",
        "gigpo",
        "playbook",
        "sge",
        "rema",
        "sac-glam",
        "stepagent",
        "metacure",
        "graph-memory",
    ],
    "playbook": [["Bet with K."], {}],
    "rule": ["mine.py:credit"],
    "strategy": ["plan"],
    "wording": ["v2"],
}
"""Values for the keys that take a spec, for which the JSON schema lists none."""


def find_documented_names():
    """For each package, the exported names that the README or the docs show as code."""
    text = "".join(page.read_text("utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```python.*?```|`[^`\n]+`", text, re.DOTALL))))
    return {package: sorted(words.intersection(import_module(package).__all__)) for package in PACKAGES}


def agent_keywords():
    agent = Agent(FunctionModel(str))
    return {name: {"default": getattr(agent, name), "value": value} for name, value in AGENT_KEYWORDS.items()}


def keyword(name, value):
    """A noted value, as a program would pass it."""
    return {name: Reflection(**value) if name == "reflection" else value}


def commands():
    return {
        f"{program} {name}": command
        for program in PROGRAMS
        for name, command in typer.main.get_command(import_module(f"{program}.cli").app).commands.items()
    }


def parameters_of(command):
    """Flags go by their spellings and arguments by their places, since users see no other name."""
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    flags = [p for p in command.params if p.param_type_name == "option"]
    return {f"argument {place}": p for place, p in enumerate(arguments)} | {
        spelling: p for p in flags for spelling in (*p.opts, *p.secondary_opts)
    }


def parse(command, words):
    """What each argument and flag is after this command line. The command is not run."""
    values = command.make_context(command.name, list(words)).params
    return {label: _text(values[p.name]) for label, p in parameters_of(command).items()}


def _text(value):
    if isinstance(value, list | tuple):
        return [_text(item) for item in value] or None
    return value if isinstance(value, int | float | None) else str(getattr(value, "value", value))


def describe_command(command):
    """The shortest command line, and one for each value of each argument and flag, with what they mean."""
    hints, parameters = get_type_hints(command.callback), parameters_of(command)

    def uses(label):
        p = parameters[label]
        if getattr(p, "is_flag", False):
            return [[label]]
        flag, count = [label] * label.startswith("-"), 2 if p.multiple or p.nargs == -1 else 1
        return [[*flag, value] * count for value in _literals(hints[p.name]) or ["7"]]

    def line(chosen=None, use=()):
        needed = {label: uses(label)[0] for label, p in parameters.items() if p.required}
        return [word for words in (needed | {chosen: use}).values() for word in words]

    lines = [line(), *(line(label, use) for label in parameters for use in uses(label))]
    return [{"words": words, "means": parse(command, words)} for words in lines]


def _literals(hint):
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [value for part in get_args(hint) for value in _literals(part)]


def config_table(program, least, path, keys):
    """The table at `path`, once the config `least` has been validated with these keys in that table."""
    settings = table = deepcopy(least)
    for part in path:
        table = table[part]
    table |= keys
    found = import_module(program).Config(**settings)
    for part in path:
        found = found[part] if isinstance(found, dict | list) else getattr(found, part)
    return found


def config_tables():
    """For each table of both configs: its keys' defaults, and values that they take, with their readings."""
    tables = {}
    for program in PROGRAMS:
        schema = import_module(program).Config.model_json_schema()
        for path, least, properties in _tables(schema, schema["$defs"], [], lambda table: table):
            bare = config_table(program, least, path, {})
            values = {key: [] for key in properties}
            for key, about in properties.items():
                for value in SPEC_VALUES.get(key) or _candidates(about, schema["$defs"]):
                    with suppress(MageError):
                        reading = getattr(config_table(program, least, path, {key: value}), key)
                        # A table's own keys are noted under its own path.
                        same = isinstance(value, dict) or key == "games" or plain(reading) == value
                        values[key].append([value] if same else [value, reading])
                assert values[key] or key == "extra_body", f"no value was found for {path} {key}"
            tables[".".join(map(str, [program, *path]))] = {
                "path": path,
                "least": least,
                "defaults": {key: getattr(bare, key) for key in properties},
                "values": values,
            }
    return tables


def _tables(schema, definitions, path, within):
    """`within` makes the smallest whole config around a table at this path."""
    for option in _options(schema, definitions):
        if "properties" in option:
            least = _least(option, definitions)
            # The trainer writes `graph`, whose keys are undocumented.
            properties = {key: inner for key, inner in option["properties"].items() if key != "graph"}
            yield path, within(least), properties
            for key, inner in properties.items():
                yield from _tables(
                    inner, definitions, [*path, key], lambda t, key=key, least=least: within(least | {key: t})
                )
        elif isinstance(inner := option.get("additionalProperties"), dict):
            yield from _tables(inner, definitions, [*path, "NAME"], lambda t: within({"NAME": t}))
        elif inner := option.get("items"):
            yield from _tables(inner, definitions, [*path, 0], lambda t: within([t]))


def _options(schema, definitions):
    for option in schema.get("anyOf", [schema]):
        yield definitions[option["$ref"].rpartition("/")[2]] if "$ref" in option else option


def _least(schema, definitions):
    return {key: _candidates(schema["properties"][key], definitions)[0] for key in schema.get("required", ())}


def _candidates(schema, definitions):
    """Each listed value, the ends of each range, and one of each other type. Some may be refused."""
    found = []
    for option in _options(schema, definitions):
        ends = [option[end] for end in ("minimum", "maximum") if end in option]
        if "enum" in option or "const" in option:
            found += option.get("enum") or [option["const"]]
        elif "properties" in option:
            found += [_least(option, definitions), 0.5]  # a line may be a number
        elif option.get("type") == "array":
            found += [_candidates(option["items"], definitions)[:1]]
        else:
            found += {
                "boolean": [True, False],
                "integer": list(dict.fromkeys([3, *map(int, ends)])),
                "number": [0.5, 2, *ends],
                "string": ["text"],
                "object": [{}],
                "null": [],
                None: [],  # a function or a spec
            }[option.get("type")]
    return found


def method(name):
    """What a method sets."""
    config = import_module("trainer").Config(game="kuhn", agent={"model": "any"}, method=name)
    return {"credit": config.credit, "episodes": config.episodes}
