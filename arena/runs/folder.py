"""Reads a run folder. Nothing that the folder names is run or imported."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from arena.config.tournament import Config
from arena.runs.storage import whole_lines
from mage_sdk import MageError, Transcript
from mage_sdk._internal import Precision, read_file, read_versioned

RUN_FILE = "run.json"
MATCHES_FILE = "matches.jsonl"
ERRORS_FILE = "errors.jsonl"
SPENDING_FILE = "spending.jsonl"
REPORT_FILE = "report.html"
EPISODES, PENDING = "episodes", "pending"
"""The folders of a recording, which has them in place of the logs."""
Stop = Literal["answered", "cap", "budget"]


class Manifest(BaseModel):
    format: Literal[1] = 1
    config: Config
    policies: dict[str, str]
    """By player, for the models that have an id before they are called."""
    dtypes: dict[str, Precision] = Field(default_factory=dict, exclude_if=lambda dtypes: not dtypes)
    """By player, for the local models that the arena opened."""
    sources: dict[str, str]
    """The digests of the user's code and data, as `arena.runs.code_digests` describes them."""
    accepted_code_changes: list[str] = Field(default_factory=list, exclude_if=lambda files: not files)
    """The files that were edited between matches, under `accept_code_changes`."""
    scheduled: int
    """Under `until`, the most that there can be, until the run has its answer or has met its cap."""
    stopped: Stop | None = Field(default=None, exclude_if=lambda stop: stop is None)
    """Why a run with `until` last stopped."""
    versions: dict[str, str]
    recorded_range: tuple[float, float] | None = Field(default=None, exclude_if=lambda bounds: bounds is None)
    """Only a recording has it: the reward range of an application's episodes."""


@dataclass(frozen=True)
class Log:
    """A tournament's finished matches."""

    path: Path

    def lines(self) -> Iterator[tuple[int, bytes, int]]:
        """Yield the number, the bytes and the offset of each line."""
        return whole_lines(self.path)

    def read(self, number: int, line: bytes) -> Transcript:
        return read_line(self.path, number, line)

    def read_again(self, number: int, offset: int) -> Transcript | None:
        with self.path.open("rb") as file:
            file.seek(offset)
            return self.read(number, file.readline())

    def place(self, number: int) -> str:
        return f"{self.path}, line {number}"

    def repeated(self, number: int, first: int) -> MageError:
        return MageError(f"{self.place(number)} repeats the match on line {first}; delete one of them")


class EpisodeFiles:
    """A recording's episodes, read as a `Log` is. One may be erased at any time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names = sorted(path.name for path in folder.glob("[!.]*.json"))

    def lines(self) -> Iterator[tuple[int, bytes, int]]:
        for number, name in enumerate(self._names):
            with suppress(FileNotFoundError):
                yield number, (self._folder / name).read_bytes(), 0

    def read(self, number: int, line: bytes) -> Transcript:
        return read_versioned(Transcript, line, self.place(number))

    def read_again(self, number: int, offset: int) -> Transcript | None:
        with suppress(FileNotFoundError):
            return read_file(Transcript, self._folder / self._names[number])
        return None

    def place(self, number: int) -> str:
        return str(self._folder / self._names[number])

    def repeated(self, number: int, first: int) -> MageError:
        return MageError(f"{self.place(number)} repeats {self._names[first]}; delete one of them")


@dataclass(frozen=True)
class Run:
    """A run folder, of a tournament or of a recording. `load_run` opens one.

    A method that meets a damaged line raises `MageError`, with that line's number.

    Attributes:
        folder: Where it is.
        manifest: What its `run.json` holds.
    """

    folder: Path
    manifest: Manifest

    @property
    def config(self) -> Config:
        """The resolved config that it was played under."""
        return self.manifest.config

    @property
    def is_recording(self) -> bool:
        """Whether a `Recorder` wrote it, and not a tournament."""
        return self.manifest.recorded_range is not None

    def _log(self) -> Log | EpisodeFiles:
        return EpisodeFiles(self.folder / EPISODES) if self.is_recording else Log(self.folder / MATCHES_FILE)

    def transcripts(self) -> Iterator[Transcript]:
        """Yield the finished matches, in the order of the log, read one at a time."""
        log = self._log()
        lines: dict[str, int] = {}
        for number, line, _ in log.lines():
            transcript = log.read(number, line)
            if (first := lines.setdefault(transcript.match, number)) != number:
                raise log.repeated(number, first)
            if not transcript.error:
                yield transcript

    def failures(self) -> Iterator[Transcript]:
        """Yield each attempt of the present players that broke off, even if its match was finished later."""
        present = set(self.config.everyone)
        return (t for _, t in read_log(self.folder / ERRORS_FILE) if present.issuperset(t.players))

    def find(self, match: str) -> Transcript:
        """Return the match with this id, this start of an id (six characters or more), or this place from 0.

        Raises:
            MageError: There is no such match.
        """
        if match.isdecimal() and len(match) < 6:
            found = next(islice(self.transcripts(), int(match), None), None)
        else:
            logs = (self.transcripts(), self.failures()) if len(match) >= 6 else ()
            found = next((t for log in logs for t in log if t.match.startswith(match)), None)
        if found is None:
            raise MageError(f"{self.folder} has no match {match!r}; give an id, or a place in the log from 0")
        return found

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each player and episode, for a dataframe. A recording's rows have their tags."""
        return [
            row | {f"tags.{name}": value for name, value in transcript.tags.items() if self.is_recording}
            for transcript in self.transcripts()
            for row in _rows(transcript)
        ]


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open the run in `folder`. Its matches are read only when they are asked for.

    Raises:
        MageError: The folder holds no run, or its `run.json` is damaged or of a later format.
    """
    path = Path(folder).expanduser()
    if not (path / RUN_FILE).is_file():
        hint = f"; a training run keeps its logs in {path / 'updates'}" if (path / "updates").is_dir() else ""
        raise MageError(f"{path} is not a run folder: it has no {RUN_FILE}{hint}")
    return Run(path, read_file(Manifest, path / RUN_FILE))


def read_log(path: Path) -> Iterator[tuple[int, Transcript]]:
    return ((number, read_line(path, number, line)) for number, line, _ in whole_lines(path))


def read_line(path: Path, number: int, line: bytes) -> Transcript:
    try:
        return read_versioned(Transcript, line, f"{path}, line {number}")
    except MageError as error:
        remedy = "; delete that line, and resuming plays its match again"
        raise MageError(f"{error}{remedy * (' is damaged: ' in str(error))}") from None


def _rows(transcript: Transcript) -> Iterator[dict[str, Any]]:
    grouped_calls = defaultdict(list)
    for call in transcript.calls:
        grouped_calls[call.seat, call.episode].append(call)
    for seat, player in enumerate(transcript.players):
        others = transcript.players[:seat] + transcript.players[seat + 1 :]
        for index, episode in enumerate(transcript.episodes):
            calls = grouped_calls[seat, index]
            yield {
                "game": transcript.game,
                "match": transcript.match,
                "deal": transcript.deal,
                "player": player,
                "opponent": ", ".join(others) or None,
                "seat": seat,
                "episode": index,
                "reward": episode.rewards[seat],
                "success": seat in episode.successes,
                "forfeit": seat in episode.forfeits,
                "calls": len(calls),
                "invalid": sum(not call.valid for call in calls),
                "prompt_tokens": sum(call.prompt_tokens or 0 for call in calls),
                "reply_tokens": sum(call.reply_tokens or 0 for call in calls),
                "seconds": sum(call.seconds or 0 for call in calls),
            }
