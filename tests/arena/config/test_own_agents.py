"""External agents and playbook files in a tournament's config."""

import json
import shutil
import sys

import anyio
import pytest

from arena import Config, Unfinished, load_config, load_run, run_tournament
from mage_sdk import MageError
from tests.support.commands import ROOT, command, refusal
from tests.support.server import completion
from tests.support.training import metrics, sets, small_run

AGENTS = """
from pathlib import Path
from mage_sdk import Move

Path(__file__).with_name("ran").touch()

async def always(turn, action="bet"):
    if Path(__file__).with_name("down").exists():
        raise ConnectionError("no service")
    return action

class Steady:
    def __init__(self, action="pass"): self.action = action
    async def act(self, observation): return Move(self.action)
    async def reject(self, reason): return Move(None)
    def observe(self, text, reward=0.0): pass
    async def end_episode(self, reward=0.0, outcome="", *, reflect=True): pass

timid = Steady()
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    shutil.copytree(ROOT / "examples/own", folder)
    (folder / "mine.py").write_text(AGENTS)
    return folder


def config_in(folder, keys, name="mine", more=""):
    text = f'game = "kuhn"\nmatches = 2\n{more}\n[players.nash]\nbot = "nash"\n[players.{name}]\n{keys}'
    (folder / "arena.toml").write_text(text)
    return folder / "arena.toml"


def actions_of(out, name):
    return {
        move.action
        for match in load_run(out).transcripts()
        for episode in match.episodes
        for step in episode.steps
        for move in step.moves
        if match.players[move.seat] == name
    }


@pytest.mark.parametrize(
    ("spec", "action"),
    [
        ("always", "bet"),
        ("always(action='pass')", "pass"),
        ("Steady(action='bet')", "bet"),
        ("timid", "pass"),
    ],
)
def test_a_function_a_class_or_an_object_of_a_file(spec, action, project):
    command("arena", "run", config_in(project, f'external = "mine.py:{spec}"'), "--out", project / "run")
    assert actions_of(project / "run", "mine") == {action}


def test_a_failing_agent_loses_nothing_and_its_matches_are_played_on_resume(project):
    config, out = load_config(config_in(project, 'external = "mine.py:always"')), project / "run"
    (project / "down").touch()
    with pytest.raises(Unfinished, match=r"4 of 4 .* the agent mine.py:always: ConnectionError: no service"):
        anyio.run(run_tournament, config, out)
    assert {match.error.kind for match in load_run(out).failures()} == {"ModelError"}
    (project / "down").unlink()
    assert len(list(anyio.run(run_tournament, config, out).transcripts())) == 4


@pytest.mark.parametrize(
    ("keys", "file", "other"),
    [
        ('external = "mine.py:always"', "mine.py", "external=my copy/mine.py:timid"),
        (f"command = [{json.dumps(sys.executable)}, '-S', 'program.py']", "program.py", "command=['true']"),
    ],
)
def test_what_may_change_on_resume(keys, file, other, project, monkeypatch):
    monkeypatch.chdir(project.parent)
    command("arena", "run", config_in(project, keys), "--out=run")
    copy = shutil.copytree(project, project.with_name("my copy"))
    (copy / file).write_text((copy / file).read_text() + "# edited\n")
    again = ["arena", "run", copy / "arena.toml", "--out=run"]
    assert f"{file} has changed since this run began" in refusal(*again)
    again.append("--set=accept_code_changes=true")
    out, err = command(
        *again, *sets("matches=3", "players.mine.max_concurrency=1", "players.mine.timeout=99")
    )
    assert "6 matches, 0 errors" in out and f"{file} has changed since this run began" in err
    assert "holds another run" in refusal(*again, *sets("matches=3", f"players.mine.{other}"))


def test_no_command_that_reads_a_run_folder_runs_what_it_names(project):
    noted = ["sh", "-c", 'touch ran; exec "$0" -S program.py', sys.executable]
    more = f"[players.program]\ncommand = {json.dumps(noted)}"
    command(
        "arena", "run", config_in(project, 'external = "mine.py:always"', more=more), "--out", project / "run"
    )
    stored = project / "run/run.json"
    shutil.copy(project / "mine.py", project / "unseen.py")  # this process has imported the other
    stored.write_text(stored.read_text().replace("mine.py", "unseen.py"))
    (project / "ran").unlink()
    for reader in ("rate", "report", "verify"):
        command("arena", reader, project / "run")
    command("arena", "show", project / "run", next(load_run(project / "run").transcripts()).match)
    assert "is an external agent" in refusal(
        "trainer", "update", project / "run", "--player=mine", "--out", project / "new"
    )
    assert not (project / "ran").exists()


def test_a_dry_run_starts_no_program(project):
    more = '[players.model]\nmodel = "m"\nbase_url = "http://127.0.0.1:1/v1"'
    out, _ = command(
        "arena", "run", config_in(project, "command = ['touch', 'started']", more=more), "--dry-run"
    )
    assert "first prompt" in out and not (project / "started").exists()


def test_a_slow_agent_keeps_to_its_limit_and_holds_up_no_other(tmp_path):
    inside, most, others = set(), [], anyio.Event

    async def slow(turn):
        inside.add(turn.seed)
        most.append(len(inside))
        await others.wait()
        inside.remove(turn.seed)
        return "bet"

    async def quick(turn):
        return "bet"

    async def play():
        nonlocal others
        others = anyio.Event()
        players = {"slow": {"external": slow, "max_concurrency": 2}, "quick": {"external": quick}}
        config = Config(game="kuhn", matches=5, concurrency=3, players=players | {"nash": {"bot": "nash"}})
        with anyio.fail_after(60):
            return await run_tournament(
                config, tmp_path, progress=lambda done, _: done == 10 and others.set()
            )

    assert len(list(anyio.run(play).transcripts())) == 30 and max(most) == 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('external = "mine.py:alway"', "unknown agent 'alway'; did you mean 'always'"),
        ('external = "mine.py:always(move=1)"', "unknown argument 'move'"),
        ('external = "mine.py:always"\nmemory = "none"', "'memory' does not apply to an external agent"),
        (
            'external = "mine.py:always"\ncommand = ["true"]',
            "either a function, a player or a spec, or a command",
        ),
        ('bot = "nash"\ncommand = ["true"]', "'command' does not apply to a bot"),
        ('command = "python3 program.py"', "should be a valid list"),
        ('command = ["./program.py"]', "'./program.py' is no program that can be run"),
        ('command = ["true"]\ncwd = "nowhere"', "nowhere is not a folder"),
        ('model = "m"\nplaybook = "missing.md"', "missing.md: No such file"),
    ],
)
def test_a_mistake_names_its_player(keys, cause, project):
    with pytest.raises(MageError, match=f"players.mine.*{cause}"):
        load_config(config_in(project, keys))


@pytest.mark.slow
def test_the_pydantic_ai_example_uses_its_tool_and_keeps_a_history_for_each_match(
    server, project, monkeypatch
):
    def answer(body):
        call = {"name": "pot_odds", "arguments": '{"pot": 3, "bet": 1}'}
        asks = completion(None, "tool_calls", tool_calls=[{"id": "1", "type": "function", "function": call}])
        status, reply, headers = (
            completion("<action>bet</action>") if body["messages"][-1]["role"] == "tool" else asks
        )
        reply["choices"][0]["index"], reply["usage"]["total_tokens"] = 0, 16
        return status, reply | {"id": "1", "object": "chat.completion", "created": 1}, headers

    server.answer = answer
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    out, _ = command("arena", "run", project / "assistant.toml", "--set=matches=2", "--out", project / "run")
    assert "4 matches, 0 errors" in out and actions_of(project / "run", "assistant") == {"bet"}
    chats = [request["messages"] for request in server.requests]
    results = sorted(
        [m["content"] for m in chat if m["role"] == "tool"] for chat in chats if chat[-1]["role"] == "tool"
    )
    assert results == [["0.25"] * turns for turns in (1, 2, 3) for _ in range(4)]
    assert all("You play 3 episodes" in json.dumps(chat[:2]) for chat in chats)


@pytest.mark.slow
def test_a_learner_trains_against_an_external_agent_and_stops_if_that_fails(tiny, project):
    keys = ("updates=1", f"opponents.mine.external={project}/mine.py:always")
    command("trainer", *small_run(tiny, project / "agent", *keys))
    assert len(metrics(project / "agent")) == 1
    assert actions_of(project / "agent/updates/000001", "mine") == {"bet"}
    (project / "down").touch()
    _, err = command("trainer", *small_run(tiny, project / "agent", *keys, "updates=2"), status=1)
    assert "no service" in err and "max_failed_share" not in err


def test_a_playbook_file_is_read_from_beside_the_config_and_stored_as_lessons(server, project):
    (project / "lessons.md").write_text("# Mine\n- Bet a King.\n")
    keys = f'model = "m"\nbase_url = "{server.url}"\nmemory = "none"'
    config = config_in(project, keys, more='[defaults]\nplaybook = "lessons.md"')
    command("arena", "run", config, "--out", project / "run")
    assert "Bet a King." in server.requests[-1]["messages"][0]["content"]
    stored = json.loads((project / "run/run.json").read_text())
    assert stored["config"]["players"]["mine"]["playbook"] == ["Bet a King."]

    stored["config"]["players"]["mine"]["playbook"] = str(project / "lessons.md")
    (project / "run/run.json").write_text(json.dumps(stored))
    assert "playbook: should be a list of lessons" in refusal("arena", "rate", project / "run")
