"""Renders a model's chat template once, to learn what it puts between messages and around thinking."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from jinja2 import TemplateError

from mage_sdk.messages import ChatFormat, Role
from mage_sdk.support.errors import MageError
from mage_sdk.support.markers import FAMILIES, Markers

_MARK = "MAGEMESSAGE"
_PARTS = [{"type": "text", "text": _MARK}]


@dataclass(frozen=True)
class Template:
    """The markup of one model's prompts."""

    between: dict[tuple[Role | None, Role], str]
    """What stands before a message, by the role before it and its own role."""
    markers: Markers | None
    """Those of the model's own thinking, if it has any."""
    opened: str
    """The opening marker, if a prompt ends with it, and otherwise empty."""
    before_answer: str
    """What a reply that does not think has before its answer."""


def read_template(tokenizer: Any, thinking: bool | None, chat_format: ChatFormat) -> Template:
    if tokenizer.chat_template:
        try:
            gaps = partial(_split_rendering, tokenizer, _find_roles_with_parts(tokenizer, thinking))
            first, to_assistant = gaps(thinking, "user")
            _, to_past_reply, to_user, _ = gaps(thinking, "user", "assistant", "user")
            _, to_quick_reply = gaps(False, "user")
        except TemplateError as error:
            raise MageError(
                f"the chat template of {tokenizer.name_or_path} cannot be used: {error}"
            ) from None
        try:
            to_system, after_system, _ = gaps(thinking, "system", "user")
        except TemplateError:  # no system role: its text opens the first message
            to_system, after_system = first, "\n\n"
    else:
        first = to_system = tokenizer.bos_token or ""
        after_system = to_assistant = to_user = to_past_reply = to_quick_reply = "\n"
    between: dict[tuple[Role | None, Role], str] = {
        (None, "system"): to_system,
        (None, "user"): first,
        ("system", "user"): after_system,
        ("user", "assistant"): to_assistant,
        ("assistant", "user"): to_user,
    }
    if opens := next((m for m in FAMILIES if to_assistant.rstrip().endswith(m.opening)), None):
        return Template(between, opens, opens.opening, opens.closing + 2 * opens.after_closing)
    # Qwen3 writes empty thinking when that is switched off, and gpt-oss names its channel in past replies.
    longer = [gap for gap in (to_quick_reply, to_past_reply) if gap.startswith(to_assistant)]
    before_answer = max(longer, key=len, default="").removeprefix(to_assistant) if chat_format > 1 else ""
    return Template(between, own_markers(tokenizer), "", before_answer)


def own_markers(tokenizer: Any) -> Markers | None:
    """Return the markers that begin with one of the model's added tokens, or that its template names."""
    added = tuple(token for token in tokenizer.get_added_vocab() if len(token) > 2)
    template = str(tokenizer.chat_template)
    return next((m for m in FAMILIES if m.opening.startswith(added) or m.opening in template), None)


def _find_roles_with_parts(tokenizer: Any, thinking: bool | None) -> Collection[Role]:
    """Return the roles whose content the template reads only as a list of parts."""

    def can_render(roles_with_parts: Collection[Role], *roles: Role) -> bool:
        with suppress(TemplateError):
            return bool(_split_rendering(tokenizer, roles_with_parts, thinking, *roles))
        return False

    candidates: list[tuple[Role, ...]] = [(), ("user",), ("user", "assistant")]
    found = next((roles for roles in candidates if can_render(roles, "user", "assistant", "user")), ())
    return (*found, "system") if found and not can_render(found, "system", "user") else found


def _split_rendering(
    tokenizer: Any, roles_with_parts: Collection[Role], thinking: bool | None, *roles: Role
) -> list[str]:
    """Return what the template writes around and between messages of these `roles`."""
    switch = {} if thinking is None else {"enable_thinking": thinking}
    messages = [{"role": role, "content": _PARTS if role in roles_with_parts else _MARK} for role in roles]
    try:
        text: str = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **switch
        )
    except TypeError as error:  # such as a string that is added to a list
        raise TemplateError(str(error)) from error
    if text.count(_MARK) != len(roles) or str(_PARTS) in text:
        raise TemplateError("it does not write each message once")
    return text.split(_MARK)
