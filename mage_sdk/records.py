"""The transcript of a meta-episode: all that the arena and the trainer agree on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from mage_sdk.messages import Distribution, Message, Role, ToolCall

Deals = Literal["fresh", "replay"]
Decide = Literal["generate", "choose", "lead", "reply", "score"]
CallKind = Literal["play", "reflect"]


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(slots=True)
class Played:
    """One seat's move. `action` is None where a single player lost its turn."""

    seat: int
    seen: str
    action: str | None
    message: str | None = None


@dataclass(slots=True)
class Step:
    moves: list[Played]
    rewards: list[float]


class Episode(Record):
    steps: list[Step]
    rewards: list[float]
    """Each seat's total. After a forfeit, it is not the sum over the steps."""
    outcomes: list[str]
    """What each seat was told at the end."""
    forfeits: list[int] = Field(default_factory=list)
    successes: list[int] = Field(default_factory=list)
    """The seats that won, or solved the task."""
    cut: bool = False
    """The cap on turns ended it."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """The game's own."""


class Prompt(Record):
    """A prompt, as what it adds to the prompt and reply of the call `after`."""

    after: int | None = None
    shared_messages: int = 0
    shared_characters: int = 0
    """Of the message that follows the shared ones. The first of `messages` continues them."""
    messages: list[tuple[Role, str]]
    shared_ids: int = 0
    ids: list[int] | None = None

    def can_follow(self, calls: Sequence[Call], index: int) -> bool:
        whole, partial = self.shared_messages, bool(self.shared_characters)
        if self.after is None:
            return not (whole or partial or self.shared_ids)
        if not 0 <= self.after < index or (partial and not self.messages):
            return False
        earlier = calls[self.after].prompt
        return 0 <= whole <= earlier.shared_messages + len(earlier.messages) + 1 - partial


class Call(Record):
    """One request to a model, with its reply."""

    seat: int
    kind: CallKind
    role: str | None = Field(default=None, exclude_if=lambda role: role is None)
    """The name that a strategy gave to this kind of call."""
    episode: int
    """For a reflection, the episode that follows it."""
    step: int | None = None
    """The step that this call was to decide. After a forfeit, that step was never played."""
    anchor: str
    decide: Decide
    prompt: Prompt
    dropped: int = 0
    """How many old turns or notes were dropped so that this prompt would fit."""
    reply: str
    action: str | None = None
    """The move, or the note of a reflection."""
    fault: str | None = None
    """Why the reply was invalid."""
    tool_calls: tuple[ToolCall, ...] = Field(default=(), exclude_if=lambda calls: not calls)
    """The tools that the reply called in place of a move, with their results."""
    truncated: bool = False
    policy: str
    sampling: Sampling
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cache_write_tokens: int = Field(default=0, exclude_if=lambda count: not count)
    """How many of `prompt_tokens` were written to the provider's prompt cache."""
    seconds: float | None = None
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    distribution: Distribution | None = None
    choice_ids: list[list[int]] | None = None
    restricted_from: int | None = None
    allowed_ids: list[list[int] | None] | None = Field(default=None, exclude_if=lambda ids: ids is None)

    @property
    def valid(self) -> bool:
        return self.fault is None


class Failure(Record):
    kind: str
    """The name of the exception's class."""
    message: str
    seat: int | None = Field(default=None, exclude_if=lambda seat: seat is None)
    """The seat whose player raised the exception. None if the game raised it, and in older logs."""


