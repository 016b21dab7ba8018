"""The weights that learn, with their optimiser. Under torchrun, every rank makes the same calls."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from math import inf, isfinite
from pathlib import Path
from random import Random
from threading import Event
from typing import Any

import torch

from mage_sdk import MageError
from mage_sdk._internal import WEIGHTS, LocalSettings, derive_seed, describe, same_weights
from mage_sdk._internal.engine import (
    Backend,
    folder_revision,
    is_quantised,
    load_backend,
    without_progress_bars,
    write_adapter,
)
from mage_sdk.engine.backends.length_threshold import explain_length_threshold
from trainer.batch import Batch, Output, Sample, minibatches
from trainer.config.recipe import OptimizerConfig
from trainer.distributed.group import ProcessGroup
from trainer.distributed.weights import Replicas, Shards, shard_layers
from trainer.loss import Loss, cross_entropy
from trainer.optim.adapters import factors_of, trainable_adapter, warn_of_frozen_experts
from trainer.optim.checks import LARGEST_GROWTH, probe_of, rate_too_high, why_gradient_fails
from trainer.optim.gradient import ForwardBackward, Measured, joined
from trainer.optim.importance import importance_weighted
from trainer.optim.optimizer import Optimizer, save_moments
from trainer.optim.target import TARGET_FILE, Target
from trainer.optim.whitening import Whitening, measure_inputs
from trainer.store.checkpoints import OPTIMIZER_FILE
from trainer.store.integrity import way_back

type Groups = Sequence[list[Sample]]


@dataclass(frozen=True)
class LearnerSpec:
    """All that a rank needs to hold the same learner as the others."""

    model: str
    settings: LocalSettings
    optimizer: OptimizerConfig
    seed: int
    adapter: str | None
    checkpoint: Path | None
    policy: str
    """The id of the model without an adapter, as it is now."""
    first_policy: str | None
    """The same, when the run began."""
    folder: Path | None = None
    """The training folder, so that an error can offer an older checkpoint."""


class Learner:
    """Trains a LoRA, or a whole model. Its draws come from the seed and the update, so all ranks agree."""

    def __init__(
        self, spec: LearnerSpec, backend: Backend | None, group: ProcessGroup, stopping: Event
    ) -> None:
        """`backend` is the model if this process holds it already. Under FSDP, that copy only plays."""
        settings, full = spec.optimizer, spec.optimizer.tune == "full"
        self._spec, self._group, self._playing = spec, group, backend
        self._is_sharded = group.size > 1 and settings.fsdp
        group.take_device(spec.settings.device)
        if backend is None or self._is_sharded:
            present = str(spec.checkpoint / WEIGHTS["full"]) if full and spec.checkpoint else spec.model
            backend = self._load(
                present, spec.policy, f"process {group.rank} finds other weights in {present}"
            )
        if full and is_quantised(backend.model):
            raise MageError(
                f"{spec.model} is quantised, so it cannot be fully tuned; start from its original"
            )
        if self._is_sharded and (
            cause := explain_length_threshold(backend.model.config, backend.chat.context)
        ):
            # The number of passes then depends on the row, and sharded ranks must make equally many.
            raise MageError(f"optimizer.fsdp cannot shard {spec.model}: {cause}")
        self.backend = backend
        self._adapter = None if full else trainable_adapter(backend, spec.adapter, settings, spec.seed)
        if self._adapter and not (spec.checkpoint or group.rank):
            warn_of_frozen_experts(backend, self._adapter)
        weights = factors_of(self._adapter) if self._adapter else list(backend.model.parameters())
        self._weights = (Shards if self._is_sharded else Replicas)(
            [w.requires_grad_() for w in weights], group
        )
        lockstep = group if self._is_sharded else ProcessGroup()
        self._passes = ForwardBackward(backend, self._adapter, settings, stopping, lockstep)
        for_muon = _matrices_of_layers(backend) if settings.algorithm == "muon" else set()
        self._optimizer = Optimizer(self._weights.own, settings, for_muon)
        self._probe: list[Sample] = []
        """Samples of the last step, until the weights that it made are saved."""
        self._earlier_norm = 0.0
        """Of the weights, before this update's first step."""
        self._target: Target | None = None
        if spec.checkpoint:
            self._restore(spec.checkpoint / OPTIMIZER_FILE, [weight.shape for weight in weights])
            if (spec.checkpoint / TARGET_FILE).exists():
                if self._is_sharded:
                    raise MageError("this run keeps a copy of the weights, which optimizer.fsdp cannot shard")
                self._target = Target(weights)
                self._target.load(spec.checkpoint)

    def step(
        self, batch: Batch, loss: Loss, update: int, earlier_steps: int = 0, importance_cap: float = inf
    ) -> dict[str, Any]:
        """Train on one batch, and return what was measured. `importance_cap` applies if `batch.served`."""
        settings, done = self._spec.optimizer, update - 1
        reference = self._reference if loss.needs_reference else None
        groups, importance = batch.groups, dict[str, float]()
        if batch.served:
            logprobs = chain.from_iterable(self.score(groups))
            groups, importance = importance_weighted(groups, logprobs, importance_cap)
        rng, whitening = self._prepare(batch.samples, update, earlier_steps)
        steps: list[Measured] = []
        norms: list[float] = []
        for part in minibatches(groups, settings.epochs, settings.minibatches, rng):
            steps.append(self._backward(part, loss, reference, done))
            norms.append(self._apply(whitening, batch.samples, update, len(norms) + earlier_steps))
        metrics = self._finish(batch.samples, update, _means(steps) | {"grad_norm": sum(norms) / len(norms)})
        if batch.policy and not earlier_steps:  # only the first step sees the weights that played
            gaps = steps[0]["logprob_gap"]
            metrics |= {"logprob_gap": float(gaps.max()), "logprob_gap_mean": float(gaps.mean())}
        return metrics | importance

    def descend(
        self, samples: list[Sample], slopes: list[Output], update: int, earlier_steps: int
    ) -> dict[str, Any]:
        """Make one step on an objective whose gradient by the samples' outputs is `slopes`."""
        _, whitening = self._prepare(samples, update, earlier_steps)
        share = self._share([samples])
        self._passes.carry_back([samples[i] for i in share], [slopes[i] for i in share])
        return self._finish(samples, update, {"grad_norm": self._apply(whitening, [], update, earlier_steps)})

    def evaluate(self, samples: list[Sample], states: bool, target: bool) -> list[Output]:
        """Return each sample's output, on every rank."""
        if target and not self._target:
            raise MageError("there is no target to evaluate yet; `await session.move_target(0)` makes one")
        share = self._share([samples])
        with self._target.in_place() if self._target and target else nullcontext():
            return self._gathered(share, self._passes.outputs([samples[i] for i in share], states))

    def move_target(self, share: float) -> None:
        self._target = self._target or Target(self._weights.own)
        self._target.move(share)

    def score(self, groups: Groups, reference: bool = False) -> list[list[float]]:
        """Return the log-probabilities of each sample's decisions, on every rank."""
        samples, share = _flat(groups), self._share(groups)
        own = self._passes.logprobs([samples[i] for i in share], self._reference if reference else None)
        return self._gathered(share, own)

    def check_weights(self, update: int) -> None:
        """Refuse new weights that could not play or learn, before they replace any that could."""
        if not (probe := self._probe):
            return
        self._probe = []
        losses = self._backward([probe], cross_entropy(), None, update - 1)["loss"]
        gradient = self._weights.reduce_and_clip(1.0)
        self._optimizer.zero_grad()
        size, advice = self._norm(), rate_too_high(self._spec.optimizer.rates.at(update - 1))
        if isfinite(size) and size > LARGEST_GROWTH * self._earlier_norm > 0:
            growth = f"{size / self._earlier_norm:.0e} times as large"
            raise MageError(f"update {update} made the weights {growth}, and is not saved; {advice}")
        for name, value in {"weights": size, "outputs": float(losses.sum()), "gradients": gradient}.items():
            if not isfinite(value):
                raise MageError(
                    f"update {update} made {name} that are not finite, and is not saved; {advice}"
                )

    def save(self, folder: Path) -> None:
        """Write the weights and the optimiser. Every rank gives its part, and rank 0 writes."""
        moments = self._weights.whole_moments(self._optimizer.moments())
        if self._group.rank or not (backend := self._playing):
            return
        weights = folder / WEIGHTS[self._spec.optimizer.tune]
        if self._adapter:
            transposed = backend.projections.transposed
            write_adapter(self._adapter, weights, self._spec.model, backend.revision, transposed)
        else:
            with without_progress_bars():
                backend.model.save_pretrained(weights)
            backend.tokenizer.save_pretrained(weights)
            backend.revision = folder_revision(weights)
        save_moments(moments, folder / OPTIMIZER_FILE)
        if self._target:
            self._target.save(folder)

    @cached_property
    def _reference(self) -> Backend:
        """The base model. Full tuning changes ours, so it loads a second copy."""
        if self._adapter:
            return self.backend
        changed = f"{self._spec.model} has changed since this run began, and loss.kl is measured against it"
        return self._load(self._spec.model, self._spec.first_policy, changed)

    def _prepare(self, samples: list[Sample], update: int, earlier_steps: int) -> tuple[Random, Whitening]:
        """Get ready to step on these samples. Return the source of any draws, and the steps' whitening."""
        self._optimizer.set_rate(self._spec.optimizer.rates.at(update - 1))
        rng = Random(derive_seed("minibatches", self._spec.seed, update) + earlier_steps)
        whitening = self._whitening(samples, rng)
        if not earlier_steps:
            self._earlier_norm = self._norm()
        self._probe = probe_of(samples) or self._probe
        return rng, whitening

    def _apply(self, whitening: Whitening, weighted: list[Sample], update: int, earlier_steps: int) -> float:
        """Step along the gradient, and return its norm. It holds the advantages of the samples `weighted`."""
        settings = self._spec.optimizer
        if not isfinite(norm := self._weights.reduce_and_clip(settings.max_grad_norm)):
            rate = settings.rates.at(update - 1)
            cause = why_gradient_fails(weighted, rate, earlier_steps > 0, self._spec.folder)
            raise MageError(f"the gradient of update {update} is not finite; {cause}")
        whitening.step(self._optimizer.step)
        self._optimizer.zero_grad()
        return norm

    def _finish(self, samples: list[Sample], update: int, measured: dict[str, Any]) -> dict[str, Any]:
        """Give the new weights to the model that plays, and return the steps' metrics."""
        if isinstance(self._weights, Shards):
            self._weights.copy_to(self._playing.model if self._playing else None)
        rate = self._spec.optimizer.rates.at(update - 1)
        metrics = {"learning_rate": rate, "decisions": sum(len(s.decisions) for s in samples)} | measured
        if (device := self.backend.device).type == "cuda":
            metrics["peak_gpu_mb"] = max(self._group.gather(torch.cuda.max_memory_allocated(device))) / 2**20
        return metrics

    def _backward(self, groups: Groups, loss: Loss, reference: Backend | None, done: int) -> Measured:
        """Add the gradient of this rank's share of a minibatch. Return what all ranks measured."""
        samples = _flat(groups)
        total = sum(len(sample.decisions) for sample in samples)
        own = self._passes.backward([samples[i] for i in self._share(groups)], loss, reference, done, total)
        return joined(self._group.gather(own))

    def _whitening(self, samples: list[Sample], rng: Random) -> Whitening:
        loras, whiteners = {}, {}
        for number, (adapter, places) in enumerate(self._passes.by_adapter(samples).items()):
            if adapter and self._spec.optimizer.whiten:
                rows = rng.sample([samples[place].row for place in places], len(places))
                own = {} if self._group.rank else measure_inputs(self.backend, adapter, rows)
                # All take rank 0's, since copies of the weights would drift apart on rounding.
                for name, whitener in self._group.gather(own)[0].items():
                    loras[f"{number}.{name}"], whiteners[f"{number}.{name}"] = adapter.loras[name], whitener
        return Whitening(loras, whiteners)

    def _gathered[Found](self, share: list[int], own: list[Found]) -> list[Found]:
        """Return in order what all ranks found, given this one's results for the places in its `share`."""
        found = dict(chain(*self._group.gather(list(zip(share, own, strict=True)))))
        return [found[index] for index in range(len(found))]

    def _share(self, groups: Groups) -> list[int]:
        """Return the places of this rank's samples. Groups stay whole, since their calls share prefixes."""
        rows = [sample.row for sample in _flat(groups)]
        places = iter(range(len(rows)))
        parts = [[next(places) for _ in group] for group in groups]
        if len(groups) < self._group.size:  # whole groups would leave ranks idle
            parts = self.backend.pieces(rows, self._spec.optimizer.token_budget)
        return list(chain(*self._group.share(parts, lambda part: sum(len(rows[index]) for index in part))))

    def _load(self, model: str, policy: str | None, complaint: str) -> Backend:
        shard = partial(shard_layers, self._group) if self._is_sharded else None
        backend = load_backend(model, self._spec.settings, shard)
        if policy and not same_weights(policy, backend.policy(None)):
            raise MageError(complaint)
        return backend

    def _norm(self) -> float:
        return sum(self._group.gather(float(torch.nn.utils.get_total_norm(self._weights.own))))

    def _restore(self, path: Path, shapes: Sequence[torch.Size]) -> None:
        try:
            whole = torch.load(path, map_location="cpu", weights_only=True, mmap=self._is_sharded)["state"]
            self._optimizer.check(whole, shapes)
            self._optimizer.restore(self._weights.own_moments(whole))
        except Exception as error:  # a damaged pickle can raise almost anything
            cause, remedy = describe(error)[:200], way_back(path.parents[2])
            raise MageError(f"{path} is damaged: {cause}; restore it, or {remedy}") from None


def _matrices_of_layers(backend: Backend) -> set[int]:
    """Return the places of the layers' matrices among the model's weights. Muon is not for embeddings."""
    inside = {weight for layer in backend.layers for weight in layer.parameters() if weight.ndim == 2}
    if not inside:
        kind = backend.model.config.model_type
        raise MageError(f"optimizer.algorithm: Muon cannot find the layers of a {kind} model; use 'adamw'")
    return {place for place, weight in enumerate(backend.model.parameters()) if weight in inside}


def _flat(groups: Iterable[list[Sample]]) -> list[Sample]:
    return [sample for group in groups for sample in group]


def _means(steps: Iterable[Measured]) -> dict[str, Any]:
    """Return the mean of all that the steps measured. A name with a slash goes into a table."""
    means: dict[str, Any] = {}
    for name, values in joined(steps).items():
        table, _, key = name.rpartition("/")
        mean = values[0] if (values == values[0]).all() else values.mean()  # a weight stays exact
        (means.setdefault(table, {}) if table else means)[key] = float(mean)
    del means["logprob_gap"]
    return means
