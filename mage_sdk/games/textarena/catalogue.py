"""Finds a TextArena game, and refuses one that would reach the network, before any of its code runs."""

import re
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from mage_sdk.games.textarena.repairs import REPAIRS, import_repaired
from mage_sdk.support.errors import MageError, require_extra, unknown

_OUTSIDE_NEEDS = {
    r"\bnltk\b|EnglishDictionary": "it downloads word lists",
    r"OpenRouter": "it calls a hosted model",
    r"\bbabyai": "it needs BabyAI, which TextArena does not install",
}


@dataclass(frozen=True)
class Entry:
    family: str
    """The game's folder in TextArena. Several ids may share one."""
    kind: type
    arguments: dict[str, Any]
    action_wrappers: list[type]


def ids() -> list[str]:
    """Return the games' ids, without the `-raw` and `-train` forms, which only word a prompt differently."""
    return sorted(name for name in _registry() if not name.endswith(("-raw", "-train")))


def find(name: str) -> Entry:
    if name not in ids():
        raise MageError(unknown("TextArena game", name, ids()))
    import textarena

    spec = _registry()[name]
    family, kind = "", spec.entry_point
    if isinstance(kind, str):
        if kind.startswith("textarena.envs."):
            family = kind.split(".")[2]
            _import_if_self_contained(kind.partition(":")[0], family)
        kind = resolve_name(kind)
    wrappers = [each for each in spec.default_wrappers or () if issubclass(each, textarena.ActionWrapper)]
    return Entry(family, kind, spec.kwargs, wrappers)


def _registry() -> dict[str, Any]:
    require_extra("textarena", "textarena")
    from textarena.envs.registration import ENV_REGISTRY

    return dict(ENV_REGISTRY)


def _import_if_self_contained(module: str, family: str) -> None:
    """Import a game unless its source shows an outside need. Some games download as they are imported."""
    package = find_spec("textarena")
    assert package and package.origin
    file = Path(package.origin).parents[1].joinpath(*module.split(".")).with_suffix(".py")
    if not file.is_file():
        raise MageError("TextArena lists it, but does not ship its code")
    source = file.read_text("utf-8")
    for mark, reason in _OUTSIDE_NEEDS.items():
        if re.search(mark, source):
            raise MageError(reason)
    try:
        import_module(module)
    except SyntaxError:
        import_repaired(module, file, REPAIRS.get(family, {}))
