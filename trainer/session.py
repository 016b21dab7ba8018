"""The model in training. It plays on a local engine, and learns on that engine's thread and weights."""

import shutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cached_property, partial
from math import inf
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast, override

from arena._internal import policies_of
from mage_sdk import Agent, LocalModel, MageError, MageWarning, Message, Model, Request
from mage_sdk._internal import (
    WEIGHTS,
    LocalSettings,
    Sampling,
    engine_of,
    imported_files,
    log,
    on_engine,
    same_weights,
)
from mage_sdk.support.cancellation import isolate_cancellation
from trainer.advantages import Rollouts
from trainer.appraisal import Appraisal
from trainer.batch import Batch, Decision, Output, Sample
from trainer.config.requirements import require_unsharded_weights
from trainer.config.run import Config
from trainer.key_usage import mark_read
from trainer.loss import Loss
from trainer.models import Models, open_training_models
from trainer.protocol import Method
from trainer.store.changes import SHAPE_OF_CHECKPOINTS
from trainer.store.checkpoints import METHOD_FOLDER, Member, State, read_state
from trainer.store.folder import TrainingFolder
from trainer.store.integrity import offering_way_back
from trainer.store.metrics import Metrics, as_stored

if TYPE_CHECKING:
    from torch import Tensor

    from mage_sdk._internal.engine import Engine
    from trainer.optim.learner import Learner

HIGH_MEAN_GAP = 0.1


class BaseSession(ABC):
    """What the loop and the arena need of an agent in training, whether it learns weights or lessons."""

    def __init__(self, folder: TrainingFolder, models: Models) -> None:
        self.folder = folder
        self.models = models
        self.config = cast(Config, folder.recipe)  # a plain recipe is only ever given to our own methods
        self.failed_groups = 0
        """How many groups this update has had to leave out."""
        self.played: list[Rollouts] = []
        """What this update has played."""
        self.has_played = False
        self.has_learned = False
        """Whether an update since the start or the resume has changed the agent."""

    @property
    def done(self) -> int:
        return self.folder.done

    @property
    @abstractmethod
    def policy(self) -> Agent:
        """The learner as an agent, as the last update left it."""

    async def start(self, method: Method) -> None:
        """Give `method` the state that it saved, and let it prepare."""
        checkpoint = self.folder.checkpoint
        if hasattr(method, "load") and checkpoint and (checkpoint / METHOD_FOLDER).is_dir():
            method.load(checkpoint / METHOD_FOLDER)
        if hasattr(method, "start"):
            with isolate_cancellation("the method's start"):
                await method.start(self)

    def record_run(self) -> None:
        """Write down the config and the weights of this run, or refuse those of another."""
        models = self.models
        learner = models.learner_with(self.folder.agent.adapter)
        opponents = policies_of(models.opponents), policies_of(models.validation_opponents)
        self.folder.begin(self._id_of(models.learner), self._id_of(learner), *opponents)

    @abstractmethod
    async def save(self, method: Method, metrics: Metrics) -> Metrics:
        """End an update with a checkpoint. Return its metrics as they are stored."""

    def _id_of(self, model: Model) -> str:
        return model.policy if isinstance(model, LocalModel) else f"served:{self.config.agent.model}"


