"""An adapter is applied only to the weights that it was trained on."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from mage_sdk import LocalModel, MageError, MageWarning
from mage_sdk.engine.lora.adapter import Adapter
from mage_sdk.engine.revisions import compare_base_model, folder_revision
from tests.support.tiny import build_adapter, build_model

ORIGINAL, CARD_EDIT, RETRAINED, UNCACHED = (character * 40 for character in "abcd")


def write_model(directory, weights):
    directory.mkdir(parents=True)
    (directory / "config.json").write_text("{}")
    (directory / "model.safetensors").write_text(weights)
    return directory


@pytest.mark.parametrize(
    ("trained_on", "model", "revision", "expected"),
    [
        (ORIGINAL, "org/model", CARD_EDIT, True),
        (ORIGINAL, "org/model", RETRAINED, False),
        (ORIGINAL, "copy", None, True),
        (ORIGINAL, "other", None, False),
        (UNCACHED, "org/model", ORIGINAL, None),
        (UNCACHED, "copy", None, None),
        (UNCACHED, "org/other", ORIGINAL, False),
        (None, "org/model", ORIGINAL, True),
        (None, "org/model", RETRAINED, False),
    ],
)
def test_revisions_are_compared_by_their_weights(
    tmp_path, monkeypatch, trained_on, model, revision, expected
):
    """A revision of None stands for the digest of a local directory."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    for commit, weights in {ORIGINAL: "old", CARD_EDIT: "old", RETRAINED: "new"}.items():
        write_model(tmp_path / "models--org--model/snapshots" / commit, weights)
    copy = write_model(tmp_path / "copy", "old")
    write_model(tmp_path / "other", "new")
    if revision is None:
        model, revision = str(tmp_path / model), folder_revision(tmp_path / model)
    adapter = Adapter({}, "adapter", "", trained_on or folder_revision(copy), "org/model")
    assert compare_base_model(adapter, model, revision) is expected


@pytest.mark.anyio
async def test_a_model_with_other_weights_refuses_the_adapter(tiny, tmp_path):
    build_adapter(tiny, tmp_path / "adapter", seed=1, revision=folder_revision(Path(tiny)))
    async with LocalModel(shutil.copytree(tiny, tmp_path / "copy")).with_adapter(tmp_path / "adapter"):
        pass
    with pytest.raises(MageError, match="was trained on revision"):
        async with LocalModel(build_model(tmp_path / "other", seed=5)).with_adapter(tmp_path / "adapter"):
            pass

    build_adapter(tiny, tmp_path / "unverified", seed=1, revision=UNCACHED)
    with pytest.warns(MageWarning, match="not cached"):
        async with LocalModel(tiny).with_adapter(tmp_path / "unverified"):
            pass
