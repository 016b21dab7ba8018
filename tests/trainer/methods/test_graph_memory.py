"""Trainable graph memory: its gradient, how it grows, and runs with a scripted model or a tiny one."""

import json
import re
from math import log
from statistics import fmean

import anyio
import pytest

import arena
from arena import Unfinished, load_run
from mage_sdk import MageError, load_agent
from mage_sdk.agents.graph import Graph, Task
from mage_sdk.games.rps.throws import THROWS
from tests.support.commands import ROOT
from tests.support.lamps import PRIZES, copies_the_better, is_for_editor, lesson, scripted_server
from tests.support.server import error
from tests.support.training import lend_logs, metrics, weights
from trainer import Config, train
from trainer.methods.graph_edits import MOST_PATHS, Draw, GraphBuilder, descended, gradient_of, proven

LAMPS = f"{ROOT / 'tests/support/lamps.py'}:Lamps"
TASK = Task("", "Go.")


def add_path(graph, *arguments):
    builder = GraphBuilder(graph)
    builder.add_path(*arguments)
    return builder.build()


def learn(server, out, method="build=1, top=1", **changes):
    agent = {"model": "scripted", "base_url": server.url, "memory": "none"}
    keys = {"game": LAMPS, "episodes": 1, "updates": 1, "groups": 8, "group_size": 4, "concurrency": 4}
    anyio.run(train, Config(method=f"graph-memory({method})", **keys | {"agent": agent} | changes), out)
    return graph_in(out)


def graph_in(folder):
    return Graph(**json.loads((folder / "agent.json").read_text())["settings"]["graph"])


def lamp(colour):
    return Task("", f"The lamp is {colour}.")


def test_the_chances_and_the_gradient_are_those_worked_out_by_hand():
    graph = Graph(
        tasks=[{"seen": TASK, "paths": [(0, 1)]}],
        paths=[{"steps": "", "succeeded": True, "strategies": [(0, 1), (1, 0.5)]}],
        strategies=["First.", "Second."],
    )
    assert graph.chances(TASK) == pytest.approx({0: 0.6225, 1: 0.3775}, abs=1e-4)
    gradient = gradient_of(graph, [Draw(TASK, 0, gain=1)])
    assert gradient.to_strategies == pytest.approx({(0, 0): -0.3775, (0, 1): 0.3775}, abs=1e-4)
    assert gradient.to_paths == pytest.approx({(0, 0): -0.1888}, abs=1e-4)
    stepped = descended(graph, gradient, rate=2)
    assert dict(stepped.paths[0].strategies) == pytest.approx({0: 1.7551, 1: 0}, abs=1e-4)
    assert dict(stepped.tasks[0].paths) == pytest.approx({0: 1.3775}, abs=1e-4)


def test_the_gradient_over_several_tasks_and_shared_paths_is_the_slope_of_the_loss():
    graph = add_path(Graph(), lamp("red"), "left", True, ["A", "B"])
    graph = add_path(
        add_path(graph, lamp("dark red"), "left", True, []), lamp("dark red"), "up", False, ["B", "C"]
    )
    draws = [Draw(lamp("red"), 2, 0.5), Draw(lamp("dark"), 0, -2.0)]
    gradient = gradient_of(graph, draws)

    def loss(graph):
        return -sum(draw.gain * log(graph.chances(draw.task)[draw.strategy]) for draw in draws)

    squares = sum(slope**2 for slopes in gradient for slope in slopes.values())
    assert (loss(graph) - loss(descended(graph, gradient, 1e-6))) / 1e-6 == pytest.approx(squares, rel=1e-4)


