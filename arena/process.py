"""What a command does to its own process, so that no run ends on lost output and Ctrl-C always ends one."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TextIO

CTRL_C_SECONDS = 5.0
"""How long a command has to stop in good order. Its files survive a kill at any moment."""


class ForgivingStream:
    """A standard stream that goes silent, and keeps the `error`, once it cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiven():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._forgiven():
            self._stream.flush()

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())  # or Python's last flush would fail too


@contextmanager
def forgiving_output() -> Iterator[ForgivingStream]:
    """Let no write to a standard stream raise, be it ours or a bot's `print`. Yields standard output."""
    before = sys.stdout, sys.stderr
    with open(os.devnull, "w", encoding="utf-8") as nowhere:  # noqa: PTH123
        streams: list[Any] = [ForgivingStream(stream or nowhere) for stream in before]
        sys.stdout, sys.stderr = streams
        try:
            yield streams[0]
        finally:
            for stream in streams:
                stream.flush()
            sys.stdout, sys.stderr = before


@contextmanager
def ending_on_ctrl_c(last_words: Callable[[], None]) -> Iterator[None]:
    """End the process soon after Ctrl-C, even if its main thread is stuck.

    An event loop only notes the signal, and acts on it when it next runs. A thread hears of it regardless.
    """
    if threading.current_thread() is not threading.main_thread():  # the signal is not this command's
        yield
        return
    ended, pressed = threading.Event(), threading.Event()
    signals, wakeup = socket.socketpair()

    def listen() -> None:
        while numbers := signals.recv(64):
            if signal.SIGINT in numbers:
                pressed.set()
                if not ended.wait(CTRL_C_SECONDS):
                    _exit_now(last_words)

    listener = threading.Thread(target=listen, name="mage-ctrl-c", daemon=True)
    with signals, wakeup:
        wakeup.setblocking(False)
        before = signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
        listener.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            ended.set()
            wakeup.shutdown(socket.SHUT_WR)
            listener.join()
            # A model that is still loading, or a game that is still at work, can crash Python's own exit.
            if pressed.is_set() and any(t.name.startswith("mage-") for t in threading.enumerate()):
                _exit_now(sys.stdout.flush)


def _exit_now(last_words: Callable[[], None]) -> NoReturn:
    threading.Timer(1, os._exit, [130]).start()  # a pipe that nobody reads would hold the words up
    last_words()
    os._exit(130)
