"""Remembers each prompt that was answered, so that the next one of its conversation is not built anew."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import ref

from mage_sdk.messages import Message


@dataclass(slots=True)
class AnsweredPrompt:
    """A prompt's messages and ids, with the `mark` of the generation that answered it."""

    messages: list[Message]
    ids: list[int]
    shaper: object
    """It stands for the template and the chat format."""
    mark: object


class AnsweredPrompts:
    """Holds a prompt until a later one goes on from its reply, or nobody holds that reply any more."""

    def __init__(self) -> None:
        # By identity, since equal replies are common, and answer different prompts.
        self._by_reply: dict[int, tuple[AnsweredPrompt, ref[Message]]] = {}

    def add(self, prompt: AnsweredPrompt, reply: Message) -> None:
        key, by_reply = id(reply), self._by_reply
        by_reply[key] = prompt, ref(reply, lambda _: by_reply.pop(key, None))

    def take(self, messages: Sequence[Message], shaper: object) -> AnsweredPrompt | None:
        """Return the prompt that `messages` go on from by a reply and one more message, if it is held."""
        if len(messages) > 2 and (found := self._by_reply.pop(id(messages[-2]), None)):
            prompt, _ = found
            if prompt.shaper is shaper and prompt.messages == messages[:-2]:
                return prompt
        return None
