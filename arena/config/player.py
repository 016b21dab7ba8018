"""A player's table in a config: a bot, a local or served model, a trained agent or an external one."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PlainValidator, SerializerFunctionWrapHandler, ValidationInfo, model_serializer

from arena.config.file import Origin
from mage_sdk import Bot, ExternalAgent, MageError, MageWarning
from mage_sdk._internal import (
    COMPONENTS,
    AgentSettings,
    Component,
    ExternalSettings,
    LocalSettings,
    Prices,
    ServedSettings,
    Server,
    explained,
    find_agent,
    lessons_of,
    portable,
    spec_of,
    unknown,
)

Kind = Literal["bot", "external", "local", "served"]

PRICES = tuple(Prices.model_fields)
KEYS: dict[Kind, frozenset[str]] = {
    "bot": frozenset({"bot"}),
    "external": frozenset({"external", "command", "cwd", *ExternalSettings.model_fields}),
    "local": frozenset({"model", "adapter", *AgentSettings.model_fields, *LocalSettings.model_fields}),
    "served": frozenset(
        {"model", "omit", *PRICES, *AgentSettings.model_fields, *ServedSettings.model_fields}
    ),
}
_NAMES: dict[Kind, str] = {
    "bot": "a bot",
    "external": "an external agent",
    "local": "a local model (it has no base_url)",
    "served": "a served model",
}


def _lessons_or_path(playbook: Any, info: ValidationInfo) -> tuple[str, ...] | str:
    """Keep a path until it is resolved. What is stored as JSON holds lessons, and may name no file."""
    return playbook if isinstance(playbook, str) and info.mode == "python" else lessons_of(playbook)


class PlayerConfig(Prices, AgentSettings, LocalSettings, ServedSettings):
    playbook: Annotated[Any, PlainValidator(_lessons_or_path)] = Field(
        default=(), exclude_if=lambda lessons: not lessons
    )
    """The lessons, or the path of their file. Resolving reads that."""
    bot: str | None = None
    model: str | None = Field(default=None, min_length=1)
    adapter: str | None = None
    agent: str | None = None
    """A trainer's output. Resolving replaces it with its model, adapter and settings."""
    external: Component | None = Field(default=None, exclude_if=lambda source: source is None)
    """The function or the player of an `ExternalAgent`, or its spec."""
    command: list[str] | None = Field(default=None, min_length=1, exclude_if=lambda words: not words)
    cwd: str | None = Field(default=None, exclude_if=lambda folder: folder is None)
    omit: list[str] = Field(default_factory=list, exclude_if=lambda fields: not fields)
    """Fields to leave out of requests. TOML has no None, with which `extra_body` does that."""

    @property
    def kind(self) -> Kind:
        if self.bot is not None:
            return "bot"
        if self.external is not None or self.command:
            return "external"
        return "served" if self.base_url is not None or self.server else "local"

    def without_model(self) -> Bot | ExternalAgent | None:
        """Return what holds this player's seat, unless that needs a model. This imports the player's file."""
        if self.kind != "external":
            return Bot(self.bot) if self.bot else None
        limits = {key: getattr(self, key) for key in ExternalSettings.model_fields}
        return ExternalAgent(self.external, command=self.command, cwd=self.cwd, **limits)

    def resolved(self, defaults: PlayerConfig, origin: Origin) -> Self:
        """Return it with whole paths, and each key from the player, else the defaults, else its training."""
        own, shared = self._written(), defaults._written()

        def origin_of(key: str) -> Origin:
            return origin.of(key) if key in own else replace(origin, keys=("defaults", key))

        if self.kind == "external":
            _refuse_misfits(own, "external")
            limits = {key: shared[key] for key in shared.keys() & ExternalSettings.model_fields.keys()}
            return self._as_external(ExternalSettings().model_dump() | limits | own, origin)
        if self.bot is not None or self.agent is not None:
            shared.pop("base_url", None)
            shared.pop("header_env", None)
            shared.pop("model", None)
            shared.pop("adapter", None)
        kind: Kind = "served" if self.bot is None and (shared | own).get("base_url") else self.kind
        trained: dict[str, Any] = {}
        if kind != "bot" and (source := own.pop("agent", None)):
            if self.model or self.adapter:
                raise MageError("agent already names a model and an adapter; give one or the other")
            saved, folder = find_agent(origin.of("agent").path(source))
            model, adapter = saved.weights(folder)
            given, remedy = shared | own, "give this player {key} = {spec!r}"
            trained = saved.trusted_settings(folder, given, remedy) | {"model": model}
            kind = "served" if saved.served else "local"
            if saved.served:
                trained |= saved.trusted_server(folder, given, remedy)
            else:
                trained["adapter"], own["dtype"] = adapter, saved.dtype_for(given.get("dtype", "auto"))
        _refuse_misfits(own, kind)
        keys = trained | {key: value for key, value in shared.items() if key in KEYS[kind]} | own
        keys |= {key: origin_of(key).spec(keys[key]) for key in keys.keys() & {"bot", "backend", *COMPONENTS}}
        if "tools" in keys:
            keys["tools"] = [*map(origin_of("tools").spec, keys["tools"])]
        if isinstance(file := keys.get("playbook"), str):
            keys["playbook"] = lessons_of(origin_of("playbook").path(file))
        for key in sorted((trained.keys() & shared.keys() & set(COMPONENTS)) - own.keys()):
            if (was := portable(spec_of(trained[key]))) != portable(spec_of(keys[key])):
                mistake = f"defaults.{key} replaces {was}, which {source} was trained with"
                warnings.warn(f"{mistake}; set players.NAME.{key} for one player alone", MageWarning, 1)
        if kind != "bot" and not keys.get("model"):
            raise MageError("give it a bot, a model or an agent; or for one of your own, external or command")
        if kind == "local" and not trained:
            if origin_of("model").path(keys["model"]).is_dir() or keys["model"].startswith((".", "~")):
                keys["model"] = str(origin_of("model").path(keys["model"]))
            if keys.get("adapter"):
                keys["adapter"] = str(origin_of("adapter").path(keys["adapter"]))
        with explained(type(self), "with the defaults"):
            player = self.model_validate(keys)
        return player._as_served() if kind == "served" else player

    def _as_external(self, keys: dict[str, Any], origin: Origin) -> Self:
        """Return it with whole paths, once its code has been found. No command is run."""
        if self.command:
            keys["cwd"] = str(origin.of("command" if self.cwd is None else "cwd").path(self.cwd or "."))
        if self.external is not None:
            keys["external"] = origin.of("external").spec(self.external)
        player = self.model_validate(keys)
        player.without_model()
        return player

    def _as_served(self) -> Self:
        """Return it checked against its kind of server, with its address, and with `omit` in `extra_body`."""
        player, extra = self.with_server_defaults(), self.extra_body or {}
        player.check_prices()
        player._refuse_leading()
        player.dialect.check(self.top_k, self.temperature, self.decide == "choose")
        if strangers := set(self.omit) - (known := self.removable_fields | extra.keys()):
            raise MageError(f"omit: {unknown('field', min(strangers), known)}")
        if self.omit:
            player = player.model_copy(update={"extra_body": extra | dict.fromkeys(self.omit)})
        return player

    def _written(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.model_fields_set}

    @model_serializer(mode="wrap")
    def _only_what_applies(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        foreign = PlayerConfig.model_fields.keys() - KEYS[self.kind] - self.model_fields_set
        return {key: value for key, value in serialize(self).items() if key not in foreign}


def player_of_flag(value: str, has_config: bool) -> dict[str, Any]:
    """Return the player's table for one `--model`, which is a name, a folder or `PROVIDER:NAME`."""
    if not (served := re.fullmatch(r"(\w[\w.]+):(.*)", value)) or Path(value).exists():
        return {"model": value}
    provider, name = served[1].lower(), served[2]
    if provider in get_args(Server) and provider not in ServedSettings.providers:
        raise MageError(f"--model: {provider} has no usual address; give the player a server and a base_url")
    if provider not in ServedSettings.providers:
        raise MageError(f"--model: {unknown('provider', provider, ServedSettings.providers)}")
    if not name:
        raise MageError(f"--model: give the model's name after {value!r}")
    # The address and the key in a file's defaults were written for its own players.
    return {"model": name, "server": provider} | (
        {"base_url": None, "api_key_env": None, "header_env": None} if has_config else {}
    )


def _refuse_misfits(keys: dict[str, Any], kind: Kind) -> None:
    if misfits := sorted(keys.keys() & PlayerConfig.model_fields.keys() - KEYS[kind]):
        raise MageError(f"the key {misfits[0]!r} does not apply to {_NAMES[kind]}")


class OpponentConfig(PlayerConfig):
    weight: float = Field(default=1.0, gt=0, le=1e9)
