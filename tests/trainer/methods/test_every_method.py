"""What all the methods of `examples/methods` must do, on their own recipes, cut short."""

import anyio
import pytest

from arena import load_run, rate
from experiments.ablation import FILES, Study
from experiments.trials import preparation
from mage_sdk import MetaEpisode, load_agent, load_game
from tests.support.commands import ROOT, command
from tests.support.tiny import SMOLLM
from tests.support.training import lend_logs, metrics, sets
from trainer import Config, load_config

pytestmark = pytest.mark.slow

RECIPES = {file.stem: file for file in sorted((ROOT / "examples/methods").glob("*.toml"))}
CASES = {name: (file, []) for name, file in RECIPES.items()} | {
    # These reach, within two updates, the stages that come later in the recipes.
    "stepagent": (RECIPES["stepagent"], ["method=stepagent(warm_start=1)"]),
    "stepagent, inverse": (RECIPES["stepagent"], ["method=stepagent(warm_start=0, reflection='inverse')"]),
    "rema, apart": (RECIPES["rema"], ["method=rema(switch_every=1)", "optimizer.roles=['plan']"]),
}
SHORT = ["groups=2", "group_size=4", "agent.dtype=float32"]


def train(name, model, out, *keys):
    recipe, own = CASES[name]
    overrides = sets(f"agent.model={model}", *SHORT, *own, *keys)
    assert "has no effect" not in command("trainer", "run", recipe, *overrides, "--out", out)[1]
    return out


def learned(folder):
    """The bytes of all that the newest checkpoint has learned: weights, buffers, critics and stores."""
    checkpoint = max((folder / "checkpoints").glob("[0-9]*"))
    files = (path for path in checkpoint.rglob("*") if path.is_file())
    skipped = ("state.json", "SHA256SUMS", "adapter_config.json", "README.md", "optimizer.pt")
    return {
        str(path.relative_to(checkpoint)): path.read_bytes() for path in files if path.name not in skipped
    }


@pytest.fixture(scope="module", params=CASES)
def trained(request, tiny, tmp_path_factory):
    """A method's name, and its training folder after two updates."""
    return request.param, train(request.param, tiny, tmp_path_factory.mktemp("trained"), "updates=2")


def test_updates_change_what_is_learned_and_a_resume_learns_the_same(trained, tiny, tmp_path):
    name, folder = trained
    whole = train(name, tiny, tmp_path / "whole", "updates=4")
    lend_logs(whole, resumed := tmp_path / "resumed")
    for updates in (2, 4):
        train(name, tiny, resumed, f"updates={updates}")
    assert [line["update"] for line in metrics(resumed)] == [1, 2, 3, 4]
    assert learned(resumed) == learned(whole) != learned(folder)


def test_the_result_is_loaded_and_plays(trained):
    name, folder = trained
    config = load_config(CASES[name][0], [f"agent.model={SMOLLM}"])

    async def play():
        async with load_agent(folder) as agent:
            return await MetaEpisode(config.game, [agent] * load_game(config.game).seats, episodes=2).run()

    transcript = anyio.run(play)
    assert not transcript.error and len(transcript.episodes) == 2 and transcript.calls


def test_the_arena_rates_the_result(trained, tmp_path):
    name, folder = trained
    game = load_config(CASES[name][0], [f"agent.model={SMOLLM}"]).game
    keys = sets(f"players.me.agent={folder}", "matches=3", "episodes=2")
    out, _ = command("arena", "run", f"--game={game}", "--bot=random", *keys, "--out", tmp_path)
    assert " 0 errors" in out
    assert {player.name for player in rate(load_run(tmp_path)).players} == {"me", "random"}


@pytest.mark.parametrize("name", RECIPES)
def test_one_update_on_smollm2(name, tmp_path):
    keys = ["method=stepagent(warm_start=0)"] * (name == "stepagent")
    keys += ["updates=1", "groups=1", "group_size=2", "max_turns=2"]
    keys += ["optimizer.tune=lora", "optimizer.top_layers=2"] * (name != "graph-memory")  # which is frozen
    folder = train(name, SMOLLM, tmp_path, *keys)
    assert [line["update"] for line in metrics(folder)] == [1] and learned(folder)


@pytest.mark.parametrize("name", FILES)
def test_every_arm_of_a_study_is_a_valid_config_and_its_recipe_says_how_to_prepare(name, tiny):
    study = Study.named(name)
    recipe = ROOT / "examples" / study.recipe
    scripts = [script for script, *_ in preparation(recipe)]
    assert scripts and all((ROOT / script).is_file() for script in scripts)
    configs = [load_config(recipe, [*keys, f"agent.model={tiny}"]) for keys in study.arms.values()]
    assert len({config.model_dump_json() for config in configs}) == len(study.arms) > 1


@pytest.mark.parametrize("name", ["sge", "rema", "sac-glam", "stepagent", "metacure"])
def test_one_word_is_enough_to_choose_it(name, tiny, tmp_path):
    keys = sets(f"method={name}", "agent.max_tokens=4", "agent.reflection.max_tokens=4", *SHORT)
    for updates in (1, 2):
        command(
            "trainer",
            "run",
            "--game=kuhn",
            "--model",
            tiny,
            *keys,
            *sets(f"updates={updates}"),
            "--out",
            tmp_path,
        )
    assert [line["update"] for line in metrics(tmp_path)] == [1, 2]


def test_a_key_that_is_given_goes_before_the_methods_default(tiny):
    given = {"agent": {"model": tiny, "temperature": 1.0}, "credit": {"normalize": "mean"}}
    config = Config(game="kuhn", method="sge(buffer_size=4)", **given).resolved()
    assert (config.agent.temperature, config.credit.normalize) == (1.0, "mean")
    assert (config.agent.strategy, config.credit.step_weight, config.loss.entropy.start) == ("plan", 0, 0)
    assert config.resolved() == config


@pytest.mark.parametrize(("tune", "roles"), [("lora", ["explore"]), ("full", [])])
def test_metacures_explorer_has_all_episodes_but_the_last_and_a_lora_if_there_are_any(tiny, tune, roles):
    keys = {"agent": {"model": tiny}, "optimizer": {"tune": tune}}
    config = Config(game="kuhn", episodes=4, method="metacure", **keys).resolved()
    assert (config.agent.strategy, config.optimizer.roles) == ("explore(episodes=3)", roles)
