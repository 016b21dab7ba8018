"""Spreads a tournament's matches over a cluster's workers.

Servers are called from this process, on the workers' behalf. So their keys stay here, and their limits and
the budget are counted in one place.
"""

import warnings
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio.abc

from arena.config.schedule import Fixture
from arena.config.tournament import Config
from arena.play.cluster import Cluster, RemoteWorker, WorkerLost
from arena.play.lineup import policies_of
from arena.play.match_queue import MOST_WAITING
from arena.play.worker import Answer, Failed, Order, Played, Question, Ready, Setup, source_digests
from mage_sdk import LocalModel, MageError, MageWarning, Model, ModelError, Reply, Transcript
from mage_sdk._internal import describe, result_of, same_weights, task_group
from mage_sdk.support.cancellation import isolate_cancellation


@asynccontextmanager
async def open_remote_lineup(
    cluster: Cluster, config: Config, models: Mapping[str, Model]
) -> AsyncIterator[RemoteLineup]:
    """Set up the cluster's workers for a tournament.

    A local model in `models` only says which policy they must find. The others are called from here.
    """
    relayed = {name: model for name, model in models.items() if not isinstance(model, LocalModel)}
    loaded = [player for name, player in config.everyone.items() if player.model and name not in relayed]
    chooses = {name: getattr(model, "chooses", False) for name, model in relayed.items()}
    setup = Setup(config, chooses, source_digests(config), Path.cwd())
    try:
        async with task_group() as tasks:
            workers = await cluster.start_workers(loaded, config.ray_workers)
            links = [_Link(worker, relayed, tasks) for worker in workers]
            lineup = RemoteLineup(config, links, policies_of(models))
            await lineup.set_up(setup)
            yield lineup
            tasks.cancel_scope.cancel()  # the calls of a dead worker's matches
    except ExceptionGroup as group:  # every worker may meet the same fault
        raise group.exceptions[0] from None


class RemoteLineup:
    def __init__(self, config: Config, links: list[_Link], policies: dict[str, str]) -> None:
        self.policies = policies
        self._config = config
        self._links = links
        self._homes: OrderedDict[object, _Link] = OrderedDict()
        """Where each recent group plays."""

    @property
    def workers(self) -> int:
        return sum(not link.worker.failure for link in self._links)

    async def set_up(self, setup: Setup) -> None:
        holders = dict.fromkeys(self.policies, "this process")
        for link, answer in [(link, link.expect("", setup)) for link in self._links]:
            if not isinstance(ready := await result_of(answer), Ready):
                continue
            for warning in ready.warnings:
                warnings.warn(warning, MageWarning, 1)
            for name, policy in ready.policies.items():
                holders.setdefault(name, f"the one on {link.worker.name}")
                if not same_weights(self.policies.setdefault(name, policy), policy):
                    raise MageError(
                        f"the Ray worker on {link.worker.name} has other weights for {name} than "
                        f"{holders[name]} (policy {policy}, not {self.policies[name]})"
                    )
        if not self.workers:
            failure = self._links[0].worker.failure
            raise MageError(f"every Ray worker died loading the players; have they enough memory? {failure}")

    async def play(self, fixture: Fixture) -> Transcript | None:
        while self.workers:
            played = await result_of(self._home(fixture).expect(fixture.match, fixture))
            if isinstance(played, Played):
                return Transcript.model_validate_json(played.transcript) if played.transcript else None
        return None

    def _home(self, fixture: Fixture) -> _Link:
        """Pick a worker. A group's matches share prefixes, so as many as one plays at once go together."""
        seating = tuple(name if name in self._config.players else None for name in fixture.players)
        group = fixture.round, fixture.game.game, seating, fixture.repeat // self._config.concurrency
        if group not in self._homes or self._homes[group].worker.failure:
            living = (link for link in self._links if not link.worker.failure)
            self._homes[group] = min(living, key=lambda link: len(link.expected))
            if len(self._homes) > MOST_WAITING:
                self._homes.popitem(last=False)
        return self._homes[group]


class _Link:
    """The traffic with one worker. All that is posted in one round of the event loop travels as a batch."""

    def __init__(self, worker: RemoteWorker, models: Mapping[str, Model], tasks: anyio.abc.TaskGroup) -> None:
        self.worker = worker
        self.expected: dict[str, Future[Ready | Played | None]] = {}
        """By match, and under "" for the setup. Each ends as None if the worker dies."""
        self._models = models
        self._tasks = tasks
        self._batch: list[Order] = []
        self._is_listening = False

    def expect(self, key: str, order: Setup | Fixture) -> Future[Ready | Played | None]:
        answer = self.expected[key] = Future()
        answer.set_running_or_notify_cancel()  # it may be settled while the run is being cancelled
        self._post(order)
        if not self._is_listening:
            self._is_listening = True
            self._tasks.start_soon(self._listen)
        return answer

    def _post(self, order: Order) -> None:
        if not self._batch:
            self._tasks.start_soon(self._send)
        self._batch.append(order)

    async def _send(self) -> None:
        batch, self._batch = self._batch, []
        with suppress(WorkerLost):  # the listener acts on it
            await self.worker.send(batch)

    async def _listen(self) -> None:
        """Receive news while any is due. A call left open would take the next tournament's."""
        while self.expected and not self.worker.failure:
            with suppress(WorkerLost):
                for news in await self.worker.receive():
                    match news:
                        case Ready():
                            self.expected.pop("").set_result(news)
                        case Played():
                            self.expected.pop(news.match).set_result(news)
                        case Question():
                            self._tasks.start_soon(self._answer, news)
                        case Failed():
                            raise MageError(f"the Ray worker on {self.worker.name}: {news.cause}")
        self._is_listening = False
        if self.worker.failure:
            sequel = "its unfinished matches go to any that are left"
            warnings.warn(f"the Ray worker on {self.worker.name} has died; {sequel}", MageWarning, 1)
            for key in list(self.expected):
                self.expected.pop(key).set_result(None)

    async def _answer(self, question: Question) -> None:
        reply: Reply | MageError
        try:
            with isolate_cancellation("the model", owns_task=True):
                reply = await self._models[question.player].complete(question.request)
        except Exception as error:  # a worker may be unable to unpickle any other kind
            reply = error if isinstance(error, ModelError) else ModelError(describe(error))
        self._post(Answer(question.number, reply))
