"""Adds a LoRA to its model's weights, and writes them with the files that other programs look for."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file  # type: ignore[attr-defined]

from mage_sdk import MageError
from mage_sdk._internal import AgentSettings, Dtype, LocalSettings, SavedAgent
from mage_sdk._internal.engine import Adapter, Backend, load_backend, read_adapter, without_progress_bars
from mage_sdk.engine.revisions import compare_base_model, describe_base_mismatch

_KEPT_FILES = (
    "tokenizer*.json",
    "tokenizer.model*",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "*processor_config.json",
    "tekken.json",
    "LICENSE*",
    "NOTICE*",
)
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content + '\\n' }}{% endfor %}"
)
"""How the engine joins messages for a model that has no chat template. A chat server needs it spelt out."""


def write_merged(saved: SavedAgent, folder: Path, dtype: Dtype, out: Path) -> None:
    name, adapter_folder = saved.weights(folder)
    adapter = read_adapter(Path(adapter_folder)) if adapter_folder else None
    if adapter and adapter.roles:
        raise MageError(
            f"{folder} has a LoRA for the role {min(adapter.roles)!r}, and one model can hold only one"
        )
    # Nothing is played, so no quicker backend need be tried.
    backend = load_backend(name, LocalSettings(dtype=dtype, device="cpu", backend="rows"))
    if adapter:
        backend.projections.fitted(adapter)  # refuses other shapes
        if not compare_base_model(adapter, name, backend.revision):
            raise MageError(describe_base_mismatch(adapter, name, backend.revision))
        _merge(backend, adapter)
    if not all(weight.isfinite().all() for weight in backend.model.parameters()):
        raise MageError(f"some weights are not finite in {dtype}")
    backend.detach()
    generation = _generation_config(backend, saved.settings)
    backend.model.generation_config = type(backend.model.generation_config)()  # it may be refused as invalid
    with without_progress_bars():
        backend.model.save_pretrained(out)
    backend.tokenizer.save_pretrained(out)
    _write_json(out / "generation_config.json", generation)
    if original := _base_model_folder(saved.base_model, backend.tokenizer):
        _copy_originals(original, out, dtype)
    if not backend.tokenizer.chat_template:
        (out / "chat_template.jinja").write_text(_PLAIN_TEMPLATE, "utf-8")


def _find_model_directory(model: str) -> Path | None:
    config_file = cached_file(Path(model).expanduser(), "config.json", local_files_only=True)
    return Path(config_file).parent if config_file else None


@torch.no_grad()
def _merge(backend: Backend, adapter: Adapter) -> None:
    for name, lora in adapter.loras.items():
        weight = backend.projections.matmuls[name].weight
        weight.copy_(torch.addmm(weight.float(), lora.up.float(), lora.down.float(), alpha=lora.scale))


def _generation_config(backend: Backend, settings: AgentSettings) -> dict[str, Any]:
    """Return the agent's sampling settings, and none of the base model's. Servers take them as defaults."""
    own = backend.model.generation_config
    declared = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
    ends = [
        token for token in dict.fromkeys([*declared, backend.tokenizer.eos_token_id]) if token is not None
    ]
    return {
        "bos_token_id": own.bos_token_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends,
        "pad_token_id": own.pad_token_id,
        "do_sample": settings.temperature > 0,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": settings.top_k or 0,  # left out, it would be 50 in transformers
        "min_p": 0.0,  # and this 0.05 in llama.cpp
    }


def _base_model_folder(base_model: str, tokenizer: Any) -> Path | None:
    """Return the base model's folder, or None if it has gone or has another tokenizer by now.

    Either may happen after full tuning.
    """
    try:
        folder = _find_model_directory(base_model)
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if folder else None
    except OSError, ValueError:
        return None
    same = theirs and (theirs.get_vocab(), theirs.chat_template) == (
        tokenizer.get_vocab(),
        tokenizer.chat_template,
    )
    return folder if same else None


def _copy_originals(original: Path, out: Path, dtype: str) -> None:
    """Copy the base model's own files, so that whatever could read that model can read this one.

    transformers 5 drops `tokenizer.model`, which llama.cpp needs, and renames keys that older readers need.
    """
    for file in (file for pattern in _KEPT_FILES for file in original.glob(pattern) if file.is_file()):
        shutil.copyfile(file, out / file.name)
    if _parsed_config(original) == _parsed_config(out):
        config = json.loads((original / "config.json").read_bytes())
        config.pop("_name_or_path", None)
        _write_json(out / "config.json", config | {"dtype": dtype, "torch_dtype": dtype})


def _parsed_config(folder: Path) -> dict[str, Any]:
    """Return a model's config as transformers reads it, without its path, dtype and version."""
    config: dict[str, Any] = AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    return config | dict.fromkeys(("_name_or_path", "dtype", "transformers_version"))


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
