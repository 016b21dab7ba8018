"""Reads a move or a note out of what a model wrote. Nothing is guessed."""

import re
from collections.abc import Mapping, Sequence

from mage_sdk.agents.statements import ECHO, Statement, statements, tagged
from mage_sdk.support.thinking import mask_inline_thinking, remove_thinking_blocks, without_thinking

type Aliases = Mapping[str, str] | None

_DECORATION = " \t\r\n*_`\"'\u2018\u2019\u201c\u201d"
_TO_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | {0x2212: ord("-"), 0x3002: ord(".")}
"""Full-width forms only. Unicode's own normalisation would also turn 2\u00b2 into 22."""
_BRACKETED = re.compile(r"\w*\[[^\[\]\n]+\]")
_SECOND_THOUGHT = re.compile(
    r"(?:^|[.!?\n])[\s*_(-]{0,8}(?:but |hm+,? |oh,? )?"
    r"(?:wait|actually|no(?=[,.:!]| wait)|on second thought|on reflection|scratch that|correction"
    r"|I(?:'ve| have)? changed? my mind)\b",
    re.I,
)
_WITHDRAWAL = re.compile(r"\b(?:wait,? no|no,? wait|scratch that)[,.!]", re.I)
_REJECTION = re.compile(r"\b(?:rejected|not|instead of|rather than|alternative)[ :*]{1,4}\Z", re.I)
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:\.0+)?")
_CHESS_MOVE = re.compile(r"([KQRBN]?[a-h]?[1-8]?x?[a-h][1-8](?:=?[QRBN])?|O-O(?:-O)?|0-0(?:-0)?)[+#]?[!?]*")
_BISHOP_OR_PAWN = re.compile(r"[Bb][Xx][A-Ha-h][1-8]")
_SENTENCE_END = re.compile(r"(?<=[.!?\n])(?=\s)")
_FEWEST_WORDS_OF_PROSE = 3


def parse_action(
    reply: str | None, actions: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None
) -> str | None:
    """Read the action that a reply states last. Its thinking is ignored, and nothing is guessed.

    Args:
        reply: What a model wrote.
        actions: The legal actions. Without them, the action is any text that is marked as one, or a bare
            command such as `[1 3]`.
        aliases: Other words for actions, such as `{"fold": "pass"}`.

    Returns:
        The action, spelt as in `actions`, or None if the reply states no legal one.
    """
    return read_action(without_thinking(reply or ""), actions, aliases, truncated=False)


def read_action(answer: str, actions: Sequence[str] | None, aliases: Aliases, truncated: bool) -> str | None:
    """Read the action of a reply's `answer`, which is what follows its thinking."""
    is_listed = answer in (actions or ())
    visible = answer if is_listed else mask_inline_thinking(answer)
    found = [] if is_listed else statements(answer, visible)
    if not found and actions is None:
        return next(filter(_BRACKETED.fullmatch, (answer, visible.strip())), None)
    bare = answer if is_listed else visible.strip()
    found = found or [Statement(0, len(answer), bare, is_firm=True, is_closed=False)]
    names, last = _names(actions or (), aliases), found[0]
    for later in found[1:]:
        last = _prevailing(last, later, visible, names)
    if not last.text:
        return None
    action = last.text if actions is None else match_action(last.text, actions, aliases)
    if action is None or (truncated and not last.is_closed and _may_go_on(last.text, action, names)):
        return None
    return None if _takes_back(visible[last.end :], action, names, truncated) else action


def read_note(answer: str, instruction: str, *, needs_tags: bool) -> str | None:
    """Return the note in a reflection's `answer`: its last remark, or else all that is not an echo."""
    if (note := tagged(answer, "remark")) or needs_tags:
        return note or None
    ours = {sentence.strip() for sentence in _SENTENCE_END.split(instruction)} - {""}
    parts = _SENTENCE_END.split(remove_thinking_blocks(answer))
    own = (part for part in parts if part.strip() not in ours and not ECHO.search(part))
    return "".join(own).strip() or None


