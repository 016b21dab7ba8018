"""An agent in training whose weights stay as they are, so its model may be served."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import override

from mage_sdk import Agent
from mage_sdk._internal import log
from trainer.models import Models, open_training_models
from trainer.protocol import Method
from trainer.session import BaseSession
from trainer.store.checkpoints import State
from trainer.store.frozen_folder import FrozenFolder
from trainer.store.metrics import Metrics, as_stored


class FrozenSession(BaseSession):
    """The session of a run that learns only what its agent is told: a playbook or a graph."""

    folder: FrozenFolder

    def __init__(self, folder: FrozenFolder, models: Models) -> None:
        super().__init__(folder, models)
        self._model = models.learner_with(folder.agent.adapter)

    @property
    @override
    def policy(self) -> Agent:
        return Agent(self._model, **self.folder.agent.settings())

    @property
    def model_id(self) -> str:
        return self._id_of(self._model)

    @override
    async def save(self, method: Method, metrics: Metrics) -> Metrics:
        failed = {"failed_groups": self.failed_groups} if self.failed_groups else {}
        metrics = as_stored(metrics | failed, self.done + 1)
        self.folder.commit(self.done + 1, self.folder.write_results, State(trained_on="", metrics=metrics))
        self.played, self.failed_groups, self.has_learned = [], 0, True
        log.info("update", update=self.done)  # the metrics may have lessons, which may hold users' words
        return metrics


@asynccontextmanager
async def open_frozen_session(folder: FrozenFolder) -> AsyncIterator[FrozenSession]:
    async with open_training_models(folder) as models:
        yield FrozenSession(folder, models)
