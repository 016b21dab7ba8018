"""Digests a script without the literal keys of its `Config`, which a resume compares as settings."""

import ast
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from mage_sdk.support.dependencies import parse_module
from mage_sdk.support.file_access import compute_digest


@lru_cache(maxsize=256)
def compute_script_digest(path: Path, file_digest: str) -> str | None:
    """Return None if the file constructs no `Config`, or if it no longer has `file_digest`."""
    module = parse_module(path)
    nodes = list(ast.walk(module))
    constructors = {name for node in nodes for name in _list_config_names(node)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in constructors]
    if not calls or compute_digest(path) != file_digest:
        return None
    for call in calls:
        call.keywords = [keyword for keyword in call.keywords if not _is_literal(keyword.value)]
    return sha256(ast.dump(module).encode()).hexdigest()[:16]


def _list_config_names(node: ast.AST) -> list[str]:
    """Return the names that an import gives to the arena's or the trainer's `Config`."""
    match node:
        case ast.ImportFrom(module="arena" | "trainer", level=0):
            return [alias.asname or alias.name for alias in node.names if alias.name == "Config"]
        case ast.alias(name="arena" | "trainer"):
            return [f"{node.asname or node.name}.Config"]
    return []


def _is_literal(node: ast.expr) -> bool:
    return not any(isinstance(child, ast.Name | ast.Lambda) for child in ast.walk(node))
