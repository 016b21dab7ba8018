"""Finds a model's files, and loads them with a backend that can serve them."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.utils import logging

from mage_sdk.engine.backends.base import Backend
from mage_sdk.engine.backends.padded import PaddedBackend
from mage_sdk.engine.backends.rows import RowBackend
from mage_sdk.engine.backends.tree import TreeBackend
from mage_sdk.engine.chat import Chat
from mage_sdk.engine.hardware import pick_device
from mage_sdk.engine.precision import pick_precision
from mage_sdk.engine.revisions import folder_revision
from mage_sdk.engine.settings import LocalSettings
from mage_sdk.engine.tuning import keep_freed_memory
from mage_sdk.support.components import build
from mage_sdk.support.downloads import download_model
from mage_sdk.support.errors import MageError, MageWarning
from mage_sdk.support.logging import log

BACKENDS = {"tree": TreeBackend, "padded": PaddedBackend, "rows": RowBackend}
"""The built-in backends, in the order in which "auto" tries them."""
DEFAULT_CONTEXT = 32_768


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide the bar that transformers draws for each load and save. Downloads keep theirs."""

    def make(bar: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        quiet = str(options.get("desc")).startswith(("Loading", "Writing"))
        return bar(*arguments, **options | ({"disable": True} if quiet else {}))

    before = logging.set_tqdm_hook(make)
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


@without_progress_bars()
def load_backend(
    name: str, settings: LocalSettings, shard: Callable[[Any, torch.device], None] | None = None
) -> Backend:
    """Load a model with the backend that `settings` names, or the first built-in one that can serve it.

    `shard` may spread the model over processes, before it moves to its device.
    """
    choices = BACKENDS if settings.backend == "auto" else [settings.backend]
    # A copy, since the user's own object may be given to several models.
    backends: list[Backend] = [
        copy(build("backend", choice, BACKENDS, ["make_runner"])) for choice in choices
    ]
    device = pick_device(settings.device)
    keep_freed_memory()
    source, revision = _locate(name)
    with _explaining(name):
        config = AutoConfig.from_pretrained(**source)
        tokenizer = AutoTokenizer.from_pretrained(**source)
    if len(tokenizer) <= len(tokenizer.all_special_ids) or not hasattr(tokenizer, "backend_tokenizer"):
        raise MageError(f"the model {name} has no tokenizer.json")
    own_context = getattr(config.get_text_config(), "max_position_embeddings", None) or DEFAULT_CONTEXT
    context = min(own_context, settings.context or own_context)

    def attach(backend: Backend) -> str | None:
        """Give `backend` the model, or say why it cannot serve it."""
        if obstacle := backend.why_not(config, context):
            return obstacle
        with _explaining(name, _quantisation(name, config)):
            model = _load_weights(name, source, _model_class(config), pick_precision(name, settings), backend)
        with torch.no_grad():
            backend.prepare(model)
        chat = Chat(
            tokenizer, end_tokens(name, model, tokenizer), context, len(model.get_input_embeddings().weight)
        )
        backend.attach(model if shard else model.to(device), tokenizer, chat, revision)
        if (obstacle := backend.try_out()) or shard:
            backend.detach()
        if shard and not obstacle:  # only now, since a pass would leave a sharded model's weights gathered
            shard(model, device)
            backend.attach(model.to(device), tokenizer, chat, revision)
        return obstacle

    obstacle = None
    while cause := attach(backend := backends.pop(0)):
        label = next((key for key, kind in BACKENDS.items() if kind is type(backend)), type(backend).__name__)
        if not backends:
            raise MageError(f"the backend {label} cannot serve {name}: {cause}")
        log.info("backend passed over", model=name, backend=label, cause=cause)
        obstacle = cause
    if obstacle and isinstance(backend, RowBackend):
        warnings.warn(f"{name} takes the slower path, one request at a time: {obstacle}", MageWarning, 1)
    backend.model.requires_grad_(False)
    return backend


@contextmanager
def _explaining(name: str, quantised: str = "") -> Iterator[None]:
    """Turn whatever transformers raises for a model that it cannot read into a MageError."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise MageError(f"the model {name}{quantised} cannot be loaded: {cause}") from error


def _load_weights(name: str, source: dict[str, Any], loader: Any, precision: str, backend: Backend) -> Any:
    model, report = loader.from_pretrained(
        **source,
        dtype=getattr(torch, precision),
        attn_implementation=backend.attention,
        output_loading_info=True,
        use_kernels=False,  # they are code from the hub, and a fused one would skip our adapters
    )
    if report["missing_keys"]:
        raise MageError(f"the model {name} lacks weights, such as {min(report['missing_keys'])}")
    return model.eval()


def _model_class(config: Any) -> Any:
    """Return the class of the whole checkpoint, so that adapters and exports keep its names."""
    if getattr(config, "vision_config", None) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _quantisation(name: str, config: Any) -> str:
    """Return a clause that says how a model is quantised, if it is. An unknown way is refused."""
    if not (scheme := getattr(config, "quantization_config", None)):
        return ""
    method = scheme.get("quant_method")
    # transformers would load such weights without their scales.
    if not (
        (method or scheme.keys() & {"load_in_4bit", "load_in_8bit"})
        and AutoHfQuantizer.supports_quant_method(scheme)
    ):
        raise MageError(f"the model {name} is quantised in a way that transformers cannot read: {method}")
    return f", which is quantised with {method or 'bitsandbytes'},"


def _locate(name: str) -> tuple[dict[str, Any], str]:
    """Return the arguments that load this model, and its revision. They never let the model's code run."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise MageError(f"{name} holds no model: it has no config.json")
        return {"pretrained_model_name_or_path": folder, "trust_remote_code": False}, folder_revision(folder)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise MageError(f"the model {name} was not found: there is no such folder")
    commit = download_model(name)
    return {"pretrained_model_name_or_path": name, "trust_remote_code": False, "revision": commit}, commit


def end_tokens(name: str, model: Any, tokenizer: Any) -> list[int]:
    """Return the ids that end a reply. Nothing else, such as sampling, is taken from a generation config."""
    declared = model.generation_config.eos_token_id
    tokens = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    if not (ends := [token for token in tokens if token is not None]):
        raise MageError(f"the model {name} names no end token")
    return ends
