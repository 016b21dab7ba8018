"""However `arena run` is terminated, none of its external programs keeps running."""

import json
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.commands import start, wait_until

BUSY_PROGRAM = """
import os, subprocess, time
input()
print('{"protocol": 1}', flush=True)
input()
child = subprocess.Popen(["sleep", "600"])
open(f"{os.getpid()}.busy", "w")
time.sleep(600)
"""


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
@pytest.mark.parametrize("signal_names", ["SIGINT SIGINT", "SIGTERM", "SIGHUP"])
def test_no_descendant_outlives_the_command(tmp_path, signal_names):
    (config := tmp_path / "run.toml").write_text(
        f"game = 'kuhn'\nmatches = 1\nplayers.nash.bot = 'nash'\n"
        f"players.busy.command = {json.dumps([sys.executable, '-S', '-c', BUSY_PROGRAM])}"
    )
    descendants = []
    with start("arena", "run", config, "--out", tmp_path / "out") as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.busy"))) == 2, process)
            descendants = psutil.Process(process.pid).children(recursive=True)
            for name in signal_names.split():
                process.send_signal(getattr(signal, name))
                time.sleep(0.1)  # two pending signals of one type would be merged
            process.communicate(timeout=60)
            deadline = time.monotonic() + 10
            while any(map(is_running, descendants)) and time.monotonic() < deadline:
                time.sleep(0.01)
            assert len(descendants) >= 4 and not any(map(is_running, descendants))
        finally:
            process.kill()
            for descendant in filter(is_running, descendants):
                descendant.kill()
