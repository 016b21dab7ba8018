"""The strategy that plans before each move."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

from mage_sdk.agents.memory import Memory
from mage_sdk.agents.reflection import Reflective
from mage_sdk.agents.replies import match_action
from mage_sdk.agents.settings import MAX_REPLY_TOKENS
from mage_sdk.agents.strategy import Answer, Conversation, Question
from mage_sdk.agents.wording import lines
from mage_sdk.games.protocol import Move
from mage_sdk.messages import Reply
from mage_sdk.records import Call
from mage_sdk.support.errors import MageError
from mage_sdk.support.specs import real_number, true_or_false, whole_number
from mage_sdk.support.texts import storable
from mage_sdk.support.thinking import remove_thinking_blocks, without_thinking

PLAN_ROLE = "plan"
REASON_ROLE = "reason"
READY = "<ready>"
"""What a planner writes to end a talk of several turns."""
MAX_TURNS = 100


@dataclass(frozen=True, kw_only=True)
class Planning(Reflective):
    """The `Strategy` whose spec is `"plan"`. It asks for a plan, and then for the move that follows it.

    Plans stay in the memory as any turn does. An episode ends as under `"reflection"`.

    Args:
        temperature: That of a plan. By default it is the agent's.
        max_tokens: The limit on a plan. By default it is the agent's.
        choices: A fixed list of plans to pick from, in place of free text.
        turns: The most plans for one move. After each but the last, the agent works on that plan in free
            text, unless the plan says `<ready>`. With 0 it moves at once.
        planner: Whether plans are written under a persona of their own, which follows the agent's `system`.

    Raises:
        MageError: An argument has a wrong value.
    """

    _spec = "plan"

    temperature: float | None = None
    max_tokens: int | None = None
    choices: Sequence[str] | None = None
    turns: int = 1
    planner: bool = False

    def __post_init__(self) -> None:
        choices = self.choices
        if self.temperature is not None:
            real_number("temperature", self.temperature, 0, 100)
        if self.max_tokens is not None:
            whole_number("max_tokens", self.max_tokens, 1, MAX_REPLY_TOKENS)
        if choices is not None and not _is_list_of_plans(choices):
            raise MageError(f"choices must be a list of one or more different texts, not {choices!r:.60}")
        whole_number("turns", self.turns, 0, MAX_TURNS)
        true_or_false("planner", self.planner)

    @override
    async def move(self, conversation: Conversation, question: Question) -> Answer:
        """Plan, and then ask the usual question."""
        return await self._plan_and_move(conversation, question)

    def is_unfinished(self, last_plan: Call) -> bool:
        """Return whether a talk with this last plan ran out of turns before the planner ended it."""
        return self.turns > 1 and not _says_ready(last_plan.action)

    async def _plan_and_move(self, conversation: Conversation, question: Question, hint: str = "") -> Answer:
        """The `hint` comes before the request for the first plan."""
        if not self.turns:
            return await conversation.ask(question)
        wording, asking = conversation.wording, self._plan_question(conversation, question)
        first = lines(hint, wording.PICK_PLAN if self.choices else wording.PLAN, self._options(conversation))
        plan = await conversation.ask(asking, _with_request(conversation.memory, first))
        for _ in range(self.turns - 1):
            if _says_ready(plan.move.action):
                break
            work = Question(wording.WORK_ON_PLAN, role=REASON_ROLE, read=_read_any)
            worked = await conversation.ask(work, plan.memory)
            again = lines(wording.NEXT_PLAN, self._options(conversation))
            plan = await conversation.ask(replace(asking, text=again), worked.memory)
        return await conversation.ask(question, plan.memory.told(wording.FOLLOW_PLAN))

    def _options(self, conversation: Conversation) -> str:
        return lines(*self.choices or (), conversation.wording.END_PLANNING if self.turns > 1 else None)

    def _plan_question(self, conversation: Conversation, question: Question) -> Question:
        plans = self.choices and [*self.choices, *[READY] * (self.turns > 1 and READY not in self.choices)]

        def pick(reply: Reply) -> Move:
            return Move(reply.choice or match_action(_read_plan(reply), plans or ()))

        return Question(
            role=PLAN_ROLE,
            system=lines(conversation.settings.system, conversation.wording.PLANNER)
            if self.planner
            else None,
            actions=question.actions,
            choices=plans if conversation.chooses else None,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            read=pick if plans else _read_any,
        )


def _read_any(reply: Reply) -> Move:
    """Accept an empty text too, since a move may need no plan."""
    return Move(_read_plan(reply), truncated=reply.truncated)


def _read_plan(reply: Reply) -> str:
    return remove_thinking_blocks(without_thinking(reply.text))


def _says_ready(plan: str | None) -> bool:
    return READY in (plan or "")


def _with_request(memory: Memory, request: str) -> Memory:
    """Join `request` to the observation, since a full context keeps only the last piece of news."""
    return memory.model_copy(update={"news": (*memory.news[:-1], lines(*memory.news[-1:], request))})


def _is_list_of_plans(choices: object) -> bool:
    if not isinstance(choices, list | tuple) or not choices:
        return False
    are_texts = all(isinstance(plan, str) and plan.strip() and plan == storable(plan) for plan in choices)
    return are_texts and len(set(choices)) == len(choices)
