"""The folder of a run that changes no weights. What it learns is among its agent's settings."""

import shutil
from pathlib import Path
from typing import override

from arena._internal import PlayerConfig
from mage_sdk._internal import WEIGHTS, SavedAgent, ServedSettings
from trainer.store.folder import TrainingFolder


class FrozenFolder(TrainingFolder):
    @override
    def agent_at(self, update: int) -> PlayerConfig:
        return self.recipe.agent.model_copy(update=self._learned_at(update))

    def write_results(self, draft: Path) -> None:
        """Fill a new checkpoint. It gets a copy of any adapter, so that the folder is an agent by itself."""
        if adapter := self.recipe.agent.adapter:
            from mage_sdk._internal.engine import read_adapter

            for role in ("", *read_adapter(Path(adapter)).roles):
                (copy := draft / WEIGHTS["lora"] / role).mkdir()
                for file in Path(adapter, role).glob("adapter_*"):
                    shutil.copyfile(file, copy / file.name)

    @override
    def _saved_agent(self) -> SavedAgent:
        saved, agent = super()._saved_agent(), self.recipe.agent
        saved.format, saved.tune = 2, "lora" if agent.adapter else "none"
        if agent.kind == "served":
            saved.served = ServedSettings(**{key: getattr(agent, key) for key in ServedSettings.model_fields})
            saved.dtype = None
        return saved

    @override
    def _results(self, checkpoint: Path) -> list[Path]:
        return list(filter(Path.is_file, checkpoint.glob(f"{WEIGHTS['lora']}/**/*")))
