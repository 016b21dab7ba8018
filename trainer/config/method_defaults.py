"""What the name of a method sets in the other tables, so that one word is enough to choose it."""

from typing import Any

type Tables = dict[str, dict[str, Any]]

_GRPO: Tables = {
    "credit": {"returns": "cumulative", "step_weight": 0.0, "normalize": "mean_std"},
    "loss": {"entropy": 0.0},
}


def defaults_of(method: str, episodes: int) -> Tables:
    """Return the keys that differ under this method, in matches of so many episodes, by their table."""
    explore = f"explore(episodes={max(episodes - 1, 1)})"
    tables: dict[str, Tables] = {
        "sge": {"agent": {"strategy": "plan", "temperature": 0.7}, **_GRPO},
        "rema": {"agent": {"strategy": "plan(planner=True)"}, **_GRPO},
        "sac-glam": {"agent": {"decide": "score", "memory": "history"}},
        "stepagent": {"agent": {"memory": "history"}},
        "metacure": {
            "agent": {"strategy": explore, "memory": "history"},
            "credit": {"returns": "cumulative", "score_weight": 0.0, "step_gamma": 1.0},
            "optimizer": {"roles": ["explore"]},
        },
    }
    return tables.get(method, {})
