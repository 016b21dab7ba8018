"""Kills, full disks, hung games and lost output: each ends in a line, and with every finished match."""

import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version
from random import Random

import pytest

from arena import Recorder, load_run, rate
from mage_sdk import Agent, Blocking, FunctionModel, MageError
from tests.support.commands import ROOT, command, contents, refusal, start, wait_until
from tests.support.faults import room_for
from tests.support.training import metrics, small_run

FAULTS = ROOT / "tests/support/faults.py"


def tournament(out, *keys, blocks=False, bot="random"):
    keys = ["episodes=1", "players.a.bot=random", f"players.b.bot={bot}", *keys]
    return ["run", f"--game={FAULTS}:Dice(blocks={blocks})", *(f"--set={key}" for key in keys), "--out", out]


def logged(out):
    return {t.match: t for t in load_run(out).transcripts()} if (out / "run.json").exists() else {}


def size(out):
    return (out / "matches.jsonl").stat().st_size if (out / "matches.jsonl").exists() else 0


def printed_to(output, *arguments, program="arena"):
    argv = [sys.executable, "-m", program, *map(str, arguments)]
    done = subprocess.run(argv, stdout=output, stderr=subprocess.PIPE, text=True, timeout=120)
    return done.returncode, done.stderr


class Mishaps:
    """Each method plays a tournament further, under one fault."""

    def __init__(self, out, rng, monkeypatch):
        self.out, self.rng, self.monkeypatch, self.matches = out, rng, monkeypatch, 0

    def more(self, matches, *keys):
        self.matches += matches
        return tournament(self.out, f"matches={self.matches}", *keys)

    def kill(self):
        goal = size(self.out) + self.rng.randrange(1, 50_000)
        with start("arena", *self.more(1500)) as process:
            try:
                wait_until(lambda: size(self.out) > goal, process)
            finally:
                process.kill()
            assert "Traceback" not in process.communicate()[0]

    def full_disk(self):
        with room_for(size(self.out) + self.rng.randrange(4000, 20_000)):
            message = refusal("arena", *self.more(100))
        assert "matches.jsonl: File too large; make room" in message
        assert (self.out / "matches.jsonl").read_bytes().endswith(b"\n")

    def failing_deals(self, fault="fail 0.1", cause="a bad deal", *keys):
        with self.monkeypatch.context() as patch:
            command("arena", *self.more(1))  # so that only new deals meet the fault
            patch.setenv("FAULT", fault)
            _, said = command("arena", *self.more(40, *keys), status=1)
        assert cause in said.splitlines()[-1]
        board = rate(load_run(self.out))
        assert board.errors and board.matches + board.errors == 2 * self.matches

    def hung_game(self):
        self.failing_deals(f"{self.rng.choice(['sleep', 'spin'])} 0.1", "time_limit", "time_limit=0.2")

    def damaged_line(self):
        command("arena", *self.more(10))
        lines = (log := self.out / "matches.jsonl").read_bytes().splitlines(keepends=True)
        place = self.rng.randrange(len(lines))
        log.write_bytes(b"".join([*lines[:place], lines[place][:50] + b"\0\xff\n", *lines[place + 1 :]]))
        before = contents(self.out)
        assert f"line {place + 1} is damaged" in refusal("arena", *self.more(0))
        assert contents(self.out) == before
        log.write_bytes(b"".join(lines[:place] + lines[place + 1 :]) + lines[place][:50])  # and a torn end
        command("arena", *self.more(0))

    def damaged_manifest(self):
        command("arena", *self.more(10))
        whole = (manifest := self.out / "run.json").read_bytes()
        manifest.write_bytes(whole[: self.rng.randrange(len(whole) - 2)])
        assert "run.json is damaged" in refusal("arena", *self.more(0))
        manifest.write_bytes(whole)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_tournament_under_faults_ends_as_one_without_them(tmp_path, monkeypatch, seed):
    mishaps = Mishaps(out := tmp_path / "faulty", rng := Random(seed), monkeypatch)
    faults = ["kill", "full_disk", "failing_deals", "hung_game", "damaged_line", "damaged_manifest"]
    for fault in rng.sample(faults, len(faults)):
        before = logged(out)
        getattr(mishaps, fault)()
        assert before.items() <= logged(out).items(), fault
    command("arena", *mishaps.more(0))
    command("arena", *tournament(tmp_path / "calm", f"matches={mishaps.matches}"))
    assert logged(out) == logged(tmp_path / "calm") and len(logged(out)) == 2 * mishaps.matches
    assert rate(load_run(out)) == rate(load_run(tmp_path / "calm"))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "blocks"), [("sleep", False), ("spin", False), ("sleep", True)])
def test_ctrl_c_ends_a_run_whose_game_hangs(tmp_path, monkeypatch, fault, blocks):
    monkeypatch.setenv("FAULT", f"{fault} 0.05")
    monkeypatch.setenv("FAULT_MARK", str(mark := tmp_path / "hung"))
    with start("arena", *tournament(tmp_path / "out", blocks=blocks)) as process:
        try:
            wait_until(mark.exists, process)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "Stopped. The same command resumes.\n"
        finally:
            process.kill()
    assert process.returncode == 130
    monkeypatch.delenv("FAULT")
    assert "200 matches, 0 errors" in command("arena", *tournament(tmp_path / "out", blocks=blocks))[0]


