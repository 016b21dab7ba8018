"""Makes a strategy's calls: fits each prompt into the context, runs tools, retries, and logs."""

from dataclasses import dataclass, field, replace
from logging import DEBUG
from typing import Any, NamedTuple

from mage_sdk.agents.call_log import CallLog
from mage_sdk.agents.drafts import DraftLog
from mage_sdk.agents.events import EventEmitter
from mage_sdk.agents.memory import Memory, Turn
from mage_sdk.agents.playbook import policy_with
from mage_sdk.agents.prompts import PromptBuilder
from mage_sdk.agents.settings import ONLY_LOCAL_LEADS, AgentSettings
from mage_sdk.agents.spans import chat_span
from mage_sdk.agents.strategy import Answer, Question
from mage_sdk.agents.tool_use import Toolbox, ToolOutcome
from mage_sdk.agents.usage import PlayerUsage
from mage_sdk.agents.wording import Wording, lines
from mage_sdk.games.protocol import Move
from mage_sdk.messages import Message, Reply, Request, ToolCall
from mage_sdk.models.protocol import Model
from mage_sdk.records import CallKind
from mage_sdk.support.cancellation import isolate_cancellation
from mage_sdk.support.errors import ContextOverflow, InvalidMove, MageError, ModelError
from mage_sdk.support.logging import log
from mage_sdk.support.seeds import derive_seed
from mage_sdk.support.thinking import without_thinking
from mage_sdk.tools.plain import without_results, write_results


@dataclass(frozen=True, slots=True)
class Seat:
    """What all of one player's conversations share."""

    model: Model
    settings: AgentSettings
    wording: Wording
    rules: str
    seed: int | None
    call_log: CallLog | None
    emit: EventEmitter
    prompts: PromptBuilder
    toolbox: Toolbox | None
    draft_log: DraftLog = field(default_factory=DraftLog)
    usage: PlayerUsage = field(default_factory=PlayerUsage)


class _Outcome(NamedTuple):
    """What came of one call: a move, a fault, or tool calls with their results."""

    memory: Memory
    reply: Reply
    move: Move
    fault: str | None
    tool_calls: tuple[ToolCall, ...]


