"""The shipped recipes and experiments, cut short and on tiny models."""

import re
from dataclasses import replace

import anyio
import pandas
import pytest

from arena import load_run
from experiments.adaptation import Yardstick
from experiments.controls import kuhn_best_response
from experiments.studies import METHODS, RPS, RPS_ABLATIONS, RPS_ADAMW, SMOL_RPS, STUDIES, episodes_played
from experiments.trials import Lab, run_script
from mage_sdk import MageError, load_game
from tests.support.commands import ROOT, command, start
from tests.support.tasks import task_folder, tasks  # noqa: F401
from tests.support.training import metrics, sets
from trainer import load_config

pytestmark = pytest.mark.slow

SHORT = ["updates=1", "groups=2", "group_size=2"]


@pytest.mark.usefixtures("tasks")
@pytest.mark.parametrize("game", ["kuhn", "tictactoe", "sokoban", "alfworld", "webshop"])
def test_the_papers_recipe_trains_and_validates(game, tiny, tmp_path):
    keys = [f"agent.model={tiny}", "agent.max_tokens=4", "agent.reflection.max_tokens=4", "max_turns=2"]
    keys += ["validation.matches=1", "episodes=2", *SHORT]
    _, stderr = command(
        "trainer", "run", ROOT / f"examples/paper/{game}.toml", *sets(*keys), "--out", tmp_path
    )
    assert "has no effect" not in stderr
    (line,) = metrics(tmp_path)
    assert line["matches"] == 4 and line["reflections"] and line["logprob_gap"] < 1e-3
    assert len(metrics(tmp_path, "validation.jsonl")) == 1


def test_react_forgets_and_reflexion_reflects(tiny, tmp_path):
    keys = [
        f"defaults.model={tiny}",
        "defaults.max_tokens=4",
        "defaults.reflection.max_tokens=4",
        "matches=1",
    ]
    command("arena", "run", ROOT / "examples/paper/baselines.toml", *sets(*keys), "--out", tmp_path)
    kinds = {(t.players[call.seat], call.kind) for t in load_run(tmp_path).transcripts() for call in t.calls}
    assert kinds == {("react", "play"), ("reflexion", "play"), ("reflexion", "reflect")}


def test_the_compared_methods_play_equally_many_episodes():
    configs = [load_config(ROOT / "examples" / trial.config, trial.overrides) for trial in METHODS.values()]
    assert {episodes_played(config) for config in configs} == {69_120}


def test_the_best_response_to_an_equilibrium_earns_nothing_and_to_chance_11_24ths():
    assert kuhn_best_response("nash") == pytest.approx(0, abs=1e-12)
    assert kuhn_best_response("random") == pytest.approx((1 / 2 + 5 / 12) / 2)


def test_a_figure_is_the_mean_of_its_logs_and_a_study_resumes(tmp_path, capsys):
    for _ in range(2):
        anyio.run(STUDIES["replay"], Lab(tmp_path, 40, SHORT))
    first, again = re.findall(r"replay: .*", capsys.readouterr().out)
    rows = pandas.DataFrame(
        row for log in tmp_path.glob("replay/*/trained-pool") for row in load_run(log).rows()
    )
    means = rows.query("player == 'agent'").groupby("episode").reward.mean()
    assert rows.match.nunique() == 40
    assert first == again and f"trained {', '.join(f'{mean:.3f}' for mean in means)} [" in first


def test_a_seed_that_ran_alone_is_taken_up_by_the_whole_study(tmp_path):
    def played():
        return [list(load_run(log).transcripts()) for log in sorted(tmp_path.glob("replay/*/trained-pool"))]

    process = start("experiments", "replay", "--seed", 2, "--matches", 40, *sets(*SHORT), "--out", tmp_path)
    output, _ = process.communicate()
    assert process.returncode == 0 and "replay: trained " in output, output
    (alone,) = played()
    anyio.run(STUDIES["replay"], Lab(tmp_path, 40, SHORT))
    assert [log == alone for log in played()] == [False, True, False, False, False]


@pytest.mark.parametrize("seed", [0, 4])
def test_a_seed_that_a_study_lacks_is_refused_before_any_work(seed, tmp_path):
    with pytest.raises(MageError, match=f"rps has no seed {seed}, only 1, 2, 3"):
        anyio.run(STUDIES["rps"], Lab(tmp_path, 40, only_seed=seed))
    assert not list(tmp_path.iterdir())


def test_swapped_notes_are_those_of_other_matches_and_the_moves_stay_the_agents(tiny, tmp_path, capsys):
    anyio.run(
        STUDIES["smol-reflect"], Lab(tmp_path, 60, [f"agent.model={tiny}", "agent.temperature=5", *SHORT])
    )
    logs = [load_run(tmp_path / f"smol-reflect/seed-1/{label}-pool") for label in ("trained", "swapped")]
    calls = [[(t.match, call) for t in log.transcripts() for call in t.calls] for log in logs]
    # The notes are the names of the moves, so a control could mistake one for the other.
    assert all((call.policy == "swapped") == (call.kind == "reflect") for _, call in calls[1])
    first, first_again = ({t.match: t.rewards[0] for t in log.transcripts()} for log in logs)
    assert first == first_again
    own, swapped = ({(m, c.episode): c.action for m, c in log if c.kind == "reflect"} for log in calls)
    assert "notes swapped" in capsys.readouterr().out
    assert own.keys() == swapped.keys() and own != swapped and set(swapped.values()) <= set(own.values())


