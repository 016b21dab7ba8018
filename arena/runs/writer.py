"""Starts or resumes a run folder, and appends to its logs."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import monotonic

from arena.config.schedule import count_matches, fixtures
from arena.config.tournament import MAX_MATCHES, Config
from arena.runs.folder import ERRORS_FILE, MATCHES_FILE, RUN_FILE, Manifest, Run, Stop, load_run
from arena.runs.identity import Identity, KeyPath, hash_sources, tournament_may_change
from arena.runs.storage import LogFile, mend_end, package_versions, sole_writer, write_atomically
from mage_sdk import MageError, MageWarning, Transcript
from mage_sdk._internal import TRAINING_FILE, Precision, portable
from mage_sdk.agents.stored_limits import restore_reflection_limits
from mage_sdk.support.components import list_bound_values
from mage_sdk.support.file_access import count_accessed_paths
from mage_sdk.support.redaction import omit_quoted_values


class RunWriter:
    def __init__(self, folder: Path, config: Config, files: ExitStack) -> None:
        self.scheduled = count_matches(config)
        self.finished: set[str] = set()
        self._played: set[str] = set()
        self._played_games: set[str] = set()
        self._accepted_files: list[str] = []
        self._accessed_path_count = 0
        self._next_sources_update = 0.0
        self._folder = folder
        self._config = config
        self._settings = config.model_dump(mode="json")
        self._files = files
        self._logs: dict[str, LogFile] = {}
        self._earlier: Manifest | None = None
        if (folder / RUN_FILE).exists():
            self._resume(load_run(folder))
        elif found := next(
            (name for name in (MATCHES_FILE, TRAINING_FILE) if (folder / name).exists()), None
        ):
            raise MageError(
                f"{folder} holds another run: it has {found} but no {RUN_FILE}; choose another --out"
            )

    def _resume(self, run: Run) -> None:
        if run.is_recording:
            raise MageError(f"{self._folder} holds an application's recording; choose another --out")
        rounds = set()
        for transcript in run.transcripts():
            rounds.add(round_ if isinstance(round_ := transcript.tags.get("round"), int) else MAX_MATCHES)
            self.finished.add(transcript.match)
            self._played.update(transcript.players)
            self._played_games.add(transcript.game)
        if not self.finished:  # nothing is at stake, so a config that could not play may be mended
            return
        self._config = restore_reflection_limits(self._config, run.config)
        self._settings = self._config.model_dump(mode="json")
        pinned = {
            key: {name: value for name, value in getattr(run.manifest, key).items() if name in self._played}
            for key in ("policies", "dtypes")
        }
        self._earlier = run.manifest.model_copy(update=pinned)
        may_change = partial(tournament_may_change, self._played)
        identity = Identity.of_tournament(self._earlier)
        identity.check_settings(self._settings, self._folder, may_change)
        deals = range(min(self._config.matches, max(rounds) + 1))  # a cap may lie far beyond them
        if foreign := self.finished.difference(f.match for f in fixtures(self._config, rounds=deals)):
            log = self._folder / MATCHES_FILE
            raise MageError(f"{log} holds the match {min(foreign)}, which is of another run; delete its line")
        self._accepted_files = identity.check_code(
            self._settings,
            self._folder,
            accept_changes=self._config.accept_code_changes,
            has_results=self._has_results,
        )

    def _has_results(self, path: KeyPath) -> bool:
        """Return whether the game or the player that has the key `path` is in a finished match."""
        if path[0] == "games":
            return portable(self._config.games[int(path[1])].game) in self._played_games
        return path[1] in self._played

    def in_earlier_precision(self) -> Config:
        """Return the config with each `dtype = "auto"` as it has played here, whatever machine this is."""
        if not (self._earlier and (dtypes := self._earlier.dtypes)):
            return self._config
        tables = {
            table: {
                name: player.model_copy(update={"dtype": dtypes[name]})
                if name in dtypes and player.dtype == "auto"
                else player
                for name, player in getattr(self._config, table).items()
            }
            for table in ("players", "opponents")
        }
        return self._config.model_copy(update=tables)

    def begin(self, policies: Mapping[str, str], dtypes: Mapping[str, Precision]) -> None:
        """Pin the policies and record the config. Until now, nothing in the folder has changed."""
        manifest = Manifest(
            config=self._config,
            policies=policies,
            dtypes=dtypes,
            sources=hash_sources(
                self._settings, Identity.of_tournament(self._earlier) if self._earlier else None
            ),
            scheduled=self.scheduled,
            versions=package_versions(),
        )
        if earlier := self._earlier:
            Identity.of_tournament(earlier).check_weights(Identity.of_tournament(manifest), self._folder)
            for name in (dtypes.keys() & earlier.policies.keys()) - earlier.dtypes.keys():
                if earlier.config.everyone[name].dtype == "auto":
                    unknown = f"{self._folder} does not say in which precision {name} has played"
                    warnings.warn(f"{unknown}; it goes on in {dtypes[name]}", MageWarning, 1)
            manifest.policies |= earlier.policies
            manifest.dtypes |= earlier.dtypes
            manifest.accepted_code_changes = sorted({*earlier.accepted_code_changes, *self._accepted_files})
            manifest.versions = earlier.versions
        elif (errors := self._folder / ERRORS_FILE).exists():
            errors.replace(errors.with_suffix(".old"))
        self._write(manifest)
        self._files.callback(self._update_sources)
        self.log(MATCHES_FILE)

    def _update_sources(self) -> None:
        """Record the data files that user code has read since the last call."""
        if (count := count_accessed_paths()) == self._accessed_path_count:
            return
        started, self._accessed_path_count = monotonic(), count
        sources = hash_sources(self._settings, Identity.of_tournament(self._manifest))
        if sources != self._manifest.sources:
            self._write(self._manifest.model_copy(update={"sources": sources}))
        # A game may read a new file in every match, so this is limited to a tenth of the time.
        self._next_sources_update = started + 10 * (monotonic() - started)

    def end(self, stopped: Stop) -> None:
        """Record why a run with `until` has stopped. Unless it was the budget, no other match is due."""
        self.log(MATCHES_FILE).sync()
        scheduled = self.scheduled if stopped == "budget" else len(self.finished)
        self._write(self._manifest.model_copy(update={"stopped": stopped, "scheduled": scheduled}))

    def _write(self, manifest: Manifest) -> None:
        self._manifest = manifest
        write_atomically(self._folder / RUN_FILE, manifest.model_dump_json(indent=2) + "\n")

    def append(self, transcript: Transcript) -> None:
        if monotonic() >= self._next_sources_update:
            self._update_sources()
        transcript = self._redact_error(transcript)
        log = self.log(ERRORS_FILE if transcript.error else MATCHES_FILE)
        log.write(transcript.model_dump_json().encode() + b"\n")
        if not transcript.error:
            self.finished.add(transcript.match)
        elif error := next((log.error for log in self._logs.values() if log.error), None):
            raise error  # it was the log of spending that broke the match off, as it would all others

    def _redact_error(self, transcript: Transcript) -> Transcript:
        """Omit bound arguments from an error message. An HTTP error often quotes a URL with its key."""
        if not transcript.error:
            return transcript
        players = self._config.everyone.values()
        components = (c for p in players for c in (p.external, p.strategy, p.wording, p.backend, *p.tools))
        message = omit_quoted_values(transcript.error.message, map(list_bound_values, components))
        return transcript.model_copy(
            update={"error": transcript.error.model_copy(update={"message": message})}
        )

    def log(self, name: str) -> LogFile:
        if name not in self._logs:
            mend_end(self._folder / name)
            log = self._logs[name] = self._files.enter_context(LogFile(self._folder / name))
            self._files.callback(log.sync)
        return self._logs[name]


@contextmanager
def open_run(folder: Path, config: Config) -> Iterator[RunWriter]:
    with sole_writer(folder), ExitStack() as files:
        yield RunWriter(folder, config, files)
