"""Defines what a game is. `docs/games.md` shows how to write one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Generic, Literal, Protocol

from typing_extensions import TypeVar

Value = TypeVar("Value", default=object, covariant=True)


@dataclass(slots=True)
class Observation:
    """What one seat sees at its turn, or at the end of an episode.

    Attributes:
        text: What is new since this seat last acted or, at the end, the outcome.
        actions: The legal actions, or None if any text may be tried.
        anchor: A name for the state that the seat sees, by which credit groups moves. By default it is
            `text`.
        view: What the seat may see, as data for bots.
        aliases: Other words for actions, such as `{"fold": "pass"}`.
        verbatim: Whether the game parses a reply itself. If no actions are listed, the action is then the
            whole reply without its thinking, and the prompt asks for no `<action>` tag.
    """

    text: str
    actions: Sequence[str] | None = None
    anchor: str | None = None
    view: Any = None
    aliases: Mapping[str, str] | None = None
    verbatim: bool = False


@dataclass(slots=True)
class Move(Generic[Value]):
    """What a player does in one turn.

    Attributes:
        action: The action, or None if the player gave no valid reply. A game never receives None.
        message: What the player says with it. It reaches the game only if that has `talk = True`.
        truncated: Whether the action is a whole reply that the limit on tokens cut short.
        value: The checked instance of the `output` that was asked for. The action is then its JSON.
        refusal: If the action is None because the model refused or a content filter blocked its reply, the
            text of that refusal.
    """

    action: str | None
    message: str | None = None
    truncated: bool = field(default=False, compare=False, repr=False)
    value: Value | None = field(default=None, compare=False, repr=False)
    refusal: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Tile:
    """One cell of a board, or one card, in a `Picture`.

    Attributes:
        text: What is written on it.
        tone: Its colour. "first" and "second" are the seats' colours, and "solid" is a wall.
    """

    text: str = ""
    tone: Literal["plain", "muted", "solid", "first", "second", "good", "bad"] = "plain"


@dataclass(frozen=True, slots=True)
class Picture:
    """A drawing of a state, which its `draw` returns for the replay.

    It may show what no seat sees.

    Attributes:
        rows: The tiles, row by row.
        style: Whether the tiles are drawn as the cells of a "board" or as "cards".
        labels: One label for each row, or none at all.
        caption: A line of text that goes with the picture.
    """

    rows: Sequence[Sequence[Tile]]
    style: Literal["board", "cards"] = "board"
    labels: Sequence[str] = ()
    caption: str = ""


class State(Protocol):
    """One episode in progress, as `Game.start` returns it.

    A state may also have these methods:

    - `succeeded(seat)` says at the end whether that seat won or solved the task. By default, a total above
      the middle of `reward_range` is a success.
    - `metrics()` returns numbers by name for the log, at the end.
    - `close()` is called when the episode ends, however it ends.
    """

    @property
    def to_act(self) -> tuple[int, ...]:
        """The seats that move next: several in a simultaneous move, none at the end."""

    def observe(self, seat: int) -> Observation:
        """Show a seat what it sees now, without changing the state.

        Args:
            seat: A seat in `to_act` or, at the end, any seat. Seats are numbered from 0.

        Returns:
            What is new to that seat and its legal actions or, at the end, the outcome.
        """

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        """Play one turn.

        Args:
            moves: The move of each seat in `to_act`, by seat.

        Returns:
            The reward of every seat for this turn alone, in seat order.

        Raises:
            InvalidMove: A move is not allowed. The state must be left as it was.
        """


class Game(Protocol):
    """The rules of a game. One instance is shared by all matches, so it must never change.

    Any class with these members is a game. It may also have these attributes:

    - `talk`: if true, moves keep their `message`.
    - `blocks`: if true, its methods and those of its states run off the event loop.
    - `zero_sum`: whether the totals of the seats always have the same sum. Only then does a forfeit in a game
      of two pay the other seat. By default it is true if `reward_range` is (-x, x) or (0, 1).
    - `max_turns`: the cap on an episode's steps, which is 10,000 by default.
    - `bots`: its bots by name.
    - `pool`: the weights, by spec, of the bots to train against.
    - `draw_task(rng)`: draws what stays the same for a whole match, such as a bandit's chances. Each episode
      then starts with `start(rng, task)`, and must leave the task as it is.
    - `goals_reached(state)`: lists the goals that an episode reached, for hindsight relabelling. With one of
      them, `start(rng, goal=goal)` must deal the same episode, which ends where it first reaches that goal.
    """

    @property
    def seats(self) -> int:
        """The number of players, from 1."""

    @property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and the highest total that a seat can earn in one episode."""

    def rules(self, seat: int) -> str:
        """Explain the game to a player.

        Args:
            seat: The player's seat, from 0.

        Returns:
            The text of the rules, for an agent's prompt.
        """

    def start(self, rng: Random) -> State:
        """Deal a new episode.

        Args:
            rng: The source of every chance event, now and later in the episode, so that it can be replayed.

        Returns:
            The state before the first move.
        """
