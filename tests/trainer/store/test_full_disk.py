"""A disk that fills gets one line, and the same command goes on once there is room."""

import errno
import resource

import pytest
import torch

from tests.support.commands import command, contents
from tests.support.mishaps import Mishap, trainer_with
from tests.support.training import metrics, numbered, small_run, weights
from trainer.optim.optimizer import save_moments
from trainer.store.disk import writing

pytestmark = pytest.mark.slow

KEYS = ["validation={every=1, matches=1}", "tensorboard=true"]


def assert_one_line(ending, folder):
    status, said = ending
    lines = [line for line in said.splitlines() if not line.startswith("warning: a batch had no signal")]
    assert status == 2 and len(lines) == 1, said
    assert lines[0].startswith("error: ") and f"{folder} cannot be written" in said and "make room" in said


@pytest.mark.parametrize(
    ("tune", "mishap"),
    [
        ("lora", Mishap("training.json", room=99)),
        ("lora", Mishap("checkpoints/draft/", room=5_000)),  # for the config, and not for the weights
        ("lora", Mishap("checkpoints/draft/", room=50_000)),  # for those, and not for the optimiser
        ("full", Mishap("checkpoints/draft/", room=5_000)),
        ("full", Mishap("tokenizer_config.json", room=5_000)),
        ("lora", Mishap("state.json", room=99)),
        ("lora", Mishap(r"/\.draft", room=99)),
        ("lora", Mishap("metrics.jsonl", spared=2, room=1_500)),
        ("lora", Mishap("validation.jsonl", room=99)),
        ("lora", Mishap("tfevents", spared=2, room=99)),
    ],
    ids=lambda value: f"{value.path}-{value.room}" if isinstance(value, Mishap) else value,
)
def test_training_stops_in_one_line_and_resumes(tiny, tmp_path, tune, mishap):
    def run(updates):
        return small_run(tiny, tmp_path, *KEYS, f"optimizer.tune={tune}", f"updates={updates}")

    command("trainer", *run(1))
    first = weights(tmp_path)
    assert_one_line(trainer_with(mishap, *run(3)), tmp_path)
    assert weights(tmp_path) in (first, weights(max(tmp_path.glob("checkpoints/0*"))))
    assert not (tmp_path / "checkpoints/draft").exists()
    played = {path: path.read_bytes() for path in tmp_path.rglob("matches.jsonl")}

    command("trainer", *run(3))
    assert all(path.read_bytes() == matches for path, matches in played.items())
    for name in ("metrics.jsonl", "validation.jsonl"):
        assert [row["update"] for row in metrics(tmp_path, name)] == [1, 2, 3]
    assert numbered(tmp_path / "checkpoints")[-1] == 3


def test_a_write_that_fails_anywhere_in_the_optimizer_file_is_an_os_error(tmp_path):
    moments = {index: {"exp_avg": torch.ones(3_000)} for index in range(4)}
    save_moments(moments, path := tmp_path / "optimizer.pt")
    size, limits = path.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    for max_bytes in [*range(0, size, 499), size - 1]:
        with pytest.raises(OSError, match="make room") as raised, writing(tmp_path):
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
            try:
                save_moments(moments, path)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert raised.value.errno == errno.EFBIG


def test_an_export_and_a_report_stop_in_one_line_and_can_be_made_again(tiny, tmp_path):
    out, exported = tmp_path / "out", tmp_path / "exported"
    command("trainer", *small_run(tiny, out, "updates=1"))
    command("trainer", "report", out)
    before = contents(tmp_path)
    export = ["export", out, "--out", exported]
    assert_one_line(trainer_with(Mishap("/draft", room=5_000), *export), exported)
    assert contents(tmp_path) == before
    assert_one_line(trainer_with(Mishap("report.html", room=99), "report", out), out)
    assert contents(tmp_path).items() >= before.items()
    command("trainer", *export)
    command("trainer", "report", out)
