"""A stand-in for vLLM or SGLang on loopback: their routes, fields and errors, over our own engine.

It follows vLLM's `entrypoints/openai/{completion,models}` and SGLang's `http_server.py`, `sampler.py`,
`tokenizer_manager.py` and `lora_manager.py`. As in vLLM, prefixes are cached by an adapter's name.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch

from mage_sdk import MageError
from mage_sdk.engine.engine import Engine
from mage_sdk.engine.lora.adapter import read_adapter
from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.engine.settings import LocalSettings
from mage_sdk.records import Sampling

MODEL_DEFAULTS = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
"""What a request gets for a field that it leaves out: Qwen3's generation config."""


class RefusedError(Exception):
    """A status and a message."""


class TokenStandIn:
    def __init__(self, kind, model, *, dtype="float32", processed=False, updating=True, max_rank=16):
        self.kind, self.model = kind, str(model)
        self.adapters, self.events, self.drawn = {}, [], []
        self.before_draw = lambda: None
        self._processed, self._max_rank, self._lock = processed, max_rank, threading.Lock()
        self._engine = Engine(self.model, LocalSettings(dtype=dtype, device="cpu", cache_mb=64))
        self._network = self._engine.run(lambda engine: engine.backend).result()
        root = "/v1" if kind == "vllm" else ""
        routes = {"/v1/completions": self._completions} if root else {"/generate": self._generate}
        if updating:
            routes |= {f"{root}/load_lora_adapter": self.load, f"{root}/unload_lora_adapter": self._unload}

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                try:
                    found = routes.get(self.path)
                    status, reply = (200, found(body)) if found else (404, {"detail": "Not Found"})
                except RefusedError as refusal:
                    status, message = refusal.args
                    reply = {"error": {"message": message, "code": status}}
                    if self.path in ("/load_lora_adapter", "/unload_lora_adapter"):
                        status, reply = 400, {"success": False, "error_message": message}
                data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
                self.send_response(status)
                self.send_header("content-length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 512

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()
        self._engine.stop()
        self._engine.join()

    def load(self, body):
        name, path = body["lora_name"], body["lora_path"]
        with self._lock:
            if name in self.adapters:
                said = "has already been loaded" if self.kind == "vllm" else "is already loaded"
                raise RefusedError(400, f"The lora adapter '{name}' {said}.")
            try:
                adapter = self._network.fitted(read_adapter(Path(path)))
            except MageError:
                raise RefusedError(404, f"No adapter found for {path}") from None
            if (rank := max(len(lora.down) for lora in adapter.loras.values())) > self._max_rank:
                raise RefusedError(500, f"LoRA rank {rank} is greater than max_lora_rank {self._max_rank}.")
            self.adapters[name] = adapter
            self.events.append(("load", name, path))
        return "Success" if self.kind == "vllm" else {"success": True}

    def _unload(self, body):
        if not self.adapters.pop(name := body["lora_name"], None):
            raise RefusedError(404, f"The lora adapter '{name}' cannot be found.")
        self.events.append(("unload", name, None))
        return "Success" if self.kind == "vllm" else {"success": True}

    def _completions(self, body):
        name = None if body["model"] == self.model else body["model"]
        missing = RefusedError(404, f"The model `{name}` does not exist.")
        drawn = self._draw(body["prompt"], name, missing, body, body.get("max_tokens", 16), body.get("seed"))
        logprobs = drawn.logprobs if self._processed else self._rescored(drawn, 1.0)
        choice = {
            "index": 0,
            "text": self._network.tokenizer.decode(drawn.reply, skip_special_tokens=True),
            "finish_reason": "stop" if drawn.ended else "length",
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": logprobs},
            "token_ids": drawn.reply if body.get("return_token_ids") else None,
        }
        self.drawn.append((body["prompt"], drawn.reply, logprobs))
        return {"object": "text_completion", "model": body["model"], "choices": [choice]}

    def _generate(self, body):
        name, asked = body.get("lora_path"), body["sampling_params"]
        missing = RefusedError(400, f"Got LoRA adapter that has never been loaded: {name}")
        limit = asked.get("max_new_tokens", 128)
        drawn = self._draw(body["input_ids"], name, missing, asked, limit, asked.get("sampling_seed"))
        logprobs = self._rescored(drawn, drawn.sampling.temperature)
        about = {"finish_reason": {"type": "stop" if drawn.ended else "length"}}
        if body.get("return_logprob"):
            about["output_token_logprobs"] = [
                [p, t, None] for p, t in zip(logprobs, drawn.reply, strict=True)
            ]
        self.drawn.append((body["input_ids"], drawn.reply, logprobs))
        return {"text": self._network.tokenizer.decode(drawn.reply), "meta_info": about}

    def _draw(self, prompt, name, missing, asked, limit, seed):
        self.before_draw()
        adapter = self.adapters.get(name)
        if name and not adapter:
            raise missing
        asked = MODEL_DEFAULTS | asked
        generation = Generation(
            list(prompt),
            policy=name or "",
            adapter=adapter,
            sampling=Sampling(asked["temperature"], asked["top_p"], max(asked["top_k"], 0) or None),
            seed=seed,
            end_tokens={self._network.tokenizer.eos_token_id, *asked.get("stop_token_ids", ())},
            free_tokens=limit,
            longest=len(prompt) + limit,
        )
        self._engine.generate(generation).result()
        return generation

    def _rescored(self, drawn, temperature):
        """The reply's log-probabilities at this temperature, before top-k and top-p."""
        if drawn.sampling == Sampling(temperature):
            return drawn.logprobs

        @torch.no_grad()
        def rescore(engine):
            with engine.backend.using(drawn.adapter):
                states = engine.backend.states(
                    [drawn.tokens], [range(drawn.prompt_length - 1, len(drawn.tokens) - 1)]
                )
            distributions = (engine.backend.logits(states, None) / temperature).log_softmax(1)
            return [row[token].item() for row, token in zip(distributions, drawn.reply, strict=True)]

        return self._engine.run(rescore).result()
