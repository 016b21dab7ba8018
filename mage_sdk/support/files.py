"""Replaces files atomically."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_replacement(path: Path, temporary_path: Path) -> Iterator[BinaryIO]:
    """Open `temporary_path` for writing, and rename it to `path` when the block succeeds.

    It has the mode and the group of an existing `path` before any data is written, and its owner too if this
    process may set that. On failure, `path` is unchanged and `temporary_path` is deleted.
    """
    try:
        temporary_path.unlink(missing_ok=True)  # a killed writer may have left it with another mode
        mode = 0o600 if path.exists() else 0o666
        with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            _copy_permissions(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def _copy_permissions(source: Path, target: Path) -> None:
    # A file system without permissions, such as FAT, refuses both calls.
    with suppress(FileNotFoundError, PermissionError):
        status = source.stat()
        if hasattr(os, "chown"):
            with suppress(OSError):
                os.chown(target, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        shutil.copymode(source, target)
