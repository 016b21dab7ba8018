"""Writes the README of an exported model. Users' names for things go in JSON blocks, so they stay text."""

import json
import re
from pathlib import Path
from typing import Any

from mage_sdk._internal import TRAINING_FILE, SavedAgent, checkpoints_in, read_file, run_of
from mage_sdk.support.components import format_exported_spec
from trainer.store.checkpoints import STATE_FILE, read_state
from trainer.store.manifest import Manifest

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [mage-sdk]
{base}---

# An agent trained with mage-sdk

A causal language model in {dtype}. {tuning} The licence of its base model applies to it.
Nothing here measures it on other tasks than the one that it was trained on.

## Training

`reward_by_episode` is the mean over the matches that the last update learned from. It is no held-out result.

```json
{training}
```

## Playing it

With FOLDER for this folder, either of these builds the prompts that it was trained on:

```sh
arena run --game GAME --agent FOLDER --bot random --out runs/exported
```

```python
async with mage_sdk.load_agent("FOLDER") as agent:
    player = agent.player(rules="...")
```

Elsewhere, it is an ordinary model:

```sh
vllm serve FOLDER
python convert_hf_to_gguf.py FOLDER --outfile agent.gguf  # in llama.cpp
```

## Prompt settings

These are in `agent.json`, and are also the keys of a served player in the arena. `generation_config.json`
repeats those for sampling. Unless `decide` is `generate` or `reply`, its moves were held to the legal actions
where the game listed them, so its free replies may name none.

```json
{settings}
```
"""
_TUNING = {"lora": "A LoRA is merged into its weights.", "full": "All its weights were tuned."}


def model_card(saved: SavedAgent, folder: Path, dtype: str) -> str:
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", saved.base_model) and not Path(saved.base_model).is_dir()
    return _CARD.format(
        base=f"base_model: {saved.base_model}\nbase_model_relation: finetune\n" if on_hub else "",
        dtype=dtype,
        tuning=_TUNING[saved.tune],
        training=_as_json({"base_model": public_name(saved.base_model)} | _training_facts(folder)),
        settings=_as_json(saved.settings.model_dump(mode="json")),
    )


def public_name(model: str) -> str:
    """Return the model's name without any path of this machine, since an export is made to be shared."""
    path = Path(model).expanduser()
    return path.resolve().name if path.is_absolute() or path.is_dir() else model


def _training_facts(folder: Path) -> dict[str, Any]:
    """Return what is still known of the training. An agent may have been copied without its run."""
    facts: dict[str, Any] = {}
    run = run_of(folder)
    if (run / TRAINING_FILE).is_file():
        manifest = read_file(Manifest, run / TRAINING_FILE)
        config = manifest.config
        facts["command"] = f"trainer {manifest.command}"
        if manifest.command != "imitate":
            facts |= {key: config[key] for key in ("method", "episodes", "deals") if key in config}
        if "method" in facts:
            facts["method"] = format_exported_spec(facts["method"])
        if config.get("game"):
            facts["game"] = format_exported_spec(config["game"])
        if "games" in config:
            facts["games"] = [format_exported_spec(entry["game"]) for entry in config["games"]]
        if "opponents" in config:
            facts["opponents"] = list(config["opponents"])
        facts |= {key: config[key] for key in ("self_play", "seat") if key in config}
        facts["versions"] = manifest.versions
    checkpoint = max(checkpoints_in(folder).values(), default=folder)
    if (checkpoint / STATE_FILE).is_file():
        metrics = read_state(checkpoint).metrics
        facts |= {key: metrics[key] for key in ("update", "reward_by_episode") if key in metrics}
    return facts


def _as_json(content: dict[str, Any]) -> str:
    """Return JSON in which letters of any script are readable, and control characters are written out."""
    text = json.dumps(content, indent=2, ensure_ascii=False)
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
