import sys
import threading
from types import SimpleNamespace

import anyio
import pytest

from mage_sdk import LocalModel, MageError


@pytest.mark.anyio
async def test_opening_a_model_can_be_cancelled_while_it_loads(monkeypatch):
    def load_backend(name, settings):
        waited_for.append(not let_go.wait(20))
        raise MageError("no weights")

    waited_for, let_go = [], threading.Event()
    monkeypatch.setitem(sys.modules, "mage_sdk.engine.loading", SimpleNamespace(load_backend=load_backend))
    with anyio.move_on_after(0.1):
        async with LocalModel("any"):
            pass
    assert waited_for == []
    loading = [thread for thread in threading.enumerate() if thread.name == "mage-engine"]
    let_go.set()
    loading[-1].join()
