"""Faults of every kind strike one training run, in an order and at moments that a seed draws.

To add a kind, write a function of the `Trial` that returns what the trainer said, and list it in `FAULTS`.
"""

import shutil
import signal
from dataclasses import dataclass
from pathlib import Path
from random import Random

import pytest

from arena import load_run
from tests.support.commands import command
from tests.support.mishaps import Mishap, trainer_with
from tests.support.training import FAULTY_GAMES, lend_logs, metrics, numbered, small_run, weights

KEYS = ["episodes=2", "groups=4", "agent.temperature=3", "agent.device=cpu", "keep_logs=0"]
KEYS += ["validation={every=2, matches=4}", "time_limit=1"]


@dataclass
class Trial:
    model: str
    out: Path
    curses: Path
    rng: Random

    @property
    def done(self):
        return numbered(self.out / "checkpoints")[-1]

    def arguments(self, out, updates):
        game = f"game={FAULTY_GAMES}:Cursed(curses='{self.curses}')"
        return small_run(self.model, out, game, *KEYS, f"updates={updates}")

    def go_on(self, mishap=None, *, status=0):
        """Asks for three more updates, and returns what the trainer wrote to standard error."""
        ended, said = trainer_with(mishap, *self.arguments(self.out, self.done + 3))
        assert ended == status, said
        return said

    def finished_matches(self):
        logs = (path.read_bytes().splitlines(keepends=True) for path in self.out.rglob("matches.jsonl"))
        return {line for log in logs for line in log if line.endswith(b"\n")}


def kill(trial):
    return trial.go_on(Mishap(str(trial.out), spared=trial.rng.randrange(80)), status=-signal.SIGKILL)


def full_disk(trial):
    path = trial.rng.choice(["checkpoints/draft/", "state.json", r"/\.draft", "metrics.jsonl"])
    spared = trial.rng.randrange(3)
    return trial.go_on(Mishap(path, spared, room=trial.rng.randrange(200)), status=2)


def failing_deal(trial, curse="raises"):
    def failures():
        lines = [*metrics(trial.out), *metrics(trial.out, "validation.jsonl")]
        return sum(line.get("failed_groups", 0) for line in lines)

    command("trainer", *trial.arguments(trial.out, trial.done + 1))  # so that no line is torn
    before = failures()
    (trial.curses / f"{trial.done}.{curse}").touch()
    said = trial.go_on()
    assert failures() > before
    return said


def hung_game(trial):
    return failing_deal(trial, "hangs")


def damaged_file(trial):
    newest = trial.out / "checkpoints" / f"{trial.done:06}"
    file = trial.rng.choice(sorted(path for path in newest.rglob("*") if path.is_file()))
    file.write_bytes(file.read_bytes()[: trial.rng.randrange(1, 50)])
    published, said = weights(trial.out), trial.go_on(status=2)
    assert f"move {newest} away" in said and weights(trial.out) == published
    shutil.rmtree(newest)
    return said + trial.go_on()


FAULTS = [kill, kill, kill, full_disk, full_disk, failing_deal, hung_game, damaged_file]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_each_fault_leaves_every_finished_match_and_the_last_good_weights(tiny, tmp_path, seed):
    trial = Trial(tiny, out := tmp_path / "out", tmp_path / "curses", Random(seed))
    trial.curses.mkdir()
    command("trainer", *trial.arguments(out, 2))
    for fault in trial.rng.sample(FAULTS, len(FAULTS)):
        matches, done = trial.finished_matches(), trial.done
        said = fault(trial)
        assert "Traceback" not in said and said.count("error: ") <= 1, said
        assert trial.finished_matches() >= matches and trial.done >= done
        # The published weights may be one checkpoint behind, until the next start.
        assert weights(out) in map(weights, sorted(out.glob("checkpoints/0*"))[-2:])

    matches, updates = trial.finished_matches(), trial.done + 1
    command("trainer", *trial.arguments(out, updates))
    assert trial.finished_matches() >= matches
    assert [row["update"] for row in metrics(out)] == list(range(1, updates + 1))
    for row in metrics(out):
        log = load_run(out / f"updates/{row['update']:06}")
        assert len(list(log.transcripts())) == row["matches"] == 4 * (4 - row.get("failed_groups", 0))

    lend_logs(out, unbroken := tmp_path / "unbroken")
    command("trainer", *trial.arguments(unbroken, updates))
    assert weights(out) == weights(unbroken)
