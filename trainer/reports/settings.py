"""Compares the settings of training runs. `Identity` decides what counts as a difference."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from arena._internal import Change, Identity, Row, Table, told_apart
from mage_sdk import MageError
from mage_sdk._internal import portable
from trainer.config.recipe import Recipe
from trainer.config.run import Config
from trainer.methods.imitation import ImitationRecipe
from trainer.reports.history import History
from trainer.store.changes import keys_to_record, may_change
from trainer.store.manifest import Manifest

type KeyPath = tuple[str, ...]
_ABSENT = "not set"
_SCHEMAS: dict[str, type[Recipe]] = {"run": Config, "update": Recipe, "imitate": ImitationRecipe}


def games_of(run: History) -> str:
    """Name the games that a run trains and validates in. A run that learned from logs does not say."""

    def listed(table: dict[str, Any]) -> str:
        specs = [entry.get("game") for entry in (table, *table.get("games", ()))]
        return ", ".join(sorted({portable(spec) for spec in specs if spec}))

    config = run.manifest.config if run.manifest else {}
    trained, validated = listed(config), listed(config.get("validation") or {})
    return trained + f", validated in {validated}" * (validated not in ("", trained))


def differ_only_in_seed(one: History, other: History) -> bool:
    if not (one.manifest and other.manifest and one.manifest.command == "run"):
        return False
    changes = filter(_shapes_the_run, _differences(one.manifest, other.manifest))
    return [change.path for change in changes] == [("seed",)]


def differences_table(runs: Sequence[History]) -> Table | None:
    """Return a row for each setting in which the runs differ, or None if fewer than two have any settings."""
    manifests = {run.name: run.manifest for run in runs if run.manifest}
    if len(manifests) < 2:
        return None
    first = next(iter(manifests.values()))
    changes = {name: {c.path: c for c in _differences(first, own)} for name, own in manifests.items()}
    firsts = {path: change.old for own in changes.values() for path, change in own.items()}
    # Two games have no opponent in common, and a row for each would bury the other settings.
    for path in [path for path in firsts if path[-2:-1] == ("opponents",)]:
        del firsts[path]
        firsts[path[:-1]] = _within(_identity(first).settings, path[:-1])
    rows: list[Row] = []
    records: list[Row] = []
    for path in sorted(firsts, key=lambda path: (len(path) > 1, path[0] == "opponents", path)):
        values = {name: _text(_value(path, own, firsts[path])) for name, own in changes.items()}
        shown, key = told_apart(values.values()), ".".join(path)
        # A run's column has a space after its name, so that no name can take the place of the first column.
        rows.append({"setting": key, **{f"{name} ": shown[value] for name, value in values.items()}})
        records += [{"setting": key, "run": name, "value": shown[value]} for name, value in values.items()]
    note = "All other settings are the same, apart from those that only say how a run is carried out."
    return Table("What differs", note, rows or [{"setting": "none"}], records=records)


def _differences(one: Manifest, other: Manifest) -> Iterator[Change]:
    return _identity(one).differences(_identity(other))


def _identity(manifest: Manifest) -> Identity:
    settings = manifest.config
    with suppress(MageError, ValueError):  # in today's schema, a key added since then counts as its default
        recipe = _SCHEMAS[manifest.command].model_validate(settings)
        settings = recipe.model_dump(mode="json")
        settings["optimizer"]["learning_rate"] = recipe.optimizer.rates.model_dump()
    resumes = "; ".join(f"{c.key} was {_text(c.old)} before update {c.update}" for c in manifest.changes)
    extra = {"command": manifest.command, "changed on resume": resumes or None}
    policies = {**manifest.identity.policies, ("agent",): manifest.base_policy}
    return replace(manifest.identity, settings=_with_plain_levels(settings) | extra, policies=policies)


def _with_plain_levels(settings: Any) -> Any:
    """Return the settings with each schedule that stays level as its one number, as users write it."""
    if not isinstance(settings, dict):
        return settings
    if settings.keys() >= {"start", "end"} and settings["start"] == settings["end"]:
        return settings["start"]
    return {key: _with_plain_levels(value) for key, value in settings.items()}


def _shapes_the_run(change: Change) -> bool:
    """Return whether a change may show in the curves, as one of `checkpoint_every` cannot."""
    return (
        change.path[0] in ("updates", "serving") or not may_change(change) or bool(keys_to_record([change]))
    )


def _value(path: KeyPath, changes: dict[KeyPath, Change], of_first: Any) -> Any:
    """Return a run's value at `path`, given how that run differs from the first."""
    for length in range(1, len(path) + 1):
        if change := changes.get(path[:length]):
            return _within(change.new, path[length:])
    if isinstance(of_first, dict):
        changed = [inner[len(path)] for inner in changes if inner[: len(path)] == path]
        return {key: _value((*path, key), changes, of_first.get(key)) for key in (*of_first, *changed)}
    return of_first


def _within(value: Any, path: KeyPath) -> Any:
    """Return what `value` holds at `path`, or None. A key of a list is a place in it."""
    for key in path:
        if isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any) -> str:
    if value is None:
        return _ABSENT
    if isinstance(value, dict):
        if player := value.get("bot") or value.get("model"):
            return str(player)
        texts = {key: _nested(inner) for key, inner in value.items() if inner is not None}
        return (
            ", ".join(key if text == f"({key})" else f"{key} = {text}" for key, text in texts.items())
            or _ABSENT
        )
    if isinstance(value, list):
        return ", ".join(map(_nested, value)) or _ABSENT
    return value if isinstance(value, str) else json.dumps(value)


def _nested(value: Any) -> str:
    return f"({_text(value)})" if isinstance(value, dict | list) else _text(value)
