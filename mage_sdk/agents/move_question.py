"""Turns an observation into the question for a move: how the agent is told to reply, and how that is read."""

import json
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import Any

from pydantic import BaseModel, PydanticUserError

from mage_sdk.agents.replies import match_action, read_action
from mage_sdk.agents.settings import AgentSettings
from mage_sdk.agents.statements import tagged
from mage_sdk.agents.strategy import Question
from mage_sdk.agents.wording import Wording, lines
from mage_sdk.games.protocol import Move, Observation
from mage_sdk.messages import Reply
from mage_sdk.records import Decide
from mage_sdk.support.errors import InvalidMove, MageError, describe
from mage_sdk.support.json_text import extract_json
from mage_sdk.support.schemas import InvalidValue, schema_of, validate_json
from mage_sdk.support.texts import storable
from mage_sdk.support.thinking import mask_inline_thinking, remove_thinking_blocks, without_thinking


def move_question(
    observation: Observation, settings: AgentSettings, *, chooses: bool, talk: bool
) -> Question:
    """Return the question whose answer is a legal action, or any text if none are listed."""
    actions = observation.actions
    if actions is not None and not _is_list_of_texts(actions):
        raise MageError(f"actions must be a list of one or more texts, or None, not {actions!r}")
    if settings.decide in ("choose", "score") and actions is None:
        raise MageError(f"decide={settings.decide!r} needs a list of actions, and this turn has none")
    can_choose = chooses and actions is not None and not (talk or settings.tools)
    is_verbatim = observation.verbatim and actions is None
    decide = settings.decide or ("choose" if can_choose else "reply" if is_verbatim else "generate")

    def read(reply: Reply) -> Move:
        if reply.choice is not None and decide != "lead":
            return Move(reply.choice)
        text = without_thinking(reply.text)
        if decide == "reply" or is_verbatim:
            said = (
                match_action(remove_thinking_blocks(text), actions, observation.aliases)
                if actions
                else text or None
            )
            return Move(said, truncated=reply.truncated)
        message = tagged(text, "message") if talk else None
        return Move(reply.choice or read_action(text, actions, observation.aliases, reply.truncated), message)

    return Question(
        actions=actions,
        choices=actions if decide in ("choose", "lead", "score") else None,
        think=settings.max_tokens if decide == "lead" else settings.think if decide == "choose" else 0,
        tag="action" if decide == "lead" else None,
        retries=settings.retries,
        decide=decide,
        read=read,
        tools=True,
    )


def typed_question(observation: Observation, settings: AgentSettings, output: type[BaseModel]) -> Question:
    """Return the question whose answer is a checked instance of `output`."""
    if not (isinstance(output, type) and issubclass(output, BaseModel)) or output is BaseModel:
        raise MageError(f"output must be a pydantic model's class, not {output!r:.60}")
    if observation.actions is not None:
        raise MageError("a move has listed actions or an output, not both; make them a Literal in the output")
    schema = _described(output)
    read = partial(_read_typed, output, schema.get("type") == "object")
    return Question(retries=settings.retries, decide="reply", read=read, tools=True, schema=schema)


def instruction_for(
    decide: Decide, schema: dict[str, Any] | None, settings: AgentSettings, wording: Wording, *, talk: bool
) -> str:
    """Return the sentences on how to reply, which follow the rules."""
    if schema:
        return lines(settings.instruction, wording.schema(json.dumps(schema, ensure_ascii=False)))
    if settings.instruction is not None:
        return settings.instruction
    if decide in ("generate", "lead"):
        return f"{wording.GENERATE} {wording.TALK}" if talk else wording.GENERATE
    return wording.REPLY if decide == "reply" else wording.THINK_FIRST if settings.think else wording.CHOOSE


@lru_cache(maxsize=256)
def _described(output: type[BaseModel]) -> dict[str, Any]:
    try:
        return schema_of(output)
    except PydanticUserError as error:
        raise MageError(f"{output.__name__} has no JSON schema: {describe(error):.200}") from None


def _read_typed(output: type[BaseModel], expects_object: bool, reply: Reply) -> Move:
    answer = mask_inline_thinking(without_thinking(reply.text))
    source = extract_json(answer, expects_object=expects_object)
    try:
        return Move(source, value=validate_json(output, source))
    except InvalidValue as error:
        if reply.truncated or not source:
            return Move(None)
        raise InvalidMove(str(error)) from None


def _is_list_of_texts(actions: Sequence[str]) -> bool:
    if isinstance(actions, str) or not isinstance(actions, Collection):  # a generator would be used up here
        return False
    return bool(actions) and all(isinstance(a, str) and a == storable(a) for a in actions)
