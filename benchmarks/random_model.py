"""python -m benchmarks.random_model SOURCE OUT saves a model of SOURCE's shape, with random weights.

Speed and memory do not depend on the weights' values, so a machine with no network needs only a folder
with a config and a tokenizer.
"""

from pathlib import Path

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mage_sdk.engine.hardware import pick_device


def main(source: str, out: Path) -> None:
    torch.manual_seed(0)
    with pick_device("auto"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=torch.bfloat16)
    model.save_pretrained(out)
    AutoTokenizer.from_pretrained(source).save_pretrained(out)


if __name__ == "__main__":
    typer.run(main)
