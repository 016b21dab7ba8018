"""Finds and decodes the JSON in a model's answer."""

import json
import re
from collections.abc import Iterator
from math import isfinite
from typing import Any, NamedTuple

OBJECT_START = re.compile(r"""\{\s{0,64}(?:"(?:[^"\\\n]|\\.){0,200}+"|'[^'\n]{1,80}+')\s{0,16}:""")
MAX_OBJECT_START_LENGTH = 512
_STRING = r'"(?:\\.|[^"\\])*+"?'
_STRING_OR_BRACE = re.compile(rf"{_STRING}|'(?:\\.|[^'\\])*+'?|[{{}}]", re.DOTALL)
_STRINGS = re.compile(_STRING, re.DOTALL)
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}
_CODE_FENCE = re.compile(r"```(?:\w*[ \t\r]*\n|json)?(.*?)(?:```[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)


class ObjectSpan(NamedTuple):
    """The indexes of a JSON object in a text. An unclosed object extends to the end of the text."""

    start: int
    end: int
    is_closed: bool


def find_objects(text: str) -> Iterator[ObjectSpan]:
    """Yield the span of each outermost JSON object in `text`."""
    end = 0
    while found := OBJECT_START.search(text, end):
        start, depth, end = found.start(), 0, len(text)
        for token in _STRING_OR_BRACE.finditer(text, start):
            depth += (token[0] == "{") - (token[0] == "}")
            if not depth:
                end = token.end()
                break
        yield ObjectSpan(start, end, is_closed=not depth)


def extract_json(answer: str, *, expects_object: bool) -> str:
    """Return the JSON value that `answer` gives last, without the prose or the code fence around it."""
    is_bare_value = answer.startswith(('"', "[")) and answer.rstrip().endswith(('"', "]"))
    value: str = (answer if is_bare_value else [answer, *_CODE_FENCE.findall(answer)][-1]).strip()
    if (expects_object or not value.startswith(('"', "["))) and (spans := list(find_objects(answer))):
        value = answer[spans[-1].start : spans[-1].end]
    return escape_control_characters(value)


def escape_control_characters(source: str) -> str:
    """Escape raw control characters, such as line breaks, in the strings of the JSON `source`."""
    return _STRINGS.sub(lambda string: string[0].translate(_CONTROL_ESCAPES), source)


def decode_json(source: str) -> Any:
    """Like `json.loads`, but raise `ValueError` for NaN, Infinity and a number that overflows a float."""
    return json.loads(source, parse_constant=_parse_finite_float, parse_float=_parse_finite_float)


def _parse_finite_float(literal: str) -> float:
    if not isfinite(number := float(literal)):
        raise ValueError(f"{literal:.20} is not a finite number")
    return number
