"""The folder of a run that learns a playbook. A person may edit its `playbook.md`, and no edit is lost."""

import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from time import time_ns
from typing import Any, override

from arena._internal import PlayerConfig
from mage_sdk import MageError, MageWarning, Playbook
from mage_sdk._internal import AGENT_FILE, PLAYBOOK_FILE, SavedAgent, checkpoints_in, read_file
from trainer.config.recipe import Recipe
from trainer.config.run import Config
from trainer.store.frozen_folder import FrozenFolder


class PlaybookFolder(FrozenFolder):
    def __init__(self, path: Path, recipe: Recipe) -> None:
        super().__init__(path, recipe)
        if not self.done and (path / PLAYBOOK_FILE).exists():
            raise MageError(f"{path} has a {PLAYBOOK_FILE} that this run would replace; choose another --out")
        self._edited = self._read_edited()
        """What a person has made of the lessons since the newest checkpoint. The run goes on from that."""
        assert isinstance(recipe, Config) and recipe.playbook
        if (count := len(self.agent.playbook)) > (size := recipe.playbook.size):
            raise MageError(f"playbook.size is {size}, and {path / PLAYBOOK_FILE} has {count} lessons")

    @property
    @override
    def agent(self) -> PlayerConfig:
        agent = super().agent
        return agent if self._edited is None else agent.model_copy(update={"playbook": self._edited})

    @override
    def write_results(self, draft: Path) -> None:
        super().write_results(draft)
        self.revise(**(learned := self._next_learned()))  # they include what a person has edited
        self._edited = None
        Playbook(learned["playbook"]).save(draft / PLAYBOOK_FILE)

    @override
    def _learned_at(self, update: int) -> dict[str, Any]:
        lessons = Playbook.load(self.checkpoint_at(update) / PLAYBOOK_FILE).lessons
        return super()._learned_at(update) | {"playbook": lessons}

    @override
    def _results(self, checkpoint: Path) -> list[Path]:
        if self._edited is not None:
            return []
        return [*super()._results(checkpoint), checkpoint / PLAYBOOK_FILE]

    @override
    def publish(self) -> None:
        file = self.path / PLAYBOOK_FILE
        if self.checkpoint and self._edited is None and file.is_file() and not self._was_saved(file):
            kept = file.with_name(f"set-aside-{time_ns()}-{PLAYBOOK_FILE}")
            shutil.copy2(file, kept)  # not a rename, so that the new file inherits its mode
            warnings.warn(f"{file} gives way to this update's, and is kept as {kept.name}", MageWarning, 1)
        super().publish()

    def _was_saved(self, file: Path) -> bool:
        """Return whether a checkpoint has this very file."""
        saved = (checkpoint / PLAYBOOK_FILE for checkpoint in reversed(checkpoints_in(self.path).values()))
        return any(copy.is_file() and copy.read_bytes() == file.read_bytes() for copy in saved)

    def _read_edited(self) -> tuple[str, ...] | None:
        file = self.path / PLAYBOOK_FILE
        if not (self.checkpoint and file.is_file()):
            return None
        lessons, newest = Playbook.load(file).lessons, self.checkpoint / PLAYBOOK_FILE
        # The file is behind the newest checkpoint after a kill, and ahead of it after going back.
        with suppress(MageError, OSError):
            published = read_file(SavedAgent, self.path / AGENT_FILE).settings.playbook
            if lessons == published != Playbook.load(newest).lessons:
                return None
        return None if file.read_bytes() == newest.read_bytes() else lessons
