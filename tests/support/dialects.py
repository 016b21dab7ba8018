"""Answers for the stand-in, each written from one server's documentation and from its errors as reported.

The "model" would say the first of its `TEXTS` that the request's restriction admits.
"""

import json
import re
from unicodedata import normalize

from tests.support.server import completion, error

TEXTS = ["Let me think.", "north", "a.b", 'say "1 (or 2)" \\ [é]|*', "go to desk 10", "bet", "two\nlines"]
_COMMON = {"model", "messages", "temperature", "top_p", "response_format", "reasoning_effort"}


def _first(admits):
    return next(filter(admits, TEXTS))


def _enum(body):
    if not (wanted := body.get("response_format")):
        return []
    schema = wanted["json_schema"]["schema"]
    assert wanted["type"] == "json_schema" and schema["type"] == "object"
    assert schema["additionalProperties"] is False and schema["required"] == list(schema["properties"])
    return schema["properties"]["action"]["enum"]


def _by_schema(body):
    """The model knows a lookalike of its text when it sees one."""
    if not (looks := {normalize("NFKC", value): value for value in _enum(body)}):
        return TEXTS[0]
    return json.dumps({"action": looks[_first(looks.__contains__)]})


def _has_empty(body):
    return any(not message["content"].strip() for message in body["messages"])


def openai(body):
    if "max_tokens" in body:
        advice = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        return error(400, f"Unsupported parameter: {advice}", "unsupported_parameter")
    if unknown := body.keys() - _COMMON - {"max_completion_tokens", "seed"}:
        return error(400, f"Unknown parameter: '{min(unknown)}'.", "unknown_parameter")
    if found := re.search(r'["\n\r\t]', "".join(_enum(body))):
        cause = f"{found[0]} is not allowed in string literals for structured outputs (strict=true)."
        return error(400, f"Invalid schema for response_format 'choice': {cause}", "invalid_json_schema")
    return completion(_by_schema(body))


def azure(body):
    """A deployment of a reasoning model, which takes no sampling."""
    if unsupported := body.keys() & {"temperature", "top_p"}:
        return error(400, f"Unsupported parameter: '{min(unsupported)}' is not supported with this model.")
    return openai(body)


def anthropic(body):
    """It ignores `response_format`, `seed` and `reasoning_effort`, and returns no reasoning."""
    if "temperature" in body and "top_p" in body:
        return error(400, "`temperature` and `top_p` cannot both be specified for this model.")
    if _has_empty(body):
        return error(400, "messages: text content blocks must be non-empty")
    match body.get("thinking", {"type": "disabled"}):
        case {"type": "enabled", "budget_tokens": budget} if not 1024 <= budget < body["max_tokens"]:
            return error(400, "`max_tokens` must be greater than `thinking.budget_tokens`.")
        case {"type": "disabled"} | {"type": "enabled", "budget_tokens": _}:
            return completion("bet")
    return error(400, "thinking: Input does not match any of the expected tags")


def gemini(body):
    """Its errors come in a list."""

    def refuse(message):
        return 400, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}], {}

    if unknown := sorted(body.keys() - _COMMON - {"max_tokens", "max_completion_tokens"}):
        lines = (
            f'Invalid JSON payload received. Unknown name "{key}": Cannot find field.' for key in unknown
        )
        return refuse("\n".join(lines))
    if _has_empty(body):
        return refuse("Unable to submit request because it must have a text parameter.")
    return completion(_by_schema(body) if _enum(body) else "bet")


def mistral(body):
    """A model that can reason, and then gives its content as a list of parts."""

    def refuse(status, message):
        return status, {"object": "error", "message": message, "type": "invalid_request_error"}, {}

    if unknown := sorted(body.keys() - _COMMON - {"max_tokens", "random_seed"}):
        problem = {"type": "extra_forbidden", "msg": "Extra inputs are not permitted"}
        return refuse(422, {"detail": [problem | {"loc": ["body", k], "input": body[k]} for k in unknown]})
    if _has_empty(body):
        return refuse(400, "Assistant message must have either content or tool_calls, but not none.")
    if body.get("temperature") == 0 and body.get("top_p") != 1:
        return refuse(400, "top_p must be 1 when using greedy sampling.")
    if (effort := body.get("reasoning_effort", "none")) not in ("none", "high"):
        return refuse(400, f"reasoning_effort {effort} is not supported for this model")
    text = _by_schema(body) if _enum(body) else "bet"
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "hmm"}]}
    return completion([thought, {"type": "text", "text": text}] if effort == "high" else text)


def openrouter(body):
    """It passes the request on to Claude, whose refusal comes back inside a 200."""
    status, reply, _ = anthropic(body)
    if status != 200:
        return 200, {"error": {"code": status, "message": "Provider returned error", "metadata": reply}}, {}
    return completion(
        "bet", reasoning=None if body.get("reasoning", {}).get("effort") in (None, "none") else "hmm"
    )


def ollama(body):
    """It ignores what it does not know, `max_completion_tokens` included."""
    assert "max_tokens" in body
    return completion(_by_schema(body), reasoning=None if body.get("reasoning_effort") == "none" else "hmm")


def _thinks(body):
    return "hmm" if body.get("chat_template_kwargs", {}).get("enable_thinking", True) else None


def vllm(body):
    """It ignores `guided_choice`, and fails on a line break in a list of choices."""
    held = body.get("structured_outputs", {})
    if "regex" in held:
        return completion(_first(re.compile(held["regex"]).fullmatch), reasoning=_thinks(body))
    if any("\n" in choice for choice in held.get("choice", ())):
        return error(500, "the grammar cannot be parsed")
    choices = held.get("choice", TEXTS)
    return completion(_first(choices.__contains__), reasoning=_thinks(body))


def sglang(body):
    text = _first(re.compile(body.get("regex", ".*")).fullmatch)
    return completion(text, reasoning_content=_thinks(body))
