"""A LoRA's weights, and PEFT's format for them."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from math import sqrt
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from mage_sdk.support.errors import MageError, describe
from mage_sdk.support.validation import read_file

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
ROLES_FILE = "adapter_roles.json"
_WEIGHT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_NOT_PLAIN = ("use_dora", "alpha_pattern", "layer_replication", "alora_invocation_tokens", "use_qalora")


class Lora(NamedTuple):
    """Adds `scale * x @ down.T @ up.T` to a projection."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(eq=False)
class Adapter:
    """The LoRA weights of one policy."""

    loras: dict[str, Lora]
    """The LoRA of each projection, by the projection's name."""
    source: str
    digest: str = ""
    """A hash of the contents. An adapter that is being trained has none."""
    base_revision: str | None = None
    """The revision of the model that it was trained on, if that is known by a hash."""
    base_model: str = ""
    """The name or path that this model had in training."""
    roles: dict[str, Adapter] = field(default_factory=dict)
    """The adapters that take its place in calls of these roles. Its digest covers them."""

    def for_role(self, role: str) -> Adapter:
        return self.roles.get(role, self)

    @cached_property
    def first_layer(self) -> int:
        return min(map(layer_of, self.loras), default=0)


class _Roles(BaseModel):
    """Lists the subfolders that are adapters of roles. Other programs keep their checkpoints in others."""

    format: Literal[1] = 1
    roles: list[Annotated[str, Field(pattern=r"^[\w-]+$")]]


def layer_of(projection: str) -> int:
    """Return the layer's number in a name such as `model.layers.7.mlp.up_proj`, or 0 if it has none."""
    return next((int(part) for part in projection.split(".") if part.isdigit()), 0)


def read_adapter(folder: Path) -> Adapter:
    """Read a plain LoRA in PEFT's format, with its roles'. Any other kind, or a damaged one, is refused."""
    adapter = _read_one(folder)
    if (folder / ROLES_FILE).exists():
        roles = sorted(read_file(_Roles, folder / ROLES_FILE).roles)
        adapter.roles = {role: _read_one(folder / role) for role in roles}
        digests = [adapter.digest, *(f"{role}={own.digest}" for role, own in adapter.roles.items())]
        adapter.digest = sha256(" ".join(digests).encode()).hexdigest()
    return adapter


def _read_one(folder: Path) -> Adapter:
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise MageError(f"{folder} holds no adapter: it has no {name}")
    data = (folder / WEIGHTS_FILE).read_bytes()
    try:
        config, weights = json.loads((folder / CONFIG_FILE).read_bytes()), load(data)
        features = [key for key in _NOT_PLAIN if config.get(key)]
        features += [name for name in weights if not _WEIGHT_NAME.fullmatch(name)]
        if config["peft_type"] != "LORA":
            features.insert(0, config["peft_type"])
        if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
            features.insert(0, f"init_lora_weights={config['init_lora_weights']}")  # these change the base
        if features:
            raise MageError(
                f"{folder} is not a plain LoRA ({features[0]}); merge it into its model with peft"
            )
        loras = {}
        for name, down in weights.items():
            if (found := _WEIGHT_NAME.fullmatch(name)) and found[2] == "A":
                up = weights[name.replace(".lora_A.", ".lora_B.")]
                if down.ndim != 2 or up.shape[1:] != down.shape[:1]:
                    raise ValueError(f"the two factors of {found[1]} do not fit each other")
                divisor = sqrt(len(down)) if config.get("use_rslora") else len(down)
                loras[found[1]] = Lora(down, up, config["lora_alpha"] / divisor)
    except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise MageError(f"the adapter in {folder} is damaged: {describe(error)}") from None
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise MageError(f"the adapter in {folder} is damaged: it holds NaN or infinity")
    scales = repr(sorted((name, lora.scale) for name, lora in loras.items()))
    revision = config["revision"] if re.fullmatch("[0-9a-f]{40,}", str(config.get("revision"))) else None
    digest, base_model = sha256(data + scales.encode()).hexdigest(), config.get("base_model_name_or_path")
    return Adapter(loras, str(folder), digest, revision, str(base_model or ""))


def write_adapter(adapter: Adapter, folder: Path, base_model: str, revision: str, transposed: bool) -> None:
    """Save an adapter in PEFT's format. `transposed` says that its base stores weights as GPT-2 does."""
    from peft import LoraConfig

    ranks = {name: len(lora.down) for name, lora in adapter.loras.items()}
    first, rank = next(iter(ranks.items()))
    # Whole names, in a fixed order: an adapter that was read may not cover every layer.
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base_model,
        revision=revision,
        r=rank,
        lora_alpha=round(adapter.loras[first].scale * rank, 9),  # type: ignore[arg-type]
        rank_pattern={name: other for name, other in ranks.items() if other != rank},
        fan_in_fan_out=transposed,
    )
    config.target_modules = sorted(ranks)
    config.save_pretrained(str(folder))
    weights = {}
    for name, lora in adapter.loras.items():
        rescale = round(
            lora.scale * ranks[name] / config.lora_alpha, 6
        )  # 1, unless ranks differ under rsLoRA
        weights[f"base_model.model.{name}.lora_A.weight"] = lora.down.detach().cpu().contiguous()
        weights[f"base_model.model.{name}.lora_B.weight"] = (lora.up.detach().cpu() * rescale).contiguous()
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    for role, own in adapter.roles.items():
        write_adapter(own, folder / role, base_model, revision, transposed)
    if adapter.roles:
        (folder / ROLES_FILE).write_text(_Roles(roles=list(adapter.roles)).model_dump_json() + "\n", "utf-8")
