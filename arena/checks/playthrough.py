"""Plays a game for `arena check`, and records all that a player or a log would get of it."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random
from string import ascii_letters
from typing import Any

from mage_sdk import Game, InvalidMove, Move, Observation, State
from mage_sdk._internal import (
    DEFAULT_MAX_TURNS,
    checked_observation,
    checked_rewards,
    closed_after,
    finished,
    task_arguments,
)

GUESSES = 200
"""The most guesses at one turn that lists no actions."""
WRONG_GUESSES = 600
"""The most refused guesses in one playthrough."""

_FALLBACKS = ("0", "[0]", "[0 1]", "These words are for a turn on which the players may say what they like.")
_EXAMPLE = re.compile(r"\w*\[[^\[\]\n]{1,80}\]")
_SLOT = re.compile(r"\d+|<[^<>]*>|(?<![^\W\d])(?:row|col|column|amount|number|[a-zA-Z])(?![^\W\d])")

type Moves = Mapping[int, Move]


class Flaw(Exception):
    """Raised when the game breaks an invariant."""


@dataclass
class Playthrough:
    seed: int
    moves: list[Moves] = field(default_factory=list)
    snapshots: list[Any] = field(default_factory=list)
    """The `snapshot` before each step, and at the end."""
    rewards: list[list[float]] = field(default_factory=list)
    stuck: bool = False
    """No move that the game accepts was found, so a player would forfeit here."""


@contextmanager
def started(game: Game, seed: int, task: tuple[Any, ...] | None = None) -> Iterator[State]:
    """Start a playthrough. `task` is from `task_arguments`, and by default it is drawn from the seed."""
    state = game.start(Random(seed), *(task_arguments(game, seed) if task is None else task))
    if missing := [key for key in ("to_act", "observe", "step") if not hasattr(state, key)]:
        raise Flaw(f"start must return a state, and its {type(state).__name__} lacks {', '.join(missing)}")
    with closed_after(state):
        yield state


def snapshot(game: Game, state: State) -> list[Any]:
    """Return the seats to move and what each of them sees. At the end, it has what every seat sees."""
    if not isinstance(state.to_act, Collection):
        raise Flaw(f"to_act must be a tuple of seats, such as (0,) or (), not {state.to_act!r}")
    seats = list(state.to_act)
    if len(set(seats)) < len(seats) or not set(seats) <= set(range(game.seats)):
        raise Flaw(f"to_act is {state.to_act!r}, and the seats are 0 to {game.seats - 1}")
    seen = ((seat, checked_observation(state.observe(seat))) for seat in seats or range(game.seats))
    return [seats, *([seat, o.text, list(o.actions or ()), o.anchor] for seat, o in seen)]


def play(game: Game, state: State, seed: int, bots: Sequence[Any] = ()) -> Playthrough:
    """Play `state` out with a bot for each seat, or at random if there are none."""
    record, rng = Playthrough(seed), Random(f"moves {seed}")
    guesser = _Guesser(game, rng)
    while True:
        record.snapshots.append(snapshot(game, state))
        if snapshot(game, state) != record.snapshots[-1]:
            raise Flaw("observe changes the state: a second look shows something else")
        if not state.to_act or len(record.moves) == getattr(game, "max_turns", None):
            return record
        if len(record.moves) == DEFAULT_MAX_TURNS and not hasattr(game, "max_turns"):
            raise Flaw(f"it has not ended after {DEFAULT_MAX_TURNS:,} steps; end it, or give it max_turns")
        seen = {seat: state.observe(seat) for seat in state.to_act}
        for seat, observation in seen.items():
            _check_actions_and_anchor(observation)
            guesser.read(seat, observation)
        moves = {
            seat: _bots_move(bots[seat], o, rng) if bots else Move(guesser.guess(seat, o))
            for seat, o in seen.items()
        }
        for attempt in range(GUESSES + 1):
            try:
                record.rewards.append(checked_rewards(state.step(moves), game.seats))
                break
            except InvalidMove as invalid:
                seat = invalid.seat if invalid.seat in moves else rng.choice(list(moves))
                if bots or all(observation.actions for observation in seen.values()):
                    raise refusal(moves, invalid, "the bot's move" if bots else "the listed action") from None
                if snapshot(game, state) != record.snapshots[-1]:
                    raise Flaw(
                        f"it refuses {moves[seat].action!r}, but only after changing the state"
                    ) from None
                guesser.wrong += 1
                if attempt == GUESSES or guesser.wrong > WRONG_GUESSES:
                    record.stuck = True
                    return record
                moves[seat] = Move(guesser.guess(seat, seen[seat]))
        record.moves.append(moves)
        guesser.accepted(moves)


def refusal(moves: Moves, invalid: InvalidMove, what: str) -> Flaw:
    actions = " and ".join(repr(move.action) for move in moves.values())
    return Flaw(f"it refuses {what} {actions}: {invalid.reason}")


def _bots_move(bot: Any, observation: Observation, rng: Random) -> Move:
    """Return the bot's move. It must be a listed action, as in a match, even if the game would take more."""
    answer = finished(getattr(bot, "act", bot)(observation, rng))
    move = answer if isinstance(answer, Move) else Move(answer)
    if not isinstance(move.action, str) or move.action not in (observation.actions or [move.action]):
        raise Flaw(f"a bot plays {move.action!r}, which is not one of the actions")
    return move


def _check_actions_and_anchor(observation: Observation) -> None:
    actions, anchor = observation.actions, observation.anchor
    if not isinstance(anchor, str | None):
        raise Flaw(f"an anchor must be a text or None, not {str(anchor)[:200]}")
    if actions is not None and (
        isinstance(actions, str)
        or not all(isinstance(action, str) and action.strip() for action in actions)
        or not 0 < len(actions) == len(set(actions))
    ):
        raise Flaw(f"actions must be None or one or more different texts, not {str(actions)[:200]}")


class _Guesser:
    """Picks random moves. If none are listed, it varies the bracketed examples in the game's texts."""

    def __init__(self, game: Game, rng: Random) -> None:
        self.wrong = 0
        self._rng = rng
        self._examples = [dict.fromkeys(_EXAMPLE.findall(game.rules(seat))) for seat in range(game.seats)]
        self._accepted: dict[str, None] = {}

    def read(self, seat: int, observation: Observation) -> None:
        if observation.actions is None:
            self._examples[seat] |= dict.fromkeys(_EXAMPLE.findall(observation.text))

    def accepted(self, moves: Moves) -> None:
        self._accepted |= dict.fromkeys(move.action or "" for move in moves.values())

    def guess(self, seat: int, observation: Observation) -> str:
        rng = self._rng
        if observation.actions:
            return rng.choice(observation.actions)
        fresh = _EXAMPLE.findall(observation.text)
        example = rng.choice(
            rng.choice([fresh, list(self._examples[seat]), list(self._accepted), _FALLBACKS]) or _FALLBACKS
        )
        changes = rng.choice((0, 0.5, 1))
        return _SLOT.sub(lambda part: self._vary(part[0]) if rng.random() < changes else part[0], example)

    def _vary(self, part: str) -> str:
        if len(part) == 1 and part in ascii_letters and self._rng.random() < 0.7:
            return self._rng.choice("ABCDEFGH" if part.isupper() else "abcdefgh")
        return str(self._rng.randrange(self._rng.choice((3, 6, 10, 30))))
