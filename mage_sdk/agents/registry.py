"""Finds the strategy, the wording and the tools that an agent's settings name."""

from functools import lru_cache, partial
from inspect import isroutine
from pathlib import Path
from typing import Any, cast

from mage_sdk.agents.exploring import Exploring
from mage_sdk.agents.planning import Planning
from mage_sdk.agents.reflection import Reflective
from mage_sdk.agents.settings import AgentSettings
from mage_sdk.agents.strategy import Strategy
from mage_sdk.agents.tool_use import Toolbox
from mage_sdk.agents.wording import Wording, WordingV2
from mage_sdk.support.components import build
from mage_sdk.support.errors import MageError
from mage_sdk.support.redaction import reject_redacted_arguments
from mage_sdk.support.sources import cached_until_reload
from mage_sdk.support.specs import Factory, Spec
from mage_sdk.tools.tool import Tool, tool_of

BUILT_IN: dict[str, dict[str, Factory]] = {
    "strategy": {"reflection": Reflective, "plan": Planning, "explore": Exploring},
    "wording": {"v1": Wording, "v2": WordingV2},
}
_NEEDS = {"strategy": ("move", "end_episode"), "wording": ("about_match",)}
_described = lru_cache(maxsize=256)(tool_of)


def strategy_of(settings: AgentSettings) -> Strategy:
    return cast(Strategy, _load("strategy", settings.strategy))


def wording_of(settings: AgentSettings) -> Wording:
    return cast(Wording, _load("wording", settings.wording))


def toolbox_of(settings: AgentSettings) -> Toolbox | None:
    if not settings.tools:
        return None
    toolbox = Toolbox([*map(_tool, settings.tools)], wording_of(settings), settings.tool_timeout)
    if settings.decide in ("choose", "score"):
        toolbox.choices  # noqa: B018 - a tool that cannot be chosen fails here, before any play
    return toolbox


def _tool(given: Any) -> Tool:
    """Describe a function only once, since every match asks for it. An object may not be hashable."""
    if isinstance(given, Tool):
        return given
    if isinstance(given, str):
        return _tool_in_file(given, Path.cwd())
    if isinstance(given, type) or not callable(given):
        raise MageError(f"a tool is a function, or a spec such as 'mine.py:lookup', not {given!r:.60}")
    return _described(given) if isroutine(given) or isinstance(given, partial) else tool_of(given)


@cached_until_reload
def _tool_in_file(text: str, relative_to: Path) -> Tool:
    spec = Spec.parse(text)
    reject_redacted_arguments(spec.name, spec.arguments)
    try:
        found = spec.find("tool", {})
    except MageError:
        if spec.file:
            raise
        raise MageError(f"unknown tool {text!r:.60}; name its file too, as in 'mine.py:lookup'") from None
    return tool_of(spec.build(found) if isinstance(found, type) else spec.bind_some(found))


def _load(kind: str, component: Any) -> object:
    """Build a spec or a class only once, since every match asks for it."""
    if not isinstance(component, str | type):
        return build(kind, component, BUILT_IN[kind], _NEEDS[kind])
    return _build_once(kind, component, Path.cwd() if ".py:" in str(component) else None)


@cached_until_reload
def _build_once(kind: str, component: str | type, relative_to: Path | None) -> object:
    return build(kind, component, BUILT_IN[kind], _NEEDS[kind])
