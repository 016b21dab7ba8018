"""The learner's play on vLLM or SGLang. Prompts are joined and replies are read here, as in local play."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from statistics import fmean

import anyio

from arena._internal import at
from mage_sdk import LocalModel, MageError, Message, ModelError, Reply, Request
from mage_sdk._internal import (
    ServedLora,
    ServedSettings,
    TokenRequest,
    TokenServer,
    derive_seed,
    engine_of,
    log,
    on_engine,
)
from mage_sdk._internal.engine import Backend, Generation, end_tokens
from trainer.batch import Decision, Sample
from trainer.config.run import Config
from trainer.optim.gradient import drawn_logprobs

PROBE = Request([Message(role="user", content="Name some things at random.")], max_tokens=32, seed=0)
PROBES = 4
FOREIGN_GAP = 0.5
"""Rounding in bfloat16 gives a mean gap of a few hundredths."""
UNLOAD_SECONDS = 10
_HOW_TO_START = {
    "vllm": "vLLM needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and --max-lora-rank",
    "sglang": "SGLang needs --enable-lora, --max-lora-rank and --lora-target-modules all",
}


@dataclass(frozen=True)
class ServedPolicy:
    """A model whose tokens a server draws. It cannot choose: a grammar's replies cannot be trained on."""

    server: TokenServer
    backend: Backend
    end_tokens: list[int]
    kind: str
    policy: str
    lora: ServedLora | None = None

    async def complete(self, request: Request) -> Reply:
        return replace(self.backend.chat.reply(request, await self.generate(request)), distribution="server")

    async def generate(self, request: Request) -> Generation:
        generation = self.backend.chat.begin(
            replace(request, schema=None), self.policy, None
        )  # it draws freely
        asked = TokenRequest(
            list(generation.tokens),
            request.max_tokens,
            generation.sampling,
            request.seed or 0,
            self.end_tokens,
        )
        for token, logprob in await self.server.draw(asked, self.lora):
            if token >= self.backend.vocabulary:
                raise ModelError(f"{self.server.base_url} drew the token {token}, which the learner lacks")
            if not generation.done:
                generation.accept(token, logprob)
        return generation

    @asynccontextmanager
    async def with_adapter(self, folder: str, policy: str) -> AsyncIterator[ServedPolicy]:
        """Load an adapter for a block. Its name is the same after a kill, so that a resume clears it up."""
        lora = ServedLora(f"mage-{derive_seed(policy, folder):012x}", folder)
        try:
            await self.server.load(lora)
        except ModelError as error:
            raise MageError(
                f"serving: the adapter was not loaded: {error}; {_HOW_TO_START[self.kind]}, "
                f"and must be able to read {folder}"
            ) from None
        try:
            yield replace(self, policy=policy, lora=lora)
        finally:
            with anyio.move_on_after(UNLOAD_SECONDS, shield=True):
                try:
                    await self.server.unload(lora)
                except ModelError as error:  # the matches are played, and worth learning from
                    log.warning("adapter not unloaded", cause=str(error))


@asynccontextmanager
async def open_serving(config: Config, base: LocalModel) -> AsyncIterator[ServedPolicy]:
    """Yield the base model on the server, once it has been seen to be the learner's."""
    assert config.serving
    name = config.serving.model or str(config.agent.model)
    backend = engine_of(base).backend
    with at("serving"):
        server = TokenServer(name, **config.serving.model_dump(include=set(ServedSettings.model_fields)))
    async with server:
        ends = end_tokens(name, backend.model, backend.tokenizer)
        served = ServedPolicy(server, backend, ends, config.serving.server, base.policy)
        with at("serving"):
            await _check_same_model(served, base)
            agent = config.agent
            if served.kind == "vllm" and (agent.temperature != 1 or agent.top_p < 1 or agent.top_k):
                await _check_logprobs_follow_sampling(served)
        yield served


async def _check_same_model(served: ServedPolicy, base: LocalModel) -> None:
    samples = []
    for seed in range(PROBES):
        drawn = await served.generate(replace(PROBE, seed=seed))
        decisions = [
            Decision(place, drawn.tokens[place + 1], logprob, None, drawn.sampling, 0.0)
            for place, logprob in enumerate(drawn.logprobs, start=drawn.prompt_length - 1)
        ]
        samples.append(Sample(drawn.tokens[:-1], decisions))
    own = await on_engine(base, lambda engine: drawn_logprobs(engine.backend, None, samples).tolist())
    theirs = [decision.logprob for sample in samples for decision in sample.decisions]
    if (gap := fmean(abs(a - b) for a, b in zip(own, theirs, strict=True))) > FOREIGN_GAP:
        raise MageError(
            f"{served.server.base_url} serves other weights than {base.name}: "
            f"their log-probabilities are {gap:.1f} apart"
        )


async def _check_logprobs_follow_sampling(served: ServedPolicy) -> None:
    """Probe with a top-k of 1, after which every token is certain."""
    if any((await served.generate(replace(PROBE, top_k=1))).logprobs):
        raise MageError(
            "this vLLM reports log-probabilities from before temperature, top_k and top_p; "
            "start it with --logprobs-mode processed_logprobs"
        )
