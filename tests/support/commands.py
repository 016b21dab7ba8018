"""Runs the two commands: in this process where that is quicker, and in their own where it matters."""

import runpy
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path
from time import monotonic, sleep
from unittest.mock import patch

import pytest

ROOT = Path(__file__).parents[2]
TOYS = ROOT / "tests/support/toys.py"


def command(program, *arguments, status=0):
    """Returns what it printed, to standard output and to standard error."""
    out, err = StringIO(), StringIO()
    argv = [program, *map(str, arguments)]
    with (
        patch("sys.argv", argv),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        import_module(f"{program}.cli").main()
    assert end.value.code == status, out.getvalue() + err.getvalue()
    return out.getvalue(), err.getvalue()


def refusal(program, *arguments):
    """The one line with which a mistake is refused."""
    _, message = command(program, *arguments, status=2)
    assert message.startswith("error: ") and message.count("\n") == 1, message
    return message


def start(program, *arguments):
    argv = [sys.executable, "-m", program, *map(str, arguments)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_until(condition, process):
    deadline = monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert monotonic() < deadline
        sleep(0.005)


def contents(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock"}


def run_script(file, arguments):
    with (
        patch("sys.argv", [file, *arguments]),
        patch("sys.path", [str(Path(file).resolve().parent), *sys.path]),
        redirect_stdout(StringIO()) as out,
    ):
        try:
            runpy.run_path(file, run_name="__main__")
        except SystemExit as end:
            assert not end.code, out.getvalue()
    return out.getvalue()
