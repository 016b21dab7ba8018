"""A training run's folder. The newest checkpoint is the truth, and all else follows from it."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from arena._internal import (
    RUN_FILE,
    PlayerConfig,
    hash_sources,
    package_versions,
    sole_writer,
    write_atomically,
)
from mage_sdk import MageError, MageWarning
from mage_sdk._internal import (
    AGENT_FILE,
    BEST_FILE,
    CHECKPOINTS,
    TRAINING_FILE,
    WEIGHTS,
    AgentSettings,
    Precision,
    SavedAgent,
    checkpoints_in,
    explained,
    precision_of,
    read_file,
    same_weights,
)
from mage_sdk.agents.stored_limits import restore_reflection_limits
from mage_sdk.support.files import open_replacement
from trainer.config.recipe import Recipe
from trainer.config.run import Config
from trainer.key_usage import track_overrides
from trainer.store.changes import keys_to_record, may_change
from trainer.store.checkpoints import State, discard, prune_checkpoints, read_state, write_checkpoint
from trainer.store.disk import writing
from trainer.store.integrity import MEMBERS, check_checkpoint, way_back
from trainer.store.manifest import ChangedSetting, Manifest, updates_behind
from trainer.store.metrics import (
    METRICS_FILE,
    VALIDATION_FILE,
    Metrics,
    append_once,
    read_lines,
    running_rewards,
    select_best_updates,
    start_tensorboard,
)
from trainer.store.rewind import LOGS, UPDATES, rewind, set_aside

LEARNED = ("playbook", "graph")
"""The agent's settings that an update may revise."""


