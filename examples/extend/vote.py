"""A strategy: the agent samples its move several times, and plays the one that most samples name."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import override

from mage_sdk import Answer, Conversation, Question, Reflective


@dataclass
class Vote(Reflective):
    """It ends an episode as any agent does. A tie goes to the move that was sampled first."""

    samples: int = 3

    @override
    async def move(self, conversation: Conversation, question: Question) -> Answer:
        # Each sample starts from the same memory, so none sees another.
        answers = [await conversation.ask(replace(question, role="vote")) for _ in range(self.samples)]
        votes = Counter(answer.move.action for answer in answers)
        del votes[None]  # a sample with no valid reply has no vote
        return max(answers, key=lambda answer: votes[answer.move.action])
