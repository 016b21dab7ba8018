"""Lends our own packages the private parts of public classes."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mage_sdk.engine.settings import LocalSettings
from mage_sdk.match.meta_episode import MetaEpisode
from mage_sdk.models.local import LocalModel
from mage_sdk.models.served.endpoint import Meter
from mage_sdk.models.served.model import ServedModel
from mage_sdk.models.served.throttle import Throttle
from mage_sdk.records import Transcript

if TYPE_CHECKING:
    from mage_sdk.engine.engine import Engine


async def try_match(plan: MetaEpisode) -> tuple[Transcript, Exception | None]:
    """Play a match. What breaks it off is returned, and not raised."""
    return await plan._attempt()


def engine_of(model: LocalModel) -> Engine:
    return model._engine


async def on_engine[Result](model: LocalModel, work: Callable[[Engine], Result]) -> Result:
    """Do `work` on the engine's thread, between its steps."""
    return await model._run(work)


def resolved_settings(model: LocalModel) -> LocalSettings:
    """Return a model's settings with the precision that it opens in. This imports torch."""
    from mage_sdk.engine.precision import pick_precision

    return model._settings.model_copy(update={"dtype": pick_precision(model.name, model._settings)})


def share_limits(model: ServedModel, throttle: Throttle, meter: Meter) -> ServedModel:
    return model._share(throttle, meter)


def config_keys(model: object) -> dict[str, Any]:
    """Return the keys that a player's table would have for this model."""
    if isinstance(model, LocalModel):
        name = Path(model.name).expanduser()
        return model._settings.model_dump() | {
            "model": str(name.resolve()) if name.is_dir() else model.name,
            "adapter": model._adapter and str(Path(model._adapter.source).resolve()),
        }
    if isinstance(model, ServedModel):
        return {"model": model.name, "base_url": model.base_url, "server": model._settings.server}
    return {"model": type(model).__name__}
