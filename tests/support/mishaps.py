"""Runs `trainer` in a process that is killed, or whose disk fills, as it comes to a chosen file."""

import multiprocessing
import os
import re
import resource
import signal
import sys
from dataclasses import dataclass

# Each process is forked from one that has the imports, which take far longer than a small run.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["peft", "transformers.models.llama.modeling_llama", "trainer.cli", "trainer.optim.learner"]
)


@dataclass
class Mishap:
    path: str
    """It happens just before a path that matches this is made, written, renamed or deleted."""
    spared: int = 0
    """So many of those pass first."""
    room: int | None = None
    """From then on, no file can grow past so many bytes. With None, the process is killed instead."""

    def __call__(self, event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.mkdir", "os.rename", "shutil.rmtree")
        if changes and re.search(self.path, str(arguments[0])):
            self.spared -= 1
            if self.spared == -1 and self.room is None:
                os.kill(os.getpid(), signal.SIGKILL)
            elif self.spared == -1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (self.room, self.room))


def trainer_with(mishap, *arguments):
    """Returns the exit status, and all that any thread wrote to standard error."""
    reader, writer = _PROCESSES.Pipe(duplex=False)
    process = _PROCESSES.Process(target=_run, args=(mishap, list(map(str, arguments)), writer))
    process.start()
    writer.close()
    with reader, open(reader.fileno(), closefd=False) as output:
        said = output.read()
    process.join()
    return process.exitcode, said


def _run(mishap, arguments, writer):
    from trainer.cli import main

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(writer.fileno(), 2)
    if mishap:
        sys.addaudithook(mishap)
    sys.argv = ["trainer", *arguments]
    main()
