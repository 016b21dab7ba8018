"""Finds each place where a reply states an action: in tags, in JSON, in a box, or after a label."""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from mage_sdk.support.json_text import ObjectSpan, find_objects
from mage_sdk.support.thinking import mask_inline_thinking, mask_spans

ECHO = re.compile(r"""<(\w+)>(?:[`'"*]*\s+and\s+[`'"*]*|\s*(?:\.\.\.|\u2026)\s*)</\1>""", re.I)
"""Our instruction says "between <action> and </action>", and models repeat it."""
_DATA_MASK = "\0"
_WRAPPERS = ("arguments", "parameters", "response", "result")
_MAX_BRACE_DEPTH = 8
_BALANCED_BRACES = r"(?:[^{}]|\{" * _MAX_BRACE_DEPTH + r"[^{}]*+" + r"\})*+" * _MAX_BRACE_DEPTH
_BOX = re.compile(rf"\\boxed\s*\{{(?:({_BALANCED_BRACES})\}})?")
_FONT = re.compile(r"\\(?:text|math)[a-z]*\s*\{([^{}]*)\}")
_LABEL = re.compile(
    r"""
    (?: (?:^|(?<=[.!?]\ )) [ \t*_\#>"'-]{0,8} (?:final\ |my\ )? (?:action|answer)
      | \b (?P<inside>final\ answer | my\ (?:final\ )?action) (?:\ is)? )
    [ *_"']{0,4} [:\uff1a] [\s*_]{0,8}
    | \b final\ answer\ is\ +
    """,
    re.I | re.M | re.X,
)


class Statement(NamedTuple):
    """One place where a reply states an action."""

    start: int
    end: int
    text: str | None
    """It is None if the statement was begun and cannot be read."""
    is_firm: bool
    """Whether it can only mean the action. A label or a box may also lead to a remark or to a sum."""
    is_closed: bool = True
    """Whether a mark ends it, so that it cannot be the start of a longer one."""
    is_aside: bool = False
    """Whether it may be a sum or a supposition, and so cannot by itself overrule a firm statement."""
    is_verbatim: bool = False
    """Whether `text` is the content of an `<action>` tag, in which other markers may be data."""


def statements(answer: str, visible: str) -> list[Statement]:
    """Return the statements of `answer` by start index, so that a nested one follows its parent.

    `visible` is `answer` with its inline thinking masked.
    """
    spans = list(find_objects(visible))
    masked = _mask_data_and_echoes(visible, spans)
    if messages := [(tag.start, tag.end) for tag in _tags(answer, masked, "message") if tag.text is not None]:
        answer, visible, masked = (mask_spans(text, messages, " ") for text in (answer, visible, masked))
        spans = list(find_objects(visible))
    if spans:
        masked = mask_spans(masked, (span[:2] for span in spans), _DATA_MASK)
    tags = [*_tags(answer, masked, "action"), *_tags(answer, masked, "answer")]
    found = [*_objects(answer, spans), *tags, *_boxes(answer, masked), *_labels(answer, masked)]
    return sorted(found, key=lambda statement: statement.start)


def tagged(text: str, tag: str) -> str | None:
    """Return the content of the last `<tag>…</tag>` that is not data, thinking or an echo of our prompt."""
    visible = mask_inline_thinking(text)
    masked = _mask_data_and_echoes(visible, find_objects(visible))
    contents = [found.text for found in _tags(text, masked, tag) if found.text is not None]
    return contents[-1] if contents else None


def _mask_data_and_echoes(text: str, spans: Iterable[ObjectSpan]) -> str:
    """Mask the closed JSON objects in `text`, and replace each echo of our prompt with spaces."""
    masked = mask_spans(text, [span[:2] for span in spans if span.is_closed], _DATA_MASK)
    return ECHO.sub(lambda echo: " " * len(echo[0]), masked)


@cache
def _compile_tag_pattern(tag: str) -> re.Pattern[str]:
    return re.compile(rf"<(/?){tag}>", re.I)


def _tags(answer: str, masked: str, tag: str) -> Iterator[Statement]:
    """Yield each `<tag>` that is in `masked`, with its content from `answer`."""
    opening, is_action = None, tag == "action"
    for mark in _compile_tag_pattern(tag).finditer(masked):
        if not mark[1]:
            opening = mark
        elif opening:
            content = answer[opening.end() : mark.start()].strip()
            yield Statement(
                opening.start(), mark.end(), content, is_action, is_aside=not is_action, is_verbatim=is_action
            )
            opening = None
    if opening:
        yield Statement(opening.start(), len(answer), None, is_firm=True)


def _objects(answer: str, spans: Iterable[ObjectSpan]) -> Iterator[Statement]:
    """Yield a statement for each JSON object in `spans` that has an action key, or is unclosed."""
    for start, end, is_closed in spans:
        source = answer[start:end]
        if not is_closed or re.search(r"""["']action["']""", source, re.I):
            yield Statement(start, end, _action_of(_parsed(source)), is_firm=True)
        elif said := _action_of(parsed := _parsed(source), "move") or _action_of(parsed, "answer"):
            yield Statement(start, end, tagged(said, "action") or said, is_firm=False, is_aside=True)


def _parsed(source: str) -> object:
    with suppress(ValueError, RecursionError):  # numbers stay as they were written
        return json.loads(source, parse_int=str, parse_float=str, strict=False)
    with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
        return ast.literal_eval(source)  # models also write Python's single quotes and trailing commas
    return None


def _action_of(parsed: object, name: str = "action") -> str | None:
    if not isinstance(parsed, dict):
        return None
    fields = {str(key).lower(): value for key, value in parsed.items()}
    if name not in fields:
        return _action_of(next((fields[key] for key in _WRAPPERS if key in fields), None), name)
    return str(fields[name]).strip() if type(fields[name]) in (str, int, float) else None


def _boxes(answer: str, masked: str) -> Iterator[Statement]:
    for box in _BOX.finditer(masked):
        content = box[1] and answer[box.start(1) : box.end(1)]
        content = content and _FONT.sub(r"\1", content).replace("\\ ", " ").replace("\\_", "_").strip()
        yield Statement(box.start(), box.end(), content, is_firm=False, is_aside=True)


def _labels(answer: str, masked: str) -> Iterator[Statement]:
    """Yield what follows each label, up to the end of its line or the next label."""
    labels = list(_LABEL.finditer(masked))
    for label, limit in zip(labels, [*(later.start() for later in labels[1:]), len(answer)], strict=False):
        line = masked[label.end() : limit].partition("\n")[0]
        end = label.end() + len(line)
        content = answer[end - len(line.lstrip()) : label.end() + len(line.rstrip())]
        is_firm = "final" in label[0].lower()
        is_aside = bool(label["inside"]) and not is_firm
        yield Statement(label.start(), end, content, is_firm, end < len(answer), is_aside)
