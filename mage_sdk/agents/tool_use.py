"""Offers an agent's tools to its model, and runs the calls of one move within their limit."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from traceback import extract_tb
from typing import NamedTuple

from mage_sdk.agents.spans import tool_span
from mage_sdk.agents.wording import Wording, lines
from mage_sdk.messages import Reply, ToolCall, ToolOffer
from mage_sdk.support.cancellation import isolate_cancellation
from mage_sdk.support.errors import MageError, unknown
from mage_sdk.support.logging import log
from mage_sdk.support.texts import storable
from mage_sdk.tools import plain
from mage_sdk.tools.errors import ToolError, redact_error
from mage_sdk.tools.tool import Tool

LONGEST_RESULT = 20_000
"""In characters. The rest is cut off, so that one result cannot crowd out a whole conversation."""
SHORTEST_CUT = 200
"""No result is cut to fewer characters, even if the context is full."""


class ToolOutcome(NamedTuple):
    """A tool call with its result, and the exception if it raised one. Only the call is ever stored."""

    call: ToolCall
    error: Exception | None = None


class Toolbox:
    """An agent's tools, which all of its players share."""

    def __init__(self, tools: Sequence[Tool], wording: Wording, seconds: float) -> None:
        if twice := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise MageError(f"two tools are called {twice[0]}")
        self._tools = {tool.name: tool for tool in tools}
        self._wording, self._seconds = wording, seconds
        self.prompt = lines(wording.HOW_TO_CALL, plain.write_definitions(tools))

    def offer(self, *, may_call: bool) -> ToolOffer:
        return ToolOffer(tuple(self._tools.values()), self.prompt, may_call)

    @cached_property
    def choices(self) -> list[str]:
        """Every call that can be made, as the text of a reply."""
        return [plain.write_calls([call]) for tool in self._tools.values() for call in tool.every_call()]

    def read_calls(self, reply: Reply) -> Sequence[ToolCall] | None:
        """Return the tool calls of `reply`, or None if it starts none."""
        return plain.read_calls(reply, tuple(self._tools.values()))

    async def run(self, calls: Sequence[ToolCall], max_calls: int) -> list[ToolOutcome]:
        """Run the first `max_calls` of `calls` in order, and fail the others."""
        outcomes = [await self._run(call) for call in calls[:max_calls]]
        refusal = ToolError(self._wording.NO_MORE_TOOLS)
        return [*outcomes, *(self._fail_call(call, refusal) for call in calls[max_calls:])]

    def halved(self, calls: Sequence[ToolCall]) -> tuple[ToolCall, ...] | None:
        """Return the calls with no result longer than half of the longest, or None if all are short."""
        limit = max(len(call.result) for call in calls) // 2 - len(self._wording.RESULT_CUT_OFF)
        if limit < SHORTEST_CUT:
            return None
        return tuple(call.model_copy(update={"result": self._cut(call.result, limit)}) for call in calls)

    async def _run(self, call: ToolCall) -> ToolOutcome:
        try:
            with tool_span(call, self._tools.get(call.name)) as span, isolate_cancellation("the tool"):
                result = await self._result(call)
                span.result(result)
        except Exception as error:
            frame = extract_tb(error.__traceback__)[-1]
            log.info(
                "tool failed",
                tool=call.name,
                cause=redact_error(error),
                file=frame.filename,
                line=frame.lineno,
            )
            return self._fail_call(call, error)
        return ToolOutcome(call.model_copy(update={"result": self._cut(result)}))

    async def _result(self, call: ToolCall) -> str:
        if not call.name or (arguments := plain.arguments_of(call)) is None:
            raise ToolError(self._wording.UNREADABLE_CALL)
        if call.name not in self._tools:
            raise ToolError(unknown("tool", call.name, self._tools))
        return await self._tools[call.name].run(arguments, self._seconds)

    def _fail_call(self, call: ToolCall, error: Exception) -> ToolOutcome:
        result = self._cut(self._wording.tool_error(redact_error(error)))
        return ToolOutcome(call.model_copy(update={"result": result, "failed": True}), error)

    def _cut(self, result: str, limit: int = LONGEST_RESULT) -> str:
        return storable(lines(result[:limit], self._wording.RESULT_CUT_OFF if len(result) > limit else None))
