"""The keywords, flags and config keys that a release documented keep their meaning."""

import json
import tomllib
from importlib import import_module

import anyio
import pytest

from arena import Recorder, Unfinished, load_run, verify
from mage_sdk import Agent, Blocking, Bot, FunctionModel, InvalidMove, LocalModel, Memory, load_agent
from tests.releases import surface
from tests.releases.plays import ON_CPU
from tests.releases.storage import RELEASES, assert_kept, noted


def test_a_release_is_stored():
    assert RELEASES and all(len(noted(release, "release")["commit"]) == 40 for release in RELEASES)


@pytest.mark.each("documented_names")
def test_a_documented_name_is_still_exported(release, name, then):
    assert set(then) <= set(import_module(name).__all__)


@pytest.mark.each("agent_keywords")
def test_an_agent_takes_a_keyword(release, name, then):
    model = FunctionModel(str)
    assert_kept(then["default"], getattr(Agent(model), name))
    assert_kept(then["value"], getattr(Agent(model=model, **surface.keyword(name, then["value"])), name))


def test_load_agent_takes_an_agents_keywords(release, root):
    async def load():
        async with load_agent(root / "lora", **ON_CPU, **keywords) as agent:
            return agent.settings()

    values = {name: then["value"] for name, then in noted(release, "agent_keywords").items()}
    keywords = {name: surface.keyword(name, value)[name] for name, value in values.items()}
    assert_kept(values, anyio.run(load))


def test_objects_keep_the_attributes_that_their_classes_do_not_show(root):
    agent, run = Agent(FunctionModel(str, chooses=True, policy="mine")), load_run(root / "tournament")
    assert (agent.model.chooses, agent.model.policy) == (True, "mine")
    assert agent.player().memory.episode == 0
    assert Bot("random").name == "random"
    assert LocalModel("any").name == "any"
    assert (InvalidMove("why", 1).reason, InvalidMove("why", 1).seat) == ("why", 1)
    assert Unfinished("why", run).run is run
    assert Recorder(root / "recording").folder == root / "recording"
    assert verify(run).problems == []


def test_a_blocking_player_takes_a_players_keywords():
    events, agent = [], Agent(FunctionModel(lambda request: "<action>go</action>"))
    with Blocking() as blocking:
        keywords = {"recall": Memory(), "seed": 1, "talk": True, "on_event": events.append, "record": True}
        assert blocking.player(agent, "Go.", **keywords).act("Now?").action == "go"
    assert [event.kind for event in events] == ["call", "move"]


@pytest.mark.each("commands")
def test_a_command_line_means_the_same(release, name, then):
    command = surface.commands()[name]
    for line in then:
        assert_kept(line["means"], surface.parse(command, line["words"]))


@pytest.mark.each("config_tables")
def test_a_config_table_keeps_its_keys_defaults_and_values(release, name, then):
    def reading(key, keys):
        table = surface.config_table(name.partition(".")[0], then["least"], then["path"], keys)
        return {key: getattr(table, key)}

    for key, default in then["defaults"].items():
        assert_kept({key: default}, reading(key, {}))
        for value, *read_as in then["values"][key]:
            assert_kept({key: read_as[0] if read_as else value}, reading(key, {key: value}))


@pytest.mark.each("methods")
def test_a_method_sets_the_same(release, name, then):
    assert_kept(then, surface.method(name))


@pytest.mark.filterwarnings("ignore:.* was trained on")  # one stored agent stands in for all
@pytest.mark.parametrize(
    "release", [each for each in RELEASES if noted(each, "examples")], ids=lambda r: r.name
)
def test_the_example_configs_of_a_release_without_a_manual_load(release, root):
    for name, then in noted(release, "examples").items():
        program, path = import_module(then["program"]), root / "examples" / name
        if then["needs_data"]:
            program.Config(**tomllib.loads(path.read_text("utf-8")))
        else:
            agent = json.dumps(str(root / "lora"))
            program.load_config(path, [f"players.{json.dumps(p)}.agent={agent}" for p in then["trained"]])
