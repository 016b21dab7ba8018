"""The names of the engine that `trainer` uses. They are not public, and importing them loads torch."""

# ruff: noqa: F401
from mage_sdk.engine.backends.base import Backend
from mage_sdk.engine.backends.trial import is_quantised
from mage_sdk.engine.engine import Engine
from mage_sdk.engine.hardware import indices
from mage_sdk.engine.loading import end_tokens, load_backend, without_progress_bars
from mage_sdk.engine.lora.adapter import WEIGHTS_FILE, Adapter, Lora, read_adapter, write_adapter
from mage_sdk.engine.revisions import folder_revision
from mage_sdk.engine.sampling import sampling_groups
from mage_sdk.engine.scheduling.generation import Generation
