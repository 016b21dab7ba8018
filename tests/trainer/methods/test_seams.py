"""A user's own method, credit, loss term and strategy, given as a spec and as an object."""

import ast
import asyncio
import json
import shutil
from dataclasses import dataclass
from functools import partial
from math import exp, log

import anyio
import pytest
import torch

import mage_sdk
import trainer
from arena import load_run, rate
from mage_sdk import MageError, MageWarning, Message, MetaEpisode, load_agent
from tests.support.commands import ROOT, command, contents, refusal
from tests.support.tiny import END, plain_model
from tests.support.training import allow_unused_keys, metrics, sets, small_run, weights
from trainer import Batch, Config, Loss, cross_entropy, entropy, ppo, with_advantages
from trainer.credit import Credit, Step, Trajectory

EXTEND = ROOT / "examples/extend"
EXAMPLES = sorted(path.stem for path in EXTEND.glob("*.py"))
SMALL = {"game": "kuhn", "groups": 2, "group_size": 4}


def train(tiny, out, updates=1, agent=None, **keys):
    agent = {"model": tiny, "dtype": "float32", "memory": "history"} | (agent or {})
    anyio.run(trainer.train, Config(**SMALL | keys, updates=updates, agent=agent), out)
    return out


def lend_logs(source, to):
    """Batches round in their own way, so two runs compare exactly only on the same logs."""
    shutil.copytree(source / "updates", to / "updates")
    shutil.copy(source / "training.json", to)


def once(update):
    return type("Once", (), {"update": update})()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_short_and_uses_public_names_only(name):
    source = (EXTEND / f"{name}.py").read_text()
    public = {"mage_sdk": mage_sdk.__all__, "trainer": trainer.__all__}
    public["trainer.credit"] = ["Credit", "Step", "Trajectory"]
    nodes = list(ast.walk(ast.parse(source)))
    ours = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith((*public, "arena"))]
    assert ours and all(alias.name in public[node.module] for node in ours for alias in node.names)
    assert not any(isinstance(node, ast.Attribute) and node.attr.startswith("_") for node in nodes)
    assert len(source.splitlines()) < 60


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_changes_what_is_learned_and_survives_a_resume(tiny, tmp_path, name):
    def run(config, out, updates):
        keys = sets(f"agent.model={tiny}", "agent.dtype=float32", "agent.device=cpu", f"updates={updates}")
        return ["run", config, *keys, "--out", tmp_path / out]

    config, plain = EXTEND / f"{name}.toml", tmp_path / "plain.toml"
    plain.write_text("".join(line for line in config.read_text().splitlines(True) if ".py:" not in line))
    command("trainer", *run(plain, "plain", 3))
    assert "has no effect" not in command("trainer", *run(config, "whole", 3))[1]
    lend_logs(tmp_path / "whole", tmp_path / "parts")
    for updates in (1, 2, 3):
        command("trainer", *run(config, "parts", updates))
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole") != weights(tmp_path / "plain")
    assert f"{name}.py:" in refusal("trainer", *run(plain, "parts", 4))


def test_leave_one_out_worked_out_by_hand():
    credit = Config(game="kuhn", agent={}, credit={"rule": f"{EXTEND}/leave_one_out.py:leave_one_out"}).credit
    group = [
        Trajectory([Step("play", 0, "K")] * steps, [reward]) for steps, reward in ((1, 2), (2, -1), (1, 1))
    ]
    assert credit.chosen()(group) == [[2.0], [-2.5, -2.5], [0.5]]


def test_the_methods_sketch_is_mage(tiny, tmp_path):
    async def update(self, session, arena):
        batch = with_advantages(await arena.play(session.policy), credit=Credit())
        return await session.step(batch, loss=ppo() + entropy(0.05))

    ours, theirs = train(tiny, tmp_path / "ours", 2), tmp_path / "theirs"
    train(tiny, theirs, 2, method=once(update))
    torch.testing.assert_close(weights(theirs), weights(ours), atol=1e-5, rtol=0)


class Tripled(Credit):
    factor: float = 3.0

    def advantages(self, group):
        return [[self.factor * advantage for advantage in row] for row in super().advantages(group)]


def first_moments(folder):
    state = torch.load(folder / "checkpoints/000001/optimizer.pt")["state"]
    return torch.cat([moment["exp_avg"].flatten() for moment in state.values()])


