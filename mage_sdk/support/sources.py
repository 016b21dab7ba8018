"""Imports the user's Python files, and imports them again after they or their dependencies are edited."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import invalidate_caches
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from mage_sdk.support.dependencies import find_dependencies
from mage_sdk.support.errors import MageError, describe
from mage_sdk.support.file_access import (
    compute_digest,
    get_digest,
    install_audit_hook,
    loaded_digests,
    observe_file_access,
)
from mage_sdk.support.seeds import derive_seed

_imported: dict[Path, ModuleType] = {}
_source_paths: set[Path] = set()
"""Every file that `import_file` has executed, even if that failed."""
_added_directories: list[str] = []
"""The entries of `sys.path` that `import_file` added, newest first."""
_caches: list[Any] = []
_runs: set[object] = set()
"""A token for each run in progress, in any thread."""

source_hash = get_digest


def import_file(path: Path) -> ModuleType:
    """Import the file at the absolute `path`, unless that has been done."""
    if path not in _imported:
        if not path.is_file():
            raise MageError(f"{path}: no such file")
        source, name = path.read_bytes(), f"mage_file_{derive_seed(str(path)):x}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        _add_import_directory(path.parent)
        _source_paths.add(path)
        install_audit_hook()
        try:
            with observe_file_access():
                # Not through importlib, whose cached bytecode can be older than these bytes.
                exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            raise MageError(f"{path} cannot be imported: {describe(error)}") from error
        _imported[path] = module
        for dependency in find_dependencies(path):  # one may have been imported before the hook existed
            get_digest(dependency)
    return _imported[path]


def imported_files() -> dict[Path, ModuleType]:
    return dict(_imported)


def reload_edited() -> None:
    """Unload each imported file that was edited or has an edited dependency. A run in progress defers it."""
    if _runs:
        return
    edited_paths = {path for path, digest in list(loaded_digests.items()) if compute_digest(path) != digest}
    if not edited_paths:
        return
    closures = (_list_with_dependencies(path) for path in _source_paths)
    candidates = {path for closure in closures if closure & edited_paths for path in closure}
    stale_paths = {path for path in candidates if _list_with_dependencies(path) & edited_paths}
    module_paths = _get_module_paths()
    for name, path in module_paths.items():
        if path in stale_paths and name != "__main__":
            _unload_module(name, path)
    # A module that only the user's own program imports still runs its old code, so it keeps its digest.
    for path in edited_paths - {path for name, path in module_paths.items() if name in sys.modules}:
        del loaded_digests[path]
    if stale_paths:
        invalidate_caches()
        for cached in _caches:
            cached.cache_clear()


@contextmanager
def unchanging_code() -> Iterator[None]:
    """Load any edits now, and no more until the block ends, so that a run has one version of its code."""
    reload_edited()
    _runs.add(run := object())
    try:
        with observe_file_access():
            yield
    finally:
        _runs.remove(run)


def cached_until_reload[Function: Callable[..., Any]](function: Function) -> Function:
    _caches.append(lru_cache(maxsize=1024)(function))
    return cast(Function, _caches[-1])


def _list_with_dependencies(path: Path) -> set[Path]:
    return {path, *find_dependencies(path)} if path.suffix == ".py" else {path}


def _get_module_paths() -> dict[str, Path]:
    """Return the file of each imported module that has a digest. No lazy module attribute is evaluated."""
    names = {path.name for path in loaded_digests}
    modules = ((name, module) for name, module in list(sys.modules.items()) if type(module) is ModuleType)
    files = {name: Path(file) for name, module in modules if (file := vars(module).get("__file__"))}
    return {name: file.parent.resolve() / file.name for name, file in files.items() if file.name in names}


def _unload_module(name: str, path: Path) -> None:
    module = sys.modules.pop(name)
    _imported.pop(path, None)
    package_name, _, attribute = name.rpartition(".")
    if getattr(package := sys.modules.get(package_name), attribute, None) is module:
        delattr(package, attribute)  # or `from package import module` would return the old one
    with suppress(OSError):  # bytecode is validated by whole seconds, which misses a quick edit
        Path(cache_from_source(path)).unlink()


def _add_import_directory(directory: Path) -> None:
    """Let a file import its siblings, in preference to those of the same name beside another spec's file."""
    if _added_directories[:1] == [str(directory)]:
        return
    other_directories = [entry for entry in _added_directories if entry != str(directory)]
    for name, path in _get_module_paths().items() if other_directories else ():
        top_level = name.partition(".")[0]
        candidates = (directory / f"{top_level}.py", directory / top_level)
        import_roots = path.parents[name.count(".") + (path.stem == "__init__") :][:1]
        if any(str(root) in other_directories for root in import_roots) and any(map(Path.exists, candidates)):
            del sys.modules[name]
    for entry in _added_directories:
        with suppress(ValueError):
            del sys.path[-1 - sys.path[::-1].index(entry)]
    _added_directories[:] = [str(directory), *other_directories]
    sys.path += _added_directories
