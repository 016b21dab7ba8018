"""The settings of a local model. Reading them imports no torch."""

from typing import Literal

from pydantic import Field

from mage_sdk.support.components import Component
from mage_sdk.support.validation import Settings

Precision = Literal["float32", "bfloat16", "float16"]
Dtype = Literal["auto", Precision]
AGENT_FILE = "agent.json"
"""It lies in or beside the folder of any weights that were trained here."""


class LocalSettings(Settings):
    dtype: Dtype = "auto"
    device: str = "auto"
    cache_mb: float | None = Field(default=None, gt=0)
    """The size of the KV cache. By default it is a quarter of the memory that is free after loading."""
    context: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt and its reply together, if that is below the model's own limit."""
    backend: Component = Field(default="auto", exclude_if=lambda backend: backend == "auto")
    """It is "auto", "tree", "padded", "rows", or a `Backend` as a class, an instance or a spec."""
