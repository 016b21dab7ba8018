"""An agent at play: it keeps a memory, and lets its strategy turn each observation into a move."""

import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from math import isfinite
from typing import Any, NamedTuple

from pydantic import BaseModel
from typing_extensions import TypeVar

from mage_sdk.agents.call_log import CallLog
from mage_sdk.agents.conversation import LoggedConversation, Seat
from mage_sdk.agents.drafts import Draft, EndedEpisode
from mage_sdk.agents.events import EventEmitter
from mage_sdk.agents.graph import Task, last_seen
from mage_sdk.agents.memory import Memory
from mage_sdk.agents.move_question import instruction_for, move_question, typed_question
from mage_sdk.agents.prompts import PromptBuilder
from mage_sdk.agents.reflection import Reflective
from mage_sdk.agents.registry import strategy_of, toolbox_of, wording_of
from mage_sdk.agents.settings import AgentSettings
from mage_sdk.agents.spans import agent_span
from mage_sdk.agents.strategy import Answer, Question
from mage_sdk.agents.streaming import Decided, MoveStream, open_stream
from mage_sdk.agents.usage import PlayerUsage
from mage_sdk.agents.wording import lines
from mage_sdk.games.protocol import Move, Observation
from mage_sdk.messages import OnText, Reply
from mage_sdk.models.protocol import Model
from mage_sdk.support.cancellation import isolate_cancellation
from mage_sdk.support.errors import MageError, MageWarning
from mage_sdk.support.rewards import add_reward
from mage_sdk.support.seeds import derive_seed
from mage_sdk.support.texts import storable
from mage_sdk.support.thinking import without_thinking

Output = TypeVar("Output", bound=BaseModel, default=Any)
"""Without an `output`, a move must fit wherever a bare `Move` does, as in a `list[Move]`."""
PLAIN_TALK = (
    "no actions are listed and the reply marks none, so the move's action is None; "
    'for plain talk, give the Agent decide="reply"'
)


class _PendingMove(NamedTuple):
    """A move that is being made, or that may still be rejected."""

    question: Question
    anchor: str
    instruction: str
    retries: int
    """The retries that replace the question's own after a rejection. Below 0, it is not asked again."""
    attempts: int = 0
    """How many of the memory's last turns belong to it."""
    calls_back: int = 1
    """Which call gave the move, where 1 is the last."""
    tool_calls: int = 0


class _Decision(NamedTuple):
    """A move that has been made, and has not yet changed the player."""

    pending: _PendingMove
    conversation: LoggedConversation
    answer: Answer


