"""What a release stored opens whole, rates the same, and goes on."""

import anyio
import pytest
import torch
from safetensors.torch import load_file

import trainer
from arena import Recorder, load_run, rate, verify, write_report
from mage_sdk import Memory, load_agent
from tests.releases import folders, playbooks, plays
from tests.releases.corrections import correct_run_figures
from tests.releases.storage import assert_kept, noted, read, read_lines, unpack
from tests.support.commands import command

TIMES = ("seconds", "play_seconds", "train_seconds")


def test_every_run_folder_opens_whole(root):
    found = folders.run_folders(root)
    assert found
    for folder in found:
        run, episodes = load_run(folder), sorted(folder.glob("episodes/*.json"))
        assert_kept(read(folder / "run.json"), run.manifest)
        assert_kept([*read_lines(folder / "matches.jsonl"), *map(read, episodes)], list(run.transcripts()))
        assert_kept(read_lines(folder / "errors.jsonl"), list(run.failures()))
        assert run.is_recording or not verify(run).problems


@pytest.mark.each("runs")
def test_a_run_rates_the_same(root, name, then):
    now = folders.figures(root / name)
    assert_kept(correct_run_figures(name, then), now, tolerance=1e-5, ignore=["warnings"])
    assert len(now["board"].warnings) >= len(then["board"]["warnings"])
    assert write_report(load_run(root / name)).stat().st_size


@pytest.mark.parametrize("name", ["tournament", "served"])
def test_a_tournament_finishes(root, name, server):
    logs = {path: path.read_bytes() for path in (root / name).glob("*.jsonl")}
    manifest = read(root / name / "run.json")
    assert len(read_lines(root / name / "matches.jsonl")) < manifest["scheduled"]
    if name == "served":
        folders.resume_served(root, server)
    else:
        command("arena", "run", root / "tournament.toml", "--out", root / name)
    verdict = verify(run := load_run(root / name))
    assert (verdict.matches, verdict.problems, rate(run).errors) == (manifest["scheduled"], [], 0)
    assert all(path.read_bytes().startswith(before) for path, before in logs.items())
    assert_kept(manifest, run.manifest, ignore=["base_url"])


@pytest.mark.each("resumed_tournaments")
def test_an_until_run_resumes_to_the_same_leaderboard(root, name, then):
    log = (root / name / "matches.jsonl").read_bytes()
    assert_kept(then, folders.resume_until(root), tolerance=1e-5, ignore=["warnings"])
    assert (root / name / "matches.jsonl").read_bytes().startswith(log)


@pytest.mark.each("playbooks")
def test_a_playbook_run_opens_and_resumes_to_the_same_lessons(root, name, then):
    async def load_lessons():
        async with load_agent(root / name) as agent:
            return agent.playbook

    assert list(anyio.run(load_lessons)) == then["lessons"][:1]
    assert list(playbooks.train_playbook(root, name, 2)) == then["lessons"]
    assert_kept(then["metrics"], trainer.load_metrics(root / name), tolerance=1e-9, ignore=TIMES)


@pytest.mark.each("erased_lessons")
def test_a_recording_with_tool_calls_grows_and_keeps_the_sources_of_lessons(root, name, then):
    anyio.run(playbooks.record_tool_calls, root, "buyer-2", "red", 30)
    calls = [call for transcript in load_run(root / name).transcripts() for call in transcript.calls]
    assert sorted(tool.failed for call in calls for tool in call.tool_calls) == [False, False, True]
    playbooks.train_playbook(root, "recording-playbook", 2)
    assert list(Recorder(root / name).erase(then["subject"]).lessons) == then["lessons"]


def test_a_pending_reward_is_paid_and_a_subject_erased(root):
    (path,) = (root / "recording/pending").glob("*.json")
    episode, recorder = read(path), Recorder(root / "recording")
    assert recorder.pending() == [episode["match"]]
    recorder.reward(episode["match"], 35)
    episode["episodes"][0] |= {"rewards": [35.0], "successes": [0]}
    assert_kept(episode, load_run(root / "recording").find(episode["match"]))
    assert (recorder.pending(), rate(load_run(root / "recording")).matches) == ([], 2)
    assert recorder.erase("buyer-0") == 1


