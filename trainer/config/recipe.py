"""How to learn from logs: credit, the loss and the optimiser."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from arena._internal import Origin, PlayerConfig, at
from mage_sdk import MageError
from mage_sdk._internal import Component, Settings, build, explained, omitted_at, reload_edited
from trainer.credit import Credit, CreditRule, as_rule
from trainer.key_usage import TrackedSettings, share_tracking
from trainer.loss import Loss, entropy, kl, ppo, prediction

Command = Literal["run", "update", "imitate"]
PRESETS: dict[str, dict[str, Any]] = {
    "mage": {},
    "stepwise": {"returns": "cumulative", "anchor": "episode", "score_weight": 0.0},
    "final": {"returns": "final", "step_gamma": 1.0, "episode_gamma": 1.0},
    "lamer": {"returns": "cumulative"},
    "gigpo": {"returns": "cumulative"},
    "grpo": {"returns": "cumulative", "step_weight": 0.0},
}
PLAYBOOK = "playbook"
"""The one method of ours that changes no weights."""
ONE_EPISODE_METHODS = ("gigpo", "grpo")
LEARNING_RATES = {"lora": 3e-4, "full": 1e-5}


class Schedule(Settings):
    """A straight line from `start` to `end` over so many updates, and level after that."""

    start: float = Field(ge=0)
    end: float = Field(ge=0)
    updates: int = Field(ge=1)

    def at(self, done: int) -> float:
        return self.start + (self.end - self.start) * min(done / self.updates, 1.0)

    def times(self, factor: float) -> Self:
        return self.model_copy(update={"start": self.start * factor, "end": self.end * factor})


def _level(value: Any) -> Any:
    if isinstance(value, dict | Schedule):
        return value
    if type(value) not in (int, float) or not 0 <= value < float("inf"):
        raise ValueError(f"should be a number from 0, or a table of start, end and updates, not {value!r}")
    return {"start": value, "end": value, "updates": 1}


Scheduled = Annotated[Schedule, BeforeValidator(_level)]


class CreditConfig(Credit):
    anchor: Literal["state", "episode", "prompt"] = "state"
    group_by: Literal["deal", "opponent", "mixed"] = "deal"
    rule: Component | None = omitted_at(None)
    """The user's own credit."""

    def chosen(self) -> Credit | CreditRule:
        """Return the credit to use. A subclass of `Credit` takes from here the keys that it does not set."""
        values = vars(self)  # a key counts as used once the credit is applied, not here
        if values["rule"] is None:
            return self
        rule: Credit | CreditRule = build("credit", values["rule"], {}, ["advantages"], function=True)
        if isinstance(rule, Credit):
            keys = self.changed_from({}).keys() - rule.model_fields_set
            rule = rule.model_copy(update={key: values[key] for key in keys})
            share_tracking(self, rule)
        return rule

    def changed_from(self, preset: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keys of `Credit` whose values here are not those of the preset."""
        values, defaults = vars(self), vars(CreditConfig(**preset))
        return {key: values[key] for key in Credit.model_fields if values[key] != defaults[key]}


class LossConfig(TrackedSettings):
    clip: float = Field(default=0.2, gt=0)
    dual_clip: float = Field(default=3.0, gt=1)
    kl: Scheduled = Field(default=0.0, validate_default=True)
    entropy: Scheduled = Field(default=0.05, validate_default=True)
    prediction: Scheduled | None = Field(default=None, exclude_if=lambda weight: weight is None)
    """The weight of predicting what the player is told next."""
    reflections: bool = True
    """False masks their gradients, which shows what training them adds."""
    importance_cap: float = Field(default=2.0, ge=1, le=1e6)
    """On the weight of a token that a server drew: the learner's probability over the server's."""
    terms: dict[str, Component] = Field(default_factory=dict, exclude_if=lambda terms: not terms)
    """The user's own, by name. One with the name of a term of ours takes its place."""

    def total(self) -> Loss:
        """Return the sum of all the terms."""
        terms = {
            name: build("loss term", t, {}, ["__call__"], function=True) for name, t in self.terms.items()
        }
        # The keys of a built-in term that `terms` replaces stay unread, and are reported as unused.
        loss = Loss() if "ppo" in terms else ppo(self.clip, self.dual_clip)
        if "kl" not in terms and (self.kl.start or self.kl.end):
            loss += kl(self.kl.at)
        if "entropy" not in terms:
            loss += entropy(self.entropy.at)
        if "prediction" not in terms and (weight := self.prediction) and (weight.start or weight.end):
            loss += prediction(weight.at)
        return loss + Loss(**terms)


class OptimizerConfig(TrackedSettings):
    tune: Literal["lora", "full"] = "lora"
    learning_rate: Scheduled | None = None
    rank: int = Field(default=8, ge=1, le=1024)
    alpha: float = Field(default=16.0, gt=0)
    top_layers: int | None = Field(default=None, ge=1)
    """A new LoRA is on so many of the last layers. By default it is on all."""
    roles: list[str] = Field(default_factory=list, max_length=16, exclude_if=lambda roles: not roles)
    """The calls of each of these roles have a LoRA of their own."""
    whiten: bool = False
    """Scale a LoRA's steps by its inputs. It then takes a far higher learning rate."""
    algorithm: Literal["adamw", "muon"] = Field(default="adamw", exclude_if=lambda name: name == "adamw")
    """Muon steps the layers' matrices, and leaves all other weights to AdamW."""
    beta1: float = Field(default=0.9, ge=0, lt=1)
    beta2: float = Field(default=0.99, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    epochs: int = Field(default=1, ge=1, le=100)
    minibatches: int = Field(default=1, ge=1)
    """Optimiser steps in one epoch. Groups stay whole."""
    token_budget: int = Field(default=2048, ge=1)
    """Tokens in one forward and backward pass. It bounds memory, and does not change the gradient."""
    gradient_checkpointing: bool = False
    fsdp: bool = False
    """Under torchrun, each process holds a shard of the layers, their gradients and their moments."""

    @field_validator("roles")
    @classmethod
    def _check_roles(cls, roles: list[str]) -> list[str]:
        for role in roles:
            if not re.fullmatch("[a-z0-9_-]{1,64}", role):
                raise ValueError(
                    f"a role names a folder, so use only a to z, digits, _ and -, not {role!r:.60}"
                )
        return sorted(set(roles))

    @property
    def rates(self) -> Schedule:
        return self.learning_rate or Schedule(**_level(LEARNING_RATES[self.tune]))


class Recipe(TrackedSettings):
    """How to learn from logs: all that `trainer update` needs."""

    command: ClassVar[Command] = "update"
    agent: PlayerConfig
    method: Component = "mage"
    seed: int = 0
    checkpoint_every: int = Field(default=50, ge=1)
    keep_checkpoints: int = Field(default=5, ge=0)
    tensorboard: bool = False
    accept_code_changes: bool = Field(default=False, exclude=True)
    credit: CreditConfig = CreditConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()

    @model_validator(mode="before")
    @classmethod
    def _apply_method(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        method, credit = _preset_name(settings.get("method")), settings.get("credit", {})
        if isinstance(credit, str):
            raise ValueError(f"credit is a table; name your own in it, as in credit.rule = {credit!r}")
        if type(credit) in (Credit, CreditConfig):
            credit = {key: getattr(credit, key) for key in credit.model_fields_set}
        elif callable(as_rule(credit)):
            credit = {"rule": credit} | {
                k: getattr(credit, k) for k in ("anchor", "group_by") if hasattr(credit, k)
            }
        if isinstance(credit, dict):
            settings = settings | {"credit": PRESETS.get(method, {}) | credit}
        if method not in ONE_EPISODE_METHODS or "episodes" not in cls.model_fields:
            return settings
        if settings.get("episodes", 1) != 1:
            raise ValueError(f"episodes: {method} trains on single episodes; set it to 1, or leave it out")
        return settings | {"episodes": 1}

    def resolved(self, origin: Origin | None = None) -> Self:
        """Return a copy with whole paths, after all the checks that need no model.

        `origin` says which file the paths start from. By default they start from the working folder.

        Raises:
            MageError: A key has a mistake, or two do not fit together.
        """
        origin = origin or Origin()
        reload_edited()
        if self.tensorboard and not find_spec("tensorboard"):
            raise MageError(f"{origin.name}: tensorboard needs its package: pip install tensorboard")
        if self.optimizer.fsdp and self.optimizer.tune != "full":
            raise MageError(f"{origin.name}: optimizer.fsdp is for tune = 'full'; a LoRA has little to shard")
        if self.optimizer.algorithm == "muon" and (self.optimizer.tune != "full" or self.optimizer.fsdp):
            need = "so it needs tune = 'full' and no fsdp"
            raise MageError(f"{origin.name}: optimizer.algorithm = 'muon' steps whole matrices, {need}")
        with at(f"{origin.name}: agent"):
            agent = self.agent.resolved(PlayerConfig(), origin.of("agent"))
            if agent.kind != "local" and not (agent.kind == "served" and self._may_be_served()):
                advice = f"; method = {PLAYBOOK!r} needs no weights" * (agent.kind == "served")
                what = "an external" if agent.kind == "external" else f"a {agent.kind}"
                raise MageError(f"only a local model can be trained, and this is {what} player{advice}")
            if self._explores() and (agent.temperature == 0 or agent.top_k == 1):
                raise MageError(
                    "greedy play explores nothing; train with a temperature above 0 and no top_k of 1"
                )
            if self.optimizer.tune == "full":
                if self.optimizer.top_layers or self.optimizer.whiten:
                    raise MageError(
                        "optimizer.top_layers and optimizer.whiten are for a LoRA, not full tuning"
                    )
                if self.optimizer.roles:
                    raise MageError("optimizer.roles gives each role a LoRA, so it needs tune = 'lora'")
                if agent.adapter:
                    raise MageError("full tuning starts from a whole model, and this agent has an adapter")
                if agent.dtype not in ("auto", "float32"):
                    raise MageError(f"full tuning needs float32: small steps vanish in {agent.dtype}")
                agent = agent.model_copy(update={"dtype": "float32"})
        with at(origin.name):
            for table in ("serving", "population"):
                if self.optimizer.roles and getattr(self, table, None):
                    raise MageError(f"[{table}] takes one LoRA for all calls; leave optimizer.roles out")
            return self.model_copy(update={"agent": agent, **self._resolved_components(origin)})

    def _explores(self) -> bool:
        """Return whether the run learns from how the agent's own matches differ."""
        return True

    def _may_be_served(self) -> bool:
        """Return whether the method can leave the model's weights alone."""
        return names_playbook(self.method)

    def _resolved_components(self, origin: Origin) -> dict[str, Any]:
        with at("method"):
            method = origin.of("method").spec(self.method)
            method = PLAYBOOK if names_playbook(method) else _preset_name(method) or method
            if self.command != "run" and not _preset_name(method):
                raise MageError(
                    f"`trainer {self.command}` takes only {', '.join(sorted(PRESETS))}, not {method!r:.60}; "
                    "any other method needs `trainer run`"
                )
        with at("credit"):
            credit = self.credit.model_copy(
                update={"rule": origin.of("credit", "rule").spec(self.credit.rule)}
            )
            changed = credit.changed_from(PRESETS.get(_preset_name(method), {}))
            if not isinstance(credit.chosen(), Credit) and changed:
                raise MageError(f"{min(changed)} is a key of our own rule, and yours would ignore it")
        with at("loss.terms"):
            terms = {name: origin.of("loss", "terms", name).spec(t) for name, t in self.loss.terms.items()}
            (loss := self.loss.model_copy(update={"terms": terms})).total()
        return {"method": method, "credit": credit, "loss": loss}


def _preset_name(method: object) -> str:
    """Return the name of the preset that `method` is, however its spec is written, or else nothing."""
    return name if (name := _bare_name(method)) in PRESETS else ""


def names_playbook(method: object) -> bool:
    return _bare_name(method) == PLAYBOOK


def _bare_name(method: object) -> str:
    return method.replace(" ", "").removesuffix("()") if isinstance(method, str) else ""


def parse[Parsed: Recipe](schema: type[Parsed], settings: dict[str, Any], origin: Origin) -> Parsed:
    agent = settings.get("agent")
    if isinstance(agent, dict) and origin.of("agent", "agent").is_typed:
        # A trained agent that is named on the command line takes the place of the file's weights.
        replaced = {key for key in ("model", "adapter") if not origin.of("agent", key).is_typed}
        settings = settings | {"agent": {key: agent[key] for key in agent.keys() - replaced}}
    with explained(schema, origin.name):
        return schema.model_validate(settings).resolved(origin)
