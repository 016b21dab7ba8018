"""Seats an agent that was built elsewhere, on the terms that a model gets."""

import inspect
import os
import shlex
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, override

import anyio
from pydantic import Field

from mage_sdk.agents.program import ProgramPlayer, check_command
from mage_sdk.agents.protocol import Player
from mage_sdk.agents.turns import Turn, TurnPlayer
from mage_sdk.agents.wording import Wording
from mage_sdk.games.protocol import Move, Observation
from mage_sdk.models.served.throttle import Throttle
from mage_sdk.support.calls import Caller
from mage_sdk.support.errors import MageError, ModelError, describe, located
from mage_sdk.support.sources import import_file
from mage_sdk.support.specs import Factory, Spec, portable
from mage_sdk.support.texts import storable
from mage_sdk.support.threads import ThreadLimit
from mage_sdk.support.validation import Settings, explained
from mage_sdk.support.watchdog import Interruptible

_METHODS = ("act", "reject", "observe", "end_episode")


class ExternalSettings(Settings):
    """`ExternalAgent` says what each of these means."""

    max_concurrency: int = Field(default=16, ge=1)
    timeout: float = Field(default=300.0, gt=0)
    retries: int = Field(default=2, ge=0, le=100)


class ExternalAgent:
    """An agent that you already have: a function, an object with a player's methods, or a program.

    It is treated as a model is. An invalid move gets retries, and then forfeits. If it raises, dies or runs
    out of time, its match breaks off with a `ModelError`.

    Args:
        source: One of these, or a spec that names one:

            - A function that takes a `Turn`. It returns a `Move`, or a text that is read as a model's reply
              is. If no actions are listed, the whole text is the action, unless it has an `<action>` tag.
              A function that is not `async def` runs on a thread.
            - A class or an object with the methods `act`, `reject`, `observe` and `end_episode` of an
              `AgentPlayer`. Each seat of each match gets a new instance, or its own copy. The first thing
              that it observes is the rules, unless it has a `start_match(rules, seat, seed)`. If it has a
              `close()`, that is called however the match ends.
        command: In place of `source`, a program that speaks JSON lines, and its arguments. Each seat of each
            match gets a process of its own.
        cwd: The folder in which `command` runs. By default it is the working folder.
        max_concurrency: The most matches that it plays at once. Others wait before they start.
        timeout: The most seconds that one call to it may take.
        retries: How often it may try a move again.

    Attributes:
        name: What a transcript calls it.

    Raises:
        MageError: `source` is none of these, `command` cannot be run, or a keyword has a wrong value.
    """

    def __init__(
        self,
        source: str | Factory | object = None,
        *,
        command: Sequence[str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        max_concurrency: int = 16,
        timeout: float = 300.0,
        retries: int = 2,
    ) -> None:
        with explained(ExternalSettings, "ExternalAgent"):
            limits = {"max_concurrency": max_concurrency, "timeout": timeout, "retries": retries}
            self._settings = ExternalSettings.model_validate(limits)
        if (source is None) == (command is None):
            raise MageError("give an external agent either a function, a player or a spec, or a command")
        self._throttle = Throttle(max_concurrency, None)
        self._thread_limit = ThreadLimit()
        self._make: Callable[[Caller, bool], Any]
        if command is not None:
            folder = Path(cwd or "").expanduser().resolve()
            check_command(command, folder)
            self.name: str = storable(shlex.join(Path(word).name or word for word in command)[:80])
            self._make = lambda caller, talk: ProgramPlayer(command, folder, talk)
        elif cwd is not None:
            raise MageError("cwd is the folder of a command, and this agent has none")
        else:
            is_spec = isinstance(source, str)
            self.name = portable(source) if is_spec else getattr(source, "__name__", type(source).__name__)
            self._make = _maker(source, self.name)

    @override
    def __repr__(self) -> str:
        return f"ExternalAgent({self.name!r})"


def is_external(code: object) -> bool:
    """Return whether `code` can only be meant as an external agent, and so needs no wrapping."""
    return inspect.iscoroutinefunction(code) or (isinstance(code, type) and isinstance(code, Player))


async def wait_for_room(agents: Iterable[ExternalAgent], match: AsyncExitStack) -> None:
    """Hold a place of each agent until `match` closes. All take them in one order, so none can deadlock."""
    for agent in sorted(set(agents), key=id):
        await match.enter_async_context(agent._throttle.turn())


@asynccontextmanager
async def seated(
    agent: ExternalAgent, rules: str, seat: int, seed: int, talk: bool, thread: Interruptible
) -> AsyncIterator[Player]:
    """Make the agent's player for one seat of a match, tell it the rules, and close it afterwards."""
    caller = Caller("it", agent._settings.timeout, thread, limit="timeout", thread_limit=agent._thread_limit)
    with _charged_to(agent):
        code = caller.call(agent._make, caller, talk)
    player = _ExternalPlayer(agent, code, caller)
    try:
        if hasattr(code, "start_match"):
            await player.call(code.start_match, rules, seat, seed)
        else:
            player.observe(rules)
        yield player
    finally:
        if hasattr(code, "close"):
            with anyio.CancelScope(shield=True):
                await player.call(code.close)


class _ExternalPlayer:
    """Holds an external agent's player to its time, its retries and the legal actions."""

    def __init__(self, agent: ExternalAgent, code: Any, caller: Caller) -> None:
        self._agent, self._code, self._caller = agent, code, caller
        self._actions: Sequence[str] | None = None
        self._retries = 0

    async def act(self, observation: Observation) -> Move:
        self._actions, self._retries = observation.actions, self._agent._settings.retries
        return await self._legal(await self.call(self._code.act, observation))

    async def reject(self, reason: str) -> Move:
        if not self._retries:
            return Move(None)
        self._retries -= 1
        return await self._legal(await self.call(self._code.reject, reason))

    def observe(self, text: str, reward: float = 0.0) -> None:
        with _charged_to(self._agent):
            self._caller.call(self._code.observe, text, reward)

    async def end_episode(self, reward: float = 0.0, outcome: str = "", *, reflect: bool = True) -> None:
        await self.call(partial(self._code.end_episode, reflect=reflect), reward, outcome)

    async def call(self, method: Factory, *arguments: Any) -> Any:
        with _charged_to(self._agent):
            return await self._caller.finish(self._caller.call(method, *arguments))

    async def _legal(self, answer: object) -> Move:
        match move := Move(answer) if isinstance(answer, str | None) else answer:
            case Move(None) if not isinstance(self._code, TurnPlayer):  # a player gives up with None
                return Move(None)
            case Move(str() | None as action, str() | None as message):
                if action is None or (self._actions is not None and action not in self._actions):
                    return await self.reject(Wording.NO_ACTION)
                return Move(storable(action), message and storable(message))
        raise ModelError(f"the agent {self._agent.name}: a move is a Move of texts, not {move!r:.80}")


@contextmanager
def _charged_to(agent: ExternalAgent) -> Iterator[None]:
    """Turn any fault into a `ModelError`, so that a trainer does not take it for the game's."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"the agent {agent.name}: {located(error)}") from error


def _maker(source: Any, name: str) -> Callable[[Caller, bool], Any]:
    """Check `source`, and return what makes its player for one seat."""
    spec = Spec.parse(source) if isinstance(source, str) else Spec(name, {})
    if isinstance(source, str):
        named = vars(import_file(Path(spec.file).resolve())).get(spec.name) if spec.file else None
        source = named if hasattr(named, "act") else spec.find("agent", {})
    if not (isinstance(source, type) or hasattr(source, "act")):
        if not callable(source):
            raise MageError(f"an external agent is a function, a player or a spec, not {source!r:.80}")
        try:
            function = spec.bind(source, positional=1)
        except MageError as error:
            raise MageError(f"{error}; an agent's function takes one Turn") from None
        return lambda caller, talk: TurnPlayer(partial(_answer, function, caller), talk)
    if missing := [method for method in _METHODS if not callable(getattr(source, method, None))]:
        raise MageError(f"{name} is not a player: it has no method {missing[0]}")
    if inspect.iscoroutinefunction(source.observe):
        raise MageError(f"{name} is not a player: its observe must not be async")
    if isinstance(source, type):
        spec.check_arguments(source)
        return lambda caller, talk: source(**spec.arguments)
    if spec.arguments:
        raise MageError(f"{spec.name} is an object, so it takes no arguments")
    try:
        deepcopy(source)
    except Exception as error:
        raise MageError(
            f"{name} cannot be copied for each match ({describe(error)}); give its class"
        ) from None
    return lambda caller, talk: deepcopy(source)


async def _answer(function: Factory, caller: Caller, turn: Turn) -> object:
    is_async = inspect.iscoroutinefunction(function)
    answer = function(turn) if is_async else await caller.call_in_thread(function, turn)
    return await answer if inspect.isawaitable(answer) else answer