@pytest.mark.each("memories")
def test_a_memory_opens_whole_and_goes_on_into_the_recording(root, name, then):
    async def go_on():
        async with folders.seller(root) as agent:
            player, result = await plays.going_on(agent, (root / name).read_bytes())
            return result, folders.recorder(root, agent).add(player.last_episode)

    stored = read(root / name)
    assert_kept(stored, Memory.model_validate_json((root / name).read_bytes()))
    result, episode = anyio.run(go_on)
    assert_kept(then, result, tolerance=1e-4, ignore=["seconds"])
    assert episode.startswith(stored["draft"]["id"])
    recorded = load_run(root / "recording").find(episode)
    assert_kept(stored["draft"]["calls"], recorded.calls[:-1])
    assert recorded.rewards == [[stored["reward"] + 5]]


@pytest.mark.each("metrics")
def test_a_training_folder_opens_whole(root, name, then):
    async def settings():
        async with load_agent(root / name, **plays.ON_CPU) as agent:
            return agent.settings()

    assert_kept(then, trainer.load_metrics(root / name))
    assert_kept(read(root / name / "agent.json")["settings"], anyio.run(settings))
    if (manifest := read(root / name / "training.json"))["command"] == "run":
        assert_kept(manifest["config"], trainer.Config(**manifest["config"]))
    command("trainer", "report", root / name)


@pytest.mark.each("trainings")
def test_training_reaches_the_same_weights_from_the_same_logs(release, root, name, then):
    unpack(release / "next" / name, root)
    _go_on(release, root, name, then)


@pytest.mark.each("trainings")
def test_training_plays_the_same_matches_when_it_goes_on(release, root, name, then):
    if "play" in then:
        folders.run(then["play"], root)
    _go_on(release, root, name, then)
    for log in folders.run_folders(release / "next" / name):
        played = load_run(root / log.relative_to(release / "next" / name)).transcripts()
        stored = {line["match"]: line for line in read_lines(log / "matches.jsonl")}
        assert_kept(stored, {t.match: t for t in played}, tolerance=1e-4, ignore=[*TIMES, "policy"])


def _go_on(release, root, name, then):
    manifest = read(root / name / "training.json")
    folders.run(then["learn"], root)
    assert_kept(manifest, read(root / name / "training.json"), ignore=["updates"])
    *earlier, last = trainer.load_metrics(root / name)
    assert_kept(noted(release, "metrics")[name], earlier)
    assert last["update"] == earlier[-1]["update"] + 1

    learners = folders.learners(root, name)
    facts = {learner: folders.checkpoint_facts(checkpoint) for learner, checkpoint in learners.items()}
    assert_kept(then["learners"], facts, tolerance=1e-3, ignore=TIMES)
    for learner, checkpoint in learners.items():
        reached = load_file(release / "reached" / name / f"{learner}.safetensors")
        now = folders.load_weights(checkpoint)
        assert now.keys() == reached.keys()
        if reached:  # a frozen model's state is among the facts
            # Adam blows up the rounding of a gradient near zero, so single weights may be further off.
            gaps = torch.cat([(now[key] - reached[key]).flatten() for key in reached])
            assert gaps.square().mean().sqrt() < then["learning_rate"] / 100


def test_an_agent_keeps_its_chat_format_and_a_new_one_has_the_latest(root):
    async def chat_format(name):
        async with load_agent(root / name, **plays.ON_CPU) as agent:
            return agent.chat_format

    stored = read(root / "lora/agent.json")["settings"].get("chat_format", 1)
    folders.run(folders.GOING_ON["lora"]["learn"], root)
    folders.run("trainer export @/lora --out=@/again", root)
    for name in ("continued", "full"):
        command("trainer", "run", root / f"{name}.toml", "--out", root / f"new-{name}")
    formats = [
        anyio.run(chat_format, name) for name in ("export", "lora", "again", "new-continued", "new-full")
    ]
    assert formats == [stored] * 4 + [2]