def test_a_subclass_of_credit_is_used_under_the_preset_and_is_never_lost(tiny, tmp_path):
    keys = {"method": "lamer", "loss": {"entropy": 0}, "optimizer": {"max_grad_norm": 1e9}}
    plain, own = train(tiny, tmp_path / "plain", **keys), tmp_path / "own"
    train(tiny, own, credit=Tripled(factor=5.0), **keys)
    torch.testing.assert_close(first_moments(own), 5 * first_moments(plain), atol=1e-5, rtol=1e-3)
    for other in ({}, {"credit": Tripled()}):
        with pytest.raises(MageError, match=r"credit\.rule was .*Tripled\(factor=5\.0\)"):
            train(tiny, own, 2, **other, **keys)
    train(tiny, own, 2, credit=Tripled(factor=5.0), **keys)
    assert len(metrics(own)) == 2


@pytest.mark.parametrize("keys", [{}, {"step_gamma": 0.5}, {"returns": "differential"}])
def test_a_credit_object_is_as_its_table_in_toml(keys):
    as_object, as_table = (
        Config(game="kuhn", agent={}, method="lamer", credit=credit) for credit in (Credit(**keys), keys)
    )
    assert as_object.credit.returns == keys.get("returns", "cumulative")
    assert as_object.model_dump() == as_table.model_dump()
    assert Config(game="kuhn", agent={}, method="lamer", credit=as_object.credit).credit == as_table.credit


@pytest.mark.parametrize("tune", ["lora", "full"])
@allow_unused_keys
def test_scores_and_a_terms_value_are_those_of_a_plain_forward_pass(tiny, tmp_path, tune):
    found = {}

    async def update(self, session, arena):
        found["sample"] = sample = session.encode([Message(role="user", content="Go.")], "pass or bet")
        loss = cross_entropy() + Loss(chance=lambda tokens: tokens.logprob.exp())
        measured = await session.step(Batch([[sample.with_advantage(2.0)]]), loss)
        (found["now"],), (found["base"],) = [
            await session.score([sample], reference=r) for r in (False, True)
        ]
        return measured | {"event": torch.tensor(0.5)}

    train(tiny, tmp_path, method=once(update), optimizer={"tune": tune, "learning_rate": 0.01})
    sample = found["sample"]
    trained = plain_model(tiny, tmp_path / "adapter") if tune == "lora" else plain_model(tmp_path / "model")
    for model, name in ((plain_model(tiny), "base"), (trained, "now")):
        rows = model(torch.tensor([sample.row])).logits[0].log_softmax(1)
        assert found[name] == pytest.approx(
            [rows[d.position, d.token].item() for d in sample.decisions], abs=1e-4
        )
    (line,), count = metrics(tmp_path), len(sample.decisions)
    expected = {
        "cross_entropy": -2 * sum(found["base"]) / count,
        "chance": sum(map(exp, found["base"])) / count,
    }
    assert line["loss_terms"] == pytest.approx(expected, abs=1e-4) and line["event"] == 0.5
    assert sum(found["now"]) > sum(found["base"]) and sample.decisions[-1].token == END


@pytest.mark.parametrize("method", ["grpo()", " grpo ( ) "])
def test_a_preset_is_the_same_however_its_spec_is_written(tiny, method):
    written, plain = (
        Config(game="kuhn", agent={"model": tiny}, method=m).resolved() for m in (method, "grpo")
    )
    assert written == plain and written.credit.step_weight == 0


def scaled(factor, group):
    return [[factor * a for a in row] for row in Credit().advantages(group)]


@pytest.mark.parametrize(
    "make",
    [
        lambda factor: partial(scaled, factor),
        lambda factor: lambda group: scaled(factor, group),
        lambda factor: Tripled(factor=factor).advantages,
    ],
)
def test_a_function_with_another_setting_is_another_credit(tiny, tmp_path, make):
    train(tiny, tmp_path, credit=make(2.0))
    with pytest.raises(MageError, match=r"credit\.rule was"):
        train(tiny, tmp_path, 2, credit=make(4.0))
    assert len(metrics(train(tiny, tmp_path, 2, credit=make(2.0)))) == 2


def test_a_credit_and_a_term_are_not_built_anew_for_each_update(tiny, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "class Groups:\n    seen = 0\n    def __call__(self, group):\n        self.seen += 1\n"
        "        return [[self.seen] * len(each.steps) for each in group]\n"
        "class Steps:\n    seen = 0\n    def __call__(self, tokens):\n        self.seen += 1\n"
        "        tokens.metrics.update(steps=self.seen, groups=tokens.advantage)\n"
        "        return 0 * tokens.logprob\n"
    )
    own = {"credit": {"rule": f"{file}:Groups"}, "loss": {"terms": {"steps": f"{file}:Steps"}}}
    lines = metrics(train(tiny, tmp_path / "out", 3, groups=1, **own))
    assert [(line["steps"], line["groups"]) for line in lines] == [(1, 1), (2, 2), (3, 3)]


