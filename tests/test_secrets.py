"""A secret that is bound to user code reaches no file of a run, and no file of an export."""

import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import anyio
import pytest

import trainer
from arena import Config, Recorder, load_run, run_tournament, write_report
from mage_sdk import Agent, FunctionModel, MageError, Reflective, Wording, load_agent
from mage_sdk.engine.backends.rows import RowBackend
from tests.support.commands import command, contents
from tests.support.training import small_run

pytestmark = pytest.mark.anyio

MARKER = "sk-marker-7f3a"
CONTAINERS = [
    str,
    str.encode,
    Path,
    lambda key: [1, key],
    lambda key: (key,),
    lambda key: {key},
    lambda key: {key: 1},
    lambda key: {"headers": {"Authorization": f"Bearer {key}"}},
    lambda key: key + "'\n" * 150,
]
USER_CODE = """
from mage_sdk import Reflective, Wording
from mage_sdk.engine.backends.rows import RowBackend
from trainer import with_advantages
from tests.support.secret import Secret

class Keyed:
    def __init__(self, key): self.key = key
class Game(Keyed, Secret): pass
class Strategy(Keyed, Reflective): pass
class Prompts(Keyed, Wording): pass
class Backend(Keyed, RowBackend): pass
class Method(Keyed):
    async def update(self, session, arena):
        return await session.step(with_advantages(await arena.play(session.policy)))
def count_stock(key: str) -> int:
    "Count the stock."
    return 1
def assign_credit(group, key): return [[1.0] * len(match.steps) for match in group]
def compute_loss(tokens, key): return tokens.entropy
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@dataclass
class Keyed:
    key: object


class KeyedStrategy(Keyed, Reflective):
    pass


class KeyedWording(Keyed, Wording):
    pass


class KeyedBackend(Keyed, RowBackend):
    pass


class KeyedMethod(Keyed):
    async def update(self, session, arena):
        batch = trainer.with_advantages(await arena.play(session.policy))
        return await session.step(batch)


def play_bet(observation, key=None):
    return "bet"


def count_stock(key=None) -> int:
    """Count the stock."""
    return 1


def assign_credit(group, key=None):
    return [[1.0] * len(match.steps) for match in group]


def compute_loss(tokens, key=None):
    return tokens.entropy


def generate_secret(rng):
    return rng.choice(CONTAINERS)(f"{MARKER}{rng.getrandbits(32):x}")


def bind_secret(function, rng):
    """Bind a secret to a function of one argument, in one of the ways that Python has."""
    key = generate_secret(rng)

    class Client(Keyed):
        def __call__(self, argument):
            return function(argument, self.key)

    def call_with_closure(argument):
        return function(argument, key)

    positional = partial(lambda bound, argument: function(argument, bound), key)
    return rng.choice(
        [partial(function, key=key), positional, call_with_closure, Client(key), Client(key).__call__]
    )


def build_agent_settings(rng):
    return {
        "strategy": KeyedStrategy(generate_secret(rng)),
        "wording": KeyedWording(generate_secret(rng)),
        "tools": [partial(count_stock, key=generate_secret(rng))],
    }


def find_leaks(directory):
    files = contents(directory)
    assert files
    return [path for path, data in files.items() if MARKER.encode() in data]


@pytest.mark.parametrize("seed", range(4))
async def test_a_tournament_a_recording_and_their_reports_hold_no_bound_secret(seed, tmp_path):
    rng, model = Random(seed), FunctionModel(lambda request: "<action>bet</action>")
    externals = {f"external-{index}": {"external": bind_secret(play_bet, rng)} for index in range(8)}
    players = externals | {"agent": {"model": "any", **build_agent_settings(rng)}}
    config = Config(game="kuhn", matches=1, episodes=1, players=players, opponents={"nash": {"bot": "nash"}})
    write_report(await run_tournament(config, tmp_path / "run", models={"agent": model}))

    agent = Agent(model, **build_agent_settings(rng))
    player = agent.player("Bet.", record=True)
    await player.act("Your move.", ["bet", "pass"])
    await player.end_episode(1)
    Recorder(tmp_path / "recording", agent, reward_range=(0, 1)).add(player.last_episode)
    write_report(load_run(tmp_path / "recording"))
    assert find_leaks(tmp_path) == []


async def test_a_training_directory_and_its_export_hold_no_bound_secret(tiny, tmp_path):
    rng = Random(0)
    config = trainer.Config(
        game="kuhn",
        updates=1,
        groups=1,
        group_size=2,
        episodes=1,
        method=KeyedMethod(MARKER),
        agent={"model": tiny, "backend": KeyedBackend(MARKER), **build_agent_settings(rng)},
        opponents={"external": {"external": bind_secret(play_bet, rng)}},
        credit={"rule": bind_secret(assign_credit, rng)},
        loss={"terms": {"mine": bind_secret(compute_loss, rng)}},
    )
    await trainer.train(config, tmp_path / "run")
    await anyio.to_thread.run_sync(command, "trainer", "report", tmp_path / "run")
    trainer.export(tmp_path / "run", tmp_path / "export")
    assert find_leaks(tmp_path) == []


def test_an_export_holds_no_secret_that_was_typed_in_a_spec(tiny, tmp_path):
    (file := tmp_path / "mine.py").write_text(USER_CODE)
    names = {"game": "Game", "method": "Method", "credit.rule": "assign_credit"}
    names |= {"loss.terms.mine": "compute_loss", "agent.strategy": "Strategy", "agent.wording": "Prompts"}
    keys = [
        f"{key}={file}:{name}(key={MARKER!r})" for key, name in (names | {"agent.backend": "Backend"}).items()
    ]
    keys += [f"agent.tools={json.dumps([f'{file}:count_stock(key={MARKER!r})'])}", "updates=1", "episodes=1"]
    arguments = small_run(tiny, tmp_path / "run", *keys, "groups=1", "group_size=2")
    command("trainer", *arguments)
    export = trainer.export(tmp_path / "run", tmp_path / "export")
    assert find_leaks(tmp_path / "run") and find_leaks(export) == []

    async def load_with_stored_spec():
        stored = json.loads((export / "agent.json").read_text())["settings"]["strategy"]
        async with load_agent(export, strategy=f"{tmp_path}/{stored}", wording="v1", tools=[]):
            pass

    with pytest.raises(MageError, match="Strategy: the value of key was not stored"):
        anyio.run(load_with_stored_spec)


async def test_a_run_with_clear_arguments_resumes_and_is_redacted(tmp_path):
    def build_config(key, matches):
        players = {"mine": {"external": partial(play_bet, key=key)}, "nash": {"bot": "nash"}}
        return Config(game="kuhn", matches=matches, players=players)

    await run_tournament(build_config(MARKER, 1), tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["config"]["players"]["mine"]["external"] = f"{__file__}:play_bet(key={MARKER!r})"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    assert len(list((await run_tournament(build_config(MARKER, 2), tmp_path)).transcripts())) == 4
    assert find_leaks(tmp_path) == []
    with pytest.raises(MageError, match=r"players\.mine\.external was"):
        await run_tournament(build_config("another", 2), tmp_path)


def raise_with_key(observation, key):
    raise ConnectionError(f"401 for https://example.invalid/?key={key}")


@pytest.mark.parametrize("container", CONTAINERS[:-1])
async def test_an_exception_that_quotes_a_bound_secret_is_logged_without_it(tmp_path, container):
    players = {"mine": {"external": partial(raise_with_key, key=container(MARKER))}, "nash": {"bot": "nash"}}
    with pytest.raises(MageError, match="ConnectionError"):
        await run_tournament(Config(game="kuhn", matches=1, players=players), tmp_path)
    log = (tmp_path / "errors.jsonl").read_text("utf-8")
    assert "401 for" in log and "<omitted>" in log and MARKER not in log


def raise_with_environment_key(turn):
    raise ConnectionError(f"401 for /v1?key={os.environ['STOCK_API_KEY']}")


@pytest.mark.anyio
async def test_a_key_from_the_environment_is_omitted_from_a_logged_exception(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCK_API_KEY", MARKER)
    players = {"mine": {"external": raise_with_environment_key}, "nash": {"bot": "nash"}}
    with pytest.raises(MageError, match="ConnectionError"):
        await run_tournament(Config(game="kuhn", matches=1, players=players), tmp_path)
    log = (tmp_path / "errors.jsonl").read_text("utf-8")
    assert "401 for" in log and MARKER not in log
