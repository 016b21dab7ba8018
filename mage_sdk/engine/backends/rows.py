"""The plain backend: it evaluates one sequence at a time, and so serves any architecture."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any, override

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mage_sdk.engine.backends.base import Backend, Runner, sample_next
from mage_sdk.engine.backends.length_threshold import find_length_threshold
from mage_sdk.engine.hardware import indices
from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.support.components import warn_if_misnamed
from mage_sdk.support.errors import MageError


class RowBackend(Backend):
    """Evaluates a model one sequence at a time, with transformers' own attention and KV cache.

    It is right for any architecture. Subclass it for a backend of your own, and pass the class, an instance
    or a spec as the `backend` of a `LocalModel`. Override only what you need of `attention`, `why_not`,
    `prepare` and `logits`. `__init__` is yours, for the options of a spec such as `mine.py:Mine(bits=8)`.
    Here a state is a position's logits, which a model may scale or cap in its own way.

    Attributes:
        attention: The `attn_implementation` to load the model with, or None for transformers' choice.
        model: The transformers model. It is set after `prepare`.
        device: The device that the model is on. It is set after `prepare`.
    """

    @override
    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        warn_if_misnamed(cls, RowBackend, ["attention", "why_not", "prepare", "logits", "make_runner"])

    @override
    def make_runner(self, cache_mb: float | None) -> Runner:
        return RowRunner(self)

    @override
    def pieces(self, rows: Sequence[list[int]], token_budget: int) -> list[list[int]]:
        return [[index] for index in range(len(rows))]

    @override
    def states(self, rows: Sequence[list[int]], positions: Sequence[Sequence[int]]) -> Tensor:
        return self._run_rows(rows, positions, with_hidden=False)[0]

    @override
    def states_and_hidden(
        self, rows: Sequence[list[int]], positions: Sequence[Sequence[int]]
    ) -> tuple[Tensor, Tensor]:
        return self._run_rows(rows, positions, with_hidden=True)

    @override
    def logits(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        return (states if tokens is None else states[:, tokens]).float()

    def next_state(self, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        """Run `tokens` after those in transformers' `cache`. Return the last state and the new cache."""
        earlier = {} if cache is None else {"cache": cache}
        output = self.model(
            input_ids=indices(tokens, self.device)[None], use_cache=True, logits_to_keep=1, **earlier
        )
        return output.logits[0, -1:], output.get("cache")

    def _run_rows(
        self, rows: Sequence[list[int]], positions: Sequence[Sequence[int]], *, with_hidden: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the hidden vectors at `positions`. Without `with_hidden`, those are empty."""
        outputs = []
        for row, row_positions in zip(rows, positions, strict=True):
            passes = self._plan_passes(row, row_positions)
            # Checkpointing keeps the activations of only one of a row's passes in memory.
            run = partial(checkpoint, self._run_pass, use_reentrant=False) if passes[1:] else self._run_pass
            outputs += [run(prefix, pass_positions, with_hidden) for prefix, pass_positions in passes]
        logits, hidden = zip(*outputs, strict=True)
        return torch.cat(logits), torch.cat(hidden)

    def _plan_passes(self, row: list[int], positions: Sequence[int]) -> list[tuple[list[int], Sequence[int]]]:
        """Return the prefixes of `row` to run, each with the `positions` at which it agrees with play."""
        threshold = find_length_threshold(self.model.config, self.chat.context)
        if not (threshold and positions):
            return [(row, positions)]
        by_length = groupby(positions, lambda position: threshold.get_pass_length(position, len(row)))
        return [(row[:length], list(group)) for length, group in by_length]

    def _run_pass(self, row: list[int], positions: Sequence[int], with_hidden: bool) -> tuple[Tensor, Tensor]:
        head_inputs: list[Tensor] = []
        head, input_ids = self.model.get_output_embeddings(), indices(row, self.device)[None]
        with ExitStack() as hooks:
            if with_hidden:
                hook = head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0][0]))
                hooks.enter_context(hook)
            output = self.model(
                input_ids=input_ids, use_cache=False, logits_to_keep=indices(positions, self.device)
            )
        logits = _at(positions, output.logits[0])
        if with_hidden and len(head_inputs) != 1:
            raise MageError(f"a {self.model.config.model_type} model does not show its last hidden vectors")
        return logits, _at(positions, head_inputs[0]) if with_hidden else logits[:, :0]


def _at(positions: Sequence[int], found: Tensor) -> Tensor:
    """Return the rows of these positions. Some models ignore `logits_to_keep`, and give those of all."""
    return found if len(found) == len(positions) else found[indices(positions, found.device)]


class RowRunner:
    """Generates replies for one request at a time, in the order in which they came."""

    def __init__(self, backend: RowBackend) -> None:
        self.tokens_computed = 0
        self._backend = backend
        self._waiting: deque[Generation] = deque()
        self._cache: Any = None
        self._cached = 0
        self._threshold = find_length_threshold(backend.model.config, backend.chat.context)

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, generation: Generation) -> None:
        self._waiting.append(generation)

    @torch.inference_mode()
    def step(self) -> bool:
        generation = self._waiting[0]
        finished: dict[Generation, Exception | None] = {generation: None}
        if not (generation.done or generation.future.cancelled()):
            # Recurrent layers can go on from their cache only one token at a time.
            is_next_token = len(generation.tokens) == self._cached + 1
            is_cache_valid = not self._threshold or self._threshold.can_extend_cache(self._cached)
            if self._cache is None or not (is_next_token and is_cache_valid):
                self._cache, self._cached = None, 0
            new = generation.tokens[self._cached :]
            with self._backend.using(generation.adapter):
                state, self._cache = self._backend.next_state(new, self._cache)
            self._cached += len(new)
            self.tokens_computed += len(new)
            finished = sample_next(self._backend, [generation], state)
        if finished:
            self._waiting.popleft().settle(finished[generation])
            self._cache = None
        return bool(finished)

    def fail(self, error: Exception) -> None:
        if self._waiting:
            self._waiting.popleft().settle(error)
        self.forget()

    def forget(self) -> None:
        self._cache = None
