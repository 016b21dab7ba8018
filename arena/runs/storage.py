"""Writes files so that they survive a kill, and lets one process at a time write a folder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from io import FileIO
from pathlib import Path
from typing import Any, override

from filelock import FileLock, Timeout

from mage_sdk import MageError
from mage_sdk.support.files import open_replacement

_PACKAGES = ("mage-sdk", "open-spiel", "openai", "torch", "transformers", "peft")


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Lock `folder` for this process. The system frees the lock if it dies, so none is ever left stale."""
    if folder.exists() and not folder.is_dir():
        raise MageError(f"{folder} is a file, and the output needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise MageError(
            f"another process is writing to {folder}; wait for it, or choose another --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


def draft_of(path: Path) -> Path:
    """Return where `write_atomically` writes first. A kill may leave that file behind."""
    return path.with_name(f".{path.name}.draft")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in an error of the system that names no file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def write_atomically(path: Path, text: str) -> None:
    """Replace a file atomically, keeping its permissions. On failure it is unchanged."""
    with writing(path), open_replacement(path, draft_of(path)) as file:
        file.write(text.encode())


class LogFile(FileIO):
    """A log to append to. A line is written whole or, if the disk is full, not at all."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "a")
        self._path = path
        self.error: OSError | None = None
        """Why a line could not be written."""

    @override
    def write(self, line: Any) -> int:
        written = 0
        try:
            while written < len(line):
                written += super().write(line[written:])
        except OSError as error:
            self.error = error
            with writing(self._path):
                if written:
                    self.truncate(self.tell() - written)
                raise
        return written

    def sync(self) -> None:
        with writing(self._path):
            os.fsync(self.fileno())


def is_torn(line: bytes) -> bool:
    """Return whether this is a last line whose writer was killed, or is still writing it."""
    if line.endswith(b"\n") or b"\r" in line.rstrip():  # whole lines, however they are ended
        return False
    try:
        json.loads(line)
    except ValueError, RecursionError:
        return True
    return False


def whole_lines(path: Path) -> Iterator[tuple[int, bytes, int]]:
    """Yield the number, the bytes and the offset of each line of a log. A missing log has none."""
    if not path.exists():
        return
    offset = 0
    with path.open("rb", buffering=1 << 20) as file:
        for number, line in enumerate(file, start=1):
            if not (line.isspace() or is_torn(line)):
                yield number, line, offset
            offset += len(line)


def mend_end(path: Path) -> None:
    """End the log with a whole line. What a kill cut short is kept in a file beside it."""
    if not path.exists() or not path.stat().st_size:
        return
    with writing(path), path.open("r+b") as log:
        log.seek(-1, os.SEEK_END)
        if log.read(1) == b"\n":
            return
        log.seek(0)
        last = next(line for line in log if not line.endswith(b"\n"))
        if is_torn(last):
            with path.with_suffix(".torn").open("ab") as kept:
                kept.write(last + b"\n")
            log.truncate(log.tell() - len(last))
        else:
            log.write(b"\n")


def package_versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