class LocalSession(BaseSession):
    """The `Session` of a local model."""

    def __init__(self, folder: TrainingFolder, models: Models) -> None:
        super().__init__(folder, models)
        self._learner: Learner | None = None
        self._steps: list[str] = []
        """The id of each batch since the last checkpoint."""
        self._adopted: tuple[Path, list[Member]] | None = None
        self._appraisal = Appraisal()
        if adapter := folder.agent.adapter:
            self._check_roles(adapter)

    @property
    @override
    def policy(self) -> Agent:
        if self._steps:
            raise MageError("a method must play before it steps; new weights play from the next update on")
        return Agent(self.models.view(self.folder.agent.adapter), **self.folder.agent.settings())

    def encode(
        self, messages: Sequence[Message], reply: str, *, ended: bool = True, role: str = "play"
    ) -> Sample:
        chat = engine_of(self.models.base).backend.chat
        agent = self.config.agent
        request = Request(messages, thinking=agent.thinking, chat_format=agent.chat_format)
        prompt, ids = chat.example(request, reply, ended=ended)
        places = enumerate(ids, start=len(prompt) - 1)
        decisions = [Decision(n, token, 0.0, None, Sampling(), 1.0, role) for n, token in places]
        return Sample((prompt + ids)[:-1], decisions)

    async def score(self, samples: Sequence[Sample], *, reference: bool = False) -> list[list[float]]:
        self._check_tokens(samples)
        work = partial(self._on_every_rank, "score", ([list(samples)], reference))
        return await on_engine(self.models.base, work) if samples else []

    async def evaluate(
        self, samples: Sequence[Sample], *, states: bool = False, target: bool = False
    ) -> list[Output]:
        if not (isinstance(samples, Sequence) and all(isinstance(each, Sample) for each in samples)):
            raise MageError(f"give a list of samples, such as a batch's `samples`, not {samples!r:.60}")
        for sample in samples:
            if not (sample.row and all(0 <= d.position < len(sample.row) for d in sample.decisions)):
                raise MageError("a sample's row is empty, or the position of a decision is outside it")
        self._check_tokens(samples)
        work = partial(self._on_every_rank, "evaluate", (list(samples), states, target))
        return await on_engine(self.models.base, work) if samples else []

    async def descend(
        self,
        samples: Sequence[Sample],
        objective: Callable[[list[Output]], Tensor],
        *,
        states: bool = False,
    ) -> Metrics:
        from trainer.optim.objective import differentiate

        started = perf_counter()
        if not (outputs := await self.evaluate(samples, states=states)):
            raise MageError("descend was given no samples; with nothing to learn, skip the step")
        loss, slopes = differentiate(objective, outputs)
        used = [samples[index] for index in slopes]
        arguments = used, list(slopes.values()), self.done + 1, len(self._steps)
        self._steps.append("")
        work = partial(self._on_every_rank, "descend", arguments)
        measured: Metrics = await on_engine(self.models.base, work)
        return {"loss": loss} | measured | {"train_seconds": perf_counter() - started}

    async def move_target(self, share: float) -> None:
        if not (isinstance(share, int | float) and 0 <= share <= 1):
            raise MageError(f"the target moves by a share from 0 to 1, not {share!r:.60}")
        require_unsharded_weights(self.config)
        await on_engine(self.models.base, partial(self._on_every_rank, "move_target", (share,)))

    async def step(self, batch: Batch, loss: Loss | None = None) -> Metrics:
        if not isinstance(batch, Batch):
            raise MageError(f"step takes a Batch, such as with_advantages gives, not {batch!r:.60}")
        if not (batch.groups and all(batch.groups)):
            raise MageError("the batch or one of its groups is empty; with nothing to learn, skip the step")
        if not (loss is None or (isinstance(loss, Loss) and loss.terms)):
            raise MageError(f"step takes a Loss, such as ppo() or Loss(name=term), not {loss!r:.60}")
        self.check_on_policy(batch)
        self._check_tokens(batch.samples)
        started = perf_counter()
        decode = engine_of(self.models.base).backend.tokenizer.backend_tokenizer.decode
        has_weights_of_play = batch.policy and not self._steps
        await self._appraisal.add(batch, self.played, decode, self.score if has_weights_of_play else None)
        importance_cap = self.config.loss.importance_cap if batch.served else inf
        arguments = batch, loss or self._loss, self.done + 1, len(self._steps), importance_cap
        self._steps.append(batch.id)
        measured: Metrics = await on_engine(self.models.base, partial(self._on_every_rank, "step", arguments))
        if measured.get("logprob_gap_mean", 0) > HIGH_MEAN_GAP:
            advice = "check the server's weights and dtype" if batch.served else "try float32"
            warnings.warn(f"logged and recomputed log-probabilities are far apart; {advice}", MageWarning, 1)
        return batch.metrics | measured | {"train_seconds": perf_counter() - started}

    def check_on_policy(self, batch: Batch) -> None:
        agent = self.folder.agent
        policy = self.models.view(agent.adapter).policy
        if batch.policy and not same_weights(batch.policy, policy):
            raise MageError(
                f"the logs were played by another policy ({batch.policy}) than "
                f"{agent.adapter or agent.model} is now ({policy}); play again with these weights"
            )

    def adopt(self, checkpoint: Path, members: list[Member]) -> None:
        """Make a population's champion this update's result, in place of any steps of our own."""
        self._adopted = checkpoint, members

    @override
    async def save(self, method: Method, metrics: Metrics) -> Metrics:
        champion, members = self._adopted or (None, [])
        update = int(champion.name) if champion else self.done + 1
        metrics = as_stored(metrics, update)
        if self.failed_groups:  # in a population, the champion's line may count some already
            metrics["failed_groups"] = metrics.get("failed_groups", 0) + self.failed_groups
        trained_on = read_state(champion).trained_on if champion else "".join(self._steps[-1:])
        state = State(trained_on=trained_on, metrics=metrics, members=members)

        def write(engine: Engine, draft: Path) -> None:
            if champion:
                shutil.copytree(champion / WEIGHTS["lora"], draft / WEIGHTS["lora"])
            else:
                self._on_every_rank("check_weights", (update,), engine)
                self._on_every_rank("save", (draft,), engine)
            if hasattr(method, "save"):
                (draft / METHOD_FOLDER).mkdir()
                method.save(draft / METHOD_FOLDER)

        self._appraisal.write()
        await on_engine(self.models.base, lambda e: self.folder.commit(update, partial(write, e), state))
        self._steps, self._adopted, self.failed_groups = [], None, 0
        self.played, self._appraisal = [], Appraisal()
        log.bind(**metrics).info("update")  # a method may have a metric called "event"
        return metrics

    def free_optimizer(self) -> None:
        """Give up the learner's memory. The next step reads it from the checkpoint."""
        self._learner = None

    @cached_property
    def _loss(self) -> Loss:
        """The loss of `[loss]`. It is built on first use, so that its keys stay unread otherwise."""
        return self.config.loss.total()

    def _on_every_rank(self, name: str, arguments: tuple[Any, ...], engine: Engine) -> Any:
        """Call a method of the `Learner`, here and on any other ranks. They follow the one made last."""
        from trainer.distributed.group import ProcessGroup
        from trainer.optim.learner import Learner, LearnerSpec

        group, config, folder = ProcessGroup.of_this_process(), self.config, self.folder
        if self._learner is None:
            spec = LearnerSpec(
                str(config.agent.model),
                LocalSettings(**{key: getattr(config.agent, key) for key in LocalSettings.model_fields}),
                config.optimizer,
                config.seed,
                folder.agent.adapter,
                folder.checkpoint,
                engine.backend.policy(None),
                folder.first_policy,
                folder.path,
            )
            if folder.checkpoint:
                mark_read(config.optimizer, *SHAPE_OF_CHECKPOINTS)  # they took effect in the first update
            group.broadcast(("import", list(imported_files())))  # a loss term may be from one of them
            group.broadcast(("start", spec))
            self._learner = Learner(spec, engine.backend, group, engine.stopping)
        if name in ("step", "descend"):
            self.has_learned = True
            engine.runner.forget()  # the KV cache is of the old policy, and training needs its memory
        group.broadcast((name, arguments))
        return getattr(self._learner, name)(*arguments)

    def _check_roles(self, adapter: str) -> None:
        from mage_sdk._internal.engine import read_adapter

        if lost := sorted(read_adapter(Path(adapter)).roles.keys() - set(self.config.optimizer.roles)):
            raise MageError(f"{adapter} has a LoRA for the role {lost[0]!r}; name it in optimizer.roles")

    def _check_tokens(self, samples: Sequence[Sample]) -> None:
        vocabulary = engine_of(self.models.base).backend.vocabulary
        for sample in samples:
            tokens = sample.row + [token for d in sample.decisions for token in d.allowed or (d.token,)]
            if min(tokens) < 0 or max(tokens) >= vocabulary:
                raise MageError(f"a log is damaged: it has a token id outside the model's {vocabulary:,}")


@asynccontextmanager
async def open_session(folder: TrainingFolder) -> AsyncIterator[LocalSession]:
    with offering_way_back(folder.path):
        async with open_training_models(folder) as models:
            yield LocalSession(folder, models)