class LoggedConversation:
    """The `Conversation` that a player hands to its strategy."""

    def __init__(
        self,
        seat: Seat,
        memory: Memory,
        kind: CallKind | None,
        anchor: str,
        instruction: str,
        attempts: int = 0,
        tool_calls: int = 0,
    ) -> None:
        """With no `kind`, nothing may be asked.

        The memory's last `attempts` turns belong to this move, which has made so many `tool_calls`.
        """
        self.memory, self.settings, self.wording = memory, seat.settings, seat.wording
        self.chooses: bool = getattr(seat.model, "chooses", False)
        self.replies: list[Reply] = []
        self.note: str | None = None
        self.tool_calls = tool_calls
        self._in_flight = 0
        self._seat, self._kind, self._anchor = seat, kind, anchor
        self._instruction, self._attempts = instruction, attempts
        # These two follow every call, also those whose memory the strategy throws away.
        self._calls, self._draft = memory.calls, memory.draft

    @property
    def seed(self) -> int | None:
        seed = self._seat.seed
        return None if seed is None else derive_seed("strategy", seed, self.memory.calls)

    async def ask(self, question: Question, memory: Memory | None = None) -> Answer:
        if self._kind is None:
            raise MageError("a strategy may not ask the model in end_episode when reflect is False")
        if not isinstance(question, Question):
            raise MageError(f"ask takes a Question, such as Question('Plan.'), not {question!r:.60}")
        if question.tag and not getattr(self._seat.model, "leads", False):
            raise MageError(ONLY_LOCAL_LEADS)
        memory, retries = self._told(memory or self.memory, question.text), question.retries
        answered: tuple[ToolCall, ...] = ()
        while True:
            # Few servers keep to a schema while tools may be called, so the last retry goes without them.
            is_last_retry = question.schema is not None and retries == 0 < self.settings.retries
            may_call = question.tools and self.tool_calls < self.settings.max_tool_calls and not is_last_retry
            memory, reply, move, fault, answered = await self._call(question, memory, answered, may_call)
            if answered:
                is_last = self.tool_calls >= self.settings.max_tool_calls
                memory = memory.told(lines(write_results(answered), self.wording.LAST_RESULT * is_last))
            elif fault is None or retries <= 0:
                return Answer(Move(None, refusal=reply.refusal) if fault else move, memory, reply, retries)
            else:
                memory, retries = self._told(memory, self.retry(question, fault)), retries - 1

    def retry(self, question: Question, reason: str) -> str:
        """Return what the model is told when `question` is asked again. Only a move has our format."""
        is_move = self._kind == "play" and not question.role
        return self.wording.retry(reason, self._instruction if is_move else "", question.actions)

    def kept(self, memory: Memory) -> Memory:
        """Return the memory that the strategy chose, with the count and the record of all calls."""
        if memory.calls == self._calls and memory.draft is self._draft:
            return memory
        return memory.model_copy(update={"calls": self._calls, "draft": self._draft})

    def attempts(self, memory: Memory) -> int:
        """Return how many of the memory's turns belong to this move."""
        return self._attempts + max(memory.calls - self.memory.calls, 0)

    def _told(self, memory: Memory, text: str) -> Memory:
        """Add `text` to the news, none of which may pose as a tool's result."""
        memory = memory.told(text)
        if not self._seat.toolbox:
            return memory
        return memory.model_copy(update={"news": tuple(map(without_results, memory.news))})

    async def _call(
        self, question: Question, memory: Memory, answered: tuple[ToolCall, ...], may_call: bool
    ) -> _Outcome:
        """Make one call, and run the tools that it asks for. The news has the results of the `answered`."""
        seat, dropped = self._seat, 0
        seed = None if seat.seed is None else derive_seed(seat.seed, self._calls)
        self._calls += 1
        preamble = self._preamble(question)
        while True:
            messages, listed = seat.prompts.build(preamble, memory, question.actions, answered)
            request = self._request(question, messages, seed, may_call)
            try:
                reply = await self._complete(request)
                break
            except ContextOverflow:
                memory, answered, count = self._shortened(memory, answered)
                if not count:
                    raise
                dropped += count
                log.info("memory dropped", count=count)

        move: Move = Move(None)
        fault, outcomes = None, list[ToolOutcome]()
        if not seat.toolbox or (asked := seat.toolbox.read_calls(reply)) is None:
            move, fault = self._read(question, reply)
        elif asked and may_call:
            # A parallel call may have come first.
            left = max(self.settings.max_tool_calls - self.tool_calls, 0)
            self.tool_calls += len(asked)
            outcomes = await seat.toolbox.run(asked, left)
        else:
            fault = self.wording.NO_MORE_TOOLS if asked else self.wording.CUT_OFF
        # What a tool has told is a part of the state, so credit must not compare across it.
        anchor = lines(self._anchor, *(call.result for call in answered)) if answered else self._anchor
        self.replies.append(reply)
        tool_calls = tuple(outcome.call for outcome in outcomes)
        facts = {"action": move.action, "fault": fault, "dropped": dropped, "tool_calls": tool_calls}
        self._log(question, request, reply, anchor=anchor, **facts)
        for call, error in outcomes:
            seat.emit("tool", self.memory.episode, call.result, tool_call=call, error=error)
        note = move.action if question.is_note else None
        self.note = note or self.note
        turn = Turn(
            told=request.messages[-1],
            reply=reply.message or Message(role="assistant", content=reply.text),
            listed=listed,
            is_note=note is not None,
            episode=memory.episode,
        )
        return _Outcome(memory.answered(turn, note), reply, move, fault, tool_calls)

    def _shortened(
        self, memory: Memory, answered: tuple[ToolCall, ...]
    ) -> tuple[Memory, tuple[ToolCall, ...], int]:
        """Halve the new results or the memory, whichever is longer. Also return how many items that cut."""
        toolbox, results = self._seat.toolbox, write_results(answered)
        history = sum(len(turn.told.content) + len(turn.reply.content) for turn in memory.turns)
        if toolbox and len(results) > history and (cut := toolbox.halved(answered)):
            news = tuple(text.replace(results, write_results(cut)) for text in memory.news)
            return memory.model_copy(update={"news": news}), cut, 1
        memory, count = memory.halved(self.attempts(memory))
        return memory, answered, count

    def _preamble(self, question: Question) -> str:
        seat, settings = self._seat, self.settings
        lessons = settings.playbook + (self.memory.advice or ())
        return lines(
            settings.system if question.system is None else question.system,
            seat.rules,
            self.wording.lessons(lessons) if lessons else None,
            seat.toolbox.prompt if seat.toolbox else None,
            self._instruction,
        )

    def _request(
        self, question: Question, messages: list[Message], seed: int | None, may_call: bool
    ) -> Request:
        settings, wording, toolbox = self.settings, self.wording, self._seat.toolbox
        choices = question.choices
        if choices and toolbox and may_call:
            choices = [*choices, *toolbox.choices]
        return Request(
            messages,
            max_tokens=question.max_tokens or settings.max_tokens,
            temperature=settings.temperature if question.temperature is None else question.temperature,
            top_p=question.top_p or settings.top_p,
            top_k=question.top_k or settings.top_k,
            choices=choices,
            think=question.think,
            thinking=settings.thinking,
            seed=seed,
            cue=wording.CUE,
            follow_up=wording.FOLLOW_UP,
            tag=question.tag,
            chat_format=settings.chat_format,
            tools=toolbox.offer(may_call=may_call) if toolbox else None,
            schema=question.schema,
            scored=question.decide == "score" and bool(choices),
            # Of the calls that a strategy makes at once, only one is streamed.
            on_text=None if self._in_flight else question.on_text,
            role=question.role or self._kind or "play",
        )

    async def _complete(self, request: Request) -> Reply:
        model = self._seat.model
        self._in_flight += 1
        try:
            with chat_span(model, request) as span, isolate_cancellation("the model", ModelError):
                reply = await model.complete(request)
                if not isinstance(reply, Reply):
                    raise ModelError(f"a model's complete must return a Reply, not {type(reply).__name__}")
                span.reply(reply)
        finally:
            self._in_flight -= 1
        self._seat.usage.add(reply)
        return reply

    def _read(self, question: Question, reply: Reply) -> tuple[Move, str | None]:
        """Return the reply's move, and why that is invalid."""
        if reply.refusal:
            return Move(None), f"it was refused: {reply.refusal}"
        try:
            move = question.read(reply)
        except InvalidMove as invalid:
            return Move(None), invalid.reason
        return move, None if move.action is not None else self._why_invalid(reply)

    def _why_invalid(self, reply: Reply) -> str:
        if reply.truncated:
            return self.wording.CUT_OFF
        return self.wording.NO_ACTION if without_thinking(reply.text) else self.wording.EMPTY

    def _log(self, question: Question, request: Request, reply: Reply, **facts: Any) -> None:
        seat, episode = self._seat, self.memory.episode
        lessons, graph = self.settings.playbook, self.settings.graph
        if lessons or graph:
            reply = replace(reply, policy=policy_with(reply.policy, lessons, graph.id if graph else None))
        held = "score" if request.scored else "choose"
        decide = "lead" if question.tag else held if question.choices else question.decide
        facts |= {"kind": self._kind, "role": question.role, "decide": decide}
        if log.isEnabledFor(DEBUG):  # a dropped event still costs a hundredth of a small model's call
            log.debug("call", kind=self._kind, action=facts["action"], fault=facts["fault"])
        if seat.call_log:
            seat.call_log.add(request, reply, episode=episode + (self._kind == "reflect"), **facts)
        if self._draft:
            self._draft = seat.draft_log.added(self._draft, request, reply, **facts)
        seat.emit("call", episode, reply.text, fault=facts["fault"], request=request, reply=reply)
