"""Training by self-play, from a fixed seat, and on several games at once."""

import json
from collections import defaultdict

import anyio
import pandas
import pytest

from arena import load_run, verify
from mage_sdk import MageError
from tests.support.commands import ROOT, TOYS, command
from tests.support.training import allow_unused_keys, metrics, sets, small_run
from trainer import Config, train, with_advantages
from trainer.methods.balance import with_games_balanced

GAMES = [{"game": "kuhn"}, {"game": "leduc", "episodes": 2}]


def rows_of(folder, kind="updates"):
    run = load_run(max((folder / kind).iterdir()))
    assert not verify(run).problems
    return pandas.DataFrame(run.rows()).query("player == 'learner'")


def config(model="any", **keys):
    agent = {"model": model, "memory": "history", "dtype": "float32"}
    return Config(**{"agent": agent, "updates": 1, "groups": 2, "group_size": 4} | keys)


def played(tiny, folder, changes=None, **keys):
    """Return the matches of a first update."""
    kept = []

    class Keep:
        async def update(self, session, arena):
            kept.append(await arena.play(session.policy, **changes or {}))
            return {}

    anyio.run(train, config(tiny, method=Keep(), **keys), folder)
    return kept[0]


@allow_unused_keys
def test_in_self_play_both_seats_are_trained_each_against_its_own_baseline(tiny, tmp_path):
    credit = {"returns": "cumulative", "step_weight": 0.0, "group_by": "opponent"}
    rollouts = played(tiny, tmp_path, game="kuhn", self_play=True, episodes=1, groups=8, credit=credit)
    matches, by_seat = {t.match: t for t in rollouts.transcripts}, defaultdict(list)
    for sample in with_advantages(rollouts).samples:
        seat = matches[sample.match].calls[sample.call].seat
        by_seat[seat].append((sample.decisions[0].advantage, matches[sample.match].rewards[0][seat]))
    assert sum(map(len, by_seat.values())) == sum(len(match.calls) for match in matches.values())
    for advantages, rewards in (zip(*by_seat[seat], strict=True) for seat in (0, 1)):
        assert advantages == pytest.approx([reward - sum(rewards) / len(rewards) for reward in rewards])


def test_self_play_is_live_and_resumes_and_is_validated_against_the_pool(tiny, tmp_path):
    for updates in (1, 2):
        keys = ["self_play=true", "validation.matches=3", f"updates={updates}"]
        out, _ = command("trainer", *small_run(tiny, tmp_path, *keys))
    first, second = (
        {call.policy for match in load_run(log).transcripts() for call in match.calls}
        for log in sorted((tmp_path / "updates").iterdir())
    )
    assert len(first) == len(second) == 1 and first != second
    rows, line = rows_of(tmp_path), metrics(tmp_path)[-1]
    assert (line["matches"], line["reward_by_opponent"]) == (8, {"learner": 0})
    assert list(line["reward_by_seat"].values()) == pytest.approx(rows.groupby("seat").reward.mean().tolist())
    assert "  seats " in out and "  exploitability 0." in out
    assert "learner" not in set(rows_of(tmp_path, "validation").opponent)


def test_the_recipe_for_self_play_runs(tiny, tmp_path):
    keys = sets("updates=1", "groups=8", "validation.matches=1")
    recipe = ROOT / "examples/two-layer/kuhn-self-play.toml"
    assert "exploitability" in command("trainer", "run", recipe, "--model", tiny, *keys, "--out", tmp_path)[0]


def test_a_method_that_names_opponents_meets_only_them(tiny, tmp_path):
    rollouts = played(tiny, tmp_path, {"opponents": {"x": {"bot": "random"}}}, games=GAMES, self_play=0.5)
    assert {tuple(match.players) for match in rollouts.transcripts} == {("learner", "x"), ("x", "learner")}


def test_self_play_beside_the_pool_and_snapshots(tiny, tmp_path):
    keys = ["self_play=0.4", "snapshots.every=1", "draw=priority", "groups=13", "group_size=2", "updates=2"]
    command("trainer", *small_run(tiny, tmp_path, *keys))
    assert {"learner", "learner@1"} < metrics(tmp_path)[-1]["reward_by_opponent"].keys()


def test_a_fixed_seat_holds_in_training_and_in_validation(tiny, tmp_path):
    command("trainer", *small_run(tiny, tmp_path, "seat=2", "updates=1", "validation.matches=2"))
    assert set(rows_of(tmp_path).seat) == set(rows_of(tmp_path, "validation").seat) == {1}


