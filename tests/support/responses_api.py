"""A mock of a model that requires the Responses API. Its bodies are validated by the `openai` client's types.

The model calls `stock` if it may, and then offers the result plus 80.
"""

import json

from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from tests.support.server import error, events

TOOLS_REJECTED = error(
    400,
    "Function tools with reasoning_effort are not supported for gpt-5.6 in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
)
MODEL_REJECTED = error(404, "This model is only supported in v1/responses and not in v1/chat/completions.")
_REQUEST = TypeAdapter(ResponseCreateParamsStreaming)


def build_message(text, phase="final_answer", **part):
    content = [part or {"type": "output_text", "text": text, "annotations": []}]
    fields = {"id": "msg_1", "role": "assistant", "status": "completed", "phase": phase, "content": content}
    return {"type": "message", **fields}


def build_reasoning(id_):
    return {"type": "reasoning", "id": id_, "summary": [], "encrypted_content": f"encrypted-{id_}"}


def build_response(body, output, incomplete_reason=None):
    """Return the answer to `body`, streamed if it asks for that."""
    response = {
        "id": "resp_1",
        "object": "response",
        "created_at": 0,
        "model": "gpt-mock",
        "status": "incomplete" if incomplete_reason else "completed",
        "incomplete_details": incomplete_reason and {"reason": incomplete_reason},
        "error": None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 100,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 80},
            "output_tokens": 20,
            "output_tokens_details": {"reasoning_tokens": 12},
            "total_tokens": 120,
        },
    }
    Response.model_validate(response)
    return events(_stream_events(response)) if body.get("stream") else (200, response, {})


def _stream_events(response):
    for item in response["output"]:
        yield {"type": "response.output_item.added", "item": item}
        for part in item.get("content", ()):
            yield from ({"type": "response.output_text.delta", "delta": c} for c in part.get("text", ""))
        yield {"type": "response.output_item.done", "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def answer_responses(chat_rejection):
    def answer(body):
        if "messages" in body:
            return chat_rejection
        if cause := next(_find_violations(body), None):
            return error(400, cause)
        last, id_ = body["input"][-1], len(body["input"])
        if "tools" in body and body.get("tool_choice") != "none" and "output" not in last:
            call = {"call_id": f"call_{id_}", "name": "stock", "arguments": '{"colour": "red"}'}
            items = [build_message("Checking.", "commentary"), {"type": "function_call", **call}]
        elif body.get("text", {}).get("format", {}).get("name") == "choice":
            actions = body["text"]["format"]["schema"]["properties"]["action"]["enum"]
            items = [build_message(json.dumps({"action": actions[-1]}))]
        else:
            offer = json.dumps({"price": 80 + int(last.get("output", 0))})
            items = [build_message("One moment.", "commentary"), build_message(offer)]
        return build_response(body, [build_reasoning(f"rs_{id_}"), *items])

    return answer


def _find_violations(body):
    known = ResponseCreateParamsStreaming.__annotations__.keys() - {"temperature", "top_p"}
    yield from (f"Unsupported parameter: '{key}'" for key in body.keys() - known)
    validated = _REQUEST.validate_python(body | {"stream": True})
    list(validated.get("tools", ()))  # pydantic validates an iterable lazily
    if body["store"]:
        yield "this organization has zero data retention"
    calls, results = (
        [item["call_id"] for item in body["input"] if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    if calls != results:
        yield "No tool output found for function call"
