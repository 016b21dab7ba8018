"""Interrupts a call that has held its thread for too long.

Python can raise an exception in another thread, which stops code that spins. Code that sleeps sees it only
once it wakes, and only the main thread can be woken early, by a signal.
"""

import ctypes
import signal
from threading import Event, Lock, Thread, get_ident, local, main_thread
from time import monotonic
from typing import Self

TICK_SECONDS = 0.05
_WAKE: int | None = getattr(signal, "SIGURG", None)
"""Processes ignore this signal unless they handle it, so a late one does no harm. Windows lacks it."""


class Overdue(BaseException):
    """Raised inside a call that is interrupted. It is not an `Exception`, which that code might catch."""


class Interruptible:
    """A thread whose calls another thread may interrupt.

    A caller sets `running` for as long as its call lasts, and then calls `take_interrupt` if `interrupting`.
    """

    def __init__(self) -> None:
        self.running: tuple[float, object] | None = None
        """The seconds that the call in progress may take, and its arguments. Each call has a new tuple."""
        self.thread = get_ident()
        self.interrupting: Lock | None = None

    def interrupt(self, call: object) -> None:
        """Raise `Overdue` in `call`, which was read from `running`, unless it has returned."""
        with (lock := Lock()):
            self.interrupting = lock
            if call and self.running is call:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self.thread), ctypes.py_object(Overdue)
                )

    def take_interrupt(self) -> None:
        """Wait for an interrupt that is under way, so that it lands here and not in the code that follows."""
        lock, self.interrupting = self.interrupting, None
        if lock:
            lock.acquire()


class Watchdog(Interruptible):
    """Interrupts the overdue calls of one thread, from a thread that lasts while it is open."""

    def __init__(self, may_signal: bool) -> None:
        super().__init__()
        self._may_signal = may_signal and self.thread == main_thread().ident
        self._signal: int | None = None
        self._watcher: Thread | None = None
        self._closed = Event()
        self.users = 0

    def __enter__(self) -> Self:
        self.users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self.users -= 1
        if not self.users and self._watcher:
            self._closed.set()
            self._watcher.join()
            if self._signal and signal.getsignal(self._signal) is _wake:
                signal.signal(self._signal, signal.SIG_DFL)

    def start(self) -> None:
        """Begin to watch, if that has not begun. Until then, the process is as it was."""
        if self._watcher:
            return
        if self._may_signal and _WAKE and signal.getsignal(_WAKE) == signal.SIG_DFL:
            self._signal = _WAKE
            signal.signal(_WAKE, _wake)
        self._watcher = Thread(target=self._watch, name="mage-watchdog", daemon=True)
        self._watcher.start()

    def _watch(self) -> None:
        seen, deadline = None, float("inf")
        while not self._closed.wait(TICK_SECONDS):
            if (call := self.running) is not seen:
                seen, deadline = call, monotonic() + call[0] if call else float("inf")
            elif monotonic() > deadline:
                deadline = float("inf")
                self.interrupt(call)
                if self._signal:
                    signal.pthread_kill(self.thread, self._signal)


def _wake(*_: object) -> None:
    """Do nothing. To run at all, Python must leave its sleep, and then it finds the interrupt."""


_own = local()


def watchdog(*, may_signal: bool) -> Watchdog:
    """Return this thread's watchdog, for `with`. The outermost block decides whether it may use a signal."""
    if not (hasattr(_own, "watchdog") and _own.watchdog.users):
        _own.watchdog = Watchdog(may_signal)
    return _own.watchdog  # type: ignore[no-any-return]
