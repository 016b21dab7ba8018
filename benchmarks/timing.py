"""Runs one contestant in a process of its own, so that none inherits another's threads or memory."""

import inspect
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pkgutil import resolve_name
from time import perf_counter
from typing import Any

import anyio
import psutil

from mage_sdk.engine.tuning import tune_process
from mage_sdk.support.specs import Spec

WARM_UP_MATCHES = 16


@dataclass
class Timing:
    work: int
    seconds: float
    notes: dict[str, float] = field(default_factory=dict)

    @property
    def speed(self) -> float:
        return self.work / self.seconds


def measure(contestant: str) -> Timing:
    """`contestant` is a module of this package, a function and its arguments: `ours:kuhn(matches=100)`."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run, contestant).result()


def _run(contestant: str) -> Timing:
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    tune_process(thresholds=False)  # it acts only where a model is loaded, and no peer has our thresholds
    spec = Spec.parse(contestant)
    function = partial(resolve_name(f"benchmarks.{spec.name}"), **spec.arguments)
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        _call(partial(function, matches=WARM_UP_MATCHES))  # a GPU loads each kernel when it is first used
    before, started = psutil.cpu_times(), perf_counter()
    timing = _call(function)
    # On a virtual machine, a host that is busy with others can halve any contestant's speed.
    stolen = getattr(psutil.cpu_times(), "steal", 0) - getattr(before, "steal", 0)
    timing.notes["cores stolen"] = stolen / (perf_counter() - started)
    return timing


def _call(function: partial[Any]) -> Timing:
    timing: Timing = anyio.run(function) if inspect.iscoroutinefunction(function) else function()
    return timing
