"""The one thread that touches a local model. Requests join and leave between its steps."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Event, Lock, Thread
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.engine.settings import LocalSettings
from mage_sdk.engine.tuning import frozen_heap, return_freed_memory
from mage_sdk.support.errors import ModelError

if TYPE_CHECKING:
    from mage_sdk.engine.backends.base import Backend, Runner


# A reply is mostly followed at once by its match's next request. Waiting until those stop coming fills
# the next batch, and keeps the event loop from fighting the pass for the interpreter.
QUIET_SECONDS = 0.002
LONGEST_GATHER_SECONDS = 0.1


@dataclass
class _Job:
    work: Callable[[Engine], Any]
    future: Future[Any]


class Engine:
    """Loads a model on a thread of its own, and there runs generations and other work in turn."""

    backend: Backend
    runner: Runner

    def __init__(self, name: str, settings: LocalSettings) -> None:
        self._inbox: SimpleQueue[Generation | _Job | None] = SimpleQueue()
        self._lock = Lock()
        self.stopping = Event()
        self.is_loading = True
        self._refusal: Exception | None = None
        self._thread = Thread(
            target=self._load_and_serve, args=(name, settings), name="mage-engine", daemon=True
        )
        self._thread.start()

    def generate(self, generation: Generation) -> Future[None]:
        """Queue a generation. The future is done when its reply is whole."""
        self._post(generation)
        return generation.future

    def run[Result](self, work: Callable[[Engine], Result]) -> Future[Result]:
        """Queue `work`, to be called on the engine's thread between two steps."""
        job = _Job(work, Future())
        self._post(job)
        return job.future

    def stop(self) -> None:
        self.stopping.set()
        self._inbox.put(None)

    def join(self) -> None:
        self._thread.join()

    def _post(self, item: Generation | _Job) -> None:
        with self._lock:
            if self._refusal:
                raise self._refusal
            self._inbox.put(item)

    def _load_and_serve(self, name: str, settings: LocalSettings) -> None:
        refusal: Exception = ModelError(f"the model {name} was closed")
        try:
            # Even the imports take seconds, so they too stay off the event loop.
            from mage_sdk.engine.loading import load_backend

            self.backend = load_backend(name, settings)
            self.runner = self.backend.make_runner(settings.cache_mb)
            self.is_loading = False
            with frozen_heap():
                self._serve()
            while self.runner.busy:
                self.runner.fail(refusal)
            self.runner.forget()
            self.backend.detach()
            return_freed_memory()
        except Exception as error:
            refusal = error
        with self._lock:
            self._refusal, self.is_loading = refusal, False
        while not self._inbox.empty():
            if (item := self._inbox.get()) and item.future.set_running_or_notify_cancel():
                item.future.set_exception(refusal)

    def _serve(self) -> None:
        replied = False
        while self._read_inbox(linger=replied):
            try:
                replied = self.runner.step()
            except Exception as error:
                self.runner.fail(error)

    def _read_inbox(self, linger: bool) -> bool:
        """Take in the queued requests and jobs, and return False if the engine must stop.

        An idle engine waits for the first of them. With `linger`, it also waits until they stop coming.
        """
        deadline = monotonic() + LONGEST_GATHER_SECONDS
        while True:
            if not self.runner.busy:
                item = self._inbox.get()
                linger, deadline = True, monotonic() + LONGEST_GATHER_SECONDS
            else:
                if linger and self._inbox.empty() and monotonic() < deadline:
                    sleep(QUIET_SECONDS)  # a wait on the inbox would switch threads for every request
                if self._inbox.empty():
                    return True
                item = self._inbox.get()
            if item is None:
                return False
            if isinstance(item, Generation):
                self.runner.add(item)
            elif item.future.set_running_or_notify_cancel():
                try:
                    item.future.set_result(item.work(self))
                except Exception as error:
                    item.future.set_exception(error)
