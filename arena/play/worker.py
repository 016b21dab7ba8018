"""Plays the matches that another process sends it. Ray runs it as an actor, but it knows nothing of Ray."""

import os
import socket
import warnings
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

import anyio
import anyio.to_thread

from arena.config.player import PlayerConfig
from arena.config.schedule import Fixture
from arena.config.tournament import Config
from arena.play.lineup import LocalLineup, base_key, base_of, open_models
from arena.runs.identity import source_files
from arena.runs.storage import package_versions
from mage_sdk import LocalModel, MageError, MageWarning, Model, Reply, Request, tune_process
from mage_sdk._internal import describe, result_of, source_hash, task_group, unchanging_code, watchdog
from mage_sdk.support.dependencies import find_dependencies

LONGEST_SILENCE = 1.0
"""Seconds. Ray would wait for a call that never returns before it ends the actor."""
_SAME_FILES = "a worker reads games, bots and weights from the same paths as this process, so share them"


@dataclass(frozen=True)
class Setup:
    """Get ready for a tournament. It is answered by `Ready`."""

    config: Config
    relayed: Mapping[str, bool]
    """The players whose models stay with the sender, and whether each `chooses`."""
    sources: Mapping[str, str]
    working_folder: Path


@dataclass(frozen=True)
class Ready:
    policies: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class Played:
    """The answer to a `Fixture`."""

    match: str
    transcript: str | None
    """As JSON, which travels quicker than a pickle."""


@dataclass(frozen=True)
class Question:
    """A call to a relayed model."""

    number: int
    player: str
    request: Request


@dataclass(frozen=True)
class Answer:
    number: int
    reply: Reply | MageError


@dataclass(frozen=True)
class Failed:
    """The worker can do no more."""

    cause: str


Order = Setup | Fixture | Answer
News = Ready | Played | Question | Failed


class Worker:
    """Plays matches on a thread of its own, so that each is reported while a slow bot plays the next."""

    _lineup: LocalLineup
    _room: dict[str, anyio.Semaphore]

    def __init__(self) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        tune_process(thresholds=False)  # Ray made this process for us
        self._inbox: SimpleQueue[list[Order]] = SimpleQueue()
        self._outbox: SimpleQueue[News] = SimpleQueue()
        self._bases: dict[str, LocalModel] = {}
        """They stay open from one tournament to the next."""
        self._models: dict[str, Model] = {}
        self._asked: dict[int, Future[Reply]] = {}
        self._numbers = count()
        Thread(target=self._run_loop, name="mage-worker", daemon=True).start()

    def introduce(self) -> tuple[str, str | None]:
        """Return this worker's name, and its release of this package."""
        return f"{socket.gethostname()} (process {os.getpid()})", package_versions().get("mage-sdk")

    def send(self, orders: list[Order]) -> None:
        self._inbox.put(orders)

    def receive(self) -> list[News]:
        news = []
        with suppress(Empty):
            news.append(self._outbox.get(timeout=LONGEST_SILENCE))
            while True:
                news.append(self._outbox.get_nowait())
        return news

    def _run_loop(self) -> None:
        try:
            # As in the sender, whose run lasts as long as this worker.
            with unchanging_code(), watchdog(may_signal=False):
                anyio.run(self._serve)
        except BaseException as error:  # a bot's sys.exit() too
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            self._outbox.put(Failed(describe(error)))

    async def _serve(self) -> None:
        async with AsyncExitStack() as tournament, task_group() as tasks:
            while True:
                for order in await anyio.to_thread.run_sync(self._inbox.get, abandon_on_cancel=True):
                    match order:
                        case Setup():
                            await tournament.aclose()
                            self._outbox.put(await self._set_up(order, tournament))
                        case Fixture():
                            tasks.start_soon(self._play, order)
                        case Answer(number, MageError() as error):
                            self._asked[number].set_exception(error)
                        case Answer(number, Reply() as reply):
                            self._asked[number].set_result(reply)

    async def _set_up(self, setup: Setup, tournament: AsyncExitStack) -> Ready:
        config = setup.config
        own = {name: p for name, p in config.everyone.items() if p.model and name not in setup.relayed}
        with suppress(OSError):  # a game's arguments may hold relative paths
            os.chdir(setup.working_folder)
        _check_files(setup, own)
        with warnings.catch_warnings(record=True, action="always", category=MageWarning) as caught:
            config.resolved()  # games and bots may need packages that this machine lacks
            await self._open_bases(own)
            self._models = await tournament.enter_async_context(open_models(own, bases=self._bases))
        self._models |= {name: _Relay(name, chooses, self._ask) for name, chooses in setup.relayed.items()}
        self._lineup = LocalLineup(config, self._models)
        self._room = defaultdict(lambda: anyio.Semaphore(config.concurrency, fast_acquire=True))
        return Ready(self._lineup.policies, [str(w.message) for w in caught if w.category is MageWarning])

    async def _open_bases(self, players: Mapping[str, PlayerConfig]) -> None:
        """Open the base models that `players` need, after freeing those that they do not."""
        wanted = {base_key(player): player for player in players.values()}
        for key in self._bases.keys() - wanted.keys():
            await self._bases.pop(key).__aexit__()
        for key, player in wanted.items():
            if key not in self._bases:
                self._bases[key] = await base_of(player).__aenter__()

    async def _play(self, fixture: Fixture) -> None:
        # The sender counts room over all workers, and a dead one's matches come on top of that.
        async with AsyncExitStack() as seats:
            for name in sorted(self._models.keys() & fixture.players) or [""]:
                await seats.enter_async_context(self._room[name])
            transcript = await self._lineup.play(fixture)
        self._outbox.put(Played(fixture.match, transcript.model_dump_json() if transcript else None))

    async def _ask(self, player: str, request: Request) -> Reply:
        number = next(self._numbers)
        answer = self._asked[number] = Future[Reply]()
        answer.set_running_or_notify_cancel()  # its answer may come after its match has broken off
        answer.add_done_callback(lambda _: self._asked.pop(number))
        self._outbox.put(Question(number, player, request))
        return await result_of(answer)


@dataclass(frozen=True)
class _Relay:
    player: str
    chooses: bool
    ask: Callable[[str, Request], Awaitable[Reply]]

    async def complete(self, request: Request) -> Reply:
        return await self.ask(self.player, request)


def source_digests(config: Config) -> dict[str, str]:
    """Return the digest of each of the user's files of code, and of each dependency, by its path."""
    files = source_files(config.model_dump(mode="json")).values()
    dependencies = (path for file in files for path in find_dependencies(file) if path.exists())
    return {str(path): source_hash(path) for path in (*files, *dependencies)}


def _check_files(setup: Setup, players: Mapping[str, PlayerConfig]) -> None:
    weights = [path for player in players.values() for path in (player.model, player.adapter) if path]
    for path in map(Path, [*setup.sources, *weights]):
        if path.is_absolute() and not path.exists():
            raise MageError(f"it has no {path}; {_SAME_FILES}")
    for file, digest in setup.sources.items():
        if source_hash(Path(file)) != digest:
            raise MageError(f"its {file} differs from the one here; {_SAME_FILES}")
