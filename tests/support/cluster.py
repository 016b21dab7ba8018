"""A real Ray cluster of two worker nodes, in a network namespace that has nothing but loopback.

A new head node contacts cloud metadata addresses, so Ray is started nowhere else. Whatever joins it runs in
the namespace too. The namespace has its own processes, which all end with its first.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep

import psutil
import pytest

from tests.support.commands import ROOT

ADDRESS = "127.0.0.1:6379"
_ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


class Cluster:
    def __init__(self, home, first):
        self.home = home
        self._first = first
        kept = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        self._environment = kept | {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": str(home),
            "RAY_worker_niceness": "0",  # at its usual 15, a worker starves on a busy machine
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
        }

    def start(self, *argv, output=subprocess.PIPE):
        enter = f"nsenter --target {self._first.pid} --user --net --pid --mount --preserve-credentials"
        argv = [*enter.split(), f"--wd={ROOT}", *map(str, argv)]
        return subprocess.Popen(
            argv, env=self._environment, stdout=output, stderr=subprocess.STDOUT, text=True
        )

    def python(self, *arguments):
        return self.start(sys.executable, *arguments)

    def command(self, program, *arguments):
        return self.python("-m", program, *arguments, "--ray", ADDRESS)

    def processes(self, words):
        """Those in the namespace whose command line has `words`."""
        found, inside = [], Path(f"/proc/{self._first.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == inside:
                    found += [process] if words in " ".join(process.cmdline()) else []
        return found

    def add_node(self, *flags, before=":"):
        """`before` is a shell command that changes what this node sees of the files."""
        ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--node-ip-address=127.0.0.1"]
        ray += ["--object-store-memory=80000000", "--disable-usage-stats", "--include-log-monitor=false"]
        ray += flags
        with (log := self.home / "start.log").open("w") as output:
            started = self.start(
                "unshare", "--mount", "sh", "-c", f'{before} && exec "$@"', "-", *ray, output=output
            )
        assert started.wait(300) == 0, log.read_text()


def finish(process, status=0):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == status and "Traceback" not in output, output
    return output


@contextmanager
def isolated_cluster():
    """The second node has its own `home / "unshared"`, in which it finds `home / "its own"`."""
    pytest.importorskip("ray")
    try:
        subprocess.run(
            [*_ISOLATE, "sh", "-c", "ip link set lo up && nsenter -V"], check=True, capture_output=True
        )
    except OSError, subprocess.CalledProcessError:
        pytest.skip("Ray is started only in a network namespace of its own, and none can be made here")
    # A short path, for Unix sockets. The first process ends with its input, so also if the tests are killed.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder,
        subprocess.Popen(
            [*_ISOLATE, "sh", "-c", "ip link set lo up && echo && cat; :"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as holder,
    ):
        assert holder.stdout.readline()
        (first,) = psutil.Process(holder.pid).children()
        cluster = Cluster(home := Path(folder), first)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        interfaces = finish(
            cluster.python("-c", "import socket; print(*dict(socket.if_nameindex()).values())")
        )
        if interfaces.split() != ["lo"]:
            pytest.skip(f"a new network namespace here has more than loopback: {interfaces}")
        for name in ("unshared", "its own"):
            (home / name).mkdir()
        finish(cluster.python("-m", "ray.scripts.scripts", "get-auth-token", "--generate"))
        head = ["--head", "--port=6379", "--include-dashboard=false", "--no-monitor"]
        cluster.add_node(*head, "--num-cpus=1", "--num-gpus=0")
        mount = f"mount --bind '{home}/its own' {home}/unshared"
        cluster.add_node(f"--address={ADDRESS}", "--num-cpus=1", "--num-gpus=0", before=mount)
        yield cluster


def until(condition, seconds=120):
    deadline = monotonic() + seconds
    while not condition():
        assert monotonic() < deadline
        sleep(0.05)