def test_duplicates_are_merged_and_keep_their_weights_and_only_successes_lend():
    graph = add_path(Graph(), TASK, "left", True, ["Go left.", "Wait."])
    graph = descended(graph, gradient_of(graph, [Draw(TASK, 0, 1)]), 1)
    assert add_path(graph, TASK, "left", True, ["go LEFT"]) == graph
    graph = add_path(graph, TASK, "right", False, ["Go right."])
    assert (len(graph.tasks), len(graph.paths), len(graph.strategies)) == (1, 2, 3)
    assert proven(graph, Task("", "Go on.")) == ["Go left.", "Wait."]


def test_a_served_model_writes_its_strategies_and_the_arena_rates_it_with_them(server, tmp_path):
    server.answer = scripted_server()
    graph = learn(server, tmp_path / "agent")
    assert sorted(graph.strategies) == sorted(map(lesson, PRIZES))
    asked = [body["messages"][-1]["content"] for body in server.requests if is_for_editor(body)]
    assert len(asked) > 3 and all(re.search(r"reward \+1\n.*worse match.*reward \+0", p, re.S) for p in asked)

    players = {"taught": {"agent": str(tmp_path / "agent")}}
    config = arena.Config(game=LAMPS, episodes=1, matches=12, concurrency=4, players=players)
    (standing,) = arena.rate(anyio.run(arena.run_tournament, config, tmp_path / "rated")).players
    assert standing.reward_by_episode == [1] and standing.policies == [f"served:stand-in-1+graph:{graph.id}"]

    learn(server, tmp_path / "agent", updates=2, groups=8)
    with pytest.raises(MageError, match=r"another run: players\.taught\.graph"):
        anyio.run(arena.run_tournament, config, tmp_path / "rated")


def test_a_task_that_only_failed_borrows_from_a_similar_success(server, tmp_path):
    def never_right_on_blue(body):
        return "<action>L</action>" if "blue" in str(body) else f"<action>{'LMR'[body['seed'] % 3]}</action>"

    server.answer = scripted_server(player=never_right_on_blue)
    graph = learn(server, tmp_path)
    ((path, _),) = next(task.paths for task in graph.tasks if task.seen == lamp("blue"))
    borrowed = {graph.strategies[place] for place, _ in graph.paths[path].strategies}
    assert borrowed == {lesson("red"), lesson("green")} and not graph.paths[path].succeeded


@pytest.mark.parametrize("rate, best", [(0.5, lesson("red")), (0, lesson("red", "R"))])
def test_play_with_and_without_a_strategy_finds_the_one_that_helps(server, tmp_path, rate, best):
    server.answer = scripted_server()
    method = f"build=1, top=1, rate={rate}, write=False, strategies={[lesson('red', 'R'), lesson('red')]}"
    assert learn(server, tmp_path, method, updates=3, groups=6).advice(lamp("red")) == (best,)
    advised, plain = (list(load_run(tmp_path / f"updates/000002/{n}").transcripts()) for n in ("", "2"))
    assert {(m.deal, m.seed) for m in advised} == {(m.deal, m.seed) for m in plain} and len(plain) == 12
    told = [{next(m.prompts())[0].content.count("If the lamp") for m in arm} for arm in (advised, plain)]
    assert told == [{1}, {0}]
    gain = fmean(m.rewards[0][0] for m in advised) - fmean(m.rewards[0][0] for m in plain)
    assert metrics(tmp_path)[1]["strategy_gain"] == pytest.approx(gain)


def test_a_named_writer_that_fails_is_asked_again_only_for_what_it_has_not_written(server, tmp_path):
    written, usual = [], scripted_server(lambda prompt: written.append(prompt) or copies_the_better(prompt))
    server.answer = lambda body: (
        error(400, "No.") if is_for_editor(body) and len(written) == 2 else usual(body)
    )
    writer = {"model": "author", "base_url": server.url, "max_concurrency": 1}
    with pytest.raises(Unfinished, match="the writer gave no reply"):
        learn(server, tmp_path / "stopped", writer=writer)
    server.answer = usual
    resumed, paid = learn(server, tmp_path / "stopped", writer=writer), len(written)
    assert resumed == learn(server, tmp_path / "whole", writer=writer) and len(written) == 2 * paid
    assert {body["model"] for body in server.requests if is_for_editor(body)} == {"author"}


