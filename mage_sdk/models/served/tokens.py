"""Speaks to vLLM and SGLang in token ids, with no chat template, and loads and unloads their LoRAs."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

from mage_sdk.models.served.choices import Fields
from mage_sdk.models.served.endpoint import Usage
from mage_sdk.models.served.faults import Transient
from mage_sdk.models.served.model import ServedModel
from mage_sdk.records import Sampling
from mage_sdk.support.errors import ContextOverflow, ModelError

LOAD_ATTEMPTS = 2
"""vLLM answers 500 to an adapter that it can never load, such as one of too high a rank."""
_LOADED_ALREADY = re.compile("already (been )?loaded")
_NOT_LOADED = re.compile("does not exist|never been loaded")


class ServedLora(NamedTuple):
    name: str
    """Servers cache prefixes by this name, so it must never stand for other weights."""
    path: str
    """The adapter's folder, as the server sees it."""


@dataclass(frozen=True, slots=True)
class TokenRequest:
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    seed: int
    end_tokens: Sequence[int]


type Drawn = list[tuple[int, float]]
"""Each token of a reply, the end token included, with its log-probability."""


class TokenServer(ServedModel):
    """A served model that samples from token ids. Its limits, retries and key are those of any other."""

    async def draw(self, request: TokenRequest, lora: ServedLora | None) -> Drawn:
        ask = partial(self._draw, request, lora)
        try:
            return await self._with_retries(ask)
        except ModelError as error:
            if not (lora and _NOT_LOADED.search(str(error))):
                raise
        await self.load(lora)  # the server has been restarted
        return await self._with_retries(ask)

    async def load(self, lora: ServedLora) -> None:
        body = {"lora_name": lora.name, "lora_path": lora.path}
        try:
            await self._with_retries(partial(self._call, "/load_lora_adapter", body), LOAD_ATTEMPTS)
        except ModelError as error:
            if not _LOADED_ALREADY.search(str(error)):  # by a run that was killed, or by another request
                raise

    async def unload(self, lora: ServedLora) -> None:
        body = {"lora_name": lora.name}
        await self._with_retries(partial(self._call, "/unload_lora_adapter", body), LOAD_ATTEMPTS)

    async def _draw(self, request: TokenRequest, lora: ServedLora | None) -> Drawn:
        sampling, seed = request.sampling, request.seed % 2**31
        shared = {
            **self._settings.dialect.neutral,
            **({"top_k": sampling.top_k} if sampling.top_k else {}),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "stop_token_ids": request.end_tokens,
        }
        if self._settings.server == "vllm":
            path, read = "/completions", _read_vllm
            body = shared | {
                "model": lora.name if lora else self.name,
                "prompt": request.prompt,
                "max_tokens": request.max_tokens,
                "seed": seed,
                "logprobs": 0,
                "return_token_ids": True,
            }
        else:
            path, read = "/generate", _read_sglang
            body = {
                "lora_path": lora.name if lora else None,  # it takes the name
                "input_ids": request.prompt,
                "sampling_params": shared | {"max_new_tokens": request.max_tokens, "sampling_seed": seed},
                "return_logprob": True,
            }
        data = await self._call(path, body)
        try:
            drawn, finish_reason = read(json.loads(data))
            if finish_reason == "length" and len(drawn) < request.max_tokens:  # the server lowered the limit
                cause = f"the context is full after {len(drawn)} of {request.max_tokens} reply tokens"
                raise ContextOverflow(self._endpoint.describe(cause))
            is_valid = all(type(token) is int and token >= 0 and isfinite(p) for token, p in drawn)
            if drawn and is_valid and finish_reason in ("stop", "length"):
                return drawn
        except ValueError, LookupError, TypeError, RecursionError:
            pass
        raise Transient("the reply was given up, or lacks its token ids and their log-probabilities")

    async def _call(self, path: str, body: Fields) -> bytes:
        # SGLang's own routes lie beside /v1.
        root = self.base_url if self._settings.server == "vllm" else self.base_url.removesuffix("/v1")
        async with self._attempt():
            return await self._endpoint.post(root + path, body, Usage(0, 0))


def _read_vllm(reply: Any) -> tuple[Drawn, str]:
    choice = reply["choices"][0]
    drawn = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    return list(drawn), choice["finish_reason"]


def _read_sglang(reply: Any) -> tuple[Drawn, str]:
    about = reply["meta_info"]
    drawn = [(token, logprob) for logprob, token, _ in about["output_token_logprobs"]]
    return drawn, about["finish_reason"]["type"]