class Transcript(Record):
    """The record of one meta-episode. It is what the arena logs, and what the trainer learns from.

    Attributes:
        format: The version of this schema.
        match: The match's id.
        game: The game's spec, without the folder of its file.
        reward_range: The lowest and the highest total of one episode.
        players: Their names, in seat order.
        deal: The seed of the chance events.
        seed: The seed of the players' own draws.
        deals: Whether each episode was dealt afresh, or replayed.
        tags: The labels that the plan gave.
        episodes: Each one's steps, rewards and outcomes.
        calls: Every request to a model, with its reply.
        error: Set if the match broke off. It then holds the episodes that had ended, and counts for nothing.
    """

    format: Literal[1] = 1
    match: str
    game: str
    reward_range: tuple[float, float]
    players: list[str]
    deal: int
    seed: int
    deals: Deals
    tags: dict[str, int | str] = Field(default_factory=dict)
    episodes: list[Episode]
    calls: list[Call] = Field(default_factory=list)
    error: Failure | None = None

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        seats = len(self.players)
        if not self.reward_range[0] < self.reward_range[1]:
            raise ValueError("its reward range is empty")
        if not seats or not (self.episodes or self.error):
            raise ValueError("it has no players or no episodes")
        if self.error and self.error.seat not in (None, *range(seats)):
            raise ValueError("error.seat is out of range")
        for episode in self.episodes:
            if len(episode.rewards) != seats or len(episode.outcomes) != seats:
                raise ValueError("an episode does not have one reward and one outcome for each seat")
            for step in episode.steps:
                if len(step.rewards) != seats:
                    raise ValueError("a step does not have one reward for each seat")
                for move in step.moves:
                    if not 0 <= move.seat < seats:
                        raise ValueError("a move belongs to no seat")
        for index, call in enumerate(self.calls):
            if not 0 <= call.seat < seats or not (self.error or 0 <= call.episode < len(self.episodes)):
                raise ValueError(f"call {index} belongs to no seat or episode")
            if not call.prompt.can_follow(self.calls, index):
                raise ValueError(f"the prompt of call {index} does not follow an earlier call")
            if call.token_ids and call.logprobs and len(call.token_ids) != len(call.logprobs):
                raise ValueError(f"call {index} does not have one log-probability for each token")
            if call.allowed_ids and len(call.allowed_ids) != len(call.token_ids or ()):
                raise ValueError(f"call {index} does not say what was allowed for each token")
        return self

    @property
    def rewards(self) -> list[list[float]]:
        """The total rewards, by episode and then by seat."""
        return [episode.rewards for episode in self.episodes]

    def prompts(self) -> Iterator[list[Message]]:
        """Yield each call's whole prompt, as messages."""
        return whole_prompts(self.calls)

    def prompt_ids(self) -> Iterator[list[int] | None]:
        """Yield each call's whole prompt as token ids, or None where the model gave none."""
        return whole_prompt_ids(self.calls)


def whole_prompts(calls: Sequence[Call]) -> Iterator[list[Message]]:
    contexts = _Contexts[Message](calls)
    for index, call in enumerate(calls):
        prompt, earlier = call.prompt, contexts.before(index)
        new = list(prompt.messages)
        if prompt.shared_characters:
            start = earlier[prompt.shared_messages].content[: prompt.shared_characters]
            new[0] = (new[0][0], start + new[0][1])
        messages = earlier[: prompt.shared_messages] + [Message(role=r, content=text) for r, text in new]
        contexts.after[index] = [*messages, Message(role="assistant", content=call.reply)]
        yield messages


def whole_prompt_ids(calls: Sequence[Call]) -> Iterator[list[int] | None]:
    contexts = _Contexts[int](calls)
    for index, call in enumerate(calls):
        prompt, earlier = call.prompt, contexts.before(index)
        ids = None if prompt.ids is None else earlier[: prompt.shared_ids] + prompt.ids
        contexts.after[index] = (ids or []) + (call.token_ids or [])
        yield ids


class _Contexts[Item]:
    """Holds each call's prompt and reply only until the last call that follows it, to bound memory."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.after: dict[int, list[Item]] = {}
        self._follows = [call.prompt.after for call in calls]
        self._last_follower = {earlier: index for index, earlier in enumerate(self._follows)}

    def before(self, index: int) -> list[Item]:
        if (earlier := self._follows[index]) is None:
            return []
        return self.after.pop(earlier) if self._last_follower[earlier] == index else self.after[earlier]
