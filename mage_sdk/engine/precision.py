"""Says in which precision a model opens."""

from pathlib import Path

from pydantic import BaseModel

from mage_sdk.engine.hardware import has_bfloat16, pick_device
from mage_sdk.engine.settings import AGENT_FILE, LocalSettings, Precision
from mage_sdk.support.validation import read_file


class _ModelConfig(BaseModel):
    dtype: str | None = None


def pick_precision(name: str, settings: LocalSettings) -> Precision:
    """Resolve "auto". It is bfloat16 on a device that has it, unless that would round training away."""
    if settings.dtype != "auto":
        return settings.dtype
    native = has_bfloat16(pick_device(settings.device))
    return "bfloat16" if native and not _is_tuned_more_finely(Path(name).expanduser()) else "float32"


def _is_tuned_more_finely(folder: Path) -> bool:
    """Say whether this is an export, or a run's whole model, whose weights bfloat16 cannot hold."""
    config, folder = folder / "config.json", folder.resolve()
    beside = folder.parent if folder.name == "model" else folder
    is_tuned = config.is_file() and any((place / AGENT_FILE).is_file() for place in (folder, beside))
    return is_tuned and read_file(_ModelConfig, config).dtype != "bfloat16"
