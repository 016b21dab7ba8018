"""Watches a reply that is led into a pair of tags, for the tags that the model writes by itself."""

from collections.abc import Callable
from dataclasses import dataclass

from mage_sdk.support.thinking import split_thinking


@dataclass(frozen=True)
class Lead:
    """A led reply is free reasoning, the opening tag, the content and the closing tag."""

    tag: str
    content_tokens: int
    """The limit on free content. With 0, the content is one of the choices."""
    decode: Callable[[list[int]], str]
    opened: str
    """The marker with which the chat template has opened the thinking, if it has."""

    @property
    def opening(self) -> str:
        return f"<{self.tag}>"

    @property
    def closing(self) -> str:
        return f"</{self.tag}>"

    def has_opened(self, reasoning: list[int]) -> bool:
        """Say whether the model has just written the opening tag. One inside its thinking is only talk."""
        # A token holds at least one byte, so these few hold the tag and a space or two.
        last = reasoning[-len(self.opening.encode()) - 2 :]
        if not (last and self.decode(last).rstrip().endswith(self.opening)):
            return False
        return not split_thinking(self.opened + self.decode(reasoning)).unclosed

    def has_closed(self, content: list[int]) -> bool:
        return self.closing in self.decode(content[-len(self.closing.encode()) :])
