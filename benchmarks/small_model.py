"""The whole loop on the two-layer model, where most of the time is the Python around it."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import Timing
from trainer import load_metrics

GAME = "rps(rounds=20)"
PROJECT = Path(__file__).parents[1]
RECIPE = f"""
game = "{GAME}"
group_size = 4
keep_logs = 0
agent = {{ model = "model", memory = "history", device = "cpu" }}
credit = {{ returns = "cumulative", group_by = "opponent" }}
optimizer = {{ tune = "full", learning_rate = 1e-3, minibatches = 2 }}
"""


def play_and_train(matches: int, updates: int = 4, lines: bool = False, commit: str | None = None) -> Timing:
    """Time the decisions of `trainer run` on one torch thread, as it is now or as it was at `commit`.

    The time runs from the end of the first update's play to the end of the last's, so loading is left out.
    """
    build = runpy.run_path(str(PROJECT / "examples/two_layer.py"))["main"]
    with TemporaryDirectory() as folder:
        recipe, out = Path(folder, "recipe.toml"), Path(folder, "training")
        build(Path(folder, "model"), GAME, lines=lines)
        recipe.write_text(f"updates = {updates + 1}\ngroups = {matches // 4}{RECIPE}", encoding="utf-8")
        source = _source_at(commit, Path(folder)) if commit else PROJECT
        subprocess.run(
            [sys.executable, "-m", "trainer", "run", recipe, "--out", out],
            cwd=source,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(source)},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        played = [log.stat().st_mtime for log in out.glob("updates/*/matches.jsonl")]
        timed = load_metrics(out)[1:]
    notes = {key: sum(update[key] for update in timed) for key in ("play_seconds", "train_seconds")}
    return Timing(sum(int(update["calls"]) for update in timed), max(played) - min(played), notes)


def _source_at(commit: str, folder: Path) -> Path:
    archive, source = folder / "source.zip", folder / "source"
    subprocess.run(["git", "archive", "--output", archive, commit], cwd=PROJECT, check=True)
    shutil.unpack_archive(archive, source)
    return source
