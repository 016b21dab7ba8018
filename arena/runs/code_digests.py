"""Writes and reads a manifest's `sources`: the digests of the user's files and of their dependencies.

A file's key is its name, or its path if another file has that name. A dependency's is `KEY > RELATIVE_PATH`.
A script that constructs a `Config` has two digests, separated by a space: of its bytes, and of its code.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from arena.runs.script_digest import compute_script_digest
from mage_sdk.support.dependencies import find_dependencies
from mage_sdk.support.file_access import get_digest

_SEPARATOR = " > "


def compute_code_digests(known_files: Mapping[Path, Iterable[str]]) -> dict[str, str]:
    """Return `sources` for these files. Each maps to the relative paths of dependencies seen earlier."""
    sources = {}
    for file, relative_paths in sorted(known_files.items()):
        if not (digest := get_digest(file)):  # code in a notebook has no file
            continue
        key = file.name if _has_unique_name(file, known_files) else str(file)
        sources[key] = _add_script_digest(file, digest)
        known_paths = (Path(os.path.normpath(file.parent / path)) for path in relative_paths)
        for path in sorted(find_dependencies(file, known_paths)):
            relative_path = path.relative_to(file.parent, walk_up=True) if path.drive == file.drive else path
            # A path outside the file's directory may be missing only because the project has moved.
            if (digest := get_digest(path)) or path.is_relative_to(file.parent):
                name = f"{key}{_SEPARATOR}{relative_path.as_posix()}"
                sources[name] = _add_script_digest(path, digest) or "missing"
    return sources


def is_same_version(first: str, second: str) -> bool:
    """Return whether two values of `sources` share a digest."""
    return not set(first.split()).isdisjoint(second.split())


def get_file_digests(sources: Mapping[str, str], file: Path, files: Collection[Path]) -> dict[str, str]:
    """Return the digests of `file`, which is one of `files`, and of its dependencies, by relative path."""
    key = file.name if str(file) not in sources and _has_unique_name(file, files) else str(file)
    prefix = key + _SEPARATOR
    digests = {
        name.removeprefix(prefix): digest for name, digest in sources.items() if name.startswith(prefix)
    }
    return {file.name: sources[key]} | digests if key in sources else {}


def _add_script_digest(path: Path, digest: str) -> str:
    return " ".join(filter(None, (digest, compute_script_digest(path, digest))))


def _has_unique_name(file: Path, files: Iterable[Path]) -> bool:
    return all(other == file or other.name != file.name for other in files)
