"""A stand-in for an OpenAI-compatible server, on loopback."""

import json
import threading
from collections.abc import Generator
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import sleep


def completion(content, finish_reason="stop", model="stand-in-1", usage=None, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 11, "completion_tokens": 5} | (usage or {})
    return 200, {"model": model, "choices": [choice], "usage": usage}, {}


def error(status, message, code=None, **headers):
    return status, {"error": {"message": message, "code": code}}, headers


def chunk(finish_reason=None, **delta):
    return {"model": "stand-in-1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def events(chunks):
    """An answer that sends each chunk as soon as `chunks` gives it."""
    data = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in chunks)
    return 200, (f"data: {each}\n\n".encode() for each in data), {"content-type": "text/event-stream"}


def streamed(answer, usage=True, whole_calls=False):
    """A completion as a stream, three characters at a time. Gemini sends `whole_calls`, all numbered 0."""

    def parts(text):
        return [text[start : start + 3] for start in range(0, len(text or ""), 3)]

    whole = answer[1]
    message, reason = whole["choices"][0]["message"], whole["choices"][0]["finish_reason"]
    chunks = [chunk(role="assistant", content="")]
    for key in ("reasoning", "reasoning_content", "content", "refusal"):
        chunks += [chunk(**{key: part}) for part in parts(message.get(key))]
    for detail in message.get("reasoning_details", ()):
        fragments = [{"text": part} for part in parts(detail.get("text"))]
        header = {key: detail[key] for key in ("type", "index")}
        last = detail | {"text": ""} if fragments else detail
        chunks += [chunk(reasoning_details=[header | fragment]) for fragment in (*fragments, last)]
    for index, call in enumerate(message.get("tool_calls", ())):
        if whole_calls:
            chunks.append(chunk(tool_calls=[call | {"index": 0}]))
            continue
        chunks.append(
            chunk(tool_calls=[call | {"index": index, "function": call["function"] | {"arguments": ""}}])
        )
        for part in parts(call["function"]["arguments"]):
            chunks.append(chunk(tool_calls=[{"index": index, "function": {"arguments": part}}]))
    return events([*chunks, chunk(reason), *[{"choices": [], "usage": whole["usage"]}] * usage, "[DONE]"])


class StandIn:
    """`answer` takes a request's body, and returns a status, a body and headers, or None to hang up."""

    def __init__(self):
        self.requests = []
        self.keys = []
        self.headers = []
        self.paths = []
        self.answer = lambda body: completion("<action>bet</action>")
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                stand_in.requests.append(body)
                stand_in.keys.append(self.headers["authorization"])
                stand_in.headers.append(self.headers)
                stand_in.paths.append(self.path)
                found = self.path.startswith("/v1/")
                if answer := stand_in.answer(body) if found else (404, "404 page not found", {}):
                    status, payload, headers = answer
                    self.send_response(status)
                    for name, value in {"content-type": "application/json", **headers}.items():
                        self.send_header(name.replace("_", "-"), value)
                    if isinstance(payload, Generator):
                        self.end_headers()
                        with closing(payload):
                            self.wfile.writelines(payload)
                        return
                    payload = payload if isinstance(payload, str | bytes) else json.dumps(payload)
                    data = payload.encode() if isinstance(payload, str) else payload
                    self.send_header("content-length", str(len(data)))
                    self.end_headers()
                    self.wfile.write(data)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 512

            def handle_error(self, *_):
                pass  # a client that timed out has gone

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def answer_in_turn(self, *answers):
        """The last one repeats."""
        queue = list(answers)
        self.answer = lambda body: queue.pop(0) if len(queue) > 1 else queue[0]

    def __enter__(self):
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()


class Crowd:
    """An answer that takes a while, notes how many requests it holds at once, and refuses any past `room`."""

    def __init__(self, room=10**6, seconds=0.02):
        self.most = self.refused = self._inside = 0
        self._room, self._seconds, self._lock = room, seconds, threading.Lock()

    def __call__(self, body):
        with self._lock:
            if self._inside == self._room:
                self.refused += 1
                return error(429, "too many at once")
            self._inside += 1
            self.most = max(self.most, self._inside)
        sleep(self._seconds)
        with self._lock:
            self._inside -= 1
        return completion("bet")
