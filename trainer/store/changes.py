"""Says which settings may change when a training run resumes."""

from collections.abc import Iterable
from pathlib import Path

from arena._internal import Change, was_moved

_OPERATIONAL = frozenset(
    {"checkpoint_every", "keep_checkpoints", "keep_logs", "tensorboard", "max_failed_share"}
    | {"token_budget", "gradient_checkpointing", "fsdp"}
)
"""The trainer's own keys that say how a run is carried out."""
SHAPE_OF_CHECKPOINTS = frozenset({"tune", "rank", "alpha", "top_layers", "roles", "algorithm"})


def may_change(change: Change) -> bool:
    """Return whether a resume may differ so. The first weights may have moved, if they keep their name."""
    path, old, new = change
    if path[0] in ("agent", "validation") and was_moved(*change):
        return Path(old).name == Path(new).name
    return (
        change.key in _OPERATIONAL
        or path[0] in ("updates", "serving")
        or path == ("validation", "control")
        or _changes_learning(change)
    )


def keys_to_record(changes: Iterable[Change]) -> list[tuple[str, str]]:
    """Return the table and the key of each setting that makes later updates learn in another way."""
    return list(dict.fromkeys((c.path[0], c.path[1]) for c in changes if _changes_learning(c)))


def _changes_learning(change: Change) -> bool:
    if change.key == "terms":  # a term of the user's may be tuned, but must not be lost by being forgotten
        return None not in (change.old, change.new)
    table = change.path[0]
    if table == "optimizer":
        return change.path[1] not in SHAPE_OF_CHECKPOINTS | _OPERATIONAL
    return table in ("loss", "playbook")
