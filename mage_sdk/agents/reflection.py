"""MAGE's strategy: one call for each move, and a reflection between episodes."""

from typing import override

from mage_sdk.agents.memory import Memory
from mage_sdk.agents.replies import match_action, read_note
from mage_sdk.agents.strategy import Answer, Conversation, Question
from mage_sdk.agents.wording import lines
from mage_sdk.games.protocol import Move
from mage_sdk.messages import Reply
from mage_sdk.support.components import warn_if_misnamed
from mage_sdk.support.logging import log
from mage_sdk.support.thinking import without_thinking


class Reflective:
    """The default `Strategy`, whose spec is `"reflection"`. The agent's settings configure it."""

    _spec = "reflection"

    @override
    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        warn_if_misnamed(cls, Reflective, ["move", "end_episode"])

    async def move(self, conversation: Conversation, question: Question) -> Answer:
        """Ask the usual question once, and return its answer."""
        return await conversation.ask(question)

    async def end_episode(self, conversation: Conversation, ending: str, reflect: bool) -> Memory:
        """Write a note, if the agent keeps notes. Return the memory, less its older half if it is full."""
        memory, settings = conversation.memory, conversation.settings
        takes_notes = settings.memory in ("reflection", "both")
        can_fold = takes_notes and not settings.reflection.choices
        limit, note = settings.memory_episodes, None
        full = memory.episodes_held() >= limit
        if reflect and takes_notes:
            answer = await conversation.ask(_note_question(conversation, ending, fold=full and can_fold))
            memory, note = answer.memory, answer.move.action
        else:
            memory = memory.told(ending)
        # If no note came, a later one may still fold the older half in, but the wait has an end.
        if full and (note or not can_fold or memory.episodes_held() >= 2 * limit):
            memory = memory.newest(limit // 2)
            log.info("memory halved", folded=bool(note and can_fold))
        return memory


def _note_question(conversation: Conversation, ending: str, *, fold: bool) -> Question:
    reflection, wording = conversation.settings.reflection, conversation.wording
    notes, think = reflection.choices, reflection.think
    if think is None and conversation.settings.decide == "lead" and not notes:
        think = reflection.max_tokens
    instruction = reflection.instruction or (wording.PICK_NOTE if notes else wording.REFLECT)

    def read(reply: Reply) -> Move:
        answer = without_thinking(reply.text)
        note = reply.choice or read_note(answer, instruction, needs_tags=think is not None)
        return Move(match_action(note, notes) if note and notes else note)

    return Question(
        lines(ending, instruction, *notes or (), wording.FOLD if fold else None),
        choices=notes if conversation.chooses else None,
        think=think or 0,
        tag=None if think is None else "remark",
        max_tokens=reflection.max_tokens,
        is_note=True,
        read=read,
    )
