"""Joins a Ray cluster, and keeps workers on it. No other module imports Ray.

It never starts a cluster or looks for one: a new head node contacts cloud metadata addresses. Most of
Ray's calls start one if the process has no connection, so each is made only after asking whether it has.
"""

import logging
import re
import warnings
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import anyio
import anyio.to_thread

from arena.config.player import PlayerConfig
from arena.play.worker import News, Order, Worker
from arena.runs.storage import package_versions
from mage_sdk import MageError, MageWarning
from mage_sdk._internal import describe, imported_files, require_extra, result_of, task_group

CONNECT_SECONDS = 10
JOIN_SECONDS = 120
START_SECONDS = 120
"""How long workers may take to find room and start. Loading a model comes after that, and has no limit."""
_ADDRESS = re.compile(
    r"(?:(?P<host>\w[\w.-]{0,252})|\[(?P<ipv6>[0-9a-fA-F:.]+)\]):(?P<port>\d{1,5})", re.ASCII
)
_LEFT = "this process left the Ray cluster during the run"
_connection = Lock()
"""Ray has one connection for the whole process, and a run that ends would close it under another."""


class WorkerLost(Exception):
    """Raised when a worker's process, its machine or the whole cluster has gone."""


@dataclass(eq=False)
class RemoteWorker:
    """A handle on a `Worker` that runs as a Ray actor."""

    actor: Any
    name: str | None = None
    """Its name, which is None until it has started."""
    failure: str | None = None
    """Why it was lost, if it has been."""

    async def start(self) -> None:
        self.name, release = await self._call("introduce")
        if release != (own := package_versions().get("mage-sdk")):
            raise MageError(f"the Ray worker on {self.name} has mage-sdk {release}, and this process {own}")

    async def send(self, orders: list[Order]) -> None:
        await self._call("send", orders)

    async def receive(self) -> list[News]:
        news: list[News] = await self._call("receive")
        return news

    async def _call(self, method: str, *arguments: Any) -> Any:
        import ray
        from ray.exceptions import RayError

        if not ray.is_initialized():
            raise MageError(_LEFT)
        try:
            # Through a thread's future, since a reference itself can be awaited under asyncio only.
            return await result_of(getattr(self.actor, method).remote(*arguments).future())
        except RayError as error:
            self.failure = self.failure or _last_line(error)
            raise WorkerLost from error


class Cluster:
    """A joined Ray cluster. Its workers, and their loaded models, last from one tournament to the next."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._workers: list[RemoteWorker] = []
        self._resources: tuple[str, int] | None = None

    async def start_workers(self, players: Collection[PlayerConfig], most: int | None) -> list[RemoteWorker]:
        """Start the workers that fit with the models of `players`, up to `most`, and return those ready."""
        import ray

        if not ray.is_initialized():
            raise MageError(_LEFT)
        for module in imported_files().values():  # a worker could not import an object's class by name
            ray.cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
        self.kill_workers([worker for worker in self._workers if worker.failure])
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        resource, amount = self._resources = self._resources or _worker_resources(players, nodes)
        room = sum(int(node.get(resource, 0)) // amount for node in nodes)
        room = min(room, most or room)
        self.kill_workers(self._workers[most:] if most else [])
        needs = {"num_cpus": amount} if resource == "CPU" else {"num_cpus": 0, "num_gpus": amount}
        kind: Any = ray.remote(Worker)
        new = [
            RemoteWorker(kind.options(**needs, max_concurrency=4).remote())
            for _ in range(room - len(self._workers))
        ]
        self._workers += new
        await self._wait_for(new)
        if ready := [worker for worker in self._workers if worker.name and not worker.failure]:
            if new and len(ready) < room:
                warnings.warn(f"only {len(ready)} of {room} Ray workers started", MageWarning, 1)
            return ready
        if failure := next((worker.failure for worker in new if worker.failure), None):
            raise MageError(f"no Ray worker could start; is mage-sdk installed on every node? {failure}")
        raise MageError(f"the Ray cluster at {self._address} has no free {resource} for a worker")

    def kill_workers(self, workers: Collection[RemoteWorker] | None = None) -> None:
        import ray

        for worker in list(self._workers if workers is None else workers):
            if ray.is_initialized():
                ray.kill(worker.actor)
            self._workers.remove(worker)

    async def _wait_for(self, new: Collection[RemoteWorker]) -> None:
        """Wait for workers to start. A late one stays in Ray's queue, and joins a later tournament."""

        async def start(worker: RemoteWorker) -> None:
            with anyio.move_on_after(START_SECONDS if worker in new else 0.1), suppress(WorkerLost):
                await worker.start()

        async with task_group() as tasks:
            for worker in self._workers:
                if not worker.name:
                    tasks.start_soon(start, worker)


@asynccontextmanager
async def join_cluster(address: str | Cluster | None) -> AsyncIterator[Cluster | None]:
    """Join the Ray cluster at `address` for the block. None, or a `Cluster`, is yielded as it is."""
    if address is None or isinstance(address, Cluster):
        yield address
        return
    await _check_address(address)
    if not _connection.acquire(blocking=False):
        raise MageError("another run of this process is on Ray, and takes all its room; play them in turn")
    try:
        async with _joined(address) as cluster:
            yield cluster
    finally:
        _connection.release()


@asynccontextmanager
async def _joined(address: str) -> AsyncIterator[Cluster]:
    import ray

    if was_joined := ray.is_initialized():
        if (joined := ray.get_runtime_context().gcs_address) != address:
            raise MageError(f"this process has joined the Ray cluster at {joined}, so give that address")
    else:
        # Off the main thread, Ray also leaves the application's signal handlers alone.
        join = partial(ray.init, address, logging_level=logging.CRITICAL, log_to_driver=False)
        try:
            with anyio.fail_after(JOIN_SECONDS):
                await anyio.to_thread.run_sync(join, abandon_on_cancel=True)
        except TimeoutError:
            raise MageError(f"{address} does not answer as a head node; give ray start's --port") from None
        except Exception as error:
            cause = describe(error.__cause__ or error)[:300]
            raise MageError(
                f"cannot join Ray at {address}; is this machine one of its nodes? {cause}"
            ) from None
    cluster = Cluster(address)
    try:
        yield cluster
    finally:
        if was_joined:
            cluster.kill_workers()
        else:
            ray.shutdown()  # which ends this process's actors, and not the cluster


async def _check_address(address: str) -> None:
    found = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not found or not 0 < int(found["port"]) < 2**16:
        raise MageError(
            f"Ray's address is the HOST:PORT of a running head node, not {repr(address)[:100]}; "
            "no cluster is ever started or looked for"
        )
    require_extra("ray", "ray", user="a cluster")
    try:  # Ray itself would try for many minutes
        with anyio.fail_after(CONNECT_SECONDS):
            await (await anyio.connect_tcp(found["host"] or found["ipv6"], int(found["port"]))).aclose()
    except OSError, UnicodeError:
        raise MageError(f"no Ray cluster answers at {address}") from None


def _worker_resources(players: Collection[PlayerConfig], nodes: list[dict[str, float]]) -> tuple[str, int]:
    """Return what one worker reserves: a GPU or else a whole node for models, and one core for bots."""
    if any(player.device != "cpu" for player in players) and any(node.get("GPU") for node in nodes):
        return "GPU", 1
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    return "CPU", min(cores) if players and cores else 1


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1][:300]
