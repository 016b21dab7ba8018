"""StepAgent's formulas worked out by hand, what it compares, and what it refuses."""

from math import exp, log

import anyio
import pytest
import torch

import trainer
from arena import load_run
from mage_sdk import MageError, MetaEpisode, load_agent
from tests.support.commands import ROOT
from tests.support.training import allow_unused_keys, metrics, weights
from trainer.methods.heads import Head
from trainer.methods.inspection import EXPERT, inspect
from trainer.methods.stepagent import StepAgent, discriminator_loss, implicit_loss, inverse_reward

BETTOR = "def bettor(observation, rng):\n    return 'bet'\n"


def train(tiny, out, method, updates=1, agent=None, **keys):
    agent = {"model": tiny, "dtype": "float32", "memory": "history"} | (agent or {})
    small = {
        "game": "kuhn",
        "episodes": 1,
        "groups": 2,
        "group_size": 4,
        "optimizer": {"learning_rate": 0.02},
    }
    anyio.run(trainer.train, trainer.Config(**small | keys, method=method, updates=updates, agent=agent), out)
    return out


def test_the_implicit_loss_worked_out_by_hand():
    assert implicit_loss(torch.tensor([[log(2), -log(2)]]), 0.1).item() == pytest.approx(0.6262, abs=5e-5)
    same = torch.tensor(0.7, requires_grad=True)
    (loss := implicit_loss(same.expand(1, 2), 0.1)).backward()
    assert loss.item() == pytest.approx(log(2)) and same.grad == 0


def test_the_best_discriminator_gives_two_thirds_to_a_move_that_the_expert_plays_twice_as_often():
    moves = torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 1, 1]])  # the expert's, and then four of the learner's
    head, states = Head(2, [8], 0.01, 0), torch.eye(2)
    for _ in range(300):
        discriminator_loss(head(states[moves])).backward()
        head.step()
    assert head(states).sigmoid().tolist() == pytest.approx([2 / 3, 0.4], abs=1e-3)
    assert inverse_reward(head(states))[0].item() == pytest.approx(log(3), abs=1e-2)


@pytest.mark.parametrize("decide", ["choose", "generate"])
@allow_unused_keys
def test_the_learner_is_asked_at_each_turn_of_the_expert_and_its_moves_are_not_played(tiny, tmp_path, decide):
    found = {}

    async def update(self, session, arena):
        found["turns"], measured = await inspect(session, arena, "conservative", 3)
        found["own"] = await MetaEpisode("kuhn", [session.policy, "nash"], episodes=2).run()
        found["ids"] = {
            move: [d.token for d in session.encode(next(found["own"].prompts()), reply).decisions]
            for move in ("pass", "bet")
            for reply in [move if decide == "choose" else f"<action>{move}</action>"]
        }
        return measured

    agent = {"decide": decide, "max_tokens": 4, "retries": 0}
    train(tiny, tmp_path, type("Inspects", (), {"update": update})(), agent=agent, episodes=2, seat=1)
    matches = sorted(load_run(tmp_path / "updates/000001").transcripts(), key=lambda match: match.match)
    steps = [step for match in matches for episode in match.episodes for step in episode.steps]
    played = [step.moves[0].action for step in steps if step.moves[0].seat == 0]
    assert len({match.deal for match in matches}) == 8 and set(played) == {"pass", "bet"}
    assert all(match.players[0] == EXPERT and not match.calls for match in matches)
    prompts = []
    for turn, move in zip(found["turns"], played, strict=True):
        ids = found["ids"][move][:-1]
        prompts.append(turn.expert.row[: -len(ids)])
        assert turn.expert.row == prompts[-1] + ids and len(turn.own) == 3
        assert all(own.row[: len(prompts[-1])] == prompts[-1] for own in turn.own)
        assert (turn.expert.decisions[0].allowed is None) == (decide == "generate")
    assert next(found["own"].prompt_ids()) in prompts
    assert any(own != turn.own[0] for turn in found["turns"] for own in turn.own)


@pytest.mark.parametrize("reflection", ["implicit", "inverse"])
def test_each_way_to_reflect_learns_the_experts_move_without_imitation(tiny, tmp_path, reflection):
    (file := tmp_path / "mine.py").write_text(BETTOR)
    out = train(tiny, tmp_path / "out", StepAgent(f"{file}:bettor", reflection, warm_start=0), 5)

    async def first_call():
        async with load_agent(out) as agent:
            return (await MetaEpisode("kuhn", [agent, "nash"], episodes=1).run()).calls[0]

    call, lines = anyio.run(first_call), metrics(out)
    assert call.action == "bet" and exp(sum(call.logprobs)) > 0.9
    assert lines[0]["agreement"] < 0.7 and lines[-1]["agreement"] > 0.9


@pytest.mark.parametrize("reflection", ["implicit", "inverse"])
def test_it_resumes_exactly_and_the_reference_is_the_warm_start(tiny, tmp_path, reflection):
    whole = train(tiny, tmp_path / "whole", StepAgent(reflection=reflection, warm_start=1), 3)
    for updates in (1, 2, 3):
        parts = train(tiny, tmp_path / "parts", StepAgent(reflection=reflection, warm_start=1), updates)
    assert weights(parts) == weights(whole)
    _, second, third = metrics(whole)
    if reflection == "implicit":
        assert second["loss"] == pytest.approx(log(2)) and third["loss"] != pytest.approx(log(2))
    else:
        assert second["clipped_share"] == 0 and "discriminator_loss" in second


def test_a_game_in_a_file_that_stops_on_success_or_has_a_cap_is_replayed(tiny, tmp_path):
    keys = {"game": f"{ROOT}/examples/nim.py:Nim", "episodes": 3, "stop_on_success": True, "max_turns": 5}
    assert metrics(train(tiny, tmp_path, StepAgent("random"), **keys))[0]["matches"] == 8


def test_the_lock_has_a_usual_expert(tiny, tmp_path):
    assert metrics(train(tiny, tmp_path, "stepagent", game="lock(digits=2)"))[0]["expert_reward"] == 1


@pytest.mark.parametrize(
    ("method", "keys", "cause"),
    [
        ({"reflection": "invers"}, {}, "did you mean 'inverse'"),
        ({"reflection": "inverse", "draws": 1}, {}, "draws must be a whole number from 2"),
        ({"beta": 0}, {}, "beta must be a number above 0"),
        ({"expert": "nas"}, {}, "did you mean 'nash'"),
        ({}, {"game": "rps"}, "needs an expert; .* favourite"),
        ({}, {"agent": {"memory": "reflection"}}, "wrote no notes"),
        ({}, {"agent": {"think": 4}}, "shows only its moves, so stepagent needs agent.think = 0$"),
        ({}, {"agent": {"strategy": "plan"}}, "needs agent.strategy = 'reflection'$"),
        ({}, {"game": None, "games": [{"game": "kuhn"}, {"game": "tictactoe"}]}, "all of .* tictactoe has"),
        ({}, {"agent": {"context": 20}}, "context"),
    ],
)
def test_what_it_cannot_learn_from_is_refused(tiny, tmp_path, method, keys, cause):
    with pytest.raises(MageError, match=cause):
        train(tiny, tmp_path, StepAgent(**method), **keys)
