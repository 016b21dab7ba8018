"""Sends questions to the engine's processes, which start when first needed and end with ours."""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mage_sdk.support.errors import MageError
from mage_sdk.support.seeds import derive_seed

MAX_WORKERS = 16


class Scene(NamedTuple):
    text: str
    commands: dict[str, int]
    """The admissible commands, each with the engine's operator."""
    won: bool


class Worker:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, question: str, task: str, *arguments: Any) -> Any:
        with self.lock:
            process = self._process = self._process or _start()
            assert process.stdin and process.stdout
            line = b""
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(json.dumps([question, task, *arguments]).encode() + b"\n")
                    process.stdin.flush()
                    line = process.stdout.readline()
            finally:
                if not line:  # it died, or we were interrupted and its answer would go to the next question
                    self.stop()
        reply = json.loads(line) if line else {"error": f"it stopped with status {process.returncode}"}
        if "error" in reply:
            raise MageError(f"TextWorld cannot play {task}: {reply['error'][:300]}")
        return reply["answer"]

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
            process.wait()


_workers = [Worker() for _ in range(min(max((os.cpu_count() or 1) // 2, 1), MAX_WORKERS))]


def scene(task: str, operators: tuple[int, ...]) -> Scene:
    with _worker(task).lock:  # so that a group that asks at once gets one answer worked out
        return _scene(task, operators)


@lru_cache(maxsize=16_384)
def _scene(task: str, operators: tuple[int, ...]) -> Scene:
    return Scene(**_worker(task).ask("scene", task, operators))


@lru_cache(maxsize=4096)
def plan(task: str) -> tuple[str, ...]:
    return tuple(_worker(task).ask("plan", task))


def _worker(task: str) -> Worker:
    """Return the task's worker. It is always the same one, which has the task's translation cached."""
    return _workers[derive_seed(task) % len(_workers)]


def _start() -> subprocess.Popen[bytes]:
    # Not multiprocessing, which would run the user's main script again.
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("engine.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONHASHSEED": "0"},  # operators get the same numbers after a restart
        start_new_session=True,  # Ctrl-C is ours to handle
    )


@atexit.register
def stop_all() -> None:
    for worker in _workers:
        worker.stop()
