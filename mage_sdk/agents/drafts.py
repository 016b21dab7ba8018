"""The record of an application's episode. It travels in the player's memory until the episode ends."""

from dataclasses import dataclass, replace
from secrets import token_hex
from time import time_ns
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from mage_sdk.agents.call_log import CallLog
from mage_sdk.games.protocol import Move
from mage_sdk.messages import Reply, Request
from mage_sdk.records import Call, Played, Step
from mage_sdk.support.rewards import add_reward


@dataclass(frozen=True)
class EndedEpisode:
    """An episode that a recording player has ended, for `arena.Recorder.add`."""

    id: str
    calls: tuple[Call, ...]
    steps: tuple[Step, ...]
    outcome: str
    reward: float | None
    """The total, or None if it is not known yet."""
    observed: float = 0.0
    """What it had earned before it ended, which is a part of a total that is not known yet."""

    def paid(self, reward: float) -> Self:
        """Return a copy with a late `reward` added. That settles a total that was not known."""
        return replace(self, reward=add_reward(self.observed if self.reward is None else self.reward, reward))


class Draft(BaseModel):
    """The calls and steps of the present episode. They begin with the reflection on the one before."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str | None = None
    """Given at the first step, so an episode that is ended again from a saved memory is the same one."""
    calls: tuple[Call, ...] = ()
    steps: tuple[Step, ...] = ()

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if not all(call.prompt.can_follow(self.calls, index) for index, call in enumerate(self.calls)):
            raise ValueError("a prompt does not follow an earlier call")
        return self

    def asked(self, seen: str) -> Self:
        step = Step([Played(0, seen, None)], [0.0])
        return self.model_copy(update={"id": self.id or _new_id(), "steps": (*self.steps, step)})

    def rejected(self, back: int, reason: str) -> Self:
        calls = list(self.calls)
        if back:
            calls[-back] = calls[-back].model_copy(update={"fault": reason})
        return self.model_copy(update={"calls": tuple(calls)})

    def moved(self, move: Move) -> Self:
        return self._last_step(moves=[Played(0, self.steps[-1].moves[0].seen, move.action, move.message)])

    def paid(self, reward: float) -> Self:
        return (
            self._last_step(rewards=[add_reward(self.steps[-1].rewards[0], reward)]) if self.steps else self
        )

    def ended(self, outcome: str, reward: float | None, observed: float) -> EndedEpisode:
        return EndedEpisode(self.id or _new_id(), self.calls, self.steps, outcome, reward, observed)

    def _last_step(self, **changes: Any) -> Self:
        return self.model_copy(update={"steps": (*self.steps[:-1], replace(self.steps[-1], **changes))})


class DraftLog:
    """Adds one player's calls to its drafts. It keeps the last prompt, which a draft holds only as deltas."""

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._call_log = CallLog(0, self._calls)

    def added(self, draft: Draft, request: Request, reply: Reply, **facts: Any) -> Draft:
        """Return a copy of `draft` with this call at its end."""
        if not (draft.calls and self._calls and draft.calls[-1].prompt is self._calls[-1].prompt):
            self._calls = list(draft.calls)
            self._call_log = CallLog.resumed(self._calls)
        self._call_log.step = len(draft.steps) - 1
        self._call_log.add(request, reply, episode=0, **facts)
        return draft.model_copy(update={"calls": draft.calls + tuple(self._calls[-1:])})


def _new_id() -> str:
    """Return a random id. Ids sort by time."""
    return f"{time_ns():016x}{token_hex(4)}"
