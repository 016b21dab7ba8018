"""A program that follows a released manual keeps working: its pages and its examples still run."""

import json
import re
import runpy
import shutil
from itertools import cycle
from pathlib import Path

import httpx2
import pytest
from fastapi.testclient import TestClient

import trainer
from tests.releases.manual import follow_page, run_line
from tests.releases.storage import RELEASES
from tests.support.commands import run_script
from tests.support.providers import mock_providers
from tests.support.server import completion
from tests.support.tasks import task_folder, tasks  # noqa: F401
from tests.support.tiny import SMOLLM

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tasks", "workspace")]

PRETRAINED_MODEL = re.compile(r"HuggingFaceTB/SmolLM2-\w+-Instruct|Qwen/Qwen3-4B")
TRAIN = f"trainer run --game kuhn --model {SMOLLM} --out"
PLAY = "arena run --game kuhn --bot nash --bot random --out"
PREREQUISITES = {
    "docs/arena.md": [f"{TRAIN} runs/kuhn"],
    "docs/embedding.md": ["python record.py"],
    "docs/ratings.md": [f"{PLAY} runs/kuhn --bot conservative"],
    "docs/reports.md": [
        f"{PLAY} runs/first",
        "arena run examples/nim.toml --out runs/mine",
        *(f"{TRAIN} runs/{name}" for name in "abc"),
    ],
    "docs/results.md": [f"{TRAIN} runs/experiments/smol-replay/seed-1/training"],
    "docs/scaling.md": [f"{TRAIN} runs/kuhn --set validation.matches=1"],
    "docs/trainer.md": ["arena run examples/collect.toml --out runs/logs"],
    "examples/games/minesweeper-rate.toml": [
        'python examples/two_layer.py runs/mines/model --game "minesweeper(size=3, mines=2)"',
        "trainer run examples/games/minesweeper-train.toml --out runs/mines/training",
    ],
}
"""The commands that create what a file assumes to exist."""
PLACEHOLDERS = {
    "docs/arena.md": {
        "CONFIG.toml --against served": "examples/served.toml --against served",
        "CONFIG.toml": "examples/tictactoe-bots.toml",
        "TRAINED --bot nash --out DIR": "runs/kuhn --bot nash --out runs/second",
        "MATCH": "0",
        "check GAME": "check kuhn",
    },
    # The page's own recording is of a scripted model, and its last line erases it.
    "docs/embedding.md": {"--model MODEL": "--model NAME", "runs/sales --player": "runs/recorded --player"},
    "docs/games.md": {"guess.py:Guess": "examples/nim.py:Nim"},
    "docs/reports.md": {"mine.py:Vote": "'examples/nim.py:Nim(most=15)'", "000050": "000001"},
    "docs/scaling.md": {"CONFIG.toml": "examples/kuhn-replay.toml"},
    "docs/served.md": {"CONFIG.toml": "examples/served.toml", "--pilot 5": "--pilot 1"},
    "docs/trainer.md": {
        "CONFIG.toml": "examples/kuhn-replay.toml",
        "NAME --out DIR             #": "NAME --out runs/tuned #",
        "RUN_FOLDER... --player NAME --out DIR": "runs/logs --player smol --out runs/updated",
        "RUN_FOLDER... --player NAME --model NAME [--min-reward X] --out DIR": (
            "runs/logs --player smol --model NAME --out runs/imitated"
        ),
        "1e-4  ": "1e-4 --set updates=2",
    },
}
"""Values for the words that a reader fills in."""
TRAIN_DEMO = "trainer run examples/demo-train.toml --out runs/demo/agent"
DEMO = {
    "examples/demo-train.toml": [TRAIN_DEMO],
    "examples/demo-rate.toml": [TRAIN_DEMO, "arena run examples/demo-rate.toml --out runs/demo/round-robin"],
}
"""The commands of `make demo`."""
RECORD_SCRIPT = f"""
from arena import Recorder
from mage_sdk import Agent, Blocking, LocalModel

with Blocking() as blocking:
    agent = Agent(blocking.open(LocalModel({SMOLLM!r})), memory="none")
    recorder = Recorder("runs/recorded", agent, name="seller", reward_range=(0, 60))
    for reward in (0, 40):
        player = blocking.player(agent, "You sell used bicycles.", record=True)
        player.act("The buyer offers 90.", ["accept", "refuse"])
        player.end_episode(reward, "The buyer leaves.")
        recorder.add(player.last_episode)
"""
TRAINER_PAGES = ("docs/playbooks.md", "docs/trainer.md")


