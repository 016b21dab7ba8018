"""The models that a run keeps open: the learner's, the other players', and the server that it plays on."""

from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from arena import Config as Tournament
from arena._internal import Budget, LogFile, mend_end, open_models
from mage_sdk import LocalModel, Model
from trainer.config.run import EDITOR, LEARNER, Config, in_validation
from trainer.store.folder import TrainingFolder

if TYPE_CHECKING:
    from trainer.serving import ServedPolicy


@dataclass
class Models:
    learner: Model
    """Without any adapter."""
    opponents: dict[str, Model]
    validation_opponents: dict[str, Model]
    served: ServedPolicy | None
    budget: Budget
    """It counts every call of these models that goes to a server, but not those of `served`."""
    editor: Model | None
    """A playbook's, unless that is the learner."""
    _views: dict[str, LocalModel] = field(default_factory=dict, init=False)

    @property
    def base(self) -> LocalModel:
        """The learner, in a run that trains its weights."""
        assert isinstance(self.learner, LocalModel)
        return self.learner

    def learner_with(self, adapter: str | None) -> Model:
        return self.view(adapter) if adapter else self.learner

    def view(self, adapter: str | None) -> LocalModel:
        """Return the base model with this adapter, which is read only once."""
        if adapter and adapter not in self._views:
            self._views[adapter] = self.base.with_adapter(adapter)
        return self._views[adapter] if adapter else self.base

    def keep_views(self, adapters: Collection[str | None]) -> None:
        self._views = {adapter: view for adapter, view in self._views.items() if adapter in adapters}

    def playing(self, adapter: str | None) -> AbstractAsyncContextManager[Model]:
        """Get the learner ready to play with this adapter, on the server if there is one."""
        if self.served and adapter:
            return self.served.with_adapter(adapter, self.view(adapter).policy)
        return nullcontext(self.served or self.learner_with(adapter))


@asynccontextmanager
async def open_training_models(folder: TrainingFolder) -> AsyncIterator[Models]:
    config = folder.recipe if isinstance(folder.recipe, Config) else None
    panel = config.validation.opponents if config and config.validation else {}
    others = config.other_players() if config else {}
    own = {LEARNER: folder.agent.model_copy(update={"adapter": None})}
    # Full tuning changes the base model, so an opponent may share it only under a LoRA.
    lineups = [own | others] if folder.recipe.optimizer.tune == "lora" else [others, own]
    async with AsyncExitStack() as stack:

        @cache
        def open_log(name: str) -> LogFile:
            mend_end(folder.path / name)
            return stack.enter_context(LogFile(folder.path / name))

        budget = Budget(config.budget_config() if config else Tournament(players={}), folder.path, open_log)
        models: dict[str, Model] = {}
        for lineup in lineups:
            models |= await stack.enter_async_context(open_models(lineup, budget.meter_of))
        learner, editor, served = models.pop(LEARNER), models.pop(EDITOR, None), None
        if config and config.serving:
            from trainer.serving import open_serving

            assert isinstance(learner, LocalModel)
            served = await stack.enter_async_context(open_serving(config, learner))
        validating = {name: models.pop(in_validation(name)) for name in panel if panel[name].model}
        yield Models(learner, models, validating, served, budget, editor)