class AgentPlayer:
    """An agent at play, in a match or in your own loop. `Agent.player` makes one.

    It takes one call at a time. A call that fails or is cancelled leaves it as it was.

    Attributes:
        memory: What it remembers. Save it at any time, and pass it as `recall` to go on.
    """

    def __init__(
        self,
        model: Model,
        settings: AgentSettings,
        rules: str,
        *,
        recall: Memory | None = None,
        seed: int | None = None,
        talk: bool = False,
        call_log: CallLog | None = None,
        herald: EventEmitter | None = None,
    ) -> None:
        self.memory = recall or Memory()
        rules, emit = _text("the rules", rules or ""), herald or EventEmitter()
        wording, toolbox = wording_of(settings), toolbox_of(settings)
        self._seat = Seat(
            model, settings, wording, rules, seed, call_log, emit, PromptBuilder(wording), toolbox
        )
        self._strategy = strategy_of(settings)
        self._talk = talk
        self._chooses: bool = getattr(model, "chooses", False)
        decide = settings.decide or ("choose" if self._chooses and not toolbox else "generate")
        self._instruction = instruction_for(decide, None, settings, wording, talk=talk)
        """That of the last move. A reflection's prompt starts as that move's did."""
        self._pending: _PendingMove | None = None
        self._ended: EndedEpisode | None = None
        self._busy = False

    @property
    def last_episode(self) -> EndedEpisode:
        """The episode that this player has just ended, for `arena.Recorder.add`.

        Raises:
            MageError: The player was not made with `record=True`, or has ended no episode.
        """
        if self.memory.draft is None:
            raise MageError("this player keeps no record; make it with record=True")
        if self._ended is None:
            raise MageError("this player has ended no episode; last_episode follows end_episode")
        return self._ended

    @property
    def usage(self) -> PlayerUsage:
        """The `calls`, `prompt_tokens`, `reply_tokens` and `cost` of the replies to this player so far."""
        return replace(self._seat.usage)

    async def act(
        self,
        observation: Observation | str,
        actions: Sequence[str] | None = None,
        *,
        output: type[Output] | None = None,
    ) -> Move[Output]:
        """Answer an observation with a move.

        Args:
            observation: What is new since the player last acted.
            actions: The legal actions, in place of the observation's own.
            output: A pydantic model, of which the move's `value` is a checked instance. A reply that fails
                the check is told why, and spends a retry.

        Returns:
            The move. Its action and its value are None if no valid reply came.

        Raises:
            MageError: An argument is malformed, or another call is in flight.
            ModelError: The model gave no reply.
        """
        with self._one_call_at_a_time():
            move = self._take(await self._decide("act", *self._asked(observation, actions, output)))
        return self._announce(move)

    @asynccontextmanager
    async def stream(
        self,
        observation: Observation | str,
        actions: Sequence[str] | None = None,
        *,
        output: type[Output] | None = None,
    ) -> AsyncIterator[MoveStream[Output]]:
        """Make a move as `act` does, in an `async with` block, and give its reply's text as it comes.

        Yields:
            The stream. `async for` gives pieces of text, and `await stream.move()` gives the move. Leaving
            the block before the end frees the request, and leaves the player as it was.

        Raises:
            MageError: An argument is malformed, or another call is in flight.
            ModelError: The model gave no reply. Reading the stream raises this.
        """

        async def decide(on_text: OnText) -> Decided[Output]:
            def take() -> Move[Output]:
                with call:  # so the block may go on with the player
                    move = self._take(decision)
                return self._announce(move)

            decision = await self._decide("stream", memory, pending, on_text)
            return decision.answer.reply.text, take

        with ExitStack() as call:
            call.enter_context(self._one_call_at_a_time())
            memory, pending = self._asked(observation, actions, output)
            async with open_stream(decide, has_tools=bool(self._seat.toolbox)) as stream:
                yield stream

    async def reject(self, reason: str) -> Move[Any]:
        """Refuse the last move. The agent is told the `reason`, and spends a retry on another.

        Returns:
            The new move. Its action is None if no retry was left, or no valid reply came.

        Raises:
            MageError: There is no move to reject, or another call is in flight.
            ModelError: The model gave no reply.
        """
        seat, move = self._seat, Move(None)
        with self._one_call_at_a_time():
            if (pending := self._pending) is None:
                raise MageError("there is no move to reject: reject follows an act that gave a move")
            reason = _text("a reason", reason or seat.wording.REJECTED)
            if seat.call_log:
                seat.call_log.reject(pending.calls_back, reason)
            memory = self.memory.drafted(lambda draft: draft.rejected(pending.calls_back, reason))
            if pending.retries >= 0:
                again = seat.wording.retry(reason, pending.instruction, pending.question.actions)
                retry = pending._replace(question=replace(pending.question, retries=pending.retries))
                move = self._take(await self._decide("reject", memory.told(again), retry))
            else:
                self.memory, self._pending = memory.drafted(lambda draft: draft.moved(move)), None
        return self._announce(move)

    def observe(self, text: str, reward: float = 0.0, *, episode: int | str | None = None) -> None:
        """Take in news that needs no answer.

        Args:
            text: The news.
            reward: What to add to an episode's total.
            episode: Which episode earned it, if not the present one: its number from 0, or -1 for the last
                that has ended, or the id that `arena.Recorder.add` gave it. A call that repeats the `text`
                and the `reward` of an earlier one for the same ended episode is ignored.

        Raises:
            MageError: The reward or the total is not a finite number, there is no such episode, or another
                call is in flight.
        """
        with self._one_call_at_a_time():
            text, reward = _text("news", text or ""), _reward(reward)
            if episode is None or not (ago := self.memory.episodes_since(episode)):
                self.memory = self.memory.told(text, reward).drafted(lambda draft: draft.paid(reward))
                return
            reward_hash = derive_seed("late reward", self.memory.episode - ago, text, reward.hex())
            if reward_hash in self.memory.late_rewards:
                return
            if self._ended and ago == 1:
                self._ended = self._ended.paid(reward)
            self.memory = self.memory.with_late_reward(reward_hash)
            if self._seat.settings.memory != "none":
                self.memory = self.memory.told(lines(text, self._seat.wording.late_score(reward, ago)))

    async def end_episode(
        self, reward: float | None = 0.0, outcome: str = "", *, reflect: bool = True
    ) -> None:
        """Close the episode, and let the agent reflect on it.

        Args:
            reward: What the episode earned beyond the rewards already observed. None says that its total
                is not known yet.
            outcome: What the agent is told of how it ended.
            reflect: False skips the reflection.

        Raises:
            MageError: The reward or the total is not a finite number, or another call is in flight.
            ModelError: The model gave no reply.
        """
        seat, mode = self._seat, self._seat.settings.memory
        with self._one_call_at_a_time(), agent_span(seat.model, "end_episode", self.memory.episode):
            before, outcome = self.memory, _text("an outcome", outcome or "")
            total = None if reward is None else add_reward(before.reward, _reward(reward))
            ending = lines(outcome, None if total is None else seat.wording.score(total))
            conversation = LoggedConversation(
                seat,
                before.drafted(lambda _: Draft()),
                "reflect" if reflect else None,
                "reflection",
                self._instruction,
            )
            # Whatever its strategy, an agent without memory must stay a true control.
            strategy = Reflective() if mode == "none" else self._strategy
            with isolate_cancellation("the strategy"):
                memory = await strategy.end_episode(conversation, ending, reflect)
            if not isinstance(memory, Memory):
                raise MageError(f"a strategy's end_episode must return a Memory, not {memory!r:.60}")
            draft = before.draft
            self._ended = draft.ended(lines(*before.news, outcome), total, before.reward) if draft else None
            memory = conversation.kept(memory).for_next_episode(mode)
            if seat.settings.graph:
                seen = outcome if before.advice is None else last_seen(before.seen, outcome)
                memory = memory.model_copy(update={"seen": "" if mode == "none" else seen})
            self.memory, self._pending = memory.with_id(self._ended.id) if self._ended else memory, None
        seat.emit("episode", before.episode, outcome, reward=total)
        if conversation.note is not None:
            seat.emit("reflection", before.episode, conversation.note)

    def _asked(
        self, observation: Observation | str, actions: Sequence[str] | None, output: type[BaseModel] | None
    ) -> tuple[Memory, _PendingMove]:
        """Return the memory with an observation in it, and the move that it asks for."""
        settings, wording = self._seat.settings, self._seat.wording
        if not isinstance(observation, Observation):
            observation = Observation(observation, actions)
        elif actions is not None:
            observation = replace(observation, actions=actions)
        if output is None:
            question = move_question(observation, settings, chooses=self._chooses, talk=self._talk)
        else:
            question = typed_question(observation, settings, output)
        instruction = instruction_for(question.decide, question.schema, settings, wording, talk=self._talk)
        text = _text("an observation", observation.text)
        anchor = text if observation.anchor is None else _text("an anchor", observation.anchor)
        told = self._advised(text).told(text)
        memory = told.drafted(lambda draft: draft.asked(lines(*told.news)))
        return memory, _PendingMove(question, anchor, instruction, question.retries)

    def _advised(self, text: str) -> Memory:
        """Return the memory, which has seen `text`. At an episode's first move, the graph gives advice."""
        memory, graph, seed = self.memory, self._seat.settings.graph, self._seat.seed
        if graph is None:
            return memory
        if memory.advice is not None:
            return memory.model_copy(update={"seen": last_seen(memory.seen, text)})
        task = Task(last_seen(memory.seen), last_seen(text))
        advice = graph.advice(task, None if seed is None else derive_seed("graph", seed, memory.episode))
        return memory.model_copy(update={"advice": advice, "seen": task.now})

    async def _decide(
        self, method: str, memory: Memory, pending: _PendingMove, on_text: OnText | None = None
    ) -> _Decision:
        question, anchor, instruction, _, attempts, _, tool_calls = pending
        conversation = LoggedConversation(
            self._seat, memory, "play", anchor, instruction, attempts, tool_calls
        )
        with agent_span(self._seat.model, method, memory.episode), isolate_cancellation("the strategy"):
            asked = replace(question, on_text=on_text) if on_text else question
            answer = await self._strategy.move(conversation, asked)
            _check_answer(answer, question)
        return _Decision(pending, conversation, answer)

    def _take(self, decision: _Decision) -> Move[Any]:
        pending, conversation, answer = decision
        question = pending.question
        self.memory = conversation.kept(answer.memory).drafted(lambda draft: draft.moved(answer.move))
        self._instruction, self._pending = pending.instruction, None
        if answer.move.action is None and self._is_plain_talk(question, answer.reply):
            warnings.warn(PLAIN_TALK, MageWarning, 3)
        if answer.move.action is not None:
            back = next((n for n, r in enumerate(reversed(conversation.replies), 1) if r is answer.reply), 0)
            retries = min(answer.retries, question.retries) - 1
            attempts = conversation.attempts(answer.memory)
            self._pending = _PendingMove(
                question,
                pending.anchor,
                pending.instruction,
                retries,
                attempts,
                back,
                conversation.tool_calls,
            )
        return answer.move

    def _announce(self, move: Move[Any]) -> Move[Any]:
        self._seat.emit("move", self.memory.episode, move.action)
        return move

    def _is_plain_talk(self, question: Question, reply: Reply) -> bool:
        """Say whether an application, with our defaults, got whole sentences where we look for an action."""
        seat = self._seat
        by_default = seat.settings.decide is None and seat.call_log is None and not question.schema
        return by_default and not (question.actions or reply.truncated) and bool(without_thinking(reply.text))

    @contextmanager
    def _one_call_at_a_time(self) -> Iterator[None]:
        if self._busy:
            raise MageError("this player is still answering; a player takes one call at a time")
        self._busy = True
        try:
            yield
        finally:
            self._busy = False


def _check_answer(answer: Answer, question: Question) -> None:
    if not (isinstance(answer, Answer) and isinstance(answer.move, Move)):
        raise MageError(f"a strategy's move must return an Answer, as ask does, not {answer!r:.60}")
    if question.actions and answer.move.action not in (None, answer.reply.choice, *question.actions):
        raise MageError(f"a strategy played {answer.move.action!r:.60}; the actions are {question.actions}")


def _text(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise MageError(f"{what} must be a text, not {text!r}")
    return storable(text)


def _reward(reward: float) -> float:
    with suppress(TypeError, OverflowError):
        if isfinite(reward):
            return float(reward)
    raise MageError(f"a reward must be a finite number, not {reward!r}")
