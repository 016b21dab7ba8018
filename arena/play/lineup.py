"""Gets players ready: opens the models that they name, has each answer one call, and seats them."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from time import monotonic
from typing import Any, Protocol

from arena.config.player import PlayerConfig
from arena.config.schedule import Fixture, plan_of
from arena.config.tournament import Config, at
from arena.play.budget import OverBudget
from mage_sdk import (
    Agent,
    LocalModel,
    MageError,
    Message,
    Model,
    Reply,
    Request,
    ServedModel,
    Transcript,
)
from mage_sdk._internal import (
    LocalSettings,
    Meter,
    OutOfQuota,
    Prices,
    ServedSettings,
    Settings,
    Throttle,
    resolved_settings,
    share_limits,
    without_thinking,
)
from mage_sdk.match.many import play_in_worker

FIRST_PROMPT = [Message(role="user", content="Say OK.")]
REFLECTION_PROMPT = [
    Message(
        role="user", content="You lost a game of poker by bluffing. Write a short note for the next game."
    )
]
FIRST_CHOICES = ("north", "south")
"""No model says these unless its server holds it to them."""
_ABOUT_A_MODEL = ("chooses", "leads", "name", "provider", "base_url")


class Lineup(Protocol):
    """A tournament's players, in this process or on a cluster."""

    policies: dict[str, str]

    @property
    def workers(self) -> int:
        """How many processes play."""

    async def play(self, fixture: Fixture) -> Transcript | None:
        """Play one match. Return None if the budget or the workers ran out, which is no player's error."""


class LocalLineup:
    workers = 1

    def __init__(self, config: Config, models: Mapping[str, Model]) -> None:
        self.policies = policies_of(models)
        self._config = config
        self._players = {
            name: player.without_model() or Agent(_Timed(models[name]), **player.settings())
            for name, player in config.everyone.items()
        }

    async def play(self, fixture: Fixture) -> Transcript | None:
        transcript, error = await play_in_worker(plan_of(self._config, fixture, self._players))
        return None if isinstance(error, OverBudget) else transcript


@asynccontextmanager
async def open_models(
    players: Mapping[str, PlayerConfig],
    meter_of: Callable[[str], Meter] = lambda name: nullcontext,
    bases: Mapping[str, LocalModel] | None = None,
) -> AsyncIterator[dict[str, Model]]:
    """Open each player's model. Those on one base share its weights, and those on one endpoint its limits.

    `bases` are models to use again, by `base_key`.
    """
    bases = dict(bases or {})
    models: dict[str, LocalModel | ServedModel] = {}
    throttles = {endpoint: Throttle(*limits) for endpoint, limits in limits_by_endpoint(players).items()}
    # Servers first: a refused key should not wait for gigabytes of weights.
    for name, player in sorted(players.items(), key=lambda entry: entry[1].kind != "served"):
        with at(f"player {name}"):
            if player.model and player.kind == "served":
                models[name] = share_limits(served_of(player), throttles[endpoint_of(player)], meter_of(name))
            elif player.model:
                base = bases.setdefault(base_key(player), base_of(player))
                models[name] = base.with_adapter(player.adapter) if player.adapter else base
    async with AsyncExitStack() as stack:
        for name, model in models.items():
            with at(f"player {name}"):
                await stack.enter_async_context(model)
                await _try_one_call(model, players[name])
        yield dict(models)


def served_of(player: PlayerConfig) -> ServedModel:
    """Return the player's served model. This reads its key, and sends nothing."""
    return ServedModel(str(player.model), **_keys(player, ServedSettings), **_keys(player, Prices))


def base_of(player: PlayerConfig) -> LocalModel:
    return LocalModel(str(player.model), **_keys(player, LocalSettings))


def base_key(player: PlayerConfig) -> str:
    """Return a key that is the same for local players who can share their weights."""
    return repr((player.model, dict(resolved_settings(base_of(player)))))


def policies_of(models: Mapping[str, Model]) -> dict[str, str]:
    """Return the policy of each model that has an id before it is called."""
    return {name: policy for name, model in models.items() if (policy := getattr(model, "policy", ""))}


def endpoint_of(player: PlayerConfig) -> tuple[str | None, str | None]:
    return player.base_url, player.api_key_env


def limits_by_endpoint(
    players: Mapping[str, PlayerConfig],
) -> dict[tuple[str | None, str | None], tuple[int, float | None]]:
    """Return the strictest `max_concurrency` and `requests_per_minute` of each endpoint's players."""
    sharing: dict[tuple[str | None, str | None], list[PlayerConfig]] = {}
    for player in players.values():
        sharing.setdefault(endpoint_of(player), []).append(player)
    return {
        endpoint: (
            min(player.max_concurrency for player in own),
            min((p.requests_per_minute for p in own if p.requests_per_minute), default=None),
        )
        for endpoint, own in sharing.items()
    }


def _keys(player: PlayerConfig, schema: type[Settings]) -> dict[str, Any]:
    return {key: getattr(player, key) for key in schema.model_fields}


async def _try_one_call(model: LocalModel | ServedModel, player: PlayerConfig) -> None:
    """Make one call with the player's own settings, since a server may refuse those."""
    served = isinstance(model, ServedModel)
    held = served and model.chooses and player.decide in (None, "choose")
    request = Request(
        FIRST_PROMPT,
        max_tokens=player.max_tokens if served else 1,
        temperature=player.temperature,
        top_p=player.top_p,
        top_k=player.top_k,
        thinking=player.thinking,
        choices=FIRST_CHOICES if held else None,
        seed=0,
    )
    try:
        reply = await model.complete(request)
        if served:
            _check_reply_limit(reply, "max_tokens", player.max_tokens)
            await _try_reflection(model, player, request)
    except OutOfQuota, OverBudget:
        return  # this player is set aside, and the others play
    if held and reply.choice is None and not (reply.truncated or reply.refusal):
        raise MageError("its server ignores the limit to choices; check server, or set decide = 'generate'")


async def _try_reflection(model: Model, player: PlayerConfig, request: Request) -> None:
    """Request a reflection, if the player writes any under a lower limit than `request` has tested."""
    limit = player.reflection.max_tokens
    if player.memory in ("reflection", "both") and limit < request.max_tokens:
        reflection = replace(
            request, messages=REFLECTION_PROMPT, max_tokens=limit, choices=None, role="reflect"
        )
        _check_reply_limit(await model.complete(reflection), "reflection.max_tokens", limit)


def _check_reply_limit(reply: Reply, key: str, limit: int) -> None:
    if reply.truncated and not without_thinking(reply.text):
        raise MageError(
            f"its reasoning used up {key} = {limit} before any answer; raise {key}, or set thinking = false"
        )


class _Timed:
    """Gives a latency to the replies of a model that measures none."""

    def __init__(self, model: Model) -> None:
        self._model = model
        vars(self).update({key: getattr(model, key) for key in _ABOUT_A_MODEL if hasattr(model, key)})

    async def complete(self, request: Request) -> Reply:
        started = monotonic()
        reply = await self._model.complete(request)
        return replace(reply, seconds=round(monotonic() - started, 4)) if reply.seconds is None else reply
