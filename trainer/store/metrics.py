"""A run's metrics: the files that hold them, flat rows for a dataframe, and TensorBoard."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from time import time
from typing import Any

from arena._internal import is_torn, mend_end
from mage_sdk import MageError

type Metrics = dict[str, Any]
METRICS_FILE = "metrics.jsonl"
VALIDATION_FILE = "validation.jsonl"
TENSORBOARD = "tensorboard"
DECAY = 0.8
"""The share of a running reward that one update leaves. A single batch swings with its deals."""
OUR_METRICS = {
    *("update", "matches", "calls", "decisions", "validation", "generation", "members", "playbook"),
    *("reward", "reward_by_episode", "reward_by_opponent", "reward_by_seat", "by_game"),
    *("alone_share", "signal_share", "failed_groups"),
    *("reply_tokens", "reflections", "invalid_rate", "truncated_rate"),
    *("logprob_gap", "logprob_gap_mean", "importance_weight", "importance_capped_share", "clipped_share"),
    *("loss", "loss_terms", "entropy", "entropy_weight", "kl", "kl_weight", "grad_norm", "learning_rate"),
    *("surprise", "prediction_weight"),
    *("play_seconds", "train_seconds", "peak_gpu_mb"),
}


def own_numbers(metrics: Metrics) -> dict[str, float]:
    """Return the numbers that the user's method or loss terms reported, under their flat names."""
    return dict(_numbers({name: value for name, value in metrics.items() if name not in OUR_METRICS}))


def as_stored(metrics: Metrics, update: int) -> Metrics:
    """Return what a method gave for an update, as it will be read back. Tensors of one number are numbers."""
    if not isinstance(metrics, dict):
        wanted = "a dictionary, as `await session.step(batch)` does"
        raise MageError(f"a method's update must return {wanted}, not {metrics!r:.60}")
    try:
        stored: Metrics = json.loads(json.dumps({"update": 0} | metrics | {"update": update}, default=float))
    except (TypeError, ValueError) as error:
        raise MageError(f"a method's update must return a dictionary that JSON can hold: {error}") from None
    return stored


def running_rewards(before: Mapping[str, float], latest: Mapping[str, float]) -> dict[str, float]:
    moved = {name: DECAY * before.get(name, new) + (1 - DECAY) * new for name, new in latest.items()}
    return {**before, **moved}


def select_best_updates(validations: Sequence[Metrics]) -> list[int]:
    """Return the update with the highest final reward under each protocol. The current protocol's is last.

    A line without `pass_at` was played without `stop_on_success`, and is not comparable with one that has it.
    """
    protocols: dict[bool, list[Metrics]] = {}
    for line in validations:
        protocols.setdefault("pass_at" in line, []).append(line)
    return [max(lines, key=_get_final_reward)["update"] for lines in protocols.values()]


def _get_final_reward(validation: Metrics) -> float:
    """Return the mean reward of the episode that ended a match. The first release did not store `last`."""
    return float(validation["last"] if "last" in validation else validation["reward_by_episode"][-1])


def append_once(path: Path, metrics: Metrics) -> None:
    """Append a line, unless the file ends with it already. So it is safe to repeat after a kill."""
    line = json.dumps(metrics).encode()
    mend_end(path)
    with path.open("a+b") as file:
        file.seek(max(file.tell() - len(line) - 2, 0))
        if not file.read().rstrip().endswith(line):
            file.write(line + b"\n")


def read_lines(path: Path) -> list[Metrics]:
    """Return the lines in the order of their updates. Of two lines for one update, the later counts."""
    found = {}
    for number, line in enumerate(path.read_bytes().splitlines(True) if path.exists() else (), start=1):
        if line.strip() and not is_torn(line):
            try:
                metrics = json.loads(line)
                found[int(metrics["update"])] = metrics
            except ValueError, KeyError, TypeError, RecursionError:
                raise MageError(f"{path}, line {number} is damaged; delete it") from None
    return [found[update] for update in sorted(found)]


def read_metrics(folder: str | os.PathLike[str]) -> list[Metrics]:
    """Return each update's line, with its `validation` where it had one."""
    path = Path(folder).expanduser()
    if not (path / METRICS_FILE).is_file():
        raise MageError(f"{path} holds no training run with an update: it has no {METRICS_FILE}")
    validated = {line.pop("update"): {"validation": line} for line in read_lines(path / VALIDATION_FILE)}
    return [line | validated.get(line["update"], {}) for line in read_lines(path / METRICS_FILE)]


def load_metrics(folder: str | os.PathLike[str]) -> list[dict[str, float]]:
    """Return a row of numbers for each update in a training `folder`, ready for a dataframe.

    Nested names are joined by `/`, as in `reward_by_episode/3`.

    Raises:
        MageError: The folder has had no update, or a line is damaged.
    """
    return [dict(_numbers(line)) for line in read_metrics(folder)]


def _numbers(value: Any, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, list):
        value = dict(enumerate(value, start=1))
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(inner, f"{name}/{key}" if name else key)
    elif isinstance(value, int | float):
        yield name, value


def start_tensorboard(folder: Path) -> Callable[[Metrics], None]:
    """Return a function that plots metrics. The plot is rebuilt first, so a resume leaves no gap in it."""
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

    def append(**fields: Any) -> None:
        # Not by a SummaryWriter, whose thread would die of a full disk with a traceback.
        with (folder / TENSORBOARD / name).open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time(), **fields).SerializeToString())

    def plot(metrics: Metrics) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _numbers(metrics)]
        append(step=metrics["update"], summary=Summary(value=values))

    name = f"events.out.tfevents.{time():.0f}"
    shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
    (folder / TENSORBOARD).mkdir(exist_ok=True)
    append(file_version="brain.Event:2")
    for metrics in read_metrics(folder) if (folder / METRICS_FILE).exists() else ():
        plot(metrics)
    return plot
