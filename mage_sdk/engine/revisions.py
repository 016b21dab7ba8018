"""Identifies a version of a model's files, and checks that an adapter was trained on it.

A hub model's revision is its commit hash, and a directory's is a digest of its files.
"""

from collections.abc import Iterable
from hashlib import file_digest, sha256
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from mage_sdk.engine.lora.adapter import Adapter

_COMMIT_LENGTH = 40
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_MODEL_FILES = (*_WEIGHT_FILES, "*config.json", "tokenizer.json", "chat_template.jinja")


def folder_revision(folder: Path) -> str:
    """Hash a model's files, so that a copy of the folder is the same policy and a changed one is not."""
    return _hash_files({path for pattern in _MODEL_FILES for path in folder.glob(pattern)})


def compare_base_model(adapter: Adapter, model: str, revision: str) -> bool | None:
    """Return whether `adapter` was trained on `model` at `revision`, or None if that cannot be determined."""
    if adapter.base_revision is None or adapter.base_revision == revision:
        return True
    is_local = len(revision) != _COMMIT_LENGTH
    directory = Path(model).expanduser() if is_local else _find_snapshot(model, revision)
    if len(adapter.base_revision) != _COMMIT_LENGTH:
        return not is_local and directory is not None and folder_revision(directory) == adapter.base_revision
    if directory and directory.name == adapter.base_revision:
        return True
    # A commit may change only a model card, and a local copy has no commit, so the weights decide.
    if directory and (original := _find_snapshot(adapter.base_model, adapter.base_revision)):
        for pattern in _WEIGHT_FILES:
            expected, actual = list(original.glob(pattern)), list(directory.glob(pattern))
            if expected and actual:
                return _hash_files(expected) == _hash_files(actual)
    return None if is_local or model == adapter.base_model else False


def describe_base_mismatch(adapter: Adapter, model: str, revision: str) -> str:
    return (
        f"{adapter.source} was trained on revision {adapter.base_revision} of its base model, and {model} is "
        f"{revision}; set the base model to the original directory or, for a hub model, to the one that "
        "`hf download NAME --revision REVISION` prints"
    )


def _find_snapshot(model: str, commit: str) -> Path | None:
    """Return the directory of a commit in the hub's cache. Nothing is downloaded."""
    try:
        config_path = try_to_load_from_cache(model, "config.json", revision=commit)
    except HFValidationError:  # `model` is a path
        return None
    return Path(config_path).parent if isinstance(config_path, str) else None


def _hash_files(paths: Iterable[Path]) -> str:
    digest = sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            digest.update(file_digest(file, "sha256").digest())
    return digest.hexdigest()