def match_action(text: str, actions: Sequence[str], aliases: Aliases = None) -> str | None:
    """Return the one action that `text` is, apart from case, spacing, quotes, brackets and chess marks."""
    return text if text in actions else _match(text, _names(actions, aliases))


def _names(actions: Sequence[str], aliases: Aliases) -> dict[str, str]:
    """Return the legal action that each word stands for."""
    names = {alias: action for alias, action in (aliases or {}).items() if action in actions}
    return names | {action: action for action in actions}


def _match(text: str, names: Mapping[str, str]) -> str | None:
    for simplify in (str.strip, _undecorated, _caseless, _as_chess, _as_whole_number):
        wanted = simplify(text)
        matches = {action for name, action in names.items() if wanted and simplify(name) == wanted}
        if matches:
            return matches.pop() if len(matches) == 1 else None
    return None


def _prevailing(earlier: Statement, later: Statement, answer: str, names: Mapping[str, str]) -> Statement:
    """Return the one of two statements that holds. If that cannot be told, it is one without a text."""
    if later.end <= earlier.end and earlier.is_verbatim and not names:
        is_whole_content = answer[later.start : later.end] == (earlier.text or "").strip(_DECORATION + "$")
        return later if is_whole_content else earlier
    if not later.text or later.start < earlier.end:
        return later
    between = answer[max(earlier.end, later.start - 200) : later.start]
    if _REJECTION.search(between):
        return earlier
    if later.is_firm or _SECOND_THOUGHT.search(between):
        return later
    if not names:
        return earlier if earlier.is_firm else later
    before, after = _match(earlier.text or "", names), _match(later.text, names)
    is_rival = after != before if after else _names_another(later.text, before, names)
    if before and earlier.is_firm and later.is_aside:
        return later._replace(text=None) if is_rival else earlier
    is_prose = not after and len(later.text.split()) >= _FEWEST_WORDS_OF_PROSE
    return earlier if is_prose and not is_rival else later


def _takes_back(afterwards: str, action: str, names: Mapping[str, str], truncated: bool) -> bool:
    """Say whether the words after an action withdraw it, or doubt it and may mean another."""
    if not (doubt := _SECOND_THOUGHT.search(afterwards)):
        return False
    rest = afterwards[doubt.start() :]
    return truncated or not names or bool(_WITHDRAWAL.search(rest)) or _names_another(rest, action, names)


def _names_another(text: str, action: str | None, names: Mapping[str, str]) -> bool:
    others = [re.escape(name) for name, meant in names.items() if meant != action]
    return bool(others and re.search(rf"(?<!\w)(?:{'|'.join(others)})(?!\w)", text, re.I))


def _may_go_on(text: str, action: str, names: Mapping[str, str]) -> bool:
    """Say whether `text`, at which a reply was cut off, could be the start of another action."""
    start = _caseless(text)
    return not names or any(
        meant != action and _caseless(name).startswith(start) for name, meant in names.items()
    )


def _undecorated(text: str) -> str:
    text = text.translate(_TO_ASCII)
    text = text.lstrip(_DECORATION).rstrip(_DECORATION + ".!")  # a point in front may be a decimal one
    if text[:1] + text[-1:] in ("[]", "()", "<>"):
        text = text[1:-1].strip(_DECORATION)
    return " ".join(text.split())


def _caseless(text: str) -> str:
    text = _undecorated(text)
    kept = bool(_BISHOP_OR_PAWN.match(text))  # in chess, Bxc4 and bxc4 are different moves
    return text[:kept] + text[kept:].casefold()


def _as_chess(text: str) -> str:
    """Return a chess move without its optional marks, or nothing if `text` is no chess move."""
    move = _CHESS_MOVE.fullmatch(_undecorated(text))
    return move[1].replace("0", "O").replace("=", "") if move else ""


def _as_whole_number(text: str) -> str:
    number = _WHOLE_NUMBER.fullmatch(_undecorated(text))
    return number[1] if number else ""
