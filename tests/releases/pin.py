"""Stores the present commit as a release: `make pin-release NAME=...`.

`stored/NAME` then holds `files/`, which the release wrote; `next/`, the logs of each training folder's next
update; `reached/`, the weights after it; `manual/`, its docs and examples; and a JSON file of notes for each
topic. Never edit any of them: a test that fails on them shows a broken promise. This directory's code uses
the public surface alone.
"""

import re
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
from safetensors.torch import save_file

import trainer
from arena import Recorder
from tests.releases import folders, playbooks, plays, surface
from tests.releases.storage import PLACEHOLDER, STORED, note, pack, unpack
from tests.support.commands import ROOT


def main(name):
    if not re.fullmatch(r"\w[\w.-]*", name):
        sys.exit("error: give the release a name of letters, digits, . and -: make pin-release NAME=0.2.0")
    if (STORED / name).exists():
        sys.exit(f"error: {STORED / name} exists already, and a stored release never changes")
    if _git("status", "--porcelain", "--", *surface.PACKAGES, "examples", "docs", "README.md"):
        sys.exit("error: the packages, the examples or the docs have changes that are not committed")
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        (release := scratch / "release").mkdir()
        _store(release, scratch)
        _check_for_paths(release, scratch)
        shutil.copytree(release, STORED / name)
    print(f"The release is in {STORED / name}. Commit it.")


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True, text=True).stdout


def _store(release, scratch):
    note(release, "release", {"commit": _git("rev-parse", "HEAD").strip()})
    _note_surface(release)
    root = scratch / "made"
    folders.make_files(root)
    playbooks.make_files(root)
    _copy_manual(release / "manual")
    pack(root, release / "files", root)
    trainings = {name: _go_on(release, scratch / name, name) for name in folders.GOING_ON}
    note(release, "trainings", trainings)
    log = "continued/updates/000002"
    folders.cut_off(release / "next/continued" / log, release / "files" / log)

    root = unpack(release / "files", scratch / "read")
    runs = ("tournament", "served", "recording", "until", "tool-recording")
    note(release, "runs", {name: folders.figures(root / name) for name in runs})
    note(release, "metrics", {name: trainer.load_metrics(root / name) for name in folders.GOING_ON})
    anyio.run(_note_plays, release, root)
    note(release, "resumed_tournaments", {"until": folders.resume_until(root)})
    note(release, "playbooks", {name: _resume_playbook(root, name) for name in playbooks.CONFIGS})
    erased = Recorder(root / "tool-recording").erase("buyer-0")
    note(release, "erased_lessons", {"tool-recording": {"subject": "buyer-0", "lessons": erased.lessons}})


def _resume_playbook(root, name):
    lessons = playbooks.train_playbook(root, name, 2)
    return {"lessons": lessons, "metrics": trainer.load_metrics(root / name)}


def _copy_manual(target):
    """Copy the README, the docs, and the examples and configs that their commands name."""
    for name in _git("ls-files", "README.md", "docs/*.md", "examples", "experiments/playbook").splitlines():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, target / name)


def _note_surface(release):
    note(release, "documented_names", surface.find_documented_names())
    note(release, "agent_keywords", surface.agent_keywords())
    note(release, "commands", {name: surface.describe_command(c) for name, c in surface.commands().items()})
    note(release, "config_tables", tables := surface.config_tables())
    note(
        release, "methods", {name: surface.method(name) for (name,) in tables["trainer"]["values"]["method"]}
    )


def _go_on(release, root, name):
    """Take a copy of a training folder one update further, and store its logs and what it reached."""
    lines = folders.GOING_ON[name]
    earlier = folders.run_folders(unpack(release / "files", root))
    for line in lines.values():
        folders.run(line, root)
    for log in folders.run_folders(root):
        place = log.relative_to(root)
        # Weights made since the stop have another hash on another processor, so their logs are no use.
        if log not in earlier and (
            len(place.parts) == 1
            or (log.parent.name == "updates" and (release / "files" / place.parents[1]).exists())
        ):
            pack(log, release / "next" / name / place, root)
    learners = folders.learners(root, name)
    (reached := release / "reached" / name).mkdir(parents=True)
    for learner, checkpoint in learners.items():
        save_file(folders.load_weights(checkpoint), reached / f"{learner}.safetensors")
    facts = {learner: folders.checkpoint_facts(checkpoint) for learner, checkpoint in learners.items()}
    for learner, checkpoint in learners.items():
        if not (release / "files" / checkpoint.relative_to(root).parents[1]).exists():
            del facts[learner]["state"]["trained_on"]  # it covers the hash of a newborn's weights
    return lines | {"learning_rate": folders.LEARNING_RATE, "learners": facts}


async def _note_plays(release, root):
    saved = await plays.saved_settings(root)
    note(release, "wording", {name: await play(saved) for name, play in plays.SCRIPTED.items()})
    note(release, "agents", {name: await plays.saved_agent(root / name) for name in folders.AGENTS})
    thoughts = {}
    for name, thinking, ends in (("cut", None, False), ("ended", None, True), ("cut in a tag", True, False)):
        async with plays.thinker(root, thinking) as agent:
            for seed in count():
                replies = await plays.local_thinking(agent, seed)
                if (replies[0].restricted_from < agent.think) == ends:
                    break
        thoughts[name] = {"thinking": thinking, "seed": seed, "replies": replies}
    note(release, "thoughts", thoughts)
    async with folders.seller(root) as agent:
        _, result = await plays.going_on(agent, (root / "memory.json").read_bytes())
    note(release, "memories", {"memory.json": result})


def _check_for_paths(release, scratch):
    for path in filter(Path.is_file, release.rglob("*")):
        data = path.read_bytes().replace(PLACEHOLDER.encode(), b"")
        for local in (scratch, ROOT, sys.prefix):
            assert str(local).encode() not in data, f"{path.relative_to(release)} holds the path {local}"


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else "")
