import json
import re
import subprocess
import sys

import anyio
import psutil
import pytest

from mage_sdk import MageError, MetaEpisode, load_game, run_many
from mage_sdk.games.alfworld import workers
from tests.sdk.games.playing import episode, play, start
from tests.support.tasks import samples, write_task

pytestmark = pytest.mark.slow

# TextWorld as it comes, with none of our short cuts. It names things by their ids.
PLAIN = """
import json, random, sys, textworld.envs
env, rng = textworld.envs.PddlEnv(), random.Random(0)
env.load(sys.argv[1])
state, log = env.reset(), []
for _ in range(6):
    pairs = dict(reversed(list(zip(state["_valid_commands"], state["_valid_actions"]))))
    command = rng.choice([c for c in sorted(pairs) if c.startswith(("take", "open"))] or sorted(pairs))
    state = env.step(command)[0]
    log.append([pairs[command].id, state.feedback, len(state["admissible_commands"])])
print(json.dumps(log))
"""


def test_a_task_by_hand():
    state = start("alfworld(split='seen')")
    assert state.observe(0).text == "Put the mug in the sink."
    assert state.observe(0).actions == ("go to shelf 1", "go to shelf 2", "go to sinkbasin 1")
    assert play(state, "go to shelf 2") == [[0]] and state.observe(0).text == "The shelf 2 holds mug 1."
    play(state, "take mug 1 from shelf 2", "go to sinkbasin 1")
    assert [tile.text for row in state.draw().rows for tile in row] == [
        "start",
        "shelf 2",
        "sinkbasin 1",
        "",
        "mug 1",
    ]
    assert play(state, "move mug 1 to sinkbasin 1") == [[10]] and not state.to_act and state.succeeded(0)


def test_the_splits_and_the_cap_on_turns():
    assert start("alfworld(split='unseen')").observe(0).text == "Put the pen in the sink."
    assert len({start("alfworld", seed).observe(0).text for seed in range(9)}) == 2
    assert [episode(f"alfworld(turns={turns})", ["planner"]).rewards for turns in (3, 4)] == [[0], [10]]


@pytest.mark.anyio
async def test_matches_at_once_are_those_played_one_by_one():
    plans = [MetaEpisode("alfworld", ["random"], episodes=1, seed=seed) for seed in range(8)]
    alone = [await plan.run() for plan in plans]
    workers._scene.cache_clear()
    async with run_many(plans) as transcripts:
        assert sorted([t async for t in transcripts], key=lambda transcript: transcript.seed) == alone


@pytest.mark.anyio
async def test_the_event_loop_runs_while_the_engine_is_stopped():
    workers._scene.cache_clear()
    played = []

    async def run(spec, bots):
        played.append((await MetaEpisode(spec, bots, episodes=1, deal=0).run()).game)

    for task in load_game("alfworld").tasks:
        workers.plan(task)
    engines = [psutil.Process(worker._process.pid) for worker in workers._workers if worker._process]
    async with anyio.create_task_group() as group:
        try:
            for engine in engines:
                engine.suspend()
            group.start_soon(run, "alfworld", ["random"])
            await anyio.sleep(0.05)
            await run("kuhn", ["nash", "nash"])
        finally:
            for engine in engines:
                engine.resume()
    assert played == ["kuhn", "alfworld"]


def test_a_bad_task_or_a_dead_engine_fails_one_match_only(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    write_task(tmp_path, "train", "a", "mug", pddl_domain="(define")
    good = write_task(tmp_path, "train", "b", "mug")
    with pytest.raises(MageError, match=r"TextWorld cannot play .*game.tw-pddl"):
        start("alfworld(task=0)")
    state = start("alfworld(task=1)")
    workers._worker(str(good))._process.kill()
    with pytest.raises(MageError, match="it stopped"):
        play(state, "go to shelf 1")
    assert play(state, "go to shelf 1") == [[0]] and state.observe(0).text == "The shelf 1 holds pen 1."


def test_only_the_benchmarks_own_selection_is_played(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    write_task(tmp_path, "train", "unsolvable", "mug", solvable=False)
    write_task(tmp_path, "train", "heat-AppleSliced", "mug")
    kept = write_task(tmp_path, "train", "plain", "mug")
    kept.write_text(kept.read_text(), "utf-8-sig")
    assert load_game("alfworld").tasks == [str(kept)]


def test_missing_or_damaged_data_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.delenv("ALFWORLD_DATA")
    with pytest.raises(MageError, match="ALFWORLD_DATA is not set; get the files with alfworld-download"):
        load_game("alfworld")
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    with pytest.raises(MageError, match=r"no solvable .* alfworld-download"):
        load_game("alfworld")
    write_task(tmp_path, "valid_seen", "cut", "mug").write_text('{"pddl_')
    with pytest.raises(MageError, match="has no train; add it, or set split to 'seen'"):
        load_game("alfworld")
    with pytest.raises(MageError, match="tw-pddl is not JSON"):
        load_game("alfworld(split='seen')")


@pytest.mark.parametrize(("split", "task"), [("seen", 0), ("unseen", 1)])
def test_the_planner_wins_the_benchmarks_samples(split, task, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(samples("alfworld")))
    played = episode(f"alfworld(split={split!r}, task={task})", ["planner"])
    assert played.rewards == [10] and "_bar_" not in played.model_dump_json()


def test_a_sample_goes_as_it_does_in_plain_textworld(monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(samples("alfworld")))
    task = load_game("alfworld(split='seen')").tasks[0]
    done = subprocess.run(
        [sys.executable, "-c", PLAIN, task], capture_output=True, env={"PYTHONHASHSEED": "0"}
    )
    operators = ()
    for operator, text, commands in json.loads(done.stdout):
        scene = workers.scene(task, operators := (*operators, operator))
        assert re.sub(r" \d+|basin", "", scene.text) == re.sub(r"_bar_\w+", "", text)
        assert len(scene.commands) == commands