LOADS_FOR_EVER = """
import pathlib, sys, time, types
from arena.cli import main

def load_backend(name, settings):
    pathlib.Path(name, "loading").touch()
    time.sleep(3600)

sys.modules["mage_sdk.engine.loading"] = types.SimpleNamespace(load_backend=load_backend)
main()
"""


@pytest.mark.slow
def test_ctrl_c_ends_a_run_whose_model_is_loading(tmp_path):
    arguments = tournament(tmp_path / "out", f"players.m.model={tmp_path}")
    argv = [sys.executable, "-c", LOADS_FOR_EVER, *map(str, arguments)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            wait_until((tmp_path / "loading").exists, process)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "Stopped. The same command resumes.\n"
        finally:
            process.kill()
    assert process.returncode == 130


@pytest.fixture
def pipe():
    """A pipe whose reader has gone, as `head` does."""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as file:
        yield file


@pytest.mark.slow
def test_a_reader_that_has_gone_ends_no_tournament(tmp_path, pipe):
    assert printed_to(pipe, *tournament(tmp_path, bot=f"{FAULTS}:chatty")) == (0, "")
    assert printed_to(pipe, "rate", tmp_path, "--json") == (0, "")
    assert len(logged(tmp_path)) == 200


@pytest.mark.slow
def test_a_reader_that_has_gone_ends_no_training(tiny, tmp_path, pipe):
    status, said = printed_to(pipe, *small_run(tiny, tmp_path, "updates=2"), program="trainer")
    assert (status, len(metrics(tmp_path))) == (0, 2), said


@pytest.mark.slow
def test_output_to_a_full_disk_ends_no_run_but_fails_an_export(tmp_path):
    (full := tmp_path / "full").write_bytes(bytes(10**6))
    with full.open("ab") as output, room_for(10**6):
        ran = printed_to(output, *tournament(tmp_path / "out", bot=f"{FAULTS}:chatty"))
        exported = printed_to(output, "rate", tmp_path / "out", "--format=csv")
    assert ran == (0, "warning: standard output: File too large\n") and len(logged(tmp_path / "out")) == 200
    assert exported == (2, "error: standard output: File too large\n")


def test_a_report_that_does_not_fit_leaves_the_last_one(tmp_path):
    command("arena", *tournament(tmp_path, "matches=5"))
    command("arena", "report", tmp_path)
    before = contents(tmp_path)
    with room_for(10_000):
        message = refusal("arena", "report", tmp_path)
    assert "report.html: File too large" in message and contents(tmp_path) == before


def test_a_full_disk_stops_a_served_run_in_one_line(tmp_path, server):
    arguments = tournament(tmp_path, "matches=20", "players.s.model=m", f"players.s.base_url={server.url}")
    entry = json.dumps({"player": "s", "prompt_tokens": 1, "reply_tokens": 1}) + "\n"
    (tmp_path / "spending.jsonl").write_text(entry * 20_000)
    with room_for(len(entry) * 20_000 + 1000):
        message = refusal("arena", *arguments)
    assert "spending.jsonl: File too large" in message
    assert "120 matches, 0 errors" in command("arena", *arguments)[0]


def test_a_recording_keeps_what_it_has_when_the_disk_is_full(tmp_path):
    agent = Agent(FunctionModel(lambda request: "Ninety."), decide="reply")
    with pytest.raises(MageError, match="reward_range must lie within"):
        Recorder(tmp_path, agent, reward_range=(0, 1e200))
    recorder = Recorder(tmp_path, agent, reward_range=(0, 100))
    with Blocking() as blocking:
        player = blocking.player(agent, record=True)
        player.act("Well?")
        player.end_episode(None)
    episode, before = recorder.add(player.last_episode), contents(tmp_path)
    with room_for(100), pytest.raises(OSError, match=f"File too large.*{episode}"):
        recorder.reward(episode, 90)
    assert contents(tmp_path) == before and recorder.pending() == [episode]
    recorder.reward(episode, 90)
    assert [transcript.rewards for transcript in logged(tmp_path).values()] == [[[90]]]


def test_rewards_that_would_overflow_a_rating_are_refused_by_their_line(tmp_path):
    command("arena", *tournament(tmp_path, "matches=5"))
    first, *rest = (log := tmp_path / "matches.jsonl").read_text().splitlines(keepends=True)
    log.write_text("".join([*rest, first.replace("1.0", "1e200")]))
    assert "line 10: its rewards and their range must lie within" in refusal("arena", "rate", tmp_path)


@pytest.mark.parametrize("program", ["arena", "trainer"])
def test_version_and_short_help(program):
    assert command(program, "--version")[0] == f"mage-sdk {version('mage-sdk')}\n"
    assert command(program, "-h") == command(program, "--help")
    assert "--out" in command(program, "run", "-h")[0]
