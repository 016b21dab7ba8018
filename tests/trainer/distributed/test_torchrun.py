"""Real torchrun processes on loopback, against one process that learns from the same logs."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import load_file

from mage_sdk import MageError
from tests.support.commands import ROOT, command, refusal, wait_until
from tests.support.tiny import build_model
from tests.support.training import lend_logs, metrics, sets, small_run
from trainer.distributed.group import ProcessGroup

pytestmark = pytest.mark.slow

FULL = ["optimizer.tune=full"]
FSDP = [*FULL, "optimizer.fsdp=true"]
# Three groups in two steps: one step shares out whole groups, and the other cuts its only group.
UNEVEN = ["groups=3", "optimizer.minibatches=2", "optimizer.token_budget=150", "loss.kl=0.1"]
RUNS = {
    "lora": UNEVEN,
    "lora, whitened": [*UNEVEN, "optimizer.whiten=true", "optimizer.top_layers=1"],
    "full": [*FULL, *UNEVEN],
    "fsdp": [*FSDP, *UNEVEN, "optimizer.gradient_checkpointing=true"],
    "own term": [*UNEVEN, f"loss.terms.floor={ROOT}/examples/extend/entropy_floor.py:entropy_floor(floor=9)"],
    "lora, one idle": ["groups=1"],
    "fsdp, one idle": [*FSDP, "groups=1"],
}
SHARED = ["optimizer.learning_rate=1e-3", "optimizer.weight_decay=0.1", "agent.device=cpu"]
POPULATION = ["updates=2", "population={size=2, every=1, matches=2}", "agent.device=cpu"]
FAILING = """
import os
from trainer.cli import main
from trainer.optim.learner import Learner

def step(self, batch, loss, update, *arguments, step=Learner.step):
    if (os.environ["RANK"], update) == ("1", 2):
        raise MemoryError("in the second process")
    return step(self, batch, loss, update, *arguments)

Learner.step = step
main()
"""
LAST_MESSAGE = """
import psutil
import torch.distributed as dist
from trainer.distributed.group import join_process_group

with join_process_group() as group:
    kept = dist.group.WORLD  # as torch's modules do
    during = psutil.Process().num_threads()
    assert group.gather(group.rank) == [0, 1]
assert psutil.Process().num_threads() < during
"""


@contextmanager
def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    argv = [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(argv, text=True, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()  # it ends its own processes


def end_of(process):
    return process.communicate(timeout=900)[0]


def distance(one, other):
    (first,), (second,) = (map(load_file, f.glob("[am]*/*.safetensors")) for f in (one, other))
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def assert_same_learning(one, other):
    """Adam's steps hide a gradient's scale, so its moments and the metrics are compared too."""
    print(f"{other.name}: {distance(one, other):.0e}")  # for docs/scaling.md
    assert distance(one, other) < 1e-4
    first, second = (torch.load(max(f.glob("checkpoints/*/optimizer.pt")))["state"] for f in (one, other))
    torch.testing.assert_close(first, second, rtol=1e-2, atol=1e-5)
    for ours, theirs in zip(metrics(one), metrics(other), strict=True):
        for key in ours.keys() & {"decisions", "loss", "entropy", "kl", "grad_norm", "importance_weight"}:
            assert theirs[key] == pytest.approx(ours[key], rel=1e-3, abs=1e-5), key


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With biases, a head that is the embeddings, and a width that two processes cannot halve."""
    folder = tmp_path_factory.mktemp("model")
    return build_model(folder, mlp_bias=True, tie_word_embeddings=True, intermediate_size=63)


