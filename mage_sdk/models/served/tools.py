"""Translates a conversation whose tool calls are plain text into the chat API's own tool calls."""

import json
import re
from collections.abc import Callable, Sequence
from hashlib import sha256

from mage_sdk.messages import Message, ToolCall, ToolOffer
from mage_sdk.models.served.choices import Fields
from mage_sdk.models.served.provider_state import decode_state
from mage_sdk.tools import plain
from mage_sdk.tools.tool import LONGEST_NAME, NOT_IN_A_NAME

ID_LENGTH = 9
"""Mistral takes no other."""


def tool_fields(
    messages: Sequence[Message], offer: ToolOffer, sendable: Callable[[str], str], call_ids: str, origin: str
) -> Fields:
    """Return a request's messages and tools.

    `sendable` makes a message's text fit for this server, and `call_ids` is the pattern of the ids it takes.
    Each assistant message carries its provider state, if that belongs to `origin`.
    """
    sent: list[Fields] = []
    for place, message in enumerate(messages):
        if message.role == "system":
            if (system := message.content.replace(f"\n{offer.prompt}", "").replace(offer.prompt, "")).strip():
                sent.append({"role": "system", "content": sendable(system)})
        elif message.tool_calls and place and messages[place - 1].role == "assistant":  # it may be forgotten
            calling, *results = _exchange(messages[place - 1], message, place, sendable, call_ids)
            sent[-1:] = [sent[-1] | calling, *results]
        else:
            sent.append(
                {"role": message.role, "content": sendable(message.content)} | decode_state(origin, message)
            )
    tools = [{"type": "function", "function": plain.definition_of(tool)} for tool in offer.definitions]
    return {"messages": sent, "tools": tools} | ({} if offer.may_call else {"tool_choice": "none"})


def _exchange(
    calling: Message, answering: Message, place: int, sendable: Callable[[str], str], call_ids: str
) -> list[Fields]:
    """Return the message that calls tools, and a message for each result."""
    calls = [_sent_call(call, f"{place} {n}", call_ids) for n, call in enumerate(answering.tool_calls)]
    results = [
        plain.inert(call.result) for call in answering.tool_calls
    ]  # a chat template may add these tags
    results[-1] += plain.after_results(answering.content)  # Mistral lets no user speak after a tool
    words = plain.without_calls(calling.content)
    return [
        {"role": "assistant", "content": sendable(words) if words else None, "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": call["id"], "content": sendable(result)}
            for call, result in zip(calls, results, strict=True)
        ),
    ]


def _sent_call(call: ToolCall, place: str, call_ids: str) -> Fields:
    """Return a call as servers take it back. They refuse a malformed one, even if their model wrote it."""
    function = {
        "name": NOT_IN_A_NAME.sub("_", call.name)[:LONGEST_NAME] or "_",
        "arguments": "{}" if plain.arguments_of(call) is None else call.arguments,
    }
    if call.id and not re.fullmatch(call_ids, call.id):  # another kind of server made this call
        call = call.model_copy(update={"id": None, "extra": None})
    id_ = call.id or sha256(place.encode()).hexdigest()[:ID_LENGTH]
    extra = {"extra_content": json.loads(call.extra)} if call.extra else {}
    return {"id": id_, "type": "function", "function": function, **extra}
