"""Programs that join the tests' cluster from Python: `driver.py NAME ADDRESS FOLDER...`."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import anyio

from arena import Config, Unfinished, run_tournament
from arena.play.cluster import join_cluster
from mage_sdk import FunctionModel, MageError
from tests.support.server import Crowd, StandIn


async def refusals(address, out, unshared):
    players = [{"bot": f"{unshared / name}.py:held"} for name in ("missing", "edited")]
    faults = []
    for number, me in enumerate([*players, {"model": str(unshared / "model")}]):
        config = Config(game="kuhn", players={"me": me, "nash": {"bot": "nash"}})
        try:
            await run_tournament(config, out / str(number), ray=address)
        except MageError as error:
            faults.append(str(error))
    print(*faults, sep="\n")


async def served(address, out):
    import ray

    ray.init(address)  # an application's own connection
    os.environ["DRIVERS_KEY"] = "known-to-the-driver-alone"
    faults = []
    given = {"given": FunctionModel(lambda request: faults.pop()() if faults else "<action>pass</action>")}
    with StandIn() as server:
        server.answer = crowd = Crowd(seconds=0.005)
        player = {"model": "m", "base_url": server.url, "api_key_env": "DRIVERS_KEY", "max_concurrency": 3}
        players = {"served": player, "given": {"model": "none"}, "nash": {"bot": "nash"}}
        keys = {"game": "kuhn", "matches": 20, "episodes": 2, "players": players}
        try:
            await run_tournament(Config(**keys, budget_tokens=3000), out / "ray", models=given, ray=address)
        except Unfinished as unfinished:
            seen = {"tokens at the stop": 16 * len(server.requests), "stop": str(unfinished)}
        faults.append(lambda: 1 / 0)
        with suppress(Unfinished):
            await run_tournament(Config(**keys), out / "ray", models=given, ray=address)
        run = await run_tournament(Config(**keys), out / "ray", models=given)  # resumed without the cluster
        seen |= {"most at once": crowd.most, "keys": sorted(set(server.keys))}
        seen["errors"] = [f"{t.error.kind}: {t.error.message}" for t in run.failures()]
        await run_tournament(Config(**keys), out / "local", models=given)
    assert ray.is_initialized()
    print(json.dumps(seen))


async def connection(address, out):
    """Prints what each misuse is told. Ray's own start of a cluster is replaced by a failure."""
    import ray

    join = ray.init
    ray.init = lambda address=None, **options: join(address, **options) if address else os._exit(3)
    config = Config(game="kuhn", players={"a": {"bot": "nash"}, "b": {"bot": "random"}})

    async def play(name, at=address, **options):
        try:
            await run_tournament(config, out / name, ray=at, **options)
        except MageError as error:
            print(error)

    join(address)  # an application's own connection, which it closes too soon
    async with join_cluster(address):
        await play("second")
    await play("left", progress=lambda done, total: ray.shutdown())
    with StandIn() as server, patch("arena.play.cluster.JOIN_SECONDS", 3):
        await play("dashboard", urlsplit(server.url).netloc)


if __name__ == "__main__":
    name, address, *folders = sys.argv[1:]
    anyio.run(globals()[name], address, *map(Path, folders), backend="trio")