@pytest.fixture(scope="module")
def done(model, tmp_path_factory):
    """Each piece of work by one process in `one/`, and by two in `two/`."""
    root = tmp_path_factory.mktemp("torchrun")
    one, two, logs = root / "one", root / "two", root / "logs"
    arena = ["arena", "run", "--game=kuhn", "--bot=nash", *sets("matches=2", "repeats=4")]
    arena += sets(f"players.me.model={model}", "defaults.dtype=float32", "defaults.memory=history")
    command(*arena, "--out", logs)
    command(*arena, *sets("defaults.decide=generate", "defaults.max_tokens=4"), "--out", root / "served")
    served = root / "served/matches.jsonl"
    matches = [json.loads(line) for line in served.read_text().splitlines()]
    for number, call in enumerate(call for match in matches for call in match["calls"]):
        # As a server might have logged them. A random model's replies, all invalid, would have no advantage.
        call |= {"distribution": "server", "logprobs": [p - number % 3 / 2 for p in call["logprobs"]]}
        call["fault"] = call["fault"] if number % 4 else None
    served.write_text("".join(json.dumps(match) + "\n" for match in matches))

    work = []
    for name, keys in RUNS.items():
        keys = [*keys, *SHARED]
        command("trainer", *small_run(model, one / name, *keys, "updates=1"))
        shutil.copytree(one / name, two / f"{name}, resumed")
        command("trainer", *small_run(model, one / name, *keys, "updates=2"))
        shutil.copytree(one / name / "updates/000002", two / f"{name}, resumed/updates/000002")
        work.append(small_run(model, two / f"{name}, resumed", *keys, "updates=2"))
        lend_logs(one / name, two / name)
        work.append(small_run(model, two / name, *keys, "updates=1"))
    for name, keys in (("lora", SHARED), ("fsdp", [*FSDP, *SHARED])):
        for job, arguments in {
            "update": ["update", logs, "--player=me", *sets("optimizer.epochs=2")],
            "served": ["update", served.parent, "--player=me", *sets("optimizer.minibatches=3")],
            "imitate": ["imitate", logs, "--player=nash", f"--model={model}", *sets("agent.dtype=float32")],
        }.items():
            command("trainer", *arguments, *sets(*keys), "--out", one / f"{job} {name}")
            work.append([*arguments, *sets(*keys), "--out", two / f"{job} {name}"])
    work += [small_run(model, two / "live", *FSDP, *SHARED, f"updates={updates}") for updates in (2, 3)]
    work.append(small_run(model, two / "population", *POPULATION))
    (root / "work.json").write_text(json.dumps(work, default=str))
    with torchrun(ROOT / "tests/support/commands_in_turn.py", root / "work.json") as process:
        said = end_of(process)
    assert process.returncode == 0, said
    assert said.count("The trained agent is in") == len(work)
    return one, two


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_resume_the_checkpoint_of_one_and_reach_its_weights(done, name):
    one, two = done
    assert distance(one / name, two / name) > 5e-4  # what an update moves
    assert_same_learning(one / name, two / f"{name}, resumed")


@pytest.mark.parametrize("name", RUNS)
def test_one_process_resumes_the_checkpoint_of_two(done, model, name):
    """Its weights differ by rounding, so it is another policy, and is given the same logs under its id."""
    one, two = done
    shutil.rmtree(two / name / "updates/000002")
    keys = [*RUNS[name], *SHARED, "updates=2"]
    lent = shutil.copytree(two / name, two / f"{name}, lent")
    command("trainer", *small_run(model, two / name, *keys))
    old, new = (json.loads((f / name / "updates/000002/run.json").read_text()) for f in (one, two))
    log = shutil.copytree(two / name / "updates/000002", lent / "updates/000002") / "matches.jsonl"
    matches = (one / name / "updates/000002/matches.jsonl").read_text()
    log.write_text(matches.replace(old["policies"]["learner"], new["policies"]["learner"]))
    command("trainer", *small_run(model, lent, *keys))
    assert_same_learning(one / name, lent)


@pytest.mark.parametrize("job", ["update", "served", "imitate"])
@pytest.mark.parametrize("name", ["lora", "fsdp"])
def test_the_other_commands_give_the_weights_of_one_process(done, job, name):
    one, two = done
    assert ("importance_weight" in metrics(two / f"{job} {name}")[0]) == (job == "served")
    assert_same_learning(one / f"{job} {name}", two / f"{job} {name}")


