"""A damaged checkpoint replaces nothing, and the run can go on from the one before."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.commands import command, contents, refusal
from tests.support.training import lend_logs, metrics, small_run, weights

KEYS = ["validation={every=1, matches=1}", "agent.device=cpu"]
ADAPTER, MODEL = "adapter/adapter_model.safetensors", "model/model.safetensors"


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    """Changes the lowest bit of the last weight, or one of Adam's moments. The file still loads."""
    data = bytearray(path.read_bytes())
    if path.suffix == ".pt":
        data[data.index(torch.load(path)["state"][1]["exp_avg"].numpy().tobytes())] ^= 1
    else:
        data[-4] ^= 1
    path.write_bytes(data)


def poison(path):
    save_file({name: tensor * torch.nan for name, tensor in load_file(path).items()}, path)


def lose(path):
    path.unlink()


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    for tune in ("lora", "full"):
        command("trainer", *small_run(tiny, root / tune, *KEYS, f"optimizer.tune={tune}", "updates=2"))
    return root


@pytest.mark.parametrize(
    ("file", "damage", "has_checksums"),
    [
        *((file, damage, True) for file in (ADAPTER, MODEL, "optimizer.pt") for damage in (flip, lose)),
        *((file, damage, False) for file in (ADAPTER, MODEL) for damage in (cut, poison, lose)),
        *(
            (file, cut, True)
            for file in ("adapter/adapter_config.json", "model/tokenizer.json", "SHA256SUMS")
        ),
        *((file, damage, True) for file in ("state.json", "agent.json") for damage in (cut, lose)),
        ("optimizer.pt", flip, False),
        ("model/config.json", cut, False),
    ],
)
def test_a_damaged_checkpoint_replaces_nothing_and_an_older_one_is_offered(
    tiny, trained, tmp_path, file, damage, has_checksums
):
    tune = "full" if file.startswith("model") else "lora"
    out = shutil.copytree(trained / tune, tmp_path / "out")
    newest = out / "checkpoints/000002"
    if not has_checksums:  # as the first release wrote it
        (newest / "SHA256SUMS").unlink()
    damage(newest / file)
    before = contents(out)
    said = refusal("trainer", *small_run(tiny, out, *KEYS, f"optimizer.tune={tune}", "updates=3"))
    assert f"move {newest} away, and the same command goes on from checkpoint 1" in said
    assert "is damaged" in said and contents(out) == before


def test_a_sound_copy_of_damaged_weights_is_pointed_out(tiny, trained, tmp_path):
    out = shutil.copytree(trained / "lora", tmp_path / "out")
    cut(damaged := out / "checkpoints/000002" / ADAPTER)
    resume = small_run(tiny, out, *KEYS, "updates=3")
    assert f"its copy {out / ADAPTER} is sound" in refusal("trainer", *resume)
    shutil.copy(out / ADAPTER, damaged)
    command("trainer", *resume)
    assert len(metrics(out)) == 3


def test_an_only_checkpoint_and_one_of_a_later_release_get_no_such_offer(tiny, trained, tmp_path):
    out = shutil.copytree(trained / "lora", tmp_path / "out")
    state, resume = out / "checkpoints/000002/state.json", small_run(tiny, out, *KEYS, "updates=3")
    state.write_text(state.read_text().replace('"format": 1', '"format": 2'))
    assert refusal("trainer", *resume).endswith("upgrade mage-sdk\n")
    shutil.rmtree(out / "checkpoints/000001")
    cut(state)
    assert "no older checkpoint" in refusal("trainer", *resume)


