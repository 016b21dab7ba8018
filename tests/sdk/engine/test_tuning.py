"""What a local model does to its host process. Each test has a process of its own."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

HOST = """
import gc, sys, anyio
import pytest
from mage_sdk import LocalModel, Message, Request
from mage_sdk.engine import settings, tuning
from mage_sdk.engine.scheduling import choices

assert "torch" not in sys.modules
allocated = []
tuning.bytes = allocated.append

async def use():
    async with LocalModel(sys.argv[1]) as model:
        await model.complete(Request([Message(role="user", content="Hi")], max_tokens=2))
        return gc.get_freeze_count()
"""


def run_host(model, code):
    done = subprocess.run([sys.executable, "-c", HOST + code, model], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_collector_and_the_allocator_are_left_alone_unasked(tiny):
    code = """
thresholds, frozen = gc.get_threshold(), gc.get_freeze_count()
assert anyio.run(use) == gc.get_freeze_count() == frozen
own = []
gc.freeze()
frozen = gc.get_freeze_count()
assert frozen >= anyio.run(use) >= gc.get_freeze_count() > 0  # a frozen object may still be freed
assert not any(tracked is own for tracked in gc.get_objects())
assert gc.get_threshold() == thresholds and not allocated
"""
    run_host(tiny, code)


def test_a_tuned_process_is_frozen_while_a_model_is_open(tiny):
    code = """
thresholds = gc.get_threshold()
tuning.tune_process(thresholds=False)
assert gc.get_threshold() == thresholds
tuning.tune_process()
assert gc.get_threshold() == (200_000, 10, 100) and "torch" not in sys.modules
assert anyio.run(use) > 100_000 and gc.get_freeze_count() == 0 and allocated
"""
    run_host(tiny, code)
