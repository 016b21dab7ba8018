"""A trained agent on disk: `agent.json`, beside an adapter, a whole model or a playbook."""

import os
import re
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, field_serializer, field_validator

from mage_sdk.agents.agent import Agent
from mage_sdk.agents.playbook import Playbook
from mage_sdk.agents.settings import COMPONENTS, AgentSettings
from mage_sdk.engine.settings import AGENT_FILE, Dtype, Precision
from mage_sdk.models.local import LocalModel
from mage_sdk.models.served.model import ServedModel
from mage_sdk.models.served.settings import ServedSettings, check_base_url, provider_at
from mage_sdk.support.checksums import CHECKSUMS_FILE, compare_checksums
from mage_sdk.support.components import refuse_stored_code
from mage_sdk.support.errors import MageError
from mage_sdk.support.validation import read_file

TRAINING_FILE = "training.json"
CHECKPOINTS = "checkpoints"
BEST_FILE = "best"
PLAYBOOK_FILE = "playbook.md"
WEIGHTS = {"lora": "adapter", "full": "model"}
_THIS_MACHINE = ("127.0.0.1", "::1", "localhost")


class SavedAgent(BaseModel):
    format: Literal[1, 2] = 1
    """An agent that learned with its weights frozen has 2."""
    base_model: str
    tune: Literal["lora", "full", "none"]
    """Which weights are in its folder."""
    settings: AgentSettings
    dtype: Precision | None = Field(default=None, exclude_if=lambda dtype: dtype is None)
    """The precision that it was trained in. The first release did not store it, and an export does not."""
    served: ServedSettings | None = Field(default=None, exclude_if=lambda served: served is None)
    """How its model was reached, if that is not local."""

    @field_validator("settings")
    @classmethod
    def _keep_first_chat_format(cls, settings: AgentSettings) -> AgentSettings:
        stated = "chat_format" in settings.model_fields_set
        return settings if stated else settings.model_copy(update={"chat_format": 1})

    @field_serializer("settings", mode="wrap")
    def _state_chat_format(self, settings: AgentSettings, dump: SerializerFunctionWrapHandler) -> Any:
        return dump(settings) | {"chat_format": settings.chat_format}

    def dtype_for(self, asked: Dtype) -> Dtype:
        """Return the `dtype` to open it with. In place of "auto", that is the one it was trained in."""
        return self.dtype if self.dtype and asked == "auto" else asked

    def trusted_settings(self, folder: Path, given: Collection[str], remedy: str) -> dict[str, Any]:
        """Return the settings as keywords. One that names a file of code must be among those `given` anew."""
        settings = self.settings.settings()
        refuse_stored_code({key: settings[key] for key in COMPONENTS if key not in given}, folder, remedy)
        if settings["tools"] and "tools" not in given:  # each of them is in a file, or on a server
            again = remedy.format(key="tools", spec=list(settings["tools"]))
            raise MageError(
                f"{folder} names tools, and a folder cannot make us run code; if you trust it, {again}"
            )
        return settings

    def trusted_server(self, folder: Path, given: Mapping[str, Any], remedy: str) -> dict[str, Any]:
        """Return a served model's settings, with the `base_url` and `api_key_env` that are `given` anew.

        A folder never chooses where a key goes. Unasked, it may name only a provider's own address with that
        provider's usual key, or this machine with no key.
        """
        assert self.served
        served = dict(self.served) | {"header_env": given.get("header_env")}
        own = {key: given.get(key) for key in ("base_url", "api_key_env")}
        if own["base_url"]:
            return served | own
        address = check_base_url(self.served.base_url or "")
        provider, variable = provider_at(address), own["api_key_env"] or self.served.api_key_env
        is_known = address == provider.address or urlsplit(address).hostname in _THIS_MACHINE
        if is_known and variable in (None, provider.key_variable):
            return served
        needed = {"base_url": address} | ({"api_key_env": variable} if variable else {})
        remedies = " and ".join(remedy.format(key=key, spec=value) for key, value in needed.items())
        raise MageError(
            f"{folder} names a server, and a folder cannot choose where your key and prompts go; "
            f"if you trust it, {remedies}"
        )

    def weights(self, folder: Path) -> tuple[str, str | None]:
        """Return the model and the adapter to load, for an agent saved in `folder`."""
        if self.tune == "none":
            return self.base_model, None
        if self.tune == "full" and (folder / "config.json").is_file():  # an export is itself the model
            return str(folder), None
        tuned = str(folder / WEIGHTS[self.tune])
        return (self.base_model, tuned) if self.tune == "lora" else (tuned, None)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Return a training folder's checkpoints by update, oldest first."""
    found = {int(path.name): path for path in (folder / CHECKPOINTS).glob("*") if path.name.isdecimal()}
    return dict(sorted(found.items()))


