"""Makes a tool of a function: its signature and its docstring describe it, and pydantic checks each call."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from types import SimpleNamespace
from typing import Any, ClassVar, get_type_hints

import anyio
import anyio.to_thread
from pydantic import BaseModel, ConfigDict, PydanticUserError, create_model

from mage_sdk.messages import ToolCall, ToolDefinition
from mage_sdk.support.errors import MageError
from mage_sdk.support.schemas import InvalidValue, schema_of, validate_json
from mage_sdk.support.signatures import get_signature
from mage_sdk.support.threads import ThreadLimit, until_done
from mage_sdk.tools.errors import ToolError
from mage_sdk.tools.results import serialise_result

NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")
LONGEST_NAME = 64
"""These two are the limits of the chat API."""
MOST_CHOICES = 100


@dataclass(frozen=True)
class Tool(ToolDefinition):
    """A tool that can be run. `run` takes the arguments, and a limit in seconds."""

    _spec: ClassVar[str] = "tool"
    run: Callable[[dict[str, Any], float], Awaitable[str]]

    def every_call(self) -> list[ToolCall]:
        """Return all the calls that can be made to this tool, for an agent that chooses among them."""
        shared, values = self.parameters.get("$defs", {}), {}
        for name, schema in self.parameters.get("properties", {}).items():
            schema = shared.get(schema.get("$ref", "").rpartition("/")[2], schema)
            few = [False, True] if schema.get("type") == "boolean" else []
            values[name] = [schema["const"]] if "const" in schema else schema.get("enum", few)
        if not 0 < prod(map(len, values.values())) <= MOST_CHOICES:
            raise MageError(
                f"decide='choose' lists every call to {self.name}, so each argument must be a Literal, "
                f"an Enum or a bool, with at most {MOST_CHOICES} calls in all; or else use decide='generate'"
            )
        calls = (dict(zip(values, picked, strict=True)) for picked in product(*values.values()))
        return [ToolCall(name=self.name, arguments=json.dumps(call, ensure_ascii=False)) for call in calls]


def tool_of(function: Callable[..., Any]) -> Tool:
    """Describe a plain or async function as a tool. What a `partial` has bound is hidden from the model."""
    source = function.func if isinstance(function, partial) else function
    name = getattr(source, "__name__", type(source).__name__)
    if NOT_IN_A_NAME.search(name) or len(name) > LONGEST_NAME:
        raise MageError(
            f"a tool's name has up to {LONGEST_NAME} ASCII letters, digits and _, not {name!r:.80}"
        )
    try:
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise ValueError("it yields, and a tool must return its result")
        bound = function.keywords if isinstance(function, partial) else {}
        parameters = [each for key, each in get_signature(function).parameters.items() if key not in bound]
        checker = _checker(name, parameters, _types_of(parameters, source))
        schema = schema_of(checker)
    except (PydanticUserError, NameError, ValueError) as error:
        cause = str(error).partition(". ")[0].splitlines()[0]
        raise MageError(f"the tool {name} cannot be described to a model: {cause}") from None
    thread_limit = ThreadLimit()

    async def run(arguments: dict[str, Any], seconds: float) -> str:
        try:
            checked = validate_json(checker, json.dumps(arguments))
        except InvalidValue as error:
            raise ToolError(f"bad arguments: {error}") from None
        given = list(zip(parameters, dict(checked).values(), strict=True))
        positional = [value for parameter, value in given if parameter.kind is parameter.POSITIONAL_ONLY]
        named = {parameter.name: value for parameter, value in given[len(positional) :]}
        return await _call(partial(function, *positional, **named), seconds, thread_limit)

    return Tool(name, inspect.getdoc(source) or "", schema, run)


async def within(seconds: float, result: Awaitable[Any]) -> Any:
    """Await a tool's result. A `TimeoutError` of the tool's own is not taken for the end of its time."""
    with anyio.move_on_after(seconds):
        return await result
    raise ToolError(f"it gave no result within {seconds:g} seconds")


def _types_of(parameters: list[inspect.Parameter], source: Callable[..., Any]) -> dict[str, Any]:
    """Resolve these annotations alone. The others may name what only a type checker imports."""
    code = inspect.unwrap(source)
    names = getattr(code, "__globals__", None) or getattr(type(code).__call__, "__globals__", {})
    written = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
    return get_type_hints(SimpleNamespace(__annotations__=written), names, include_extras=True)


def _checker(name: str, parameters: list[inspect.Parameter], types: dict[str, Any]) -> type[BaseModel]:
    """Return a model of these parameters. Its fields are numbered, since pydantic reserves some names."""
    fields: dict[str, Any] = {}
    for number, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ValueError(f"it takes {parameter}, and each argument needs a name")
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"argument{number}"] = (types.get(parameter.name, Any), default)
    aliases = dict(zip(fields, (parameter.name for parameter in parameters), strict=True))
    config = ConfigDict(extra="forbid", alias_generator=aliases.__getitem__)
    return create_model(name, __config__=config, **fields)


async def _call(call: partial[Any], seconds: float, thread_limit: ThreadLimit) -> str:
    """Return the serialised result of `call`, which runs on a thread unless it is a coroutine function."""
    if inspect.iscoroutinefunction(call):
        return serialise_result(await within(seconds, call()))
    async with anyio.to_thread.current_default_thread_limiter():  # this wait is outside the timeout
        result = await within(seconds, _call_in_thread(call, thread_limit))
    return result if isinstance(result, str) else serialise_result(await within(seconds, result))


async def _call_in_thread(call: partial[Any], thread_limit: ThreadLimit) -> str | Awaitable[Any]:
    def call_and_serialise() -> str | Awaitable[Any]:
        result = call()  # a cursor or a generator must be consumed on this thread
        return result if inspect.isawaitable(result) else serialise_result(result)

    future, _ = await thread_limit.start_thread(call_and_serialise)
    await until_done(future)
    if isinstance(error := future.exception(), SystemExit):  # as argparse raises for invalid arguments
        status = error.code if isinstance(error.code, int | None) else 1  # any other code is a message
        raise ToolError(f"it exited with {status}") from error
    return future.result()