@pytest.fixture
def note_model(tiny, tmp_path):
    """The warm start, where the study looks for that of seed 2."""
    model = tmp_path / "models/note-model-2"
    run_script("examples/heed_notes.py", [str(model), f"--base={tiny}", "--matches=40", "--passes=1"])
    return model


def test_the_teacher_of_notes_heeds_them_but_writes_any_after_a_win_or_a_loss(note_model):
    written, advised = set(), set()
    for match in load_run(f"{note_model}-warm-start/logs").transcripts():
        notes = {call.episode: call.reply for call in match.calls if call.kind == "reflect"}
        written.add((match.rewards[0][match.players.index("teacher")] > 0, notes[1]))
        moves = (call for call in match.calls if call.kind == "play" and call.episode)
        advised |= {(notes[move.episode].split()[-1], move.action) for move in moves}
    assert len(written) == 2 * 3
    assert advised == {("bet.", "bet"), ("pass.", "pass"), ("poker.", "bet"), ("poker.", "pass")}


def test_the_warm_start_refuses_a_folder_that_exists_before_any_work(tmp_path):
    (out := tmp_path / "model").mkdir()
    with pytest.raises(MageError, match="model exists already"):
        run_script("examples/heed_notes.py", [str(out)])
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.usefixtures("note_model")
def test_written_notes_stand_beside_swapped_ones_and_ones_that_were_never_trained(tmp_path, capsys):
    anyio.run(STUDIES["smol-notes"], Lab(tmp_path, 40, SHORT, only_seed=2))
    whole, masked = (tmp_path / f"{name}/seed-2" for name in ("smol-notes", "smol-notes-masked"))

    def notes(log):
        return [call for t in load_run(log).transcripts() for call in t.calls if call.kind == "reflect"]

    note_tokens = sum(len(call.token_ids) for call in notes(whole / "training/updates/000001"))
    (with_notes,), (without,) = metrics(whole / "training"), metrics(masked / "training")
    assert with_notes["decisions"] - without["decisions"] == note_tokens > 0
    own, swapped = ([c.reply for c in notes(whole / f"{label}-pool")] for label in ("trained", "swapped"))
    assert own != swapped and set(swapped) <= set(own)
    output = capsys.readouterr().out
    assert re.search("seed 2: warm start .*; trained .*; notes swapped .*; gradients masked ", output)
    assert sum(map(int, re.findall(r"after .* of (\d+)\n", output))) == 20


def test_smollm2_meets_the_same_game_opponents_and_credit_as_the_small_model():
    small, smol = (load_config(ROOT / "examples" / trial.config) for trial in (RPS, SMOL_RPS))
    assert (smol.game, smol.opponents, smol.credit) == (small.game, small.opponents, small.credit)
    assert not smol.validation


def test_tictactoe_is_measured_against_a_search_that_training_never_met(tmp_path, capsys):
    anyio.run(STUDIES["tictactoe"], Lab(tmp_path, 4, [*SHORT, "credit.step_weight=0"]))
    folder = tmp_path / "tictactoe/seed-1"

    def opponents(log):
        return {name for t in load_run(log).transcripts() for name in t.players} - {"agent"}

    rows = capsys.readouterr().out.splitlines()
    for simulations, before, row in zip((100, 1000), ("untrained .*; ", ""), rows, strict=True):
        bot = f"mcts(simulations={simulations})"
        assert re.fullmatch(rf"  {re.escape(bot)}: {before}trained .*; memory off .*", row)
        assert opponents(folder / f"trained-{bot}") == {bot}
    pool = load_run(folder / "training/updates/000001").config.opponents.values()
    assert "mcts(simulations=100)" in (bots := {opponent.bot for opponent in pool}) and bot not in bots


def test_each_ablation_changes_its_own_part_and_none_trains_on_the_43(tmp_path):
    whole, old_pool, no_prediction, paper = (
        anyio.run(Lab(tmp_path, 20).config, trial, 1) for trial in (RPS_ADAMW, *RPS_ABLATIONS)
    )
    assert [opponent.bot for opponent in whole.opponents.values()] == ["generated"] and not whole.validation
    assert old_pool.opponents.keys() == load_game("rps").pool.keys() and old_pool.credit == whole.credit
    assert whole.loss.total().needs_surprise and not no_prediction.loss.total().needs_surprise
    assert paper.credit == load_config(ROOT / "examples/two-layer/kuhn-paper.toml").credit
    assert episodes_played(paper) == episodes_played(whole)
    assert old_pool.optimizer == no_prediction.optimizer == paper.optimizer == whole.optimizer


def test_a_yardstick_counts_each_opponent_equally_and_a_score_is_for_one_throw(tmp_path):
    lab, trial = Lab(tmp_path, 12, ["updates=1", "groups=16"]), replace(RPS, seeds=1)
    figure = anyio.run(Yardstick(["cycle", "copycat"], first_episode=1, turns=20).measure, lab, trial)
    logs = [load_run(log) for log in tmp_path.glob("rps/seed-1/trained-*")]
    rows = pandas.DataFrame(row for log in logs for row in log.rows()).query("player == 'agent'")
    assert len(logs) == 2 and len(rows) == 12 * 3
    assert figure.startswith(f"{rows[rows.episode > rows.episode.min()].reward.mean() / 20:.3f} ± ")
