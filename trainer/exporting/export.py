"""Exports a trained agent as one plain model, for programs that know nothing of adapters or of mage-sdk."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from mage_sdk import MageError
from mage_sdk._internal import (
    AGENT_FILE,
    COMPONENTS,
    PLAYBOOK_FILE,
    Precision,
    find_agent,
    one_of,
    require_local_extra,
)
from mage_sdk.agents.registry import BUILT_IN
from mage_sdk.support.components import format_exported_spec
from trainer.exporting.model_card import model_card, public_name
from trainer.store.checkpoints import follow_umask


def export(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: Precision = "float32",
    base_model: str | None = None,
) -> Path:
    """Write a trained agent as one plain transformers model, with any LoRA merged and a model card.

    Args:
        source: A training folder `DIR`, or one of its checkpoints as `DIR@50` or `DIR@best`.
        out: The folder to write. It must be new or empty.
        dtype: The precision of the weights: "float32", "bfloat16" or "float16".
        base_model: Where the model that it was trained from is, if its folder has moved.

    Returns:
        The absolute path of `out`.

    Raises:
        MageError: `dtype` is unknown, `source` holds no trained agent, `out` is in use, the `local` extra is
            missing, the model cannot be loaded or is not the one that the adapter was trained on, or a
            weight is not finite in `dtype`.
    """
    one_of("dtype", dtype, get_args(Precision))
    saved, folder = find_agent(source)
    if saved.tune == "none":
        learned = f"the graph in its {AGENT_FILE}" if saved.settings.graph else f"its {PLAYBOOK_FILE}"
        raise MageError(f"{folder} has no weights to export; what it learned is {learned}")
    specs = {key: format_exported_spec(getattr(saved.settings, key), BUILT_IN[key]) for key in COMPONENTS}
    tools = tuple(map(format_exported_spec, saved.settings.tools))
    settings = saved.settings.model_copy(update=specs | {"tools": tools})
    saved = saved.model_copy(update={"base_model": base_model or saved.base_model, "settings": settings})
    target = Path(out).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise MageError(f"{out} exists already; choose a new or an empty folder for --out")
    require_local_extra("exporting")
    card = model_card(saved, folder, dtype)
    exported = saved.model_copy(
        update={"tune": "full", "base_model": public_name(saved.base_model), "dtype": None}
    )

    from trainer.exporting.merging import write_merged

    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        write_merged(saved, folder, dtype, draft)
        (draft / "README.md").write_text(card, "utf-8")
        (draft / AGENT_FILE).write_text(exported.model_dump_json(indent=2) + "\n", "utf-8")
        follow_umask(draft, like=draft / AGENT_FILE)
        if target.exists():  # it may be a mount point or the working folder, which cannot be replaced
            for file in sorted(draft.iterdir(), key=lambda file: file.name == AGENT_FILE):
                shutil.move(file, target)
        else:
            draft.rename(target)
    return target
