"""Keeps an erased subject's text out of reports, including one that is being built during the erasure."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from arena.runs.folder import REPORT_FILE
from arena.runs.storage import draft_of, write_atomically

_LOCK_FILE = ".recorder.lock"
_MARKER_PREFIX = ".report-"
"""A marker file in a recording holds the directory of a report that may replay its episodes."""


def lock_recording(directory: Path) -> FileLock:
    return FileLock(directory / _LOCK_FILE)


def write_erasable_report(
    output_directory: Path, recordings: Iterable[Path], render: Callable[[], str]
) -> Path:
    """Write the page from `render`, so that `delete_reports` on any of the `recordings` deletes it."""
    name, content = _MARKER_PREFIX + uuid4().hex, os.fsencode(output_directory.resolve())
    # Sorted, so that two reports take the locks in the same order.
    markers = sorted({directory.resolve() / name for directory in recordings})
    for marker in markers:
        with lock_recording(marker.parent):
            marker.write_bytes(content)
    page = render()  # without the locks, since `Recorder.add` waits for them
    with ExitStack() as locks:
        for marker in markers:
            locks.enter_context(lock_recording(marker.parent))
        if not all(map(Path.exists, markers)):  # an erasure came in between
            page = render()
        for marker in markers:
            marker.write_bytes(content)
            for other in marker.parent.glob(f"{_MARKER_PREFIX}*"):
                if other != marker and other.read_bytes() == content:
                    other.unlink()
        write_atomically(output_directory / REPORT_FILE, page)
    return output_directory / REPORT_FILE


def delete_reports(recording: Path) -> None:
    """Delete every report that may replay episodes of `recording`. The caller holds its lock."""
    markers = list(recording.glob(f"{_MARKER_PREFIX}*"))
    directories = [Path(os.fsdecode(content)) for content in map(Path.read_bytes, markers) if content]
    reports = [directory / REPORT_FILE for directory in (recording, *directories)]
    for path in (*reports, *map(draft_of, reports), *markers):
        path.unlink(missing_ok=True)
