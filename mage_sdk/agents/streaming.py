"""Gives an application a move's text while the model writes it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, Self

import anyio
import anyio.lowlevel

from mage_sdk.games.protocol import Move, Value
from mage_sdk.messages import OnText
from mage_sdk.support.errors import MageError
from mage_sdk.support.partial_json import PartialObjectDecoder
from mage_sdk.support.reply_parser import ReplyParser, parse_reply
from mage_sdk.support.threads import in_background

Decided = tuple[str, Callable[[], Move[Value]]]
"""The text of the reply that gave a move, and the function with which the player takes that move."""


class MoveStream(Generic[Value]):
    """A move that is being made. `async for` gives its reply piece by piece, without thinking or tool calls.

    Attributes:
        text: The pieces so far of the present reply. It starts anew if another reply takes that one's place,
            as after a tool call or a retry.
    """

    def __init__(self, *, has_tools: bool) -> None:
        self.text = ""
        self._has_tools = has_tools
        self._written = ""
        self._parser = ReplyParser()
        self._decoder = PartialObjectDecoder()
        self._changed = anyio.Event()
        self._decided: Future[Decided[Value]] = Future()
        self._move: Move[Value] | None = None
        self._is_open = True

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of a typed move as far as `text` has them, the last perhaps in part, and unchecked."""
        if not self.text.startswith(self._decoder.text):
            self._decoder = PartialObjectDecoder()
        self._decoder.update(self.text)
        return self._decoder.get_fields()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        await anyio.lowlevel.checkpoint()
        while self._move is None:
            if not self._is_open:
                raise MageError("this stream was left before its end, so it has no move")
            if self._decided.done():
                reply, take_move = self._decided.result()
                if piece := self._show(self._get_visible_text(parse_reply(reply))):
                    return piece
                self._move = take_move()
                break
            if not self._written.startswith(self._parser.text):
                self._parser = ReplyParser()
            self._parser.update(self._written)
            visible = self._get_visible_text(self._parser)
            # A request that is sent again mostly repeats what has been shown.
            if not self.text.startswith(visible):
                return self._show(visible)
            await self._changed.wait()
        raise StopAsyncIteration

    async def move(self) -> Move[Value]:
        """Wait for the rest of the reply, and return the move, as `act` does."""
        async for _ in self:
            pass
        assert self._move
        return self._move

    def _get_visible_text(self, parser: ReplyParser) -> str:
        return (parser.answer_before_calls if self._has_tools else parser.answer).strip()

    def _show(self, visible: str) -> str:
        piece, self.text = visible.removeprefix(self.text), visible
        return piece

    def _write(self, text: str) -> None:
        self._written = text
        self._wake_readers()

    def _wake_readers(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def _decide(self, decide: Callable[[OnText], Awaitable[Decided[Value]]]) -> None:
        try:
            self._decided.set_result(await decide(self._write))
        except BaseException as error:  # the reader re-raises it, whatever its type
            self._decided.set_exception(error)
        self._wake_readers()


@asynccontextmanager
async def open_stream(
    decide: Callable[[OnText], Awaitable[Decided[Value]]], *, has_tools: bool
) -> AsyncIterator[MoveStream[Value]]:
    """Run `decide` during a block. Its move is taken only if the stream is read to its end."""
    stream = MoveStream[Value](has_tools=has_tools)
    async with in_background(partial(stream._decide, decide)):
        try:
            yield stream
        finally:
            stream._is_open = False
            stream._wake_readers()