def list_files(*patterns):
    return [
        pytest.param(
            release, name := path.relative_to(release / "manual").as_posix(), id=f"{release.name}-{name}"
        )
        for release in RELEASES
        for pattern in patterns
        for path in sorted((release / "manual").glob(pattern))
    ]


def mock_hosted_providers(monkeypatch):
    """Answer every request in this process, except those to the mock server on loopback."""
    send = httpx2.AsyncHTTPTransport.handle_async_request
    mock_providers(monkeypatch)
    answer = httpx2.AsyncHTTPTransport.handle_async_request

    def dispatch_request(transport, request):
        return (send if request.url.host == "127.0.0.1" else answer)(transport, request)

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", dispatch_request)


@pytest.fixture
def workspace(release, tiny, server, tmp_path, monkeypatch):
    """Change to a copy of the manual, and return the function that adapts its texts to the test."""

    def apply_test_settings(text):
        text = text.replace("--model NAME", f"--model {tiny}")
        return PRETRAINED_MODEL.sub(tiny, text).replace("http://127.0.0.1:8000/v1", server.url)

    shutil.copytree(release / "manual", tmp_path, dirs_exist_ok=True)
    (tmp_path / "record.py").write_text(RECORD_SCRIPT, "utf-8")
    for path in (*tmp_path.rglob("*.py"), *tmp_path.rglob("*.toml")):
        path.write_text(apply_test_settings(path.read_text("utf-8")), "utf-8")
    (tmp_path / "votes.csv").write_text("a,b,score\nalpha,beta,1\nbeta,alpha,0.5\n", "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    mock_hosted_providers(monkeypatch)
    status, body, headers = completion("<action>bet</action>")
    body |= {"id": "1", "object": "chat.completion", "created": 1}  # pydantic-ai requires these
    body["choices"][0]["index"], body["usage"]["total_tokens"] = 0, 16
    server.answer_in_turn((status, body, headers))
    answers = cycle(["bet", *"012345678"])  # `arena play` asks again after an illegal one
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    return apply_test_settings


def prepare_file(name, apply_test_settings):
    """Run the prerequisites of the file `name`, and return its text with the placeholders filled in."""
    text = Path(name).read_text("utf-8")
    for placeholder, value in PLACEHOLDERS.get(name, {}).items():
        text = text.replace(placeholder, value)
    for line in PREREQUISITES.get(name, ()):
        run_line(apply_test_settings(line))
    return apply_test_settings(text)


@pytest.mark.parametrize(("release", "page"), list_files("README.md", "docs/**/*.md"))
def test_a_page_can_be_followed(page, workspace):
    follow_page(prepare_file(page, workspace), "trainer" if page in TRAINER_PAGES else "arena")


@pytest.mark.parametrize(("release", "config"), list_files("examples/**/*.toml"))
def test_an_example_config_runs_by_the_commands_in_its_comments(config, workspace):
    text = prepare_file(config, workspace)
    pattern = r"^#.*?((?:arena run|trainer run|trainer update|python examples/).*)"
    lines = re.findall(pattern, text, re.MULTILINE) or DEMO[config]
    for line in lines:
        run_line(line)
    output_directory = Path(re.search(r"--out (\S+)", lines[-1])[1])
    assert (output_directory / "matches.jsonl").exists() or trainer.load_metrics(output_directory)


@pytest.mark.parametrize(("release", "script"), list_files("examples/play.py", "examples/own_loop.py"))
def test_an_example_script_runs(script):
    assert run_script(script, [])


@pytest.mark.parametrize(("release", "script"), list_files("examples/shop.py"))
def test_the_example_service_answers_a_customer(script, server, monkeypatch):
    server.answer = lambda body: completion('{"reply": "No.", "price": 110}')
    for name, value in {"SHOP_MODEL": "any", "SHOP_BASE_URL": server.url, "SHOP_DATA": "data"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend("examples")
    with TestClient(runpy.run_path(script)["app"]) as client:
        response = client.post("/customers/c17/turns", json={"turn": 1, "text": "Would you take $70?"})
    assert json.loads(response.text.splitlines()[-1])["price"] == 110