def test_play_has_the_weights_that_the_processes_learned(done):
    _, two = done
    assert [row["update"] for row in metrics(two / "live")] == [1, 2, 3]
    learners = [metrics(member) for member in (two / "population/members").iterdir()]
    gaps = [row.get("logprob_gap", 0) for rows in (metrics(two / "live"), *learners) for row in rows]
    assert len(learners) == 3 and max(gaps) < 1e-3


@pytest.mark.parametrize("whom", ["torchrun", "the second process"])
def test_ctrl_c_ends_every_process_and_leaves_a_run_that_resumes(model, tmp_path, whom):
    with torchrun("-m", "trainer", *small_run(model, tmp_path, *FSDP, *SHARED, "updates=9999")) as process:
        wait_until((tmp_path / "updates/000002").exists, process)
        ranks = {child.environ()["RANK"]: child for child in psutil.Process(process.pid).children()}
        (process if whom == "torchrun" else ranks["1"]).send_signal(signal.SIGINT)
        said = end_of(process)
    assert process.returncode and "SIGINT" in said and "SIGKILL" not in said, said
    assert not any(rank.is_running() for rank in ranks.values())
    updates = len(metrics(tmp_path)) + 2
    command("trainer", *small_run(model, tmp_path, *FULL, *SHARED, f"updates={updates}"))
    assert [row["update"] for row in metrics(tmp_path)] == list(range(1, updates + 1))


def test_an_exception_in_the_second_process_ends_the_first_and_loses_no_match(model, tmp_path):
    (script := tmp_path / "failing.py").write_text(FAILING)
    run = small_run(model, out := tmp_path / "out", *SHARED, "updates=2")
    with torchrun(script, *run) as process:
        said = end_of(process)
    assert process.returncode and "MemoryError: in the second process" in said and "SIGKILL" not in said, said
    assert len(metrics(out)) == 1
    played = (log := out / "updates/000002/matches.jsonl").read_text()
    command("trainer", *run)
    assert len(metrics(out)) == 2 and log.read_text() == played


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (sets("agent.model=./absent"), "absent was not found"),  # only the first process loads it
        (sets("grops=2"), "did you mean 'groups'"),  # every process reads the config
        (["--gaem=kuhn"], "No such option"),
        (sets(*FSDP, "optimizer.learning_rate=1e30"), "update 1 made weights that are not finite"),
        (sets("agent.context=20"), "do not fit the context of 20"),
    ],
)
def test_an_error_is_said_once_and_ends_every_process(model, tmp_path, arguments, cause):
    with torchrun("-m", "trainer", *small_run(model, tmp_path, "agent.device=cpu"), *arguments) as process:
        said = end_of(process)
    assert process.returncode and said.count(cause) == 1 and "SIGKILL" not in said, said
    assert len(re.findall("^error: ", said, re.MULTILINE | re.IGNORECASE)) == 1, said
    assert not list(tmp_path.glob("checkpoints/*"))


def test_the_threads_that_carried_messages_have_ended_before_python_exits(tmp_path):
    (script := tmp_path / "last_message.py").write_text(LAST_MESSAGE)
    with torchrun(script) as process:
        said = end_of(process)
    assert process.returncode == 0, said


def test_work_is_shared_whole_and_evenly():
    shares = [ProcessGroup(rank, 3).share([1, 5, 2, 4, 3], lambda cost: cost) for rank in range(3)]
    assert shares == [[5], [1, 4], [2, 3]]


def test_what_cannot_be_shared_is_refused(model, tmp_path):
    assert "fsdp is for tune = 'full'" in refusal(
        "trainer", *small_run(model, tmp_path, "optimizer.fsdp=true")
    )
    with pytest.raises(MageError, match="a GPU each"):
        ProcessGroup(0, 2).take_device("cuda:1")
