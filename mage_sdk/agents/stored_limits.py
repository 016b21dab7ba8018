"""Keeps the reflection limit of a stored run whose config leaves `reflection.max_tokens` unset."""

from typing import Any, cast

from pydantic import BaseModel

from mage_sdk.agents.settings import AgentSettings


def restore_reflection_limits[Config: BaseModel](config: Config, stored: Config) -> Config:
    """Return `config` with each unset `reflection.max_tokens` taken from the same agent in `stored`.

    Earlier releases defaulted to 256 for any `max_tokens`, and a resumed run must play as it began.
    """
    return cast(Config, _restore(config, stored))


def _restore(value: Any, stored: Any) -> Any:
    if isinstance(value, AgentSettings) and isinstance(stored, AgentSettings):
        reflection, limit = value.reflection, stored.reflection.max_tokens
        is_set = "max_tokens" in reflection.model_fields_set
        if is_set or limit == reflection.max_tokens or value.max_tokens != stored.max_tokens:
            return value
        return value.model_copy(update={"reflection": reflection.model_copy(update={"max_tokens": limit})})
    if isinstance(value, BaseModel) and isinstance(stored, BaseModel):
        changed = _restore_items(dict(value), dict(stored))
        return value.model_copy(update=changed) if changed else value
    if isinstance(value, dict) and isinstance(stored, dict):
        changed = _restore_items(value, stored)
        return value | changed if changed else value
    return value


def _restore_items(items: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Return only the items that change."""
    restored = {key: _restore(value, stored.get(key)) for key, value in items.items()}
    return {key: value for key, value in restored.items() if value is not items[key]}
