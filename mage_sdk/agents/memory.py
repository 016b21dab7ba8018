"""What a player remembers. It is immutable, so a call that fails or is cancelled changes nothing."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from mage_sdk.agents.drafts import Draft
from mage_sdk.messages import Message
from mage_sdk.support.errors import MageError
from mage_sdk.support.rewards import add_reward

MemoryMode = Literal["reflection", "history", "both", "none"]
MOST_OLD_NEWS = 256
"""Carried into a new episode. News piles up only while a player is never asked."""
MOST_IDS = 256
MAX_LATE_REWARDS = 256


class Turn(BaseModel):
    """Something that the player was told, and its reply."""

    model_config = ConfigDict(frozen=True)

    told: Message
    reply: Message
    listed: tuple[str, ...] | None = None
    """The actions, if `told` lists them."""
    is_note: bool = False
    episode: int = 0


class Memory(BaseModel):
    """What a player remembers. It is immutable: each method returns a changed copy.

    Save it with `model_dump_json` at any time, and pass it to `agent.player(recall=…)` to go on.

    Attributes:
        format: The version of this schema.
        reflections: The notes, oldest first.
        turns: What the player was told and what it replied, as far as that is still in its context.
        news: What the player has yet to be told.
        episode: The present episode, from 0.
        reward: What this episode has earned so far.
        calls: How many calls the player has made. Each call's seed comes from it.
        draft: This episode so far, if it is being recorded.
        ids: The ids of the last recorded episodes with their numbers, so that a late reward can find one.
        late_rewards: The hashes of the last late rewards, so that a repeated delivery is ignored.
        advice: The strategies that the agent's graph gave for this episode, or None before its first move.
        seen: The newest observations, by which a graph knows the next episode's task.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    reflections: tuple[str, ...] = ()
    turns: tuple[Turn, ...] = ()
    news: tuple[str, ...] = ()
    episode: int = 0
    reward: float = 0.0
    calls: int = 0
    draft: Draft | None = Field(default=None, exclude_if=lambda draft: draft is None)
    ids: tuple[tuple[str, int], ...] = Field(default=(), exclude_if=lambda ids: not ids)
    late_rewards: tuple[int, ...] = Field(default=(), exclude_if=lambda hashes: not hashes)
    advice: tuple[str, ...] | None = Field(default=None, exclude_if=lambda advice: advice is None)
    seen: str = Field(default="", exclude_if=lambda seen: not seen)

    def notes_outside_turns(self) -> tuple[str, ...]:
        """Return the notes that a prompt must restate, since the turns that hold them are gone."""
        inside = sum(turn.is_note for turn in self.turns)
        return self.reflections[: len(self.reflections) - inside]

    def last_listed(self) -> tuple[str, ...] | None:
        """Return the actions that a turn last listed, or None if none did."""
        return next((turn.listed for turn in reversed(self.turns) if turn.listed), None)

    def told(self, text: str, reward: float = 0.0) -> Self:
        """Return a copy with `text` added to the news, and `reward` to the episode's total."""
        if not (text or reward):
            return self
        news = (*self.news, text) if text else self.news
        return self.model_copy(update={"news": news, "reward": add_reward(self.reward, reward)})

    def answered(self, turn: Turn, note: str | None = None) -> Self:
        """Return a copy in which `turn` has taken in the news, and `note` has joined the notes."""
        reflections = (*self.reflections, note) if note else self.reflections
        return self.model_copy(
            update={
                "turns": (*self.turns, turn),
                "news": (),
                "reflections": reflections,
                "calls": self.calls + 1,
            }
        )

    def drafted(self, change: Callable[[Draft], Draft]) -> Self:
        """Return a copy with `change` applied to the record of this episode, if there is one."""
        return self.model_copy(update={"draft": change(self.draft)}) if self.draft else self

    def with_id(self, id_: str) -> Self:
        """Return a copy that knows the last episode by this id."""
        return self.model_copy(update={"ids": (*self.ids, (id_, self.episode - 1))[-MOST_IDS:]})

    def with_late_reward(self, reward_hash: int) -> Self:
        """Return a copy with `reward_hash` added to `late_rewards`."""
        return self.model_copy(update={"late_rewards": (*self.late_rewards, reward_hash)[-MAX_LATE_REWARDS:]})

    def episodes_since(self, episode: int | str) -> int:
        """Return how long ago an episode was, given its number or its id. The present one is 0 ago.

        Raises:
            MageError: There is no such episode.
        """
        if isinstance(episode, str):
            for id_, number in self.ids:
                if episode.startswith(id_):  # a recorder adds its subject's part
                    return self.episode - number
            raise MageError(f"none of this memory's last {MOST_IDS} recorded episodes is {episode!r:.60}")
        if type(episode) is not int or abs(episode) > self.episode:
            raise MageError(f"there is no episode {episode!r:.60}; the present one is {self.episode}")
        return -episode if episode < 0 else self.episode - episode

    def episodes_held(self) -> int:
        """Return the number of episodes that the turns cover, or of notes, whichever is more."""
        return max(len({turn.episode for turn in self.turns}), len(self.reflections))

    def newest(self, count: int) -> Self:
        """Return a copy with only the turns of the last `count` episodes, and the last `count` notes."""
        kept = sorted({turn.episode for turn in self.turns})[-count:]
        turns = tuple(turn for turn in self.turns if turn.episode >= kept[0])
        return self.model_copy(update={"turns": turns, "reflections": self.reflections[-count:]})

    def for_next_episode(self, mode: MemoryMode) -> Self:
        """Return a copy for the start of the next episode, without what `mode` does not keep."""
        update: dict[str, object] = {"episode": self.episode + 1, "reward": 0.0, "advice": None}
        update["news"] = self.news[-MOST_OLD_NEWS:]
        if mode in ("reflection", "none"):
            update |= {"turns": (), "news": ()}
        return self.model_copy(update=update)

    def halved(self, attempts: int = 0) -> tuple[Self, int]:
        """Return a copy without the older half of the turns, else of the news, else of the notes.

        The number of items that went is returned too. Half goes at once, so that the calls that follow
        share a prefix again. The last `attempts` turns belong to the present move: when they go, its
        question is told again.
        """
        if 0 < len(self.turns) <= attempts:
            question = "\n".join((self.turns[0].told.content, *self.news))
            return self.model_copy(update={"turns": (), "news": (question,)}), len(self.turns)
        for name, keep in (("turns", attempts), ("news", 1), ("reflections", 0)):
            items = getattr(self, name)
            if len(items) > keep:
                dropped = (len(items) - keep + 1) // 2
                return self.model_copy(update={name: items[dropped:]}), dropped
        return self, 0
