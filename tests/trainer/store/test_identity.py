"""What a training run notices on resume, and which deals it goes on with."""

import shutil

import pytest

from arena import load_run
from tests.support.commands import ROOT, command, refusal
from tests.support.tiny import build_model
from tests.support.training import sets, small_run


def deals(folder):
    return {t.deal for log in (folder / "updates").iterdir() for t in load_run(log).transcripts()}


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("nim.py", ["game={}:Nim"]),
        ("bots.py", ["opponents.mine.bot={}:mine"]),
        ("bots.py", ["validation.opponents.mine.bot={}:mine", "validation.matches=1"]),
        ("extend/leave_one_out.py", ["credit.rule={}:leave_one_out"]),
        ("extend/entropy_floor.py", ["loss.terms.floor={}:entropy_floor"]),
        ("extend/best_of.py", ["method={}:BestOf"]),
    ],
)
def test_an_edited_file_is_refused_and_a_moved_one_is_not(tiny, tmp_path, file, keys):
    def build_arguments(project, *overrides):
        return small_run(tiny, tmp_path / "out", *(key.format(project / file) for key in keys), *overrides)

    here = shutil.copytree(ROOT / "examples", tmp_path / "here")
    (here / "bots.py").write_text("def mine(observation, rng):\n    return 'bet'\n")
    command("trainer", *build_arguments(here, "updates=1"))
    there = here.rename(tmp_path / "there")
    assert "has changed" not in command("trainer", *build_arguments(there, "updates=2"))[1]
    (there / file).write_text((there / file).read_text() + "# edited")
    expected = f"{(there / file).name} has changed since this run began"
    assert expected in refusal("trainer", *build_arguments(there, "updates=3"))
    assert expected in command("trainer", *build_arguments(there, "updates=3", "accept_code_changes=true"))[1]


def test_a_validation_opponent_may_move_but_its_weights_may_not_change(tiny, tmp_path):
    def run(judge, updates):
        keys = [f"validation.opponents.judge.model={judge}", "validation.opponents.judge.memory=none"]
        return small_run(tiny, tmp_path / "out", *keys, "validation.matches=1", f"updates={updates}")

    command("trainer", *run(build_model(tmp_path / "judge", seed=1), 1))
    moved = (tmp_path / "judge").rename(tmp_path / "moved")
    command("trainer", *run(moved, 2))
    build_model(moved, seed=2)
    assert "the weights of validation.opponents.judge have changed" in refusal("trainer", *run(moved, 3))


@pytest.mark.parametrize(
    "key",
    [
        "opponents.timeout.bot=nash",
        "opponents.loss.bot=nash",
        "opponents.updates.bot=random",
        "agent.backend=rows",
    ],
)
def test_a_name_or_an_inner_key_does_not_pass_for_one_that_may_change(tiny, tmp_path, key):
    keys = ["opponents.first.bot=nash", "opponents.updates.bot=nash"]
    command("trainer", *small_run(tiny, tmp_path, *keys, "updates=1"))
    assert "holds another run" in refusal("trainer", *small_run(tiny, tmp_path, *keys, key, "updates=2"))


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_training_goes_on_from_an_agent_with_deals_that_it_has_not_met(tiny, tmp_path, tune):
    def go_on(source, out, updates=2):
        keys = sets("groups=2", "group_size=2", f"optimizer.tune={tune}", f"updates={updates}")
        command("trainer", "run", "--game=kuhn", "--agent", source, *keys, "--out", tmp_path / out)
        return deals(tmp_path / out)

    keys = [f"optimizer.tune={tune}", "checkpoint_every=1"]
    command("trainer", *small_run(tiny, tmp_path / "first", *keys, "updates=2"))
    command("trainer", *small_run(tiny, tmp_path / "unbroken", *keys, "updates=6"))
    first = deals(tmp_path / "first")
    go_on(tmp_path / "first", "second", updates=1)
    second, third = go_on(tmp_path / "first", "second"), go_on(tmp_path / "second", "third")
    assert len(first | second | third) == 12 and first | second | third == deals(tmp_path / "unbroken")
    assert go_on(f"{tmp_path}/unbroken@2", "branch") == second

    command("trainer", "export", tmp_path / "third", "--out", tmp_path / "export")
    assert go_on(tmp_path / "export", "from-export").isdisjoint(first | second | third)