def test_a_method_may_play_twice_on_the_same_deals_and_finds_each_samples_call(tiny, tmp_path):
    async def update(self, session, arena):
        hot = await arena.play(session.policy.model_copy(update={"temperature": 2.0}))
        cool = await arena.play(session.policy, repeats=2)
        assert {t.deal for t in hot.transcripts} == {t.deal for t in cool.transcripts}
        assert rate(cool.run).matches == 4
        calls = {t.match: t.calls for t in hot.transcripts}
        for sample in with_advantages(hot).samples:
            assert sample.decisions[0].token in calls[sample.match][sample.call].token_ids
        await session.step(with_advantages(hot))
        return await session.step(with_advantages(cool))

    train(tiny, tmp_path, method=once(update))
    logs = [load_run(tmp_path / "updates/000001" / name) for name in ("", "2")]
    assert [{c.sampling.temperature for t in log.transcripts() for c in t.calls} for log in logs] == [
        {2},
        {1},
    ]


@dataclass
class Counting:
    """It learns nothing, and counts the updates of its line."""

    by: int = 1
    count = 0

    async def update(self, session, arena):
        self.count += self.by
        return {"count": self.count}

    def save(self, folder):
        (folder / "count").write_text(str(self.count))

    def load(self, folder):
        self.count = int((folder / "count").read_text())


@allow_unused_keys
def test_each_member_of_a_population_has_its_own_state_and_a_child_inherits_it(tiny, tmp_path):
    for updates in (2, 4):
        train(
            tiny, tmp_path, updates, method=Counting(by=10), population={"size": 2, "every": 2, "matches": 1}
        )
    assert [line["count"] for line in metrics(tmp_path)] == [20, 40]
    assert metrics(tmp_path / "members/learner-3")[-1]["count"] == 40
    assert trainer.load_metrics(tmp_path) and command("trainer", "report", tmp_path)


def test_a_saved_agent_keeps_its_strategy_and_wording_but_runs_them_only_when_told(tiny, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from mage_sdk import Wording\nclass Terse(Wording):\n    CHOOSE = 'Pick.'\n"
    )
    own = {"strategy": f"{EXTEND}/vote.py:Vote", "wording": f"{file}:Terse"}
    out = train(tiny, tmp_path / "out", agent=own)
    assert json.loads((out / "agent.json").read_text())["settings"].items() >= own.items()

    async def play(**given):
        async with load_agent(out, **given) as agent:
            return await MetaEpisode("kuhn", [agent, "nash"]).run()

    with pytest.raises(MageError, match=r"pass wording='.*mine\.py:Terse'"):
        anyio.run(lambda: play(strategy=own["strategy"]))
    with pytest.raises(MageError, match=r"pass strategy='.*Vote' and pass wording='.*Terse'"):
        anyio.run(play)
    rated = ["run", "--game", "kuhn", "--agent", out, "--bot", "nash", *sets("matches=2")]
    named = sets(*(f"players.out.{key}={spec}" for key, spec in own.items()))
    assert "warning" not in command("arena", *rated, *named, "--out", tmp_path / "rated")[1]
    assert "out replies (vote)" in command("arena", "show", tmp_path / "rated", 0)[0]
    replaced = sets("defaults.strategy=reflection", f"defaults.wording={own['wording']}")
    _, warned = command("arena", *rated, *replaced, "--out", tmp_path / "replaced")
    assert "defaults.strategy replaces vote.py:Vote" in warned and "defaults.wording" not in warned
    transcript = anyio.run(lambda: play(**own))
    assert {call.role for call in transcript.calls} == {"vote"}
    assert next(transcript.prompts())[0].content.endswith("Pick.")
    exported = trainer.export(out, tmp_path / "export")
    assert json.loads((exported / "agent.json").read_text())["settings"]["wording"] == "mine.py:Terse"
    assert str(tmp_path) not in (exported / "README.md").read_text()


def test_a_cancellation_that_a_method_only_raises_is_an_error(tiny, tmp_path):
    async def update(self, session, arena):
        raise asyncio.CancelledError

    with pytest.raises(MageError, match="the method's update raised CancelledError"):
        train(tiny, tmp_path, method=once(update))


def test_a_misspelt_method_of_a_credit_or_a_backend_gets_a_warning():
    with pytest.warns(MageWarning, match="did you mean advantages"):
        type("Mine", (Credit,), {"advantage": lambda self, group: [], "__module__": __name__})
    with pytest.warns(MageWarning, match="did you mean prepare"):
        type("Mine", (mage_sdk.Backend,), {"prepar": lambda self, model: None})


def test_dpo_starts_from_its_known_loss_and_prints_it(tiny, tmp_path):
    printed, _ = command("trainer", *small_run(tiny, tmp_path, f"method={EXTEND}/dpo.py:Dpo", "updates=1"))
    assert metrics(tmp_path)[0]["dpo_loss"] == pytest.approx(log(2)) and "dpo_loss 0.693" in printed


