import json
import shutil
import signal

import pytest

from tests.support.commands import TOYS, command, contents, refusal, start, wait_until
from tests.support.server import completion, error

FLAGS = ["--game", "kuhn", "--bot", "nash", "--bot", "random"]


@pytest.fixture
def folder(tmp_path):
    command("arena", "run", *FLAGS, "--set", "matches=5", "--out", tmp_path / "run")
    return tmp_path / "run"


def test_rate_show_verify_and_list(folder):
    board = json.loads(command("arena", "rate", folder, "--json", "--anchor", "random")[0])
    assert (board["matches"], board["errors"]) == (10, 0)
    players = {player["name"]: player for player in board["players"]}
    assert players["random"]["elo"] == 1000
    assert {"elo_interval", "reward_by_episode", "gain_interval", "invalid_rate", "forfeits"} < set(
        players["nash"]
    )
    first = json.loads((folder / "matches.jsonl").read_text().splitlines()[0])
    shown, _ = command("arena", "show", folder, first["match"][:8])
    assert shown == command("arena", "show", folder, 0)[0] and shown.count("earns") == 6
    assert command("arena", "verify", folder)[0] == "10 of 10 matches follow the rules.\n"
    assert "  mcts(simulations=100): " in command("arena", "list")[0]


def test_a_local_model_plays_from_flags(tiny, tmp_path):
    short = ["--set", "matches=2", "--set", "defaults.reflection.max_tokens=3"]
    out, err = command("arena", "run", *FLAGS, "--model", tiny, *short, "--out", tmp_path)
    assert "12 matches, 0 errors" in out and err == ""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", *FLAGS, "--set", "matchs=1"], "did you mean 'matches'"),
        (["run", "--game", "poker"], "the key 'players' is missing"),
        (["run", *FLAGS, "--game", "khun"], "did you mean 'kuhn'"),
        (["run", *FLAGS, "--model", "./absent"], "absent was not found"),
        (["run", "absent.toml"], "absent.toml: No such file"),
        (["run"], "give a config file"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(tmp_path, arguments, cause):
    assert cause in refusal("arena", *arguments, "--out", tmp_path)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda line: line[:50] + b"\n", "line 3 is damaged"),
        (lambda line: b"\xff\x00\n", "line 3 is damaged"),
        (lambda line: line.replace(b'"players":[', b'"players":["x",'), "line 3 is damaged"),
        (lambda line: line.replace(b'"format":1', b'"format":2'), "line 3 has format 2"),
        (lambda line: line * 2, "line 4 repeats the match on line 3"),
    ],
)
def test_a_damaged_line_is_named_and_nothing_is_lost(folder, damage, cause):
    lines = (folder / "matches.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "matches.jsonl").write_bytes(b"".join([*lines[:2], damage(lines[2]), *lines[3:]]))
    before = contents(folder)
    for arguments in (["rate", folder], ["verify", folder], ["run", *FLAGS, "--out", folder]):
        assert f"matches.jsonl, {cause}" in refusal("arena", *arguments)
    assert contents(folder) == before


def test_lines_ended_by_bare_returns_are_not_taken_for_a_torn_one(folder):
    (folder / "matches.jsonl").write_text((folder / "matches.jsonl").read_text(), newline="\r")
    assert "line 1 is damaged" in refusal("arena", "rate", folder)


def test_a_log_that_an_editor_saved_again_still_reads(folder):
    before = command("arena", "rate", folder)
    for name in ("matches.jsonl", "run.json"):
        (folder / name).write_text((folder / name).read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert command("arena", "rate", folder) == before


def test_reading_a_folder_runs_nothing_that_it_names(tmp_path):
    game = shutil.copy(TOYS, tmp_path / "game.py")
    command("arena", "run", "--game", f"{game}:Count", *["--bot", "random"] * 3, "--out", tmp_path / "run")
    (trap := tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    for path in (tmp_path / "run").glob("*.json*"):
        path.write_text(path.read_text().replace(str(game), str(trap)))
    command("arena", "rate", tmp_path / "run")
    command("arena", "show", tmp_path / "run", 0)
    assert "if you trust it" in refusal("arena", "verify", tmp_path / "run")
    assert not (tmp_path / "sprung").exists()


def test_names_and_replies_stay_text_in_a_terminal(tmp_path, server):
    server.answer_in_turn(completion("\x1b]0;title\x07[red]:smile:[/] <action>bet</action>"))
    name = r'"[bold]\u001b[2J"'
    keys = [f"players.{name}.model=m", f"players.{name}.base_url={server.url}", "matches=1"]
    board, _ = command("arena", "run", *FLAGS[:4], *[f"--set={key}" for key in keys], "--out", tmp_path)
    shown, _ = command("arena", "show", tmp_path, 0, "--prompts")
    assert r"[bold]\x1b[2J" in board and r"\x1b]0;title\x07[red]:smile:[/]" in shown
    assert "\x1b" not in board + shown


def test_errors_leave_a_board_and_a_failing_status(tmp_path, server):
    server.answer_in_turn(completion("OK"), error(400, "no such thing"))
    keys = ["players.s.model=m", f"players.s.base_url={server.url}", "matches=1"]
    out, err = command("arena", "run", *FLAGS, *[f"--set={key}" for key in keys], "--out", tmp_path, status=1)
    assert "2 matches, 4 errors" in out and "no such thing" in err


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_a_second_process_is_refused_and_a_stopped_run_resumes(tmp_path, stop, status):
    arguments = ["run", *FLAGS, "--set", "matches=3000", "--out", tmp_path]
    log = tmp_path / "matches.jsonl"
    with start("arena", *arguments) as process:
        try:
            wait_until(lambda: log.exists() and log.stat().st_size, process)
            process.send_signal(signal.SIGSTOP)
            assert "another process is writing" in refusal("arena", *arguments)
        finally:
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.communicate()[0]
    assert process.returncode == status and len(log.read_bytes().splitlines()) < 6000
    command("arena", *arguments)
    assert command("arena", "verify", tmp_path)[0].startswith("6,000 of 6,000")
