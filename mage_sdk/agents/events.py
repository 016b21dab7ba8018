"""Tells an application what players do, for progress displays and tracing."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from mage_sdk.agents.protocol import Player
from mage_sdk.games.protocol import Move, Observation
from mage_sdk.messages import Reply, Request, ToolCall
from mage_sdk.support.cancellation import isolate_cancellation
from mage_sdk.support.errors import MageError, MageWarning, describe

EventKind = Literal["call", "tool", "move", "episode", "reflection"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """Something that a player has done. An `on_event` hook is given one.

    Attributes:
        kind: `"call"`, `"tool"`, `"move"`, `"episode"` or `"reflection"`.
        episode: Counts from 0. A reflection and its call have the episode that they look back on.
        text: The reply, the tool's result, the action, the outcome or the note.
        seat: The player's seat in a match.
        match: The id of that match.
        reward: An episode's total.
        fault: Why a call's reply was invalid.
        request: What a call asked.
        reply: What a call got.
        tool_call: The `name` of the tool that was called, its `arguments`, and whether it `failed`.
        error: The exception of a failed tool call. The model and the logs get only its type, unless it is a
            `ToolError`.
    """

    kind: EventKind
    episode: int
    text: str | None
    seat: int = 0
    match: str | None = None
    reward: float | None = None
    fault: str | None = None
    request: Request | None = None
    reply: Reply | None = None
    tool_call: ToolCall | None = None
    error: BaseException | None = None


type Hook = Callable[[Event], object]


def check_hook(hook: Hook | None) -> None:
    if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
        raise MageError(f"on_event must be a plain function that takes an Event, not {hook!r}")


@dataclass(frozen=True, slots=True)
class EventEmitter:
    """Sends one seat's events to a hook, if there is one."""

    hook: Hook | None = None
    seat: int = 0
    match: str | None = None

    def __call__(self, kind: EventKind, episode: int, text: str | None, **details: Any) -> None:
        if self.hook is None:
            return
        event = Event(kind=kind, episode=episode, text=text, seat=self.seat, match=self.match, **details)
        try:
            with isolate_cancellation("the hook"):
                self.hook(event)
        except Exception as error:  # a broken display must not cost a move
            warnings.warn(f"on_event failed, and play goes on: {describe(error)}", MageWarning, 1)


class EmittingPlayer:
    """Wraps a bot or a person, and emits its moves and episodes as an agent emits its own."""

    def __init__(self, player: Player, emit: EventEmitter) -> None:
        self._player = player
        self._emit = emit
        self._episode = 0
        self._reward = 0.0

    async def act(self, observation: Observation) -> Move:
        return self._emit_move(await self._player.act(observation))

    async def reject(self, reason: str) -> Move:
        return self._emit_move(await self._player.reject(reason))

    def observe(self, text: str, reward: float = 0.0) -> None:
        self._player.observe(text, reward)
        self._reward += reward

    async def end_episode(self, reward: float = 0.0, outcome: str = "", *, reflect: bool = True) -> None:
        await self._player.end_episode(reward, outcome, reflect=reflect)
        self._emit("episode", self._episode, outcome, reward=self._reward + reward)
        self._episode, self._reward = self._episode + 1, 0.0

    def _emit_move(self, move: Move) -> Move:
        self._emit("move", self._episode, move.action)
        return move
