"""What both commands share: plain errors, a progress bar, and text that stays text."""

import errno
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from threading import Event
from typing import Annotated, Any, override

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressBar

from arena.process import ending_on_ctrl_c, forgiving_output
from mage_sdk import MageError, MageWarning, tune_process
from mage_sdk._internal import watchdog

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_is_run = Event()
"""Set once a command has begun a run. Its result is then a folder, and not what it prints."""

type Progress = Callable[[int, int], None]
"""Called with how many are done, and how many there are in all."""

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

Out = Annotated[Path, typer.Option(metavar="DIR", help="The output folder. The same command resumes it.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one key of the config.")
]
RayAddress = Annotated[
    str | None, typer.Option("--ray", metavar="HOST:PORT", help="Play on this running Ray cluster.")
]


def make_app(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def make_group(summary: str) -> typer.Typer:
    """Return an app that has `--version`, and whose commands are always called by name."""
    app = make_app(summary)

    @app.callback()
    def options(
        _: Annotated[
            bool, typer.Option("--version", is_eager=True, callback=_show_version, help="Show the version.")
        ] = False,
    ) -> None:
        pass

    return app


def run_app(app: typer.Typer) -> None:
    """Run a command. A user's mistake gets one line and status 2."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    tune_process()
    write_as(errors="backslashreplace")  # a console may lack the characters of a name
    _is_run.clear()
    with (
        warnings.catch_warnings(),
        forgiving_output() as output,
        ending_on_ctrl_c(_say_stopped),
        watchdog(may_signal=True),
    ):
        warnings.simplefilter("default", MageWarning)
        warnings.showwarning = _show_warning
        try:
            app()
        except (MageError, OSError) as error:
            complain(f"error: {_explain(error)}")
            sys.exit(2)
        except SystemExit as end:
            output.flush()
            if not output.error or isinstance(output.error, BrokenPipeError):  # as when `head` has enough
                raise
            level, status = ("warning", end.code) if _is_run.is_set() else ("error", 2)
            complain(f"{level}: standard output: {output.error.strerror}")
            sys.exit(status)


def write_as(**settings: Any) -> None:
    """Change how standard output encodes text."""
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(**settings)


class _Bar(ProgressBar):
    heading: RenderableType | None = None

    @override
    def get_renderables(self) -> Iterator[RenderableType]:
        if self.heading:
            yield self.heading
        yield from super().get_renderables()


@contextmanager
def progress_bar(label: str, above: Callable[[], RenderableType | None] = lambda: None) -> Iterator[Progress]:
    """Draw a progress bar, if there is a terminal. After Ctrl-C, say how to go on.

    `above` is asked after each step for something new to show above the bar.
    """
    _is_run.set()
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "left")
    with _Bar(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task(label, total=None)

        def show(done: int, total: int) -> None:
            if bar.tasks[0].total is None:  # what a resume finds done says nothing of the speed
                bar.reset(task, total=total, completed=done)
            bar.update(task, completed=done)
            if not bar.disable:
                bar.heading = above() or bar.heading

        bar.live.refresh_per_second = 2
        try:
            yield show
        except KeyboardInterrupt:
            _say_stopped()
            raise typer.Exit(130) from None


def printable(text: str) -> str:
    """Write out control characters, so that text from a user or a model cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def say(text: str = "", style: str | None = None) -> None:
    stdout.print(printable(text), style=style, soft_wrap=True)


def complain(text: str) -> None:
    stderr.print(one_line(text), soft_wrap=True)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}; make room, and give the same command again"
    return str(error)


def _say_stopped() -> None:
    stderr.show_cursor()
    complain("Stopped. The same command resumes." if _is_run.is_set() else "Stopped.")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        say(f"mage-sdk {version('mage-sdk')}")
        raise typer.Exit


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    complain(f"warning: {message}")
