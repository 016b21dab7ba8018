import shutil

import pytest
import torch
from safetensors.torch import load_file

from arena import load_run, rate
from tests.support.commands import command, refusal
from tests.support.training import metrics, numbered, small_run, weights
from trainer.methods.breeding import breed

# On a GPU, sums come in no fixed order, so two runs differ in their last bits.
KEYS = [
    "agent.device=cpu",
    "population={size=3, every=2, matches=3}",
    "loss.entropy=0.1",
    "loss.kl={start=0.4, end=0, updates=4}",
    "checkpoint_every=2",
]


@pytest.fixture(scope="module")
def evolved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("population")
    command("trainer", *small_run(tiny, folder, *KEYS, "updates=4"))
    return folder


def test_the_weakest_gives_way_to_a_child_of_the_strongest(evolved):
    first, second = (line["members"] for line in metrics(evolved))
    board = rate(load_run(evolved / "generations/000002"))
    *strong, weakest = [player.name for player in board.players if player.name.startswith("learner")]
    assert set(first) == {*strong, weakest} and set(second) == {*strong, "learner-4"}
    child = second["learner-4"]
    assert sorted(child["parents"]) == sorted(strong)
    assert {child["rate_factor"], child["entropy_factor"]} <= {0.8, 1.25}
    last = metrics(evolved / "members/learner-4")[-1]
    assert last["update"] == 4 and last["logprob_gap"] < 1e-3
    assert last["learning_rate"] == pytest.approx(3e-4 * child["rate_factor"])
    assert last["entropy_weight"] == pytest.approx(0.1 * child["entropy_factor"])
    assert last["kl_weight"] == pytest.approx(0.1)  # the line goes on from its parents' update
    assert not (evolved / "members" / weakest / "checkpoints").exists()
    assert len(metrics(evolved / "members" / weakest)) == 2


def test_the_runs_own_agent_is_the_champion_and_each_member_has_its_own_weights(evolved):
    members = metrics(evolved)[-1]["members"]
    own = {name: weights(evolved / "members" / name) for name in members}
    champion = max(members, key=lambda name: members[name]["elo"])
    assert [name for name in own if own[name] == weights(evolved)] == [champion]
    assert numbered(evolved / "checkpoints") == [2, 4]


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_each_projection_and_its_moments_come_whole_from_one_parent(evolved, tmp_path, noise):
    # Not the child: it is nearer to its own parents than the noise, which would hide a weight's source.
    founders = metrics(evolved)[-1]["members"]["learner-4"]["parents"]
    parents = [evolved / "members" / name / "checkpoints/000004" for name in founders]
    breed(parents, noise, 0, tmp_path)
    child, *theirs = (load_file(path / "adapter/adapter_model.safetensors") for path in (tmp_path, *parents))
    own, *moments = (torch.load(path / "optimizer.pt")["state"] for path in (tmp_path, *parents))
    sources = []
    for index, name in enumerate(sorted(child)):
        distance, source = min(
            (float((child[name] - p[name]).norm() / p[name].norm()), n) for n, p in enumerate(theirs)
        )
        assert distance == pytest.approx(noise, rel=0.3)
        assert torch.equal(own[index]["exp_avg"], moments[source][index]["exp_avg"])
        sources.append(source)
    assert sources[::2] == sources[1::2] and set(sources) == {0, 1}


@pytest.mark.parametrize("fails", ["breeding.save_file", "population.discard", "population.rate"])
@pytest.mark.slow
def test_a_population_resumes_to_the_same_weights_from_the_same_logs(tiny, tmp_path, monkeypatch, fails):
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    command("trainer", *small_run(tiny, whole, *KEYS, "updates=2"))
    shutil.copytree(whole, broken)
    command("trainer", *small_run(tiny, whole, *KEYS, "updates=4"))
    for name in metrics(whole)[-1]["members"]:
        shutil.copytree(
            whole / "members" / name / "updates", broken / "members" / name / "updates", dirs_exist_ok=True
        )
        shutil.copy(whole / "members" / name / "training.json", broken / "members" / name)
    shutil.copytree(whole / "generations", broken / "generations", dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(f"trainer.methods.{fails}", lambda *_, **__: (tmp_path / "no/such/disk").touch())
        refusal("trainer", *small_run(tiny, broken, *KEYS, "updates=4"))
    command("trainer", *small_run(tiny, broken, *KEYS, "updates=4"))
    assert metrics(broken)[-1]["members"] == metrics(whole)[-1]["members"]
    assert weights(broken / "members/learner-4") == weights(whole / "members/learner-4")


def test_a_first_generation_that_has_begun_is_not_given_up_for_another_config(tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trainer.methods.population.rate", lambda *_, **__: (tmp_path / "no/such/disk").touch())
        refusal("trainer", *small_run(tiny, tmp_path, *KEYS))
    assert "matches was 3" in refusal("trainer", *small_run(tiny, tmp_path, *KEYS, "population.matches=4"))
