"""Finds the method that a config names."""

from copy import deepcopy
from inspect import iscoroutinefunction

from arena._internal import at
from mage_sdk import MageError
from mage_sdk._internal import Factory, build, get_signature, spec_of
from trainer.config.recipe import PLAYBOOK, PRESETS
from trainer.config.run import GRAPH_MEMORY, Config
from trainer.methods.graph_memory import GraphMemory
from trainer.methods.mage import Mage
from trainer.methods.metacure import MetaCure
from trainer.methods.playbook.method import LearnPlaybook
from trainer.methods.population import Evolution
from trainer.methods.rema import Rema
from trainer.methods.sac_glam import SacGlam
from trainer.methods.sge import Sge
from trainer.methods.stepagent import StepAgent
from trainer.protocol import Method

METHODS: dict[str, Factory] = {
    **dict.fromkeys(PRESETS, Mage),
    PLAYBOOK: LearnPlaybook,
    GRAPH_MEMORY: GraphMemory,
    "metacure": MetaCure,
    "rema": Rema,
    "sac-glam": SacGlam,
    "sge": Sge,
    "stepagent": StepAgent,
}
HOOKS = {
    "update": ("async def", ("session", "arena")),
    "start": ("async def", ("session",)),
    "save": ("def", ("folder",)),
    "load": ("def", ("folder",)),
}


def method_of(config: Config) -> Method:
    """Return the config's method. In a population, each member gets a copy of its own."""
    with at("method"):
        method: Method = build("method", config.method, METHODS, ["update"])
        name = spec_of(config.method)
        for hook in HOOKS:
            if hasattr(method, hook):
                _check_hook(getattr(method, hook), hook, name)
        if hasattr(method, "save") != hasattr(method, "load"):
            raise MageError(f"{name} needs both save and load, or its state would be lost on resume")
    return Evolution(lambda: deepcopy(method)) if config.population else method


def _check_hook(function: Factory, hook: str, method: str) -> None:
    keyword, parameters = HOOKS[hook]
    if iscoroutinefunction(function) != (keyword == "async def"):
        raise MageError(f"the {hook} of {method} must be written with `{keyword}`")
    try:
        get_signature(function).bind(*parameters)
    except TypeError:
        raise MageError(f"the {hook} of {method} must take (self, {', '.join(parameters)})") from None
