"""Under torchrun, rank 0 runs a command as if it were alone. The other ranks only help it learn."""

import signal
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from threading import Event, current_thread, main_thread
from typing import TYPE_CHECKING, Any

from mage_sdk._internal import import_file, require_local_extra
from trainer.distributed.ranks import rank_and_size

if TYPE_CHECKING:
    from trainer.distributed.group import ProcessGroup


def on_rank_zero[**Arguments, Result](
    command: Callable[Arguments, Awaitable[Result]],
) -> Callable[Arguments, Coroutine[Any, Any, Result]]:
    """Run `command` on rank 0, and give its result to every rank. After an error, torchrun ends the rest."""

    @wraps(command)
    async def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if rank_and_size()[1] == 1:
            return await command(*arguments, **options)
        require_local_extra("training")
        from trainer.distributed.group import join_process_group

        with join_process_group() as group:
            result: Result = _follow(group) if group.rank else await command(*arguments, **options)
            if not group.rank:
                group.broadcast(("finish", result))
            return result

    return run


def _follow(group: ProcessGroup) -> Any:
    """Make each call that rank 0 makes on its learner, and return the command's result."""
    from trainer.optim.learner import Learner

    learner = None
    with _ended_by_ctrl_c():
        while True:
            match group.receive():
                case "import", files:
                    for file in filter(Path.is_file, files):
                        import_file(file)
                case "start", spec:  # a later one is another member of a population, on the same base model
                    learner = Learner(spec, learner.backend if learner else None, group, Event())
                case "finish", result:
                    return result
                case name, arguments:
                    getattr(learner, name)(*arguments)


@contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """Let Ctrl-C kill this rank. It has nothing to lose, and Python's handler cannot run while it waits."""
    before = signal.signal(signal.SIGINT, signal.SIG_DFL) if current_thread() is main_thread() else None
    try:
        yield
    finally:
        if before is not None:
            signal.signal(signal.SIGINT, before)
