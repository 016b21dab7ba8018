"""What the methods say of a config before they play: what they refuse."""

import anyio
import pytest

from mage_sdk import MageError
from tests.support.commands import refusal
from tests.support.training import arena_logs, metrics
from trainer import Config, train

GIVEN = "write=False, strategies=['Play bet.']"
SAC = "sac-glam(batch_size=4, critic_width=8)"


def run(tiny, out, method, agent=None, **keys):
    agent = {"model": tiny, "dtype": "float32", "memory": "history", "max_tokens": 2} | (agent or {})
    small = {"game": "kuhn", "episodes": 2, "updates": 1, "groups": 2, "group_size": 2}
    anyio.run(train, Config(method=method, agent=agent, **small | keys), out)
    return out


@pytest.mark.parametrize(
    "method", ["mage", "sge", "rema", "metacure", "stepagent", f"graph-memory(train_after=2, {GIVEN})"]
)
def test_a_loss_over_tokens_refuses_whole_actions_before_any_match(tiny, tmp_path, method):
    with pytest.raises(MageError, match="a loss over tokens cannot train"):
        run(tiny, tmp_path, method, {"decide": "score"})
    assert not (tmp_path / "updates").exists()


@pytest.mark.parametrize("method", [SAC, "stepagent"])
def test_a_method_with_a_target_refuses_fsdp_before_any_match(tiny, tmp_path, method):
    with pytest.raises(MageError, match="fsdp cannot shard"):
        run(tiny, tmp_path, method, optimizer={"tune": "full", "fsdp": True})
    assert not (tmp_path / "updates").exists()


@pytest.mark.parametrize("method", [SAC, "stepagent"])
def test_a_method_that_needs_no_baseline_takes_groups_of_one(tiny, tmp_path, method):
    assert len(metrics(run(tiny, tmp_path, method, group_size=1))) == 1


def test_a_graph_refuses_groups_of_one_with_its_own_cause(tiny, tmp_path):
    with pytest.raises(MageError, match="two plays of one deal"):
        run(tiny, tmp_path, "graph-memory", group_size=1)


def test_the_model_does_not_go_on_to_train_with_a_graph_that_has_no_strategy(tiny, tmp_path):
    keys = {"game": "lock", "episodes": 1, "updates": 2, "groups": 1}  # no match succeeds
    with pytest.raises(MageError, match="the graph has no strategy"):
        run(tiny, tmp_path, "graph-memory(build=1, train_after=1)", **keys)


def test_learning_from_logs_says_that_another_method_needs_a_run(tiny, tmp_path):
    arguments = arena_logs(tiny, tmp_path / "logs"), "--player=me", "--out", tmp_path / "out"
    message = refusal("trainer", "update", *arguments, "--set=method=sge")
    assert "not 'sge'; any other method needs `trainer run`" in message
