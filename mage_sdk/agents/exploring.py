"""A strategy that gives a match's first episodes a role, so that they can have weights of their own."""

from dataclasses import replace
from typing import override

from mage_sdk.agents.reflection import Reflective
from mage_sdk.agents.strategy import Answer, Conversation, Question
from mage_sdk.support.specs import whole_number

EXPLORE = "explore"
"""The role of the explorer's calls."""


class Exploring(Reflective):
    """The strategy `"explore"`: the moves of the first `episodes` have the role `"explore"`.

    It changes no prompt. Later moves and all reflections have no role.
    """

    _spec = EXPLORE

    def __init__(self, episodes: int = 1) -> None:
        self.episodes = whole_number("episodes", episodes, 1, 10_000)

    @override
    async def move(self, conversation: Conversation, question: Question) -> Answer:
        """Ask the usual question once, as the explorer if this is one of its episodes."""
        explores = conversation.memory.episode < self.episodes
        return await conversation.ask(replace(question, role=EXPLORE) if explores else question)
