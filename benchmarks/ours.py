"""mage-sdk's side of each comparison that needs a model. Loading is never timed."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import anyio
import psutil

from benchmarks import workloads
from benchmarks.limit import Meter
from benchmarks.timing import Timing
from benchmarks.workloads import DTYPE, GROUP_SIZE, MODEL, play
from mage_sdk import LocalModel, Transcript
from mage_sdk.engine.backends.tree import TreeBackend
from mage_sdk.engine.engine import Engine
from mage_sdk.engine.settings import LocalSettings
from trainer import Config, train
from trainer.advantages import build_batch
from trainer.batch import Batch
from trainer.config.recipe import Recipe
from trainer.distributed.group import ProcessGroup
from trainer.optim.learner import Learner, LearnerSpec

AGENT = {"model": MODEL, "dtype": DTYPE, "memory": "history"}
RECIPE = Recipe.model_validate({"agent": AGENT, "loss": {"entropy": 0}})


async def kuhn(matches: int, adapter: bool = False, cache_mb: float | None = None) -> Timing:
    async with LocalModel(MODEL, dtype=DTYPE, cache_mb=cache_mb) as model:
        if adapter:
            with TemporaryDirectory() as folder:
                await model._run(lambda engine: _learner(engine).save(Path(folder)))
                model = model.with_adapter(Path(folder, "adapter"))
        sizes: list[int] = []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_watch_memory, sizes)
            transcripts, seconds = await play(workloads.kuhn(model, matches))
            tasks.cancel_scope.cancel()
        notes = {
            "computed over distinct": model.tokens_computed / _distinct_tokens(transcripts),
            "tokens computed": model.tokens_computed,
            "tokens in prompts": sum(call.prompt_tokens or 0 for t in transcripts for call in t.calls),
            "most MB grown": (max(sizes) - sizes[0]) / 2**20,
        }
    return Timing(matches, seconds, notes)


async def free_text(matches: int, episodes: int = 3, metered: bool = False) -> Timing:
    async with LocalModel(MODEL, dtype=DTYPE) as model:
        backend = model._engine.backend
        assert isinstance(backend, TreeBackend)
        workloads.never_ending(backend.chat)
        meter = await model._run(lambda _: Meter(backend)) if metered else None
        timing = await workloads.time_free_text(lambda _: model, matches, episodes)
    if meter:
        timing.seconds -= meter.own_seconds
        timing.notes |= meter.notes(timing.seconds)
    return timing


async def played_batch(model: LocalModel, matches: int) -> Batch:
    transcripts, _ = await play(workloads.kuhn_groups(model, matches))
    return build_batch(transcripts, "agent", RECIPE)


async def update(matches: int) -> Timing:
    def learn(engine: Engine) -> Timing:
        learner = _learner(engine)
        started = perf_counter()
        engine.runner.forget()
        learner.step(batch, RECIPE.loss.total(), 1)
        return Timing(matches, perf_counter() - started)

    async with LocalModel(MODEL, dtype=DTYPE) as model:
        batch = await played_batch(model, matches)
        return await model._run(learn)


async def play_and_train(matches: int) -> Timing:
    """The second update of `trainer run`, which plays through an adapter, with its log and its checkpoint."""
    settings = {"game": "kuhn", "deals": "replay", "updates": 2, "groups": matches // GROUP_SIZE}
    config = Config.model_validate(settings | {"agent": AGENT, "loss": {"entropy": 0}})
    ended: list[float] = []
    with TemporaryDirectory() as folder:
        await train(config, folder, on_update=lambda _: ended.append(perf_counter()))
    return Timing(matches, ended[1] - ended[0])


def _learner(engine: Engine) -> Learner:
    policy, settings = engine.backend.policy(None), LocalSettings(dtype=DTYPE)
    spec = LearnerSpec(MODEL, settings, RECIPE.optimizer, 0, None, None, policy, None)
    return Learner(spec, engine.backend, ProcessGroup(), engine.stopping)


async def _watch_memory(sizes: list[int]) -> None:
    while True:
        sizes.append(psutil.Process().memory_info().rss)
        await anyio.sleep(0.1)


def _distinct_tokens(transcripts: list[Transcript]) -> int:
    nodes: dict[tuple[int, int], int] = {}
    for transcript in transcripts:
        for prompt in transcript.prompt_ids():
            node = -1
            for token in prompt or ():
                node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)
