"""Plays through a program that reads and writes JSON lines. `docs/own-agents.md` gives the protocol."""

import json
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from tempfile import TemporaryFile
from typing import Any, override

import anyio
import anyio.abc
from anyio.streams.buffered import BufferedByteReceiveStream

from mage_sdk.agents.turns import Turn, TurnPlayer
from mage_sdk.games.protocol import Move
from mage_sdk.support.errors import MageError

PROTOCOL = 1
MAX_LINE_BYTES = 1_000_000
EXIT_SECONDS = 1.0
"""How long a program has to exit by itself, once its input is closed."""
LAST_WORDS_BYTES = 300
REAPER_SCRIPT = "trap '' HUP INT TERM; read _; kill -s KILL -- -{process_group}"
"""Kills a program's process group at the end of its standard input, which only this process holds open.
The kernel closes that pipe however this process ends, so no signal handler is needed."""


def check_command(command: Sequence[str], cwd: Path) -> None:
    is_list = isinstance(command, list | tuple) and all(isinstance(w, str) and "\0" not in w for w in command)
    if not (is_list and command):
        raise MageError(f"a command is a list of words, such as ['python', 'agent.py'], not {command!r:.80}")
    if not cwd.is_dir():
        raise MageError(f"cwd: {cwd} is not a folder")
    program = command[0]
    if not shutil.which(program if program == Path(program).name else cwd / program):
        raise MageError(f"command: {program!r} is no program that can be run, on PATH or from {cwd}")


class ProgramPlayer(TurnPlayer):
    """One seat of one match, played by a process of its own."""

    def __init__(self, command: Sequence[str], cwd: Path, talk: bool) -> None:
        super().__init__(self._ask_program, talk)
        self._command, self._cwd = command, cwd
        self._process: anyio.abc.Process | None = None
        self._reaper: anyio.abc.Process | None = None
        self._turns = 0

    @override
    async def start_match(self, rules: str, seat: int, seed: int) -> None:
        await super().start_match(rules, seat, seed)
        self._stderr = TemporaryFile()  # noqa: SIM115 - `close` closes it. A pipe would fill, and block the program
        with anyio.CancelScope(shield=True):  # or a cancelled match could lose sight of the process
            try:
                self._process = process = await anyio.open_process(
                    self._command, stderr=self._stderr, cwd=self._cwd, start_new_session=True
                )
                assert process.stdin and process.stdout
                self._input, self._output = process.stdin, BufferedByteReceiveStream(process.stdout)
                if sys.platform != "win32":
                    script = REAPER_SCRIPT.format(process_group=process.pid)
                    self._reaper = await anyio.open_process(
                        script, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
                    )
            except OSError as error:
                self._stderr.close()
                raise MageError(f"it cannot be started: {error}") from None
        await self._send(type="start", protocol=PROTOCOL, rules=rules, seat=seat, seed=seed)
        if (greeting := await self._receive()).get("protocol") != PROTOCOL:
            raise MageError(f'it must answer "start" with {{"protocol": {PROTOCOL}}}, not {_shown(greeting)}')

    @override
    async def end_episode(self, reward: float = 0.0, outcome: str = "", *, reflect: bool = True) -> None:
        total = self._reward + reward
        await self._send(type="end", episode=self._turn.episode, reward=total, outcome=outcome)
        await super().end_episode(reward, outcome)

    async def close(self) -> None:
        """End the program, and all that it has started."""
        if not (process := self._process):
            return
        with anyio.CancelScope(shield=True), self._stderr:
            try:
                with anyio.move_on_after(EXIT_SECONDS), suppress(OSError, anyio.BrokenResourceError):
                    await self._input.aclose()
                    await process.wait()
            finally:  # the shield does not hold against asyncio's `Task.cancel`
                self._kill_processes(process)
                await process.aclose()
                if self._reaper:
                    await self._reaper.aclose()

    def _kill_processes(self, process: anyio.abc.Process) -> None:
        with suppress(ProcessLookupError, PermissionError):  # the process group is empty
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        if self._reaper:  # the group's id may now be reused, so the reaper must not signal it
            with suppress(ProcessLookupError):
                self._reaper.kill()

    async def _ask_program(self, turn: Turn) -> Move | str:
        self._turns += 1
        await self._send(
            type="turn",
            id=self._turns,
            episode=turn.episode,
            text=turn.observation.text,
            actions=turn.observation.actions and list(turn.observation.actions),
            news=turn.news,
            fault=turn.fault,
            prompt=turn.prompt,
        )
        answer = await self._receive()
        # Without the id, one line too many would shift every later move by a turn.
        if answer.get("id") == self._turns:
            match answer | {"message": answer.get("message")}:
                case {"action": str() | None as action, "message": str() | None as message}:
                    return Move(action, message)
                case {"reply": str() as reply} if "action" not in answer:
                    return reply
        raise MageError(f'it must answer with {{"id": {self._turns}, "action": "..."}}, not {_shown(answer)}')

    async def _send(self, **message: Any) -> None:
        # If it has died, what it last wrote says more than a broken pipe does, and `_receive` reads that.
        with suppress(OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._input.send(json.dumps(message).encode() + b"\n")

    async def _receive(self) -> dict[str, Any]:
        try:
            line = await self._output.receive_until(b"\n", MAX_LINE_BYTES)
        except anyio.DelimiterNotFound:
            raise MageError(f"it wrote a line of over {MAX_LINE_BYTES:,} bytes") from None
        except anyio.IncompleteRead:
            raise MageError(await self._how_it_ended()) from None
        with suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(line), dict):
                return answer
        junk = line.decode(errors="replace")
        raise MageError(f"it wrote {junk[:80]!r}, which is no JSON object; send logs to standard error")

    async def _how_it_ended(self) -> str:
        assert self._process
        with anyio.move_on_after(EXIT_SECONDS):
            await self._process.wait()
        status = self._process.returncode
        ending = "it closed its output" if status is None else f"it exited with status {status}"
        self._stderr.seek(max(self._stderr.seek(0, os.SEEK_END) - LAST_WORDS_BYTES, 0))
        words = self._stderr.read(LAST_WORDS_BYTES).decode(errors="replace").strip()
        return f"{ending} before it answered" + f"; its standard error ends with {words!r}" * bool(words)


def _shown(answer: dict[str, Any]) -> str:
    return json.dumps(answer)[:80]