def test_a_plan_is_not_taken_for_a_way_of_deciding(tiny, tmp_path):
    (file := tmp_path / "plan.py").write_text(
        "from mage_sdk import Question, Reflective\n"
        "class Plan(Reflective):\n    async def move(self, conversation, question):\n"
        "        await conversation.ask(Question('Plan.', role='plan', max_tokens=2))\n"
        "        return await conversation.ask(question)\n"
    )
    strategies = {"plans": f"{file}:Plan", "votes": f"{EXTEND}/vote.py:Vote", "plain": "reflection"}
    keys = [f"players.{name}={{model='{tiny}', strategy='{spec}'}}" for name, spec in strategies.items()]
    keys += ["matches=1", "episodes=1", "defaults.decide=choose"]
    command("arena", "run", "--game", "kuhn", *sets(*keys), "--out", tmp_path / "run")
    assert [player.decide for player in rate(load_run(tmp_path / "run")).players] == [["choose"]] * 3


async def plays_after_a_step(self, session, arena):
    await session.step(with_advantages(await arena.play(agent := session.policy)))
    await arena.play(agent)


async def steps_on_a_list(self, session, arena):
    await session.step(with_advantages(await arena.play(session.policy)).samples)


async def returns_nothing(self, session, arena):
    await session.step(with_advantages(await arena.play(session.policy)))


async def steps_on_nothing(self, session, arena):
    await session.step(Batch([]))


async def does_not_await_play(self, session, arena):
    (playing := arena.play(session.policy)).close()
    with_advantages(playing)


async def takes_no_arena(self, session): ...


async def misspells_a_change(self, session, arena):
    await arena.play(session.policy, repeat=2)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"method": once(plays_after_a_step)}, "must play before it steps"),
        ({"method": once(steps_on_a_list)}, "step takes a Batch"),
        ({"method": once(returns_nothing)}, "must return a dictionary"),
        ({"method": once(steps_on_nothing)}, "is empty; with nothing to learn, skip the step"),
        ({"method": once(does_not_await_play)}, "takes what `await arena.play"),
        ({"method": once(takes_no_arena)}, r"must take \(self, session, arena\)"),
        ({"loss": {"terms": {"far": lambda tokens: tokens.logprob - tokens.reference}}}, "needs_reference"),
        ({"method": once(misspells_a_change)}, "did you mean 'repeats'"),
        ({"credit": lambda group: [1.0 for _ in group]}, "a finite number for each step"),
        ({"credit": lambda group: [[float("nan")] * len(t.steps) for t in group]}, "a finite number"),
        (
            {"loss": {"terms": {"mean": lambda tokens: tokens.logprob.mean()}}},
            "term mean must return a tensor",
        ),
    ],
)
def test_a_fault_in_the_users_code_is_named_and_saves_no_weights(tiny, tmp_path, keys, cause):
    with pytest.raises(MageError, match=cause):
        train(tiny, tmp_path, **keys)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("method=lamar", "method: unknown method 'lamar'; did you mean 'lamer'"),
        ("method={}/vote.py:Vote", "is not a method: it has no method update"),
        ("method={}/best_of.py:BestOf(kep=1)", "did you mean 'keep'"),
        ("method=mine", "write mine.py:Name"),
        ("method=./mine.py:Plain", "must be written with `async def`"),
        ("method=./mine.py:Forgetful", "needs both save and load"),
        ("method=./mine.py:Picky", "this game will not do"),
        ("credit={}/leave_one_out.py:leave_one_out", "as in credit.rule = "),
        ('credit={{rule="{}/leave_one_out.py:leave_one_out", step_gamma=1}}', "yours would ignore it"),
        ("credit.rule=absent.py:mine", "absent.py: no such file"),
        ("loss.terms.x={}/entropy_floor.py:entropy_floor(flor=1)", "did you mean 'floor'"),
        ("loss.terms.x=0.5", "loss.terms.x: should be a spec"),
        ("agent.strategy={}/vote.py:Voet", "agent: "),
    ],
)
def test_a_bad_component_gets_one_line_and_writes_nothing(tiny, tmp_path, monkeypatch, key, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "from mage_sdk import MageError\n"
        "class Plain:\n    def update(self, session, arena): ...\n"
        "class Async:\n    async def update(self, session, arena): ...\n"
        "class Forgetful(Async):\n    def save(self, folder): ...\n"
        "class Picky(Async):\n    async def start(self, session): raise MageError('this game will not do')\n"
    )
    assert cause in refusal("trainer", *small_run(tiny, tmp_path / "out", key.format(EXTEND)))
    assert contents(tmp_path / "out") == {}
