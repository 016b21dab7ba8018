"""Downloads a model from the Hugging Face hub, and reports a failure in one line."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from httpx2 import HTTPStatusError
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from mage_sdk.support.errors import MageError
from mage_sdk.support.logging import log

_OPTIONAL_FILES = ("generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_RETRY_LOGGERS = ("huggingface_hub.utils._http", "huggingface_hub.file_download")


def download_model(name: str) -> str:
    """Put the files of the model `name` into the hub's cache, and return their commit hash.

    transformers would treat a file whose download fails as absent: it hides the cause, and loads the model
    without its end tokens or chat template.
    """
    try:
        with _redirect_hub_warnings():
            commit = Path(hf_hub_download(name, "config.json")).parent.name
            weights = _find_cached_weights(name, commit) or _download_files(name, commit)
            if weights.suffix == ".json":
                for shard in sorted(set(json.loads(weights.read_bytes())["weight_map"].values())):
                    hf_hub_download(name, shard, revision=commit)
    except Exception as error:
        raise MageError(
            f"the model {name} is not a directory, and its download failed: {_describe_failure(error)}"
        ) from error
    return commit


def _find_cached_weights(name: str, commit: str) -> Path | None:
    paths = (try_to_load_from_cache(name, filename, revision=commit) for filename in _WEIGHT_FILES)
    return next((Path(path) for path in paths if isinstance(path, str)), None)


def _download_files(name: str, commit: str) -> Path:
    """Return the weights or their index. They come last, so that a cache that has them needs no network."""
    for filename in _OPTIONAL_FILES:
        _download_if_present(name, filename, commit)
    for filename in _WEIGHT_FILES:
        if path := _download_if_present(name, filename, commit):
            return path
    raise FileNotFoundError(f"the repository has none of {', '.join(_WEIGHT_FILES)}")


def _download_if_present(name: str, filename: str, commit: str) -> Path | None:
    try:
        return Path(hf_hub_download(name, filename, revision=commit))
    except EntryNotFoundError as error:
        if _get_http_status(error) == 404:  # the same class also reports a hub that is unreachable
            return None
        raise


@contextmanager
def _redirect_hub_warnings() -> Iterator[None]:
    """Send the hub client's warnings, two for each retry, to the `mage_sdk` logger instead of stderr."""

    def redirect_record(record: logging.LogRecord) -> bool:
        log.warning("model download", detail=record.getMessage())
        return False

    loggers = [logging.getLogger(name) for name in _RETRY_LOGGERS]
    for logger in loggers:
        logger.addFilter(redirect_record)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(redirect_record)


def _get_root_cause(error: BaseException) -> BaseException:
    return _get_root_cause(error.__cause__) if error.__cause__ else error


def _get_http_status(error: BaseException) -> int | None:
    cause = _get_root_cause(error)
    return cause.response.status_code if isinstance(cause, HTTPStatusError) else None


def _describe_failure(error: BaseException) -> str:
    cause = _get_root_cause(error)
    description = f"{type(cause).__name__}: {cause}".splitlines()[0]
    # The hub answers 401 for a name that does not exist, as for a private model.
    if _get_http_status(error) in (401, 403, 404):
        return f"{description}; check the name, and set HF_TOKEN for a gated or private model"
    return description
