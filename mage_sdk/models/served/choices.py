"""The ways in which servers hold a reply to a list of choices, or to a JSON schema."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

type Fields = dict[str, Any]

_NOT_STRICT = {"allOf", "oneOf", "not", "prefixItems", "uniqueItems", "format"}
_LOOKALIKES = {
    ord('"'): "\N{FULLWIDTH QUOTATION MARK}",
    ord("\\"): "\N{FULLWIDTH REVERSE SOLIDUS}",
    **{code: chr(ord("\N{SYMBOL FOR NULL}") + code) for code in range(32)},
}


def choice_list(choices: Sequence[str]) -> Fields:
    if re.search(r"[\r\n]", "".join(choices)):  # vLLM does not escape a line break in its list
        return {"structured_outputs": regex(choices)}
    return {"structured_outputs": {"choice": list(choices)}}


def regex(choices: Sequence[str]) -> Fields:
    # Not re.escape, which also escapes spaces: some grammar engines refuse that.
    escaped = (re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", choice) for choice in choices)
    return {"regex": f"({'|'.join(escaped)})"}


def grammar(choices: Sequence[str]) -> Fields:
    escaped = (re.sub(r'["\\\x00-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", c) for c in choices)
    return {"grammar": "root ::= " + " | ".join(f'"{choice}"' for choice in escaped)}


def json_schema(choices: Sequence[str]) -> Fields:
    schema = {
        "type": "object",
        "properties": {"action": {"type": "string", "enum": list(choices)}},
        "required": ["action"],
        "additionalProperties": False,
    }
    return response_format("choice", schema)


def response_format(name: str, schema: Fields) -> Fields:
    is_strict = schema.get("type") == "object" and _is_strict(schema) and _fits_enum_limits(schema)
    definition = {"name": name, "strict": is_strict, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": definition}}


def _fits_enum_limits(schema: Fields) -> bool:
    """Return whether the enums are within the limits of OpenAI's strict mode, on values and on characters."""
    sizes = [(len(enum), sum(len(str(value)) for value in enum)) for enum in _find_enums(schema)]
    return (
        sum(value_count for value_count, _ in sizes) <= 1000
        and sum(length for _, length in sizes) <= 100_000  # of 120,000, which property names share
        and all(value_count <= 250 or length <= 15_000 for value_count, length in sizes)
    )


def _find_enums(schema: Any) -> Iterator[list[Any]]:
    if isinstance(schema, dict) and isinstance(schema.get("enum"), list):
        yield schema["enum"]
    elif isinstance(schema, dict | list):
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from _find_enums(child)


def _is_strict(schema: Any) -> bool:
    """Say whether OpenAI's strict mode takes a schema: each object has all of its keys, and no others."""
    if not isinstance(schema, dict):
        return not isinstance(schema, list) or all(map(_is_strict, schema))
    is_closed = schema.get("additionalProperties") is False
    if schema.get("type") == "object" and not (
        is_closed and schema.get("required") == [*schema.get("properties", ())]
    ):
        return False
    if "$ref" in schema and len(schema) > 1:  # not even a description may stand beside it
        return False
    return not schema.keys() & _NOT_STRICT and all(map(_is_strict, schema.values()))


def plain_labels(choices: Sequence[str]) -> dict[str, str]:
    """Return each choice under a label of its own, with a lookalike for each character that JSON escapes."""
    labels: dict[str, str] = {}
    taken = set(choices)
    for choice in dict.fromkeys(choices):
        label = choice.translate(_LOOKALIKES)
        while label != choice and label in taken:
            label += "'"
        taken.add(label)
        labels[label] = choice
    return labels
