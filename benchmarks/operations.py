"""Counts what a decoding step asks of torch. On a GPU each operation is a launch, and each read a wait.

The count is taken on any device as a GPU would go: without our kernels, and with its large blocks.
"""

from collections import Counter
from collections.abc import Callable
from random import Random
from time import perf_counter
from typing import Any, override
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.peer_transformers import SAMPLING, left_padded, load_plain
from benchmarks.timing import Timing
from benchmarks.workloads import MODEL
from mage_sdk.engine.hardware import block_flops
from mage_sdk.engine.loading import load_backend
from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.engine.settings import LocalSettings
from mage_sdk.records import Sampling

READS = {"tolist", "item", "__bool__", "__int__", "__float__"}


def decoding_step(matches: int = 64) -> Timing:
    """A step's count is that of replies of three tokens, less that of replies of two."""
    started, rng = perf_counter(), Random(0)
    prompts = [rng.choices(range(100, 1000), k=4 + number % 4) for number in range(matches)]

    def ours(tokens: int) -> None:
        runner = backend.make_runner(256)
        for prompt in prompts:
            options: dict[str, Any] = {"sampling": Sampling(), "free_tokens": tokens, "longest": 16}
            runner.add(Generation([*prompt], policy="", adapter=None, seed=0, end_tokens=(), **options))
        while runner.busy:
            runner.step()

    def theirs(tokens: int) -> None:
        peer.generate(**left_padded(prompts), **SAMPLING | {"max_new_tokens": tokens})

    with (
        patch("mage_sdk.engine.kernels.library._compiled", return_value=None),
        patch(
            "mage_sdk.engine.backends.attention.block_flops", return_value=block_flops(torch.device("cuda"))
        ),
    ):
        backend, peer = load_backend(MODEL, LocalSettings(dtype="bfloat16")), load_plain(dtype="bfloat16")
        steps = {
            "our": _count(ours, 3) - _count(ours, 2),
            "generate's": _count(theirs, 3) - _count(theirs, 2),
        }
    notes = {f"{whose} {kind}": float(count) for whose, step in steps.items() for kind, count in step.items()}
    return Timing(1, perf_counter() - started, notes)


def _count(generate: Callable[[int], None], tokens: int) -> Counter[str]:
    counts: Counter[str] = Counter()

    class Operations(TorchDispatchMode):
        @override
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            counts["operations"] += not func.is_view and "view" not in func.__name__
            return result

    class Reads(TorchFunctionMode):
        @override
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            counts["reads"] += getattr(func, "__name__", "") in READS
            return func(*args, **kwargs or {})

    with torch.inference_mode(), Operations(), Reads():  # type: ignore[no-untyped-call]
        generate(tokens)
    return counts