def test_several_games_are_trained_validated_and_resumed_each_in_its_own_units(tiny, tmp_path):
    (path := tmp_path / "both.toml").write_text(
        f"groups = 2\ngroup_size = 4\nsnapshots.every = 1\nvalidation.matches = 2\n"
        f"agent = {{ model = {json.dumps(tiny)}, memory = 'history', dtype = 'float32' }}\n"
        "[[games]]\ngame = 'kuhn'\n[[games]]\ngame = 'rps(rounds=2)'\nepisodes = 2\n"
    )
    for updates in (1, 2):
        out, _ = command("trainer", "run", path, *sets(f"updates={updates}"), "--out", tmp_path / "out")
    rows, line = rows_of(tmp_path / "out"), metrics(tmp_path / "out")[-1]
    validated = metrics(tmp_path / "out", "validation.jsonl")[-1]["by_game"]
    assert rows.groupby("game").match.nunique().to_dict() == {"kuhn": 8, "rps(rounds=2)": 8}
    assert line["reward"] == pytest.approx((rows.reward.mean() + 2) / 4)  # both run from -2 to 2
    for figures, own in ((line["by_game"], rows), (validated, rows_of(tmp_path / "out", "validation"))):
        for game, means in own.groupby(["game", "episode"]).reward.mean().groupby("game"):
            assert figures[game]["reward_by_episode"] == pytest.approx(means.tolist())
    assert [game for game in validated if "exploitability" in validated[game]] == ["kuhn"]
    assert "\n  kuhn: rewards " in out and "\n  validation in rps(rounds=2) " in out
    command("trainer", "export", tmp_path / "out@best", "--out", tmp_path / "export")
    assert "rps(rounds=2)" in (tmp_path / "export/README.md").read_text()


@pytest.mark.parametrize(("normalize", "factor"), [("mean", 2 / 13), ("mean_std", 1)])
@allow_unused_keys
def test_a_game_with_wide_rewards_is_scaled_to_the_narrowest(tiny, tmp_path, normalize, factor):
    rollouts = played(tiny, tmp_path, games=GAMES, credit={"normalize": normalize})
    batch, games = with_advantages(rollouts), {t.match: t.game for t in rollouts.transcripts}
    for before, after in zip(batch.samples, with_games_balanced(batch, rollouts).samples, strict=True):
        wanted = before.decisions[0].advantage * (factor if games[before.match] == "leduc" else 1)
        assert after.decisions[0].advantage == pytest.approx(wanted)


def weights_by_game(settings):
    return {
        e.game: {n: x * settings.opponents[n].weight for n, x in e.opponents.items()} for e in settings.games
    }


def test_each_game_gets_the_opponents_that_it_names_or_that_can_play_it_or_else_its_pool():
    games = [{"game": "kuhn"}, {"game": "tictactoe"}, {"game": "rps", "opponents": {"dice": 2}}]
    games.append({"game": "minesweeper"})
    opponents = {"deep": {"bot": "perfect"}, "dice": {"bot": "random"}}
    run = config(games=games, opponents=opponents, validation={}).resolved()
    pool = {name: o.weight for name, o in config(game="kuhn").resolved().opponents.items()}
    wanted = {"kuhn": pool, "tictactoe": {"deep": 1}, "rps": {"dice": 2}, "minesweeper": {}}
    assert weights_by_game(run) == weights_by_game(run.validation) == wanted
    assert run.resolved().model_dump() == run.model_dump()


def test_validation_may_have_other_games_and_opponents():
    def validated(**validation):
        return weights_by_game(config(games=GAMES, validation=validation).resolved().validation)

    trained = weights_by_game(config(games=GAMES).resolved())
    assert validated(game="leduc") == {"leduc": trained["leduc"]}
    assert validated(opponents={"x": {"bot": "random"}}) == {"kuhn": {"x": 1}, "leduc": {"x": 1}}
    assert list(validated(games=[{"game": "kuhn"}, {"game": "rps"}])) == ["kuhn", "rps"]


def test_the_new_keys_are_stored_only_where_they_are_used():
    stored = config(game="kuhn", validation={}).resolved().model_dump(mode="json")
    assert not {"games", "self_play", "seat"} & stored.keys()
    assert not {"games", "control"} & stored["validation"].keys()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "either game or"),
        ({"game": "kuhn", "games": GAMES}, "either game or"),
        ({"games": [{"game": "kuhn"}, {"game": "kunh"}]}, "unknown game 'kunh'"),
        ({"games": GAMES, "opponents": {"x": {"bot": "nahs"}}}, "opponents.x: unknown bot 'nahs'"),
        ({"games": [{"game": "kuhn", "opponents": {"nash": 1}}]}, "unknown opponent 'nash'"),
        ({"games": GAMES, "method": "grpo"}, "single episodes"),
        ({"games": GAMES, "population": {}}, "cannot have several"),
        ({"games": GAMES, "validation": {"game": "kuhn", "games": GAMES}}, "validation: give either"),
        ({"game": "kuhn", "self_play": True, "snapshots": {}}, r"no deal to \[snapshots\]"),
        (
            {"game": "kuhn", "self_play": True, "opponents": {"x": {"bot": "nash"}}},
            r"no deal to \[opponents\]",
        ),
        ({"game": f"{TOYS}:Guess", "self_play": 0.5}, "has one seat"),
        ({"game": "kuhn", "seat": 3}, "has no seat 3"),
        ({"game": "kuhn", "seat": 1, "population": {}}, "cannot all hold one seat"),
    ],
)
def test_what_cannot_be_played_is_refused_before_a_model_loads(keys, cause):
    with pytest.raises(MageError, match=cause):
        config(**keys).resolved()
