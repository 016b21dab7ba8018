"""Records, with an audit hook (PEP 578), which files user code reads and writes, and their digests."""

import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from hashlib import file_digest
from pathlib import Path
from types import FrameType
from typing import Any

MISSING_DIGEST = ""
_LARGE_FILE_BYTES = 1 << 20
_PACKAGE_PATHS = [Path(__file__).resolve().parents[2] / name for name in ("mage_sdk", "arena", "trainer")]
_SYSTEM_PATHS = [
    Path(path).resolve()
    for path in (sysconfig.get_path("stdlib"), "/dev", "/etc", "/proc", "/run/secrets", "/sys", "/usr/share")
]
_GENERATED_DIRECTORIES = frozenset({"site-packages", "dist-packages", "__pycache__"})
_THIS_PACKAGE = Path("<package>")

loaded_digests: dict[Path, str] = {}
"""The version of each file that this process uses. The file may have been edited since."""
_reads = defaultdict[Path, set[Path]](set)
_writes = defaultdict[Path, set[Path]](set)
"""Both are keyed by the module that made the access."""
_observers: list[object] = []


def is_user_file(path: Path) -> bool:
    """Return whether `path` is outside this package, the installed packages and the system directories."""
    return _resolve_user_file(str(path)) is not None


def is_data_file(path: Path, reader_path: Path) -> bool:
    """A hidden path holds credentials, and a `.py` file is opened to format a traceback.

    A cache is recognised by name, since it may be written at exit or by another process.
    """
    parts = (part for part in path.parts if part not in reader_path.parts)
    is_excluded = any(part.startswith(".") or "cache" in part.lower() for part in parts)
    # `Path.is_file` raises on a long name.
    return not is_excluded and path.suffix != ".py" and os.path.isfile(path)  # noqa: PTH113


def get_digest(path: Path) -> str:
    """Return the digest of the version of `path` that this process has loaded, or else of the file."""
    if path not in loaded_digests:
        loaded_digests[path] = compute_digest(path)
    return loaded_digests[path]


def compute_digest(path: Path) -> str:
    """Return the digest of the file as it is on disk, or `MISSING_DIGEST` if it cannot be read."""
    try:
        status = path.stat()
        # Two writes may have the same timestamp, so only a file that is slow to hash is cached by that.
        hash_file = _hash_file if status.st_size > _LARGE_FILE_BYTES else _hash_file.__wrapped__
        return hash_file(path, status.st_mtime_ns, status.st_size)
    except OSError:
        return MISSING_DIGEST


def get_read_paths(module_path: Path) -> set[Path]:
    """Return the data files that a module has read, and the modules that it has caused to execute."""
    return set(_reads.get(module_path, ()))


def get_written_paths(module_paths: Collection[Path]) -> set[Path]:
    """Return the files that these modules, or this package, have written."""
    return set[Path]().union(*(_writes.get(path, ()) for path in (_THIS_PACKAGE, *module_paths)))


def count_accessed_paths() -> int:
    return sum(map(len, [*_reads.values(), *_writes.values()]))


@contextmanager
def observe_file_access() -> Iterator[None]:
    """Record accesses from all threads until the block ends, once `install_audit_hook` has been called."""
    _observers.append(token := object())
    try:
        yield
    finally:
        _observers.remove(token)


@cache
def install_audit_hook() -> None:
    """Install the hook. It cannot be removed, so a process without user code never calls this."""
    sys.addaudithook(_handle_event)


def _handle_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("exec", "open", "os.rename"):
        return
    with suppress(OSError, ValueError):  # the audited call reports an invalid path itself
        if event == "exec":
            _record_execution(arguments[0], sys._getframe().f_back)
        elif _observers and event == "os.rename":
            _record_access(arguments[1], sys._getframe().f_back, is_write=True)
        elif _observers:
            is_write = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
            _record_access(arguments[0], sys._getframe().f_back, is_write=is_write)


def _record_execution(code: Any, frame: FrameType | None) -> None:
    filename = getattr(code, "co_filename", "")
    if filename.endswith(".py") and (path := _resolve_user_file(filename)):
        loaded_digests[path] = compute_digest(path)  # `importlib.reload` loads a new version
        if _observers and (caller := _find_caller(frame)) not in (None, _THIS_PACKAGE):
            _reads[caller].add(path)


def _record_access(file: Any, frame: FrameType | None, *, is_write: bool) -> None:
    caller = None if isinstance(file, int) else _find_caller(frame)
    if caller is None or (caller == _THIS_PACKAGE and not is_write):
        return
    if not (path := _resolve_user_file(str(Path(os.fsdecode(file)).absolute()))):
        return
    if is_write:
        _writes[caller].add(path)
    elif path not in _reads[caller] and is_data_file(path, caller):
        get_digest(path)
        _reads[caller].add(path)


def _find_caller(frame: FrameType | None) -> Path | None:
    """Return the innermost module on the stack that is not a third-party library."""
    while frame and not (caller := _classify_module(frame.f_code.co_filename)):
        frame = frame.f_back
    return caller if frame else None


@lru_cache(maxsize=4096)
def _classify_module(filename: str) -> Path | None:
    if not filename.endswith(".py"):
        return None
    is_in_package = any(map(Path(filename).resolve().is_relative_to, _PACKAGE_PATHS))
    return _THIS_PACKAGE if is_in_package else _resolve_user_file(filename)


@lru_cache(maxsize=4096)
def _resolve_user_file(filename: str) -> Path | None:
    """Return the absolute path of a user file. A symlink is kept, so that retargeting it is an edit."""
    path = Path(filename).parent.resolve() / Path(filename).name
    is_excluded = any(map(path.is_relative_to, (*_PACKAGE_PATHS, *_SYSTEM_PATHS)))
    return None if is_excluded or not _GENERATED_DIRECTORIES.isdisjoint(path.parts) else path


@lru_cache(maxsize=4096)
def _hash_file(path: Path, mtime_ns: int, size: int) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()[:16]
