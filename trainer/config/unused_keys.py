"""Decides which keys of a config are explicit, and warns of those that a run has not used."""

import warnings
from collections.abc import Iterable
from typing import Any

from mage_sdk import MageWarning
from trainer.config.playbook import RUN_DEFAULTS
from trainer.config.recipe import PRESETS, Recipe, Schedule
from trainer.config.run import Config
from trainer.key_usage import TrackedSettings, get_unread_keys, track_reads

TABLES = ("credit", "loss", "optimizer")
"""They are tracked key by key. Any other table counts as one key."""
_EXEMPT_KEYS = {*TABLES, "game", "games", "accept_code_changes"}
"""A config must name a game, and a permission need not be exercised."""
_STEP_CREDIT_KEYS = {"credit.step_gamma", "credit.episode_gamma", "credit.anchor"}
"""They only affect the term that `credit.step_weight` multiplies."""


def track_explicit_keys[Tracked: Recipe](recipe: Tracked) -> Tracked:
    """Return a copy of the resolved `recipe` that records reads of the keys that the user set."""
    explicit = _get_explicit_keys(recipe)
    tables = {name: track_reads(getattr(recipe, name), explicit[name]) for name in TABLES}
    return track_reads(recipe.model_copy(update=tables), explicit[""])


def warn_of_unused_keys(recipe: Recipe, updates: range, inactive_keys: Iterable[str] = ()) -> None:
    """Warn of each explicit key of the tracked `recipe` that none of `updates` has read.

    `inactive_keys` are full names of keys that have no effect even if they were read.
    """
    inactive = {*inactive_keys}
    if not (vars(recipe.credit)["step_weight"] or vars(recipe.credit)["rule"]):
        inactive |= _STEP_CREDIT_KEYS
    span = f"update {updates[0]}" if len(updates) == 1 else f"updates {updates[0]} to {updates[-1]}"
    for name, keys in _get_explicit_keys(recipe).items():
        unread = get_unread_keys(getattr(recipe, name) if name else recipe)
        for key in sorted(keys):
            full_name = f"{name}.{key}" if name else key
            if key in unread or full_name in inactive:
                warnings.warn(f"{full_name} has no effect: {span} did not use it", MageWarning, 1)


def _get_explicit_keys(recipe: Recipe) -> dict[str, set[str]]:
    """Return the keys that the user set, by table. The top level has the empty name."""
    recipe = track_reads(recipe, ())  # a copy, so that the reads below are not recorded
    implied, explicit = _get_implied_values(recipe), {}
    for name in ("", *TABLES):
        table = getattr(recipe, name) if name else recipe
        excluded = {key for key, value in implied.get(name, {}).items() if vars(table)[key] == value}
        keys = table.model_fields_set - excluded - _EXEMPT_KEYS
        explicit[name] = {key for key in keys if not _is_disabled(table, key)}
    return explicit


def _get_implied_values(recipe: Recipe) -> dict[str, dict[str, Any]]:
    """Return, by table, the values that the method's name sets, or that took effect during validation."""
    preset = PRESETS.get(recipe.method, {}) if isinstance(recipe.method, str) else {}
    implied: dict[str, dict[str, Any]] = {"": {"method": "mage"}, "credit": dict(preset)}
    if isinstance(recipe, Config):
        for name, defaults in recipe.get_method_defaults().items():
            implied[name] = implied.get(name, {}) | defaults
        implied[""] |= RUN_DEFAULTS if recipe.playbook else {}
        if (group_by := vars(recipe.credit)["group_by"]) == "mixed" or recipe.group_size == 1:
            implied["credit"]["group_by"] = group_by
    return implied


def _is_disabled(table: TrackedSettings, key: str) -> bool:
    """Return whether `key` only switches a feature off, as a weight of 0 does. That holds unread too."""
    value = vars(table)[key]
    if isinstance(value, Schedule):
        return key != "learning_rate" and not (value.start or value.end)
    return not (value or type(table).model_fields[key].get_default(call_default_factory=True))