def run_of(agent: Path) -> Path:
    """Return the training folder that a saved agent is in. That is its own, unless it is a checkpoint."""
    return agent.parent.parent if agent.parent.name == CHECKPOINTS else agent


def agent_folder(source: str | os.PathLike[str]) -> Path:
    """Return the folder of `DIR`, or of `DIR@50` for its checkpoint after 50 updates, or of `DIR@best`."""
    folder = Path(source).expanduser()
    if not folder.exists() and (found := re.fullmatch(r"(.+)@([^@/\\]+)", str(folder))):
        kept = {str(update): path for update, path in checkpoints_in(Path(found[1])).items()}
        if (best := Path(found[1], CHECKPOINTS, BEST_FILE)).is_file():
            if (update := best.read_text("utf-8-sig", "replace").strip()) in kept:
                kept["best"] = kept[update]
        elif found[2] == "best" and kept:
            raise MageError(f"{found[1]} has no best checkpoint, since it was trained without [validation]")
        if found[2] not in kept:
            raise MageError(f"{found[1]} has no checkpoint {found[2]}; it has: {', '.join(kept) or 'none'}")
        folder = kept[found[2]]
    if not (folder / AGENT_FILE).is_file():
        raise MageError(f"{folder} holds no trained agent: it has no {AGENT_FILE}")
    return folder


def find_agent(source: str | os.PathLike[str]) -> tuple[SavedAgent, Path]:
    """Read an agent, and return it with its folder. A checkpoint's weights must match their checksums.

    If it learned a playbook, its lessons are those of that file, since a person may have edited it.
    """
    folder = agent_folder(source)
    saved = read_file(SavedAgent, folder / AGENT_FILE)
    if (folder / CHECKSUMS_FILE).is_file() and saved.tune in WEIGHTS:
        compare_checksums(folder, under=WEIGHTS[saved.tune])
    if saved.format == 2 and (folder / PLAYBOOK_FILE).is_file():
        lessons = Playbook.load(folder / PLAYBOOK_FILE).lessons
        saved.settings = saved.settings.model_copy(update={"playbook": lessons})
    return saved, folder


@asynccontextmanager
async def load_agent(
    source: str | os.PathLike[str],
    *,
    base_model: str | None = None,
    dtype: Dtype = "auto",
    device: str = "auto",
    base_url: str | None = None,
    api_key_env: str | None = None,
    header_env: Mapping[str, str] | None = None,
    **settings: Any,
) -> AsyncIterator[Agent]:
    """Open a trainer's output as an agent, with `async with`.

    Args:
        source: A training folder `DIR`, one of its checkpoints `DIR@50` or `DIR@best`, or an export.
        base_model: Where the model of an adapter or a playbook is, if its folder has moved.
        dtype: As for `LocalModel`, but "auto" is the precision that the agent was trained in.
        device: As for `LocalModel`.
        base_url: The address of a served model. It must be given again, unless it is a provider's own with
            its usual key, or this machine's with no key, since a folder never chooses where a key goes.
        api_key_env: As for `ServedModel`. It goes with `base_url`.
        header_env: As for `ServedModel`. It is never read from `source`.
        **settings: Keywords of `Agent`, in place of those that it was trained with. Its `tools`, and a
            `strategy` or a `wording` from a file of your own, must be given again, since a folder never makes
            code run.

    Yields:
        The agent. Its model is closed when the block ends.

    Raises:
        MageError: `source` holds no agent, a file is damaged, the model cannot be loaded, or the folder
            names code or a server that was not given again.
    """
    saved, folder = find_agent(source)
    name, adapter = saved.weights(folder)
    name, remedy = base_model if base_model and saved.tune != "full" else name, "pass {key}={spec!r}"
    settings = saved.trusted_settings(folder, settings, remedy) | settings
    if saved.served:
        given = {"base_url": base_url, "api_key_env": api_key_env, "header_env": header_env}
        server = saved.trusted_server(folder, given, remedy)
        async with ServedModel(name, **server) as served:
            yield Agent(served, **settings)
        return
    if base_url or api_key_env or header_env:
        raise MageError(
            f"{folder} holds the agent of a local model, so it takes no base_url, api_key_env or header_env"
        )
    base = LocalModel(name, dtype=saved.dtype_for(dtype), device=device)
    model = base.with_adapter(adapter) if adapter else base
    agent = Agent(model, **settings)
    async with base, model:
        yield agent
