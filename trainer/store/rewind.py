"""Takes a training folder back to an older checkpoint, once the newer ones have been moved away."""

import json
from pathlib import Path
from time import time_ns

from arena._internal import write_atomically
from trainer.store.metrics import METRICS_FILE, VALIDATION_FILE

LOGS = UPDATES, VALIDATION, GENERATIONS = "updates", "validation", "generations"


def set_aside(path: Path) -> None:
    """Rename a folder, so that the run no longer reads it and its matches are not lost."""
    if path.exists():
        path.rename(path.with_name(f"set-aside-{time_ns()}"))


def rewind(folder: Path, done: int) -> None:
    """Set aside the matches and the metrics of any weights after update `done`."""
    if not _split_lines(folder / METRICS_FILE, done)[1]:
        return
    for kind in LOGS:
        last = done + 1 if kind == UPDATES else done  # an update is played by the weights before it
        for log in sorted((folder / kind).glob("[0-9]" * 6)):
            if int(log.name) > last:
                set_aside(log)
    # The metrics go last, so that a kill leaves them to show that this must be done again.
    for path in (folder / VALIDATION_FILE, folder / METRICS_FILE):
        kept, later = _split_lines(path, done)
        if later:
            write_atomically(folder / f"set-aside-{time_ns()}-{path.name}", later)
            write_atomically(path, kept)


def _split_lines(path: Path, done: int) -> tuple[str, str]:
    """Return the lines up to update `done`, with any damaged ones, and the lines after it."""
    kept: list[str] = []
    later: list[str] = []
    for line in path.read_text("utf-8", "replace").splitlines(keepends=True) if path.exists() else ():
        try:
            is_later = json.loads(line)["update"] > done
        except ValueError, KeyError, TypeError, RecursionError:
            is_later = False
        (later if is_later else kept).append(line)
    return "".join(kept), "".join(later)
