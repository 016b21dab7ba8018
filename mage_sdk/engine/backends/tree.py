"""The quick backend: it batches requests as a prefix tree, and computes each distinct token once."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, override

import torch
from torch import Tensor, nn

from mage_sdk.engine.backends import trial
from mage_sdk.engine.backends.attention import TREE_ATTENTION, Attention, Layout, TreeAttention
from mage_sdk.engine.backends.base import Backend, Runner, replaced_forwards, sample_next
from mage_sdk.engine.backends.frozen_layers import FrozenLayerCache
from mage_sdk.engine.backends.fused_layers import (
    FusedLayer,
    chained,
    fuse,
    fuse_experts,
    fuse_norms,
    is_one_run,
)
from mage_sdk.engine.backends.head import OutputHead
from mage_sdk.engine.backends.length_threshold import explain_length_threshold
from mage_sdk.engine.backends.plain_frame import PlainFrame, plain_frame
from mage_sdk.engine.backends.survey import TOKENS, Survey
from mage_sdk.engine.chat import Chat
from mage_sdk.engine.hardware import cache_bytes, indices, tokens_per_pass
from mage_sdk.engine.kernels.experts import ExpertsKernel
from mage_sdk.engine.kernels.matmul import most_kernel_rows
from mage_sdk.engine.lora.adapter import Adapter
from mage_sdk.engine.lora.projections import Span
from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.engine.scheduling.packing import ScheduledSequence, as_tree, into_pieces
from mage_sdk.engine.scheduling.scheduler import Scheduler

LAYER_TYPES = {"full_attention", "sliding_attention"}
BOOKKEEPING_BYTES = 400
"""The prefix tree spends this much on a slot, which for a tiny model rivals its keys and values."""
type Forwards = dict[nn.Module, Callable[..., Tensor]]


class TreeBackend(Backend):
    """Evaluates many sequences in one packed pass, in which a shared prefix appears once.

    It serves a model whose tokens meet only in attention. A state is the last hidden vector.
    """

    attention = "eager"
    """Every model loads with this. `try_out` compares with it, and then switches to the tree's."""
    layout: Layout
    """`try_out` sets this. It outlives a second `attach`, of the model once it is sharded; no fusion does."""

    @override
    def why_not(self, config: Any, context: int) -> str | None:
        if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - LAYER_TYPES:
            return f"it has layers of the type {min(others)}"
        return explain_length_threshold(config, context)

    @override
    def attach(self, model: Any, tokenizer: Any, chat: Chat, revision: str) -> None:
        super().attach(model, tokenizer, chat, revision)
        self.head = OutputHead(model)
        self.stream_dtype = self.head.weight.dtype
        """The dtype of the vectors that pass from layer to layer."""
        self.frozen_slots = 0
        """The size of the frozen layers' cache. With 0, every pass goes through all layers."""
        self._frozen: FrozenLayerCache | None = None
        self._fused: dict[nn.Module, FusedLayer] = {}
        self._chains: dict[tuple[nn.Module, ...], Forwards] = {}
        self._frame: PlainFrame | None = None
        self._fused_norms: Forwards = {}
        self._fused_experts: dict[nn.Module, ExpertsKernel] = {}
        self._most_fused_tokens = most_kernel_rows(self.head.weight.dtype)

    @override
    def try_out(self) -> str | None:
        return trial.cause_of_failure(self._fit_to_model)

    @override
    def make_runner(self, cache_mb: float | None) -> Runner:
        self._fused_experts = fuse_experts(self.layers)  # only now, since FSDP refuses their new layout
        return TreeRunner(self, cache_bytes(self.device, cache_mb))

    def new_cache(self, depth: int, slots: int) -> tuple[Tensor, Tensor]:
        """Allocate a KV cache for `depth` layers, and a buffer for the last of those layers' outputs."""
        # On a CPU, a page of this takes memory only once it is written.
        weight, layout = self.head.weight, self.layout
        try:
            kv_cache = weight.new_empty((depth, 2, layout.key_heads, slots, layout.width))
            return kv_cache, weight.new_empty((slots, weight.shape[1]), dtype=self.stream_dtype)
        except RuntimeError, TypeError:  # a size beyond 64 bits is a TypeError
            raise MemoryError(f"a KV cache of {slots:,} tokens cannot be allocated; lower cache_mb") from None

    @override
    def pieces(self, rows: Sequence[list[int]], token_budget: int) -> list[list[int]]:
        return into_pieces(rows, token_budget)

    @override
    def states(self, rows: Sequence[list[int]], positions: Sequence[Sequence[int]]) -> Tensor:
        for experts in [own for own, kernel in self._fused_experts.items() if kernel.hinders_training]:
            self._fused_experts.pop(experts).restore_layout()
        seqs, paths = as_tree(rows, None)
        wanted = [path[position] for path, group in zip(paths, positions, strict=True) for position in group]
        fits = max(map(len, rows)) <= self.frozen_slots  # a log may have calls that our cache could not play
        hidden = self._forward(seqs, None, self._frozen_under(self._adapter) if fits else None)
        return hidden.index_select(0, indices(wanted, self.device))

    def fill(self, seqs: Sequence[ScheduledSequence], kv_cache: Tensor, states: Tensor) -> None:
        """Compute the sequences' new tokens into the KV cache and `states`, each under its own adapter."""
        for frozen, alike in groupby(seqs, key=lambda seq: self._frozen_under(seq.adapter)):
            run = list(alike)
            with self.projections.adapted(_spans(run)):
                hidden = self._forward(run, kv_cache, frozen).to(states.dtype)
            states.index_copy_(0, indices([slot for seq in run for slot in seq.slots], self.device), hidden)

    @override
    def logits(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        return self.head.logits(states, tokens)

    def _fit_to_model(self) -> str | None:
        """Learn the model's layout, compare a packed pass with a plain one, and fuse what we can."""
        survey, rows = Survey(), trial.sample_rows(self.vocabulary)
        with trial.in_float32(self.model):
            expected = torch.cat(trial.plain_logits(self.model, rows))
        self.model.config._attn_implementation = TREE_ATTENTION
        # Up to the last position, since a layer may do something else only far into the context.
        positions = [(self.chat.context - 1) * step // (TOKENS - 1) for step in range(TOKENS)]
        run = partial(self._run_layers, rows[1][:TOKENS], positions, survey)
        survey.watch(
            partial(run, {}), self.layers, {matmul.layer for matmul in self.projections.matmuls.values()}
        )
        if obstacle := survey.obstacle(len(self.layers)):
            return obstacle
        self.layout = survey.layout
        if fused := fuse(self.layers, survey):  # bfloat16 here would double the error of log-probabilities
            self.stream_dtype = torch.float32
        with trial.in_float32(self.model):
            found = self._packed_logits(rows)
        if trial.logits_differ(found, expected, self.model):
            return "a packed pass does not give its own logits"
        self._fused, self._fused_norms = fused, {} if fused else fuse_norms(self.layers)
        self._frame = (
            plain_frame(self.model, self.layers, rows[1][:TOKENS], positions, run) if fused else None
        )
        return None

    def _packed_logits(self, rows: list[list[int]]) -> Tensor:
        # The frozen layers' cache skips layers, which would break a model that has a side channel.
        frozen = FrozenLayerCache(*self.new_cache(len(self.layers) // 2, sum(map(len, rows))))
        seqs, paths = as_tree(rows, None)
        hidden = self._forward(seqs, None, frozen if frozen.depth else None)
        return self.logits(hidden[[slot for path in paths for slot in path]], None)

    def _frozen_under(self, adapter: Adapter | None) -> FrozenLayerCache | None:
        """Return the frozen layers' cache, unless `adapter` changes one of the layers that it covers.

        The first adapter that leaves some layers alone sets the cache's depth. That never changes, so a
        policy that uses the cache keeps using it.
        """
        if self._frozen is None and adapter and adapter.first_layer and self.frozen_slots:
            with torch.inference_mode(False):  # training writes here too
                self._frozen = FrozenLayerCache(*self.new_cache(adapter.first_layer, self.frozen_slots))
        return None if adapter and self._frozen and adapter.first_layer < self._frozen.depth else self._frozen

    def _forward_frozen(self, seqs: Sequence[ScheduledSequence], cache: Tensor) -> Tensor:
        """Run only the layers that `cache` covers, and return their output before the last norm."""
        outputs = []

        def keep(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
            outputs.append(hidden)
            return hidden

        self._packed_pass(seqs, cache, dict.fromkeys(self.layers[len(cache) :], keep))
        return outputs[0][0]

    def _forward(
        self, seqs: Sequence[ScheduledSequence], cache: Tensor | None, frozen: FrozenLayerCache | None
    ) -> Tensor:
        """Run one packed forward pass, and return the last hidden vector of each new token."""
        if not frozen:
            return self._packed_pass(seqs, cache, {})
        hidden = frozen.outputs(seqs, self._forward_frozen)[None]
        return self._packed_pass(
            seqs, cache, dict.fromkeys(self.layers[: frozen.depth], lambda *_, **__: hidden)
        )

    def _packed_pass(
        self, seqs: Sequence[ScheduledSequence], cache: Tensor | None, skipped: Forwards
    ) -> Tensor:
        tokens = [token for seq in seqs for token in seq.tokens]
        positions = [p for seq in seqs for p in range(len(seq.path) - seq.new, len(seq.path))]
        tree = TreeAttention(seqs, cache, self.head.weight, self.layout)
        stand_ins = {} if torch.is_grad_enabled() else self._stand_ins(tree, skipped)
        if self._frame and not skipped and is_one_run(stand_ins, self.layers):
            return self._frame(tokens, positions, stand_ins[self.layers[0]], tree)
        return self._run_layers(tokens, positions, tree, stand_ins | skipped)

    def _stand_ins(self, tree: TreeAttention, skipped: Forwards) -> Forwards:
        """Return the quickest form of each module that has one, for a pass without a gradient."""
        if len(tree.new_slots) > self._most_fused_tokens:
            return self._fused_norms
        unadapted = self.layers[: self.projections.first_adapted_layer]
        whole: dict[nn.Module, FusedLayer] = {
            layer: self._fused[layer] for layer in unadapted if layer in self._fused and layer not in skipped
        }
        if not (whole and tree.decoding):
            return self._fused_norms | self._fused_experts | whole
        if (key := tuple(whole)) not in self._chains:
            self._chains[key] = chained(whole)
        return self._chains[key]

    def _run_layers(
        self, tokens: list[int], positions: list[int], tree: Attention, forwards: Forwards
    ) -> Tensor:
        ids = indices(tokens, self.device)[None]
        inputs = {"input_ids": ids}
        if self.stream_dtype != self.head.weight.dtype:
            inputs = {"inputs_embeds": self.model.get_input_embeddings()(ids).to(self.stream_dtype)}
        with replaced_forwards(forwards):
            output: Tensor = self.model.base_model(
                **inputs,
                position_ids=indices(positions, self.device)[None],
                # Without a mask, transformers would search the positions for packed rows, and wait for a GPU.
                attention_mask=torch.ones_like(ids, dtype=torch.bool),
                use_cache=False,
                tree=tree,
            ).last_hidden_state
        return output[0]


class TreeRunner:
    """Generates replies with continuous batching, over a KV cache that is shared by prefix.

    Each slot also keeps its state, so a prompt that is wholly cached needs no pass at all.
    """

    def __init__(self, backend: TreeBackend, budget_bytes: int) -> None:
        slot_bytes = sum(part.nbytes for part in backend.new_cache(len(backend.layers), 1))
        self.capacity = budget_bytes // (slot_bytes + BOOKKEEPING_BYTES)
        # A GPU would take the memory of both caches at once, and waits on Python, not on the layers.
        backend.frozen_slots = self.capacity if backend.head.weight.is_cpu else 0
        self.tokens_computed = 0
        self._backend = backend
        self._start_empty()

    def _start_empty(self) -> None:
        self._scheduler = Scheduler(self.capacity, tokens_per_pass(self._backend.device))
        self._cache: tuple[Tensor, Tensor] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.paths)

    def add(self, generation: Generation) -> None:
        if generation.done:  # every token was forced
            generation.settle()
        else:
            self._scheduler.add(generation)

    @torch.inference_mode()
    def step(self) -> bool:
        backend, scheduler = self._backend, self._scheduler
        kv_cache, states = self._cache = self._cache or backend.new_cache(len(backend.layers), self.capacity)
        if seqs := scheduler.plan():
            backend.fill(seqs, kv_cache, states)
            self.tokens_computed += sum(seq.new for seq in seqs)
        ready = scheduler.ready()
        last_slots = indices([scheduler.paths[generation][-1] for generation in ready], backend.device)
        finished = sample_next(backend, ready, states[last_slots])
        for generation in ready:
            if generation in finished:
                scheduler.remove(generation)
                generation.settle(finished[generation])
            else:
                scheduler.grow(generation)
        return bool(finished)

    def fail(self, error: Exception) -> None:
        playing, waiting = self._scheduler.paths, self._scheduler.waiting
        for generation in playing or ([waiting.popleft()] if waiting else []):
            generation.settle(error)
        self._start_empty()  # a pass that broke off has left slots half filled
        self._scheduler.waiting = waiting

    def forget(self) -> None:
        if not self.busy:
            self._start_empty()


def _spans(seqs: Sequence[ScheduledSequence]) -> list[Span]:
    """Return the span of the pass's tokens that each adapter applies to."""
    spans, start = [], 0
    for adapter, group in groupby(seqs, key=lambda seq: seq.adapter):
        end = start + sum(seq.new for seq in group)
        if adapter:
            spans.append(Span(adapter, slice(start, end)))
        start = end
    return spans
