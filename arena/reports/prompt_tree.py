"""Stores a match's prompts as a tree of messages, so that their size is linear in the number of turns."""

from collections.abc import Sequence
from typing import NamedTuple

from mage_sdk.records import Call


class MessageNode(NamedTuple):
    parent: int | None
    """The index of the previous message in the prompt."""
    role: str
    content: str


def build_prompt_tree(calls: Sequence[Call]) -> tuple[list[MessageNode], list[int | None]]:
    """Return the nodes, and for each call the index of the last node of its prompt."""
    nodes: list[MessageNode] = []
    indices: dict[MessageNode, int] = {}
    prompt_ends: list[int | None] = []

    def add_node(node: MessageNode) -> int:
        if indices.setdefault(node, len(nodes)) == len(nodes):
            nodes.append(node)
        return indices[node]

    for call in calls:
        prompt, end, prefix = call.prompt, None, ""
        if prompt.after is not None:
            earlier = calls[prompt.after]
            first_unshared = MessageNode(prompt_ends[prompt.after], "assistant", earlier.reply)
            unshared_count = earlier.prompt.shared_messages + len(earlier.prompt.messages) + 1
            unshared_count -= prompt.shared_messages
            for _ in range(unshared_count - 1):
                assert first_unshared.parent is not None  # `Prompt.can_follow` bounds the count
                first_unshared = nodes[first_unshared.parent]
            end = first_unshared.parent if unshared_count else add_node(first_unshared)
            prefix = first_unshared.content[: prompt.shared_characters]
        for role, content in prompt.messages:
            end, prefix = add_node(MessageNode(end, role, prefix + content)), ""
        prompt_ends.append(end)
    return nodes, prompt_ends