def test_going_back_sets_aside_all_that_came_of_the_lost_weights(tiny, tmp_path):
    def run(out, updates, *keys):
        command("trainer", *small_run(tiny, out, *KEYS, "checkpoint_every=1", f"updates={updates}", *keys))

    out, unbroken, lower = tmp_path / "out", tmp_path / "unbroken", "optimizer.learning_rate=1e-4"
    run(out, 3)
    matches = sorted(path.read_bytes() for path in out.rglob("matches.jsonl"))
    for update in ("000002", "000003"):
        shutil.rmtree(out / "checkpoints" / update)
    run(out, 1)
    assert weights(out) == weights(out / "checkpoints/000001")
    assert (out / "checkpoints/best").read_text() == "1\n"
    assert len(metrics(out)) == len(metrics(out, "validation.jsonl")) == 1
    assert sorted(path.read_bytes() for path in out.rglob("matches.jsonl")) == matches
    assert [row["update"] for row in metrics(out, next(out.glob("set-aside-*-metrics.jsonl")))] == [2, 3]

    run(out, 3, lower)
    lend_logs(out, unbroken)
    run(unbroken, 1)
    run(unbroken, 3, lower)
    assert weights(out) == weights(unbroken)
    assert [row["update"] for row in metrics(out, "validation.jsonl")] == [1, 2, 3]


def test_an_old_checkpoint_that_is_damaged_stops_nothing(tiny, trained, tmp_path):
    out = shutil.copytree(trained / "lora", tmp_path / "out")
    cut(out / "checkpoints/000001/state.json")
    command("trainer", *small_run(tiny, out, *KEYS, "updates=3"))
    assert len(metrics(out)) == 3


@pytest.mark.parametrize("is_rated", [True, False])
@pytest.mark.slow
def test_a_member_of_a_population_can_go_back(tiny, tmp_path, is_rated):
    def run(*keys):
        return small_run(tiny, tmp_path, "population={size=3, every=2, matches=1}", *keys)

    command("trainer", *run("updates=2"))
    champion = next(iter(metrics(tmp_path)[0]["members"]))
    if not is_rated:  # as if it had been killed at the end of its round robin
        shutil.rmtree(tmp_path / "checkpoints")
        (tmp_path / "agent.json").unlink()
        (tmp_path / "metrics.jsonl").unlink()
    cut((newest := tmp_path / "members" / champion / "checkpoints/000002") / ADAPTER)
    resume = run("updates=4", "optimizer.learning_rate=1e-4")
    assert f"move {newest} away" in command("trainer", *resume, status=2)[1]
    shutil.rmtree(newest)
    command("trainer", *resume)
    assert [row["update"] for row in metrics(tmp_path)] == [2, 4]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state[0].update(exp_avg=torch.zeros(1)), "exp_avg of weight 0 has the shape [1]"),
        (lambda state: state[3].update(exp_avg_sq=state[3]["exp_avg_sq"].T), "exp_avg_sq of weight 3 has"),
        (lambda state: state[0].update(step=torch.zeros(0)), "step of weight 0 has the shape [0]"),
        (lambda state: state[0]["exp_avg"].fill_(torch.nan), "holds NaN"),
        (lambda state: state.update({999: state[0]}), "moments for weight 999"),
        (lambda state: state[0].pop("exp_avg"), "exp_avg"),
        (lambda state: state.update({0: None}), ""),
    ],
)
def test_an_optimizer_that_does_not_fit_is_refused(tiny, trained, tmp_path, change, cause):
    out = shutil.copytree(trained / "lora", tmp_path / "out")
    (out / "checkpoints/000002/SHA256SUMS").unlink()
    whole = torch.load(path := out / "checkpoints/000002/optimizer.pt")
    change(whole["state"])
    torch.save(whole, path)
    said = refusal("trainer", *small_run(tiny, out, *KEYS, "updates=3"))
    assert f"{path} is damaged" in said and cause in said and "goes on from checkpoint 1" in said


@pytest.mark.parametrize(("tune", "file"), [("lora", ADAPTER), ("full", MODEL)])
def test_a_damaged_checkpoint_neither_plays_nor_exports(trained, tmp_path, tune, file):
    flip(shutil.copytree(trained / tune, out := tmp_path / "run") / "checkpoints/000002" / file)
    play = ["run", "--game=kuhn", "--bot=nash", f"--agent={out}@2", "--out", tmp_path / "rated"]
    export = ["export", f"{out}@2", "--out", tmp_path / "export"]
    for said in (refusal("arena", *play), refusal("trainer", *export)):
        assert f"{file} is damaged" in said