def test_while_the_model_trains_the_graph_stays_in_the_prompts_and_a_resume_is_exact(tiny, tmp_path):
    method = "graph-memory(build=1, train_after=2, write=False, strategies=['Play bet.', 'Play pass.'])"
    agent = {"model": tiny, "memory": "history", "dtype": "float32"}
    keys = {"game": "kuhn", "episodes": 2, "groups": 3, "group_size": 4, "checkpoint_every": 1}
    whole = tmp_path / "whole"
    anyio.run(train, Config(method=method, agent=agent, updates=3, **keys), whole)
    lend_logs(whole, tmp_path / "resumed")
    for updates in (1, 2, 3):
        anyio.run(train, Config(method=method, agent=agent, updates=updates, **keys), tmp_path / "resumed")
    built, weighed, last = (graph_in(whole / f"checkpoints/00000{update}") for update in (1, 2, 3))
    assert built != weighed == last == graph_in(tmp_path / "resumed")
    assert weights(whole) == weights(tmp_path / "resumed") != weights(whole / "checkpoints/000002")
    for match in load_run(whole / "updates/000003").transcripts():
        assert all('"Play bet."' in prompt[0].content for prompt in match.prompts())

    async def loaded(source):
        async with load_agent(source) as agent:
            return agent.graph

    assert anyio.run(loaded, whole) == last and anyio.run(loaded, f"{whole}@1") == built


def test_a_common_task_keeps_only_a_few_paths(server, tmp_path):
    server.answer = scripted_server(player=lambda body: f"<action>{THROWS[body['seed'] % 3]}</action>")
    (task,) = learn(server, tmp_path, game="rps(rounds=2)", groups=6, group_size=2).tasks
    assert task.seen == Task("", "First round.") and len(task.paths) == MOST_PATHS


def test_a_damaged_graph_is_named(server, tmp_path):
    server.answer = scripted_server()
    learn(server, tmp_path, groups=3)
    saved = json.loads((file := tmp_path / "checkpoints/000001/agent.json").read_text())
    saved["settings"]["graph"]["paths"] = []
    file.write_text(json.dumps(saved))
    with pytest.raises(MageError, match=r"agent\.json is damaged: settings\.graph: a task has an edge to no"):
        learn(server, tmp_path, groups=3, updates=2)


@pytest.mark.parametrize(
    "method, changes, cause",
    [
        ("top=0", {}, "top must be a whole number from 1"),
        ("rate=-1", {}, "rate must be a number from 0"),
        ("build=3, train_after=2", {}, "train_after must be a whole number from 3"),
        ("strategies='Bet.'", {}, "strategies: should be a list"),
        ("write=False", {}, "give strategies"),
        ("build=0", {}, "unless the agent has a graph"),
        ("train_after=5", {}, "so it must be local"),
        ("", {"population": {}}, "cannot breed graphs"),
        ("", {"game": "kuhn", "snapshots": {}}, "snapshots does not apply to a frozen model"),
        ("", {"group_size": 1, "credit": {"group_by": "opponent"}}, "two plays of one deal"),
        ("", {"writer": {"bot": "random"}}, "writer: it must be a model"),
        ("build=1", {"updates": 2, "groups": 1}, "the graph has no strategy"),
    ],
)
def test_what_cannot_work_is_refused(server, tmp_path, method, changes, cause):
    server.answer = scripted_server(lambda prompt: "<keep>")
    with pytest.raises(MageError, match=cause):
        learn(server, tmp_path, method, **changes)


def test_a_writer_needs_the_method():
    with pytest.raises(MageError, match=r"\[writer\] is for method"):
        Config(game="kuhn", agent={"model": "any"}, writer={"model": "any"}).resolved()
