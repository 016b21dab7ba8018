"""Gymnasium-style environments as games: one of our own, and GEM's, against plain GEM."""

import logging
import os
import random
import re
import subprocess
import sys
from itertools import product
from pathlib import Path
from random import Random
from types import SimpleNamespace

import anyio
import numpy
import pytest

from arena.checks.games import check
from mage_sdk import (
    Agent,
    Bot,
    ExternalAgent,
    FunctionModel,
    GymGame,
    MageError,
    MetaEpisode,
    Move,
    load_game,
    run_many,
)
from mage_sdk.games.registry import is_built_in
from mage_sdk.support.seeds import derive_seed
from tests.support.commands import command, refusal
from tests.support.toys import text_of


class Dice:
    """It ignores its seed, and draws from both global streams."""

    def __init__(self, throws=3):
        self.left = throws

    def reset(self, seed=None):
        return "Throw.", {"actions": ["throw"], "prefix": "Dice\n", "suffix": "Go."}

    def step(self, action):
        self.left -= 1
        print("rattle")
        return (
            f"{random.random()} {numpy.random.random()}",
            0.25,
            False,
            not self.left,
            {"actions": ["throw"]},
        )


async def dawdling(turn):
    await anyio.sleep(Random(turn.seed).random() / 500)
    random.random()
    return (
        turn.observation.actions[0] if turn.observation.actions else turn.observation.view(len(turn.prompt))
    )


def episodes_of(game, concurrency):
    async def play():
        plans = (MetaEpisode(game, [dawdling], episodes=2, seed=seed) for seed in range(6))
        async with run_many(plans, concurrency=concurrency) as transcripts:
            return {match.seed: match.episodes async for match in transcripts if not match.error}

    return anyio.run(play)


@pytest.mark.parametrize("env", [Dice, Dice(), lambda: Dice()], ids=["class", "object", "function"])
def test_an_environment_is_a_game(env, capsys):
    state = random.getstate(), numpy.random.get_state()[1].tolist()
    match = anyio.run(MetaEpisode(GymGame(env), ["random"], episodes=2, deals="replay").run)
    first, second = match.episodes
    assert first == second and first.steps[0].moves[0].seen == "Dice\nThrow.\nGo."
    assert (first.rewards, first.cut, first.successes) == ([0.75], False, [])
    assert state == (random.getstate(), numpy.random.get_state()[1].tolist()) and not capsys.readouterr().out


@pytest.mark.parametrize("game", [GymGame(Dice), "gem:game:Game2048-v0-easy(max_turns=8)"])
def test_a_deal_gives_one_match_under_any_concurrency(game):
    alone = episodes_of(game, 1)
    assert alone == episodes_of(game, 6)
    assert len({repr(episode) for episodes in alone.values() for episode in episodes}) == 12


@pytest.mark.slow
def test_the_spec_of_an_environment_is_played_and_checked(tmp_path):
    spec = f"{__file__}:Dice(throws=8, reward_range=(0, 2))"
    (tmp_path / "dice.toml").write_text(f'game = "{spec}"\nmatches = 2\n[players.me]\nbot = "random"')
    assert "+2.00" in command("arena", "run", tmp_path / "dice.toml", "--out", tmp_path / "run")[0]
    assert "2 of 2 playthroughs ended" in command("arena", "check", spec, "--playthroughs=2")[0]
    assert "unexpected keyword argument 'trows'" in refusal("arena", "check", f"{__file__}:Dice(trows=8)")


def short_dice():
    return Dice(throws=1)


def test_the_spec_of_a_function_that_makes_one():
    assert anyio.run(MetaEpisode(f"{__file__}:short_dice", ["random"], episodes=1).run).rewards == [[0.25]]


class OldReset(Dice):
    def reset(self, seed=None):
        return "Throw."


class OldStep(Dice):
    def step(self, action):
        return "Done.", 1.0, True, {}


