"""A model that runs in this process. torch is imported only when one is opened."""

import os
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Self
from weakref import WeakKeyDictionary

import anyio

from mage_sdk.engine.settings import Dtype, LocalSettings
from mage_sdk.messages import OnText, Reply, Request
from mage_sdk.support.errors import MageError, ModelError, require_local_extra
from mage_sdk.support.threads import result_of, run_in_thread

if TYPE_CHECKING:
    from mage_sdk.engine.backends.base import Backend
    from mage_sdk.engine.engine import Engine
    from mage_sdk.engine.lora.adapter import Adapter
    from mage_sdk.engine.scheduling.generation import Generation

WATCH_SECONDS = 0.02
"""How often a streamed reply is looked at. So the engine does nothing for it, however many there are."""


@dataclass
class _Shared:
    """What a model and its views have in common. The engine runs while any of them is open."""

    engine: Engine | None = None
    users: int = 0
    lock: Lock = field(default_factory=Lock)
    fitted: WeakKeyDictionary[Adapter, Adapter | None] = field(default_factory=WeakKeyDictionary)
    """Each adapter that has been checked against this engine's weights."""


class LocalModel:
    """A causal language model that runs in this process. Open it with `async with`.

    Concurrent requests are batched, and the text that they share is computed once, wherever the backend can
    do that.

    Args:
        name: A folder, or a model's name on the Hugging Face hub. Code that comes with a model is never run.
        dtype: "float32", "bfloat16" or "float16". "auto" is bfloat16 where the device has it natively, and
            otherwise float32. A whole model that was trained or exported here in float32 stays in that.
        device: A torch device. "auto" tries CUDA, then MPS, then the CPU.
        cache_mb: The size of the KV cache. By default it is a quarter of the memory that is free after
            loading.
        context: The most tokens in a prompt and its reply together, if that is below the model's own limit.
        backend: What evaluates the model. "tree" is the quickest, "padded" also serves recurrent layers, and
            "rows" serves any architecture, one request at a time. "auto" takes the first of those that can,
            and warns if that is "rows". Your own subclass of `Backend` is given as a class, an instance or a
            spec such as "mine.py:Mine(bits=8)".

    Raises:
        MageError: A setting is invalid, or the `local` extra is not installed.
    """

    chooses = True
    leads = True

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        dtype: Dtype = "auto",
        device: str = "auto",
        cache_mb: float | None = None,
        context: int | None = None,
        backend: str | type[Backend] | Backend = "auto",
    ) -> None:
        require_local_extra("a local model")
        self.name = os.fspath(name)
        self._settings = LocalSettings(
            dtype=dtype, device=device, cache_mb=cache_mb, context=context, backend=backend
        )
        self._shared = _Shared()
        self._adapter: Adapter | None = None

    def with_adapter(self, folder: str | os.PathLike[str]) -> Self:
        """Return a view of this model with a LoRA. It shares the weights, the engine and its batches.

        Args:
            folder: A plain LoRA in PEFT's format. It is read now, so later changes to it have no effect. If
                it was trained with `optimizer.roles`, a request's `role` chooses among its LoRAs.

        Returns:
            A model that replies under this adapter alone. It can be used while this model is open.

        Raises:
            MageError: The folder holds no adapter, a damaged one, or one that is not a plain LoRA.
        """
        from mage_sdk.engine.lora.adapter import read_adapter

        view = copy(self)
        view._adapter = read_adapter(Path(folder).expanduser())
        return view

    @property
    def policy(self) -> str:
        """A hash of the base model's revision and the adapter's contents. The model must be open.

        In half precision, it ends with "-bfloat16" or "-float16".
        """
        return self._engine.backend.policy(self._adapter)

    @property
    def tokens_computed(self) -> int:
        """The number of tokens that the model has computed in play since it was opened."""
        return self._engine.runner.tokens_computed

    async def __aenter__(self) -> Self:
        """Load the model, unless it or one of its views is open already.

        Raises:
            MageError: The model cannot be found or loaded, or the device, backend or adapter does not suit
                it.
        """
        from mage_sdk.engine.engine import Engine

        with self._shared.lock:
            self._shared.engine = self._shared.engine or Engine(self.name, self._settings)
            self._shared.users += 1
        try:
            await self._run(self._fitted)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Free the model and stop its thread, unless it or one of its views is still open elsewhere."""
        with self._shared.lock:
            self._shared.users -= 1
            if self._shared.users:
                return
            engine, self._shared.engine = self._engine, None
            self._shared.fitted.clear()
        engine.stop()
        if engine.is_loading:  # that cannot be cut short, and its thread frees the model when it is done
            return
        with anyio.CancelScope(shield=True):
            try:
                await run_in_thread(engine.join)
            except RuntimeError:  # the program is ending, and Python starts no more threads
                engine.join()

    async def complete(self, request: Request) -> Reply:
        """Sample a reply. The event loop runs on meanwhile.

        Args:
            request: The conversation, and how to sample the reply.

        Returns:
            The reply, with its token ids and their log-probabilities.

        Raises:
            ContextOverflow: The prompt and the longest reply do not fit in the context.
            ModelError: The request is invalid or too large for the KV cache, or the forward pass failed.
            MageError: The model is not open, or its adapter does not fit it.
        """
        engine = self._engine
        backend, whole = engine.backend, self._fitted(engine)
        adapter = whole.for_role(request.role) if whole else None
        # The KV cache goes by a generation's policy, so a role's must be that of its own LoRA.
        generation = backend.chat.begin(request, backend.policy(adapter), adapter)
        try:
            if request.scored and not generation.done:
                await _draw_by_likelihood(engine, generation)
            else:
                finished = engine.generate(generation)
                if request.on_text:
                    await _watch(generation, backend.chat.create_text_reader(request), request.on_text)
                await result_of(finished)
        except (RuntimeError, MemoryError) as error:
            raise ModelError(f"{self.name} failed: {error}") from error
        reply = backend.chat.reply(request, generation)
        return reply if adapter is whole else replace(reply, policy=backend.policy(whole))

    def _fitted(self, engine: Engine) -> Adapter | None:
        if self._adapter is None:
            return None
        if self._adapter not in self._shared.fitted:
            self._shared.fitted[self._adapter] = engine.backend.fitted(self._adapter)
        return self._shared.fitted[self._adapter]

    async def _run[Result](self, work: Callable[[Engine], Result]) -> Result:
        """Do `work` on the engine's thread, between its steps. The trainer learns this way."""
        return await result_of(self._engine.run(work))

    @property
    def _engine(self) -> Engine:
        if self._shared.engine is None:
            raise MageError(f"the model {self.name} is not open; use `async with LocalModel(…) as model:`")
        return self._shared.engine


async def _draw_by_likelihood(engine: Engine, generation: Generation) -> None:
    from mage_sdk.engine.likelihoods import draw_whole, scorings

    scored = scorings(generation)
    try:
        for future in [engine.generate(each) for each in scored]:
            await result_of(future)
    finally:
        for each in scored:
            each.future.cancel()
    draw_whole(generation, scored)


async def _watch(generation: Generation, text_of: Callable[[Generation], str], on_text: OnText) -> None:
    """Tell `on_text` of a reply as it grows, until it is finished. Cancelling this cancels the reply."""
    seen = generation.prompt_length
    try:
        while not generation.future.done():
            if (length := len(generation.tokens)) != seen:  # under load, most looks find nothing to decode
                seen = length
                on_text(text_of(generation))
            await anyio.sleep(WATCH_SECONDS)
    finally:
        generation.future.cancel()