class TrainingFolder:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path = path
        self.recipe = recipe
        self._plot: Callable[[Metrics], None] = lambda metrics: None
        self._earlier = read_file(Manifest, path / TRAINING_FILE) if (path / TRAINING_FILE).exists() else None
        for name in (RUN_FILE, AGENT_FILE, METRICS_FILE, CHECKPOINTS, MEMBERS, *LOGS, *WEIGHTS.values()):
            if not self._earlier and (path / name).exists():
                raise MageError(
                    f"{path} holds another run: it has {name} but no {TRAINING_FILE}; choose another --out"
                )
        self.done = max(checkpoints_in(path), default=0)
        if not self.done and (path / AGENT_FILE).exists():
            raise MageError(f"{path} has lost its {CHECKPOINTS}, so it cannot resume; choose another --out")
        self.first_policy: str | None = None
        """Of the model that the run began with, once it has begun."""
        self.earlier_updates = 0
        self._dtype: Precision | None = None
        self._revised: dict[str, Any] = {}
        self._learned: dict[int, dict[str, Any]] = {}
        """The settings of the checkpoint that was last asked for."""
        self._starts_over = False
        self._changes: list[ChangedSetting] = []
        self._accepted_files: list[str] = []
        self._manifest: Manifest | None = None
        self._recorded = self._earlier.changes if self._earlier else []
        if self._earlier:
            has_learned = self.done > 0 or any(map(checkpoints_in, (path / MEMBERS).glob("*")))
            try:
                changes = self._check_same_run(self._earlier, has_learned)
                self._changes = changes if has_learned else []
            except MageError:
                if has_learned:
                    raise
                # Nothing was learned, so a config that could not train may be mended.
                self._starts_over = True
        self.state = self._checked_state(self.checkpoint) if self.checkpoint else None
        with writing(path):
            rewind(path, self.done)
        self.validations = read_lines(path / VALIDATION_FILE)
        # Now, before a method that was given as an object has changed its own attributes.
        self._settings = self.recipe.model_dump(mode="json")
        if self.checkpoint:
            self._go_on_as(read_file(SavedAgent, self.checkpoint / AGENT_FILE))

    @property
    def checkpoint(self) -> Path | None:
        return self.checkpoint_at(self.done) if self.done else None

    @property
    def agent(self) -> PlayerConfig:
        """The learner as it stands."""
        return self.agent_at(self.done) if self.done else self.recipe.agent

    def checkpoint_at(self, update: int) -> Path:
        return self.path / CHECKPOINTS / f"{update:06}"

    def agent_at(self, update: int) -> PlayerConfig:
        model, adapter = self._saved_agent().weights(self.checkpoint_at(update))
        weights = {"model": model, "adapter": adapter}
        return self.recipe.agent.model_copy(update=weights | self._learned_at(update))

    def revise(self, **learned: Any) -> None:
        """Give the next checkpoint's agent this `playbook` or `graph`. All else of it stays as it is."""
        self._revised |= learned

    def log(self, kind: str, update: int) -> Path:
        """Return the run folder of an update's matches. `kind` is one of `LOGS`."""
        return self.path / kind / f"{update:06}"

    def begin(
        self, base_policy: str, policy: str, opponents: Mapping[str, str], validation: Mapping[str, str]
    ) -> None:
        """Pin the policies and record the config. Until now, nothing in the folder has changed."""
        earlier = None if self._starts_over else self._earlier
        manifest = Manifest(
            command=self.recipe.command,
            config=self._settings,
            base_policy=base_policy,
            opponents=opponents,
            validation_opponents=validation,
            sources=hash_sources(self._settings, earlier.identity if earlier else None),
            earlier_updates=earlier.earlier_updates if earlier else updates_behind(self.recipe.agent, policy),
            changes=[*(earlier.changes if earlier else ()), *self._changes],
            versions=package_versions(),
        )
        if self._starts_over:
            set_aside(self.log(UPDATES, 1))
            set_aside(self.path / MEMBERS)
        if self.done and earlier:
            if self.recipe.optimizer.tune == "lora" and not same_weights(earlier.base_policy, base_policy):
                raise MageError(f"{self.path} was trained on other weights of {self.recipe.agent.model}")
            earlier.identity.check_weights(manifest.identity, self.path)
            manifest.accepted_code_changes = sorted({*earlier.accepted_code_changes, *self._accepted_files})
            manifest.base_policy, manifest.versions = earlier.base_policy, earlier.versions
        self.first_policy, self.earlier_updates = manifest.base_policy, manifest.earlier_updates
        self._dtype, self._recorded = precision_of(policy), manifest.changes
        for change in manifest.changes:  # after a rewind, the next update is the first to have it
            change.update = min(change.update, self.done + 1)
        with writing(self.path):
            self._write_manifest(manifest)
            if self.recipe.tensorboard:
                self._plot = start_tensorboard(self.path)
        for change in self._changes:
            warnings.warn(f"{change.key} has changed, as {TRAINING_FILE} now records", MageWarning, 1)

    def commit(self, update: int, save_weights: Callable[[Path], None], state: State) -> None:
        def fill(draft: Path) -> None:
            save_weights(draft)
            saved = self._saved_agent()
            saved.settings = saved.settings.model_copy(update=self._next_learned())
            (draft / AGENT_FILE).write_text(saved.model_dump_json(indent=2) + "\n", "utf-8")

        every = self.recipe.checkpoint_every
        state = state.model_copy(update={"milestone": update // every > self.done // every})
        before = self.state.running_rewards if self.state else state.running_rewards  # a child inherits them
        state.running_rewards = running_rewards(before, state.metrics.get("reward_by_opponent", {}))
        with writing(self.path):
            self._update_sources()
            write_checkpoint(self.checkpoint_at(update), fill, state)
            self._learned, self._revised = {update: self._next_learned()}, {}
            self.done, self.state = update, state
            self.publish()
            self._plot(state.metrics)

    def record_validation(self, metrics: Metrics) -> None:
        self.validations.append({"update": self.done, **metrics})
        with writing(self.path):
            self._update_sources()
            append_once(self.path / VALIDATION_FILE, self.validations[-1])
            self._prune()
            self._plot({"update": self.done, "validation": metrics})

    def publish(self) -> None:
        """Bring the rest of the folder level with the newest checkpoint. Safe to repeat after a kill."""
        if not (self.checkpoint and self.state):
            return
        for source in [*self._results(self.checkpoint), self.checkpoint / AGENT_FILE]:
            target = self.path / source.relative_to(self.checkpoint)
            target.parent.mkdir(parents=True, exist_ok=True)
            with source.open("rb") as original, open_replacement(target, self.path / ".draft") as copy:
                shutil.copyfileobj(original, copy)
        append_once(self.path / METRICS_FILE, self.state.metrics)
        self._prune()

    def _write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.path / TRAINING_FILE, manifest.model_dump_json(indent=2) + "\n")
        self._manifest = manifest

    def _update_sources(self) -> None:
        """Record the data files that user code has read since the manifest was written."""
        if manifest := self._manifest:
            sources = hash_sources(self._settings, manifest.identity)
            if sources != manifest.sources:
                self._write_manifest(manifest.model_copy(update={"sources": sources}))

    def _learned_at(self, update: int) -> dict[str, Any]:
        """Return a checkpoint's values of the settings that a run may learn."""
        if update not in self._learned:
            settings = read_file(SavedAgent, self.checkpoint_at(update) / AGENT_FILE).settings
            self._learned = {update: {key: getattr(settings, key) for key in LEARNED}}
        return self._learned[update]

    def _next_learned(self) -> dict[str, Any]:
        agent = self.agent
        return {key: getattr(agent, key) for key in LEARNED} | self._revised

    def _results(self, checkpoint: Path) -> list[Path]:
        """Return the checkpoint's files that hold what was learned."""
        return list(filter(Path.is_file, (checkpoint / WEIGHTS[self.recipe.optimizer.tune]).rglob("*")))

    def _prune(self) -> None:
        found, file = checkpoints_in(self.path), self.path / CHECKPOINTS / BEST_FILE
        needed = set(list(found)[-2:])  # the newest may yet turn out to be damaged, or to have diverged
        needed.update(change.update - 1 for change in self._recorded)  # so may a change prove harmful
        if validated := [line for line in self.validations if line["update"] in found]:
            best = select_best_updates(validated)
            text = f"{best[-1]}\n"
            if not file.is_file() or file.read_bytes() != text.encode():
                write_atomically(file, text)
            needed.update(best)
        else:
            file.unlink(missing_ok=True)
        if isinstance(config := self.recipe, Config):
            needed.update(config.snapshots.after(self.done) if config.snapshots else ())
            for kind in LOGS:
                for log in sorted((self.path / kind).glob("[0-9]" * 6))[: -config.keep_logs]:
                    if int(log.name) < self.done:
                        discard(log)
        prune_checkpoints(self.path, self.recipe.keep_checkpoints, needed)

    def _checked_state(self, checkpoint: Path) -> State:
        """Return the newest checkpoint's state, once all of its files are known to be sound."""
        try:
            state = read_state(checkpoint)
            check_checkpoint(checkpoint)
        except MageError as error:
            if "upgrade mage-sdk" in str(error):  # a later release wrote it, and it is not damaged
                raise
            raise MageError(f"{error}; restore it, or {way_back(self.path)}") from None
        return state

    def _check_same_run(self, earlier: Manifest, has_learned: bool) -> list[ChangedSetting]:
        """Refuse the config of another run. Return what this one changes in how it learns."""
        if earlier.command != self.recipe.command:
            raise MageError(
                f"{self.path} holds another run, made by `trainer {earlier.command}`; choose another --out"
            )
        # Read through today's schema, so that a key added since then counts as its default.
        with explained(type(self.recipe), f"{self.path / TRAINING_FILE} is damaged"):
            before = type(self.recipe).model_validate(earlier.config)
        if has_learned:
            self.recipe = restore_reflection_limits(self.recipe, before)
            track_overrides(self.recipe)
        # Its logs are played by the last checkpoint, which their policy proves.
        if self.recipe.command == "update" and self.done:
            first = {"model": before.agent.model, "adapter": before.agent.adapter}
            self.recipe = self.recipe.model_copy(update={"agent": self.recipe.agent.model_copy(update=first)})
        old, new = before.model_dump(mode="json"), self.recipe.model_dump(mode="json")
        identity = earlier.model_copy(update={"config": old}).identity
        changes = identity.check_settings(new, self.path, may_change)
        self._accepted_files = identity.check_code(
            new, self.path, accept_changes=self.recipe.accept_code_changes
        )
        return [
            ChangedSetting(
                update=self.done + 1, key=f"{table}.{key}", old=old[table].get(key), new=new[table].get(key)
            )
            for table, key in keys_to_record(changes)
        ]

    def _go_on_as(self, saved: SavedAgent) -> None:
        """Keep the learner's precision and chat format, whatever the defaults are here and now."""
        agent = self.recipe.agent
        dtype = saved.dtype_for(agent.dtype)
        if saved.dtype not in (None, dtype):
            raise MageError(
                f"{self.path} holds another run: it trains in {saved.dtype}, and agent.dtype is now "
                f"{agent.dtype}; change it back, or choose another --out"
            )
        kept = {"chat_format": saved.settings.chat_format, **({} if saved.served else {"dtype": dtype})}
        self.recipe = self.recipe.model_copy(update={"agent": agent.model_copy(update=kept)})

    def _saved_agent(self) -> SavedAgent:
        """Return a checkpoint's `agent.json`, with the settings that the run began with."""
        agent = self.recipe.agent
        settings = AgentSettings(**agent.settings())
        return SavedAgent(
            base_model=str(agent.model), tune=self.recipe.optimizer.tune, settings=settings, dtype=self._dtype
        )


@contextmanager
def open_training(
    path: str | os.PathLike[str], recipe: Recipe, kind: type[TrainingFolder] = TrainingFolder
) -> Iterator[TrainingFolder]:
    folder = Path(path).expanduser()
    with sole_writer(folder):
        training = kind(folder.resolve(), recipe)
        with writing(training.path):
            training.publish()
        yield training
