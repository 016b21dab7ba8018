"""What every backend and its runner must do, and the code that they share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import isfinite
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from mage_sdk.engine.chat import Chat
from mage_sdk.engine.hardware import indices
from mage_sdk.engine.lora.adapter import Adapter
from mage_sdk.engine.lora.projections import Projections, Span, language_model
from mage_sdk.engine.policy_ids import policy_id
from mage_sdk.engine.revisions import compare_base_model, describe_base_mismatch
from mage_sdk.engine.sampling import draw, sampling_groups
from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.support.errors import NOT_A_NUMBER, MageError, MageWarning, ModelError


class Runner(Protocol):
    """A runner generates replies on one backend, a step at a time, on the engine's thread."""

    tokens_computed: int

    @property
    def busy(self) -> bool: ...

    def add(self, generation: Generation) -> None: ...

    def step(self) -> bool:
        """Run one forward pass and sample the next tokens. Return whether a reply was finished."""

    def fail(self, error: Exception) -> None:
        """Fail the running requests with `error`, or else the next in line. The rest keep waiting."""

    def forget(self) -> None:
        """Free the KV cache, unless a request is using it."""


class Backend(ABC):
    """A backend evaluates one loaded model, for generation and for training.

    Loading calls `why_not`, loads the weights with `attention`, and then calls `prepare`, `attach` and
    `try_out`. A *state* is whatever `logits` needs to know of one position.
    """

    attention: str | None = None
    """The `attn_implementation` that the model is loaded with. None leaves the choice to transformers."""

    def why_not(self, config: Any, context: int) -> str | None:
        """Say why this backend cannot serve a model. It is asked before the weights are loaded.

        Args:
            config: The model's transformers config.
            context: The most tokens that a prompt and its reply will have together.

        Returns:
            The cause, as a clause for an error message, or None if it can serve the model.
        """
        return None

    def prepare(self, model: Any) -> None:  # noqa: B027
        """Change the model in place, once after it is loaded: for example, round its weights.

        Args:
            model: The transformers model. It is still on the CPU, and gradients are off in this call.
        """

    def attach(self, model: Any, tokenizer: Any, chat: Chat, revision: str) -> None:
        """Take the loaded model. This is apart from `__init__`, which is left to a subclass's own options."""
        self.model = model
        self.tokenizer = tokenizer
        self.chat = chat
        self.revision = revision
        """Whoever changes the model's own weights must change this, since caches are keyed by it."""
        self.projections = Projections(model)
        self.layers = [
            m for m in language_model(model).modules() if isinstance(m, GradientCheckpointingLayer)
        ]
        self._adapter: Adapter | None = None
        self.device: torch.device = model.device
        self._dtype = str(model.dtype).removeprefix("torch.")
        self.vocabulary: int = model.config.get_text_config().vocab_size

    def try_out(self) -> str | None:
        """Finish setting up by running the attached model. Return why it cannot be served, or else None."""
        return None

    def detach(self) -> None:
        """Undo what `attach` did to the model. Until then, a cycle keeps its weights in memory."""
        self.projections.release()

    def policy(self, adapter: Adapter | None) -> str:
        """Return the id of the policy that this model is under `adapter`."""
        return policy_id(self.revision, adapter.digest if adapter else "", self._dtype)

    def fitted(self, adapter: Adapter | None) -> Adapter | None:
        """Return `adapter` on the model's device and in its dtype. One of another model is refused."""
        if adapter is None:
            return None
        fitted = self.projections.fitted(adapter)
        if not (is_same := compare_base_model(adapter, self.model.name_or_path, self.revision)):
            mismatch = describe_base_mismatch(adapter, self.model.name_or_path, self.revision)
            if is_same is not None:
                raise MageError(mismatch)
            warnings.warn(
                f"the original weights are not cached, so they are not compared: {mismatch}", MageWarning, 1
            )
        return fitted

    @abstractmethod
    def make_runner(self, cache_mb: float | None) -> Runner:
        """Return the runner that generates replies on this backend, with a KV cache of up to `cache_mb`."""

    @abstractmethod
    def pieces(self, rows: Sequence[list[int]], token_budget: int) -> list[list[int]]:
        """Split the indices of `rows` into groups, each as large as one call of `states` should take."""

    @abstractmethod
    def states(self, rows: Sequence[list[int]], positions: Sequence[Sequence[int]]) -> Tensor:
        """Return the states at each row's positions, row after row, under the adapter of `using`."""

    def states_and_hidden(
        self, rows: Sequence[list[int]], positions: Sequence[Sequence[int]]
    ) -> tuple[Tensor, Tensor]:
        """Return `states`, and the last hidden vectors at the same positions, from one pass."""
        states = self.states(rows, positions)
        return states, states

    @abstractmethod
    def logits(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        """Return the next token's logits. Play and training both get them here.

        Args:
            states: One state for each position.
            tokens: The ids whose logits are wanted, or None for the whole vocabulary.

        Returns:
            A float32 tensor of [position, token].
        """

    @contextmanager
    def using(self, adapter: Adapter | None, *, checkpointing: bool = False) -> Iterator[None]:
        """Apply `adapter` to every forward pass in this block, with gradient checkpointing if asked.

        Keep the backward pass inside the block too, since checkpointing runs the layers again in it.
        """
        # transformers' own checkpointing needs training mode, whose dropout would make the policy another.
        again = partial(checkpoint, use_reentrant=False)
        forwards = {layer: partial(again, layer.forward) for layer in self.layers if checkpointing}
        before, self._adapter = self._adapter, adapter
        try:
            with (
                replaced_forwards(forwards),
                self.projections.adapted([Span(adapter, slice(None))] if adapter else []),
            ):
                yield
        finally:
            self._adapter = before


def sample_next(
    backend: Backend, ready: Sequence[Generation], states: Tensor
) -> dict[Generation, Exception | None]:
    """Sample the next token of each generation from its state.

    Returns the generations that have finished, with the error of any that failed.
    """
    finished: dict[Generation, Exception | None] = {}
    for draws in sampling_groups([g.sampling for g in ready], [g.allowed for g in ready], backend.vocabulary):
        generations = [ready[row] for row in draws.rows]
        logits = draws.logits(backend, states[indices(draws.rows, states.device)])
        found = _next_columns(generations, logits)
        for generation, (column, logprob) in zip(generations, found, strict=True):
            if not isfinite(logprob):
                finished[generation] = ModelError(f"{NOT_A_NUMBER}; try dtype='float32'")
                continue
            generation.accept(column if draws.tokens is None else draws.tokens[column], logprob)
            if generation.done:
                finished[generation] = None
    return finished


def _next_columns(generations: Sequence[Generation], logits: Tensor) -> list[tuple[int, float]]:
    """Return the column that each row draws, or that of its given token, with its log-probability."""
    given = {row: g.given[len(g.logprobs)] for row, g in enumerate(generations) if g.given}
    scores = logits.log_softmax(1)[[*given], [*given.values()]].tolist() if given else []
    found = list(zip(*draw(logits, [generation.rng.random() for generation in generations]), strict=True))
    for (row, token), score in zip(given.items(), scores, strict=True):
        found[row] = token, score
    return found


@contextmanager
def replaced_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give each layer another `forward` until the block ends."""
    before = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward  # a module's own `__setattr__` is too slow for every pass
    try:
        yield
    finally:
        for layer, earlier in before.items():
            del vars(layer)["forward"]
            if earlier:
                vars(layer)["forward"] = earlier