@pytest.mark.parametrize(
    ("game", "cause"),
    [
        (lambda: GymGame(OldReset), r"reset must return \(observation, info\)"),
        (lambda: GymGame(OldStep), r"step must return \(observation, reward, terminated, truncated, info\)"),
        (lambda: GymGame(Dice, throws=5), "outside its reward_range of 0 to 1"),
        (lambda: GymGame(Dice(), throws=5), "takes no argument 'throws'"),
        (lambda: GymGame(dict), "an environment has reset and step"),
        (Dice, r"GymGame\(environment\) makes a game of it"),
        (lambda: "gem:game:Sudoku-v0-esy", "did you mean 'game:Sudoku-v0-easy'"),
        (lambda: "gem:game:Sudoku-v0-easy(clue=3)", "did you mean 'clues'"),
    ],
)
def test_a_mistake_names_its_cause(game, cause):
    with pytest.raises(MageError, match=cause):
        anyio.run(MetaEpisode(game(), ["random"]).run)


def bisect(told):
    low, high = map(int, re.search(r"between (\d+) and (\d+)", told).groups())
    low = max([low, *(int(n) + 1 for n in re.findall(r"higher than (\d+)", told))])
    high = min([high, *(int(n) - 1 for n in re.findall(r"lower than (\d+)", told))])
    return str((low + high) // 2)


def hanoi(told):
    return ["A C", "A B", "C B", "A C", "B A", "B C", "A C"][told.count("you moved disk")]


def mastermind(told):
    hints = [
        (re.findall(r"\d", guess), int(n))
        for guess, n in re.findall(r"guessed (\[.*?\]).*? (\d) black", told)
    ]
    fits = (
        c
        for c in product("123456", repeat=2)
        if all(sum(map(str.__eq__, c, g, strict=True)) == n for g, n in hints)
    )
    return " ".join(next(code for code in fits if len(set(code)) == 2))


@pytest.mark.parametrize("form", ["<action>{}</action>", "So it is \\boxed{{{}}}."])
@pytest.mark.parametrize(
    ("name", "solver"),
    [("GuessTheNumber-v0-hard", bisect), ("TowerofHanoi-v0-easy", hanoi), ("Mastermind-v0-easy", mastermind)],
)
def test_an_agent_solves_gems_game_as_it_would_in_plain_gem(name, solver, form):
    model = FunctionModel(lambda request: form.format(solver("\n".join(m.content for m in request.messages))))
    for deal in range(3):
        plan = MetaEpisode(f"gem:game:{name}", [Agent(model, memory="none")], episodes=1, deal=deal)
        (episode,) = anyio.run(plan.run).episodes
        assert episode.rewards == [pytest.approx(1)] and episode.successes == [0]

        env = sys.modules["gem"].make(f"game:{name}")
        text, info = env.reset(seed=Random(derive_seed("deal", deal, 0)).getrandbits(31))
        for step in episode.steps:
            assert step.moves[0].seen.split() == f"{text} {info.get('suffix', '')}".split()
            text, reward, terminated, _, info = env.step(f"\\boxed{{{step.moves[0].action}}}")
            assert step.rewards == [reward]
        assert terminated and episode.outcomes == [text]


@pytest.mark.parametrize("name", ["GuessTheNumber", "Mastermind", "Minesweeper", "Sudoku", "Game2048"])
def test_gems_game_keeps_the_protocol(name):
    finding = check(load_game(f"gem:game:{name}-v0-easy"), playthroughs=4)
    assert (finding.flaw, finding.ended) == (None, 4)


class InMemoryDataset(list):
    """The part of `datasets.Dataset` that GEM's qa and code environments use."""

    def map(self, function, **options):
        return InMemoryDataset(function(dict(row)) for row in self)

    def shuffle(self, seed):
        return self


@pytest.fixture
def local_datasets(monkeypatch, tmp_path):
    """Replace the `datasets` package, so that GEM loads one local row and downloads nothing."""
    row = {"problem": "Solve it.", "question": "Solve it.", "answer": ["Paris"]}
    row["tests"] = {"inputs": ["2"], "outputs": ["4"]}
    datasets = SimpleNamespace(
        Dataset=InMemoryDataset, DatasetDict=dict, load_dataset=lambda name: InMemoryDataset([row])
    )
    monkeypatch.setitem(sys.modules, "datasets", datasets)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # GEM runs `python`
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("gem.envs.qa_env", "gem.envs.code_env"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("player_type", ["model", "external"])
@pytest.mark.parametrize(
    ("name", "reply", "expected_reward"),
    [
        ("qa:HotpotQA", "It is the capital.\n<answer>Paris</answer>", 1),
        ("qa:HotpotQA", "<answer>Rome</answer>", 0),
        ("qa:HotpotQA", "I do not know.", 0),
        (
            "code:CodeContest(sandbox_type='none')",
            "Answer: double it.\n```python\nprint(2 * int(input()))\n```",
            1,
        ),
        ("code:CodeContest(sandbox_type='none')", "I do not know.", -0.1),
    ],
)
def test_gems_qa_and_code_get_the_reply_as_written(local_datasets, player_type, name, reply, expected_reward):
    prompts = []

    def answer(prompt):
        prompts.append(prompt)
        return reply

    if player_type == "model":
        player = Agent(FunctionModel(lambda request: answer(text_of(request.messages))))
    else:
        player = ExternalAgent(lambda turn: answer(turn.prompt))
    (episode,) = anyio.run(MetaEpisode(f"gem:{name}", [player], episodes=1).run).episodes
    assert episode.rewards == [expected_reward] and episode.steps[0].moves[0].action == reply
    assert len(prompts) == 1 and "<action>" not in prompts[0]


def test_a_gem_environment_that_runs_code_requires_a_choice_of_sandbox(local_datasets):
    with pytest.raises(MageError, match="set sandbox_type"):
        load_game("gem:code:CodeContest")


@pytest.mark.parametrize(("action", "expected_reward"), [("Paris", 1), ("\\boxed{Paris", 0)])
def test_a_gem_qa_environment_that_reads_a_box_gets_one(local_datasets, action, expected_reward):
    plan = MetaEpisode("gem:logic:RuleTaker-d0", [Bot(lambda observation, rng: action)], episodes=1)
    assert anyio.run(plan.run).rewards == [[expected_reward]]


@pytest.mark.parametrize("source", ["np_random", "action_space"])
def test_gymnasium_make_keeps_the_sampler_and_sampling_does_not_change_chance_events(source):
    gymnasium = pytest.importorskip("gymnasium")

    class Digits(gymnasium.Env):
        def __init__(self):
            self.observation_space = gymnasium.spaces.Text(9, charset="0123456789")
            self.action_space = gymnasium.spaces.Text(9, charset="0123456789")

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return "0", {}

        def step(self, action):
            return str(self.np_random.integers(10**9)), 0.0, False, False, {}

        def sample_random_action(self):
            return self.action_space.sample() if source == "action_space" else self.np_random.integers(10**9)

    spec = gymnasium.envs.registration.EnvSpec("Digits-v0", Digits, max_episode_steps=3)
    game = GymGame(lambda: gymnasium.make(spec))
    sampled, repeated, constant = (
        anyio.run(MetaEpisode(game, [bot], episodes=1).run).episodes[0]
        for bot in ("random", "random", Bot(lambda observation, rng: "1"))
    )
    assert sampled == repeated and len({step.moves[0].action for step in sampled.steps}) == 3
    assert sampled.outcomes == constant.outcomes


def test_a_log_may_not_name_an_environment_of_gems():
    assert not is_built_in("gem:code:CodeContest")


@pytest.mark.slow
def test_loading_gem_leaves_the_root_logger_alone():
    load_game("gem:game:Sudoku-v0-easy")  # skips the test if GEM is not installed
    code = "import logging, mage_sdk; mage_sdk.load_game('gem:game:Sudoku-v0-easy')\n"
    code += "print(logging.root.handlers, logging.root.level)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"[] {logging.WARNING}\n"


def listing(actions, reward=0.0):
    env = Dice()
    env.reset, env.step = lambda seed: ("Go.", {"actions": actions}), lambda action: ("", reward, 1, 0, {})
    return GymGame(lambda: env).start(Random(0))


@pytest.mark.parametrize(
    "given, listed",
    [(None, None), (set("fedcba"), list("abcdef")), (numpy.array(["b", "a"]), ["b", "a"])],
    ids=["none", "set", "array"],
)
def test_the_legal_actions_may_be_none_a_set_or_an_array(given, listed):
    assert listing(given).observe(0).actions == listed


def test_actions_that_are_no_texts_and_a_reward_that_is_no_number_are_named():
    for given in ([0, 1], "left", 2):
        with pytest.raises(MageError, match=r"cannot start: .*info\['actions'\] must be a list of texts"):
            listing(given)
    with pytest.raises(MageError, match="reward must be a number, not None"):
        listing(["a"], None).step({0: Move("a")})
