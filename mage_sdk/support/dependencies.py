"""Finds the user's modules and data files that a file of user code depends on.

Imports are read from the syntax tree, so one inside a function counts before it runs. Data files and dynamic
imports are known once they have been observed. A script's top level runs before anything observes it, so the
files that it reads by a literal name are taken from the syntax tree too.
"""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

from mage_sdk.support.file_access import (
    get_digest,
    get_read_paths,
    get_written_paths,
    install_audit_hook,
    is_data_file,
    is_user_file,
)

_WRITE_MODE = re.compile(r"[bt]?([wax]|r[bt]?\+)[bt+]*")


def find_dependencies(source_path: Path, known_paths: Iterable[Path] = ()) -> set[Path]:
    """Return the user files that `source_path` imports or has read, transitively, and the `known_paths`.

    A file that the same code or this package writes, such as a cache or a log, is not a dependency.
    """
    install_audit_hook()
    found_paths, pending_paths = {source_path}, [source_path]
    while pending_paths:
        module_path = pending_paths.pop()
        direct_paths = {*_find_imported_paths(module_path, source_path.parent), *get_read_paths(module_path)}
        direct_paths.update(_find_literal_data_paths(module_path))
        pending_paths += (path for path in direct_paths - found_paths if path.suffix == ".py")
        found_paths |= direct_paths
    return found_paths.union(known_paths) - get_written_paths(found_paths) - {source_path}


def _find_imported_paths(module_path: Path, source_directory: Path) -> Iterator[Path]:
    for level, parts in _parse_imports(module_path, get_digest(module_path)):
        directories = (
            module_path.parents[level - 1 : level]
            if level
            else _list_import_roots(parts[0], source_directory)
        )
        candidates = (_find_module_paths(directory, parts) for directory in directories)
        yield from filter(is_user_file, next(filter(None, candidates), ()))


def _list_import_roots(name: str, source_directory: Path) -> Iterator[Path]:
    """Yield the directories that may hold the top-level module `name`."""
    if name in sys.stdlib_module_names:
        return
    yield source_directory
    if file := getattr(sys.modules.get(name), "__file__", None):  # an editable install is not on `sys.path`
        yield Path(file).parents[Path(file).stem == "__init__"].resolve()
    else:
        yield from (Path(entry).resolve() for entry in sys.path)


def _find_module_paths(directory: Path, parts: Sequence[str]) -> list[Path]:
    """Return the file of each package and module in a dotted name. Its last part may be an attribute."""
    prefixes = (directory.joinpath(*parts[: index + 1]) for index in range(len(parts)))
    candidates = (path for prefix in prefixes for path in (prefix / "__init__.py", prefix.with_suffix(".py")))
    return list(filter(Path.is_file, candidates))


def _find_literal_data_paths(module_path: Path) -> Iterator[Path]:
    for name in _parse_data_names(module_path, get_digest(module_path)):
        candidates = (Path(os.path.normpath(base / name)) for base in (module_path.parent, Path.cwd()))
        yield from (path for path in candidates if is_data_file(path, module_path) and is_user_file(path))


@lru_cache(maxsize=4096)
def _parse_data_names(path: Path, digest: str) -> frozenset[str]:
    """Return the string literals of each top-level statement that calls `open` or a `read_*` function."""
    names = set[str]()
    for statement in parse_module(path).body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.With):
            continue
        roots = statement.items if isinstance(statement, ast.With) else [statement]
        nodes = [node for root in roots for node in ast.walk(root)]
        callees = (ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call))
        constants = sorted(
            (n for n in nodes if isinstance(n, ast.Constant)), key=lambda n: (n.lineno, n.col_offset)
        )
        literals = [node.value for node in constants if isinstance(node.value, str)]
        is_read = any(callee == "open" or callee.startswith("read_") for callee in callees)
        if is_read and not any(map(_WRITE_MODE.fullmatch, literals)):
            names.update(literals, accumulate(literals, os.path.join))  # as in `ROOT / "data" / "x.json"`
    return frozenset(names)


def parse_module(path: Path) -> ast.Module:
    """Return the syntax tree of a file. It is empty if the file is unreadable or is not valid Python."""
    try:
        return ast.parse(path.read_bytes() if path.suffix == ".py" else b"")
    except OSError, SyntaxError, ValueError:  # running the file reports it
        return ast.Module([], [])


@lru_cache(maxsize=4096)
def _parse_imports(path: Path, digest: str) -> frozenset[tuple[int, tuple[str, ...]]]:
    """Return the relative level and the dotted name of each import in the version with this `digest`."""
    imports = set[tuple[int, tuple[str, ...]]]()
    for node in ast.walk(parse_module(path)):
        if isinstance(node, ast.Import):
            imports.update((0, tuple(alias.name.split("."))) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            imports.update((node.level, (*package, alias.name)) for alias in node.names)
    return frozenset(imports)
