"""Decodes a tool call in the XML format of Qwen3.5 and Qwen3-Coder.

    <function=stock>
    <parameter=colour>
    red
    </parameter>
    </function>

A value is neither quoted nor escaped, so only the tool's schema distinguishes the string "7" from the number.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mage_sdk.messages import ToolDefinition

_FUNCTION = re.compile(r"<function=([^<>\s]+)>\s*+(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*+(?=<parameter=|\Z)", re.DOTALL)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
"""The chat template renders scalars with Python's `str`."""


def decode_xml_call(body: str, tools: Sequence[ToolDefinition]) -> dict[str, Any]:
    """Return the `name` and the `arguments` of the call in `body`. Raise `ValueError` if it is malformed."""
    if not (function := _FUNCTION.fullmatch(body)):
        raise ValueError("expected <function=NAME>…</function>")
    name, content = function.groups()
    schema = next((tool.parameters for tool in tools if tool.name == name), {})
    arguments, index = {}, 0
    while index < len(content):
        if not (parameter := _PARAMETER.match(content, index)):
            raise ValueError("expected <parameter=NAME>…</parameter>")
        (key, source), index = parameter.groups(), parameter.end()
        types = _get_types(schema.get("properties", {}).get(key), schema.get("$defs", {}))
        arguments[key] = _decode_value(source, types)
    return {"name": name, "arguments": arguments}


def _get_types(schema: Any, definitions: dict[str, Any]) -> set[str]:
    """Return the JSON types that `schema` declares, through references and unions."""
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type", [])
    referenced = definitions.get(schema.get("$ref", "").rpartition("/")[2])
    alternatives = (referenced, *schema.get("anyOf", ()), *schema.get("oneOf", ()))
    types = {declared} if isinstance(declared, str) else set(declared)
    return types.union(*(_get_types(alternative, definitions) for alternative in alternatives))


def _decode_value(source: str, types: set[str]) -> Any:
    if "string" in types:
        return None if "null" in types and source in ("null", "None") else source
    with suppress(ValueError):
        return json.loads(source, strict=False)
    return _PYTHON_CONSTANTS.get(source.strip(), source)
