"""Plays one episode by the rules: who moves, what an invalid move costs, and who earned what."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import hypot, isfinite
from typing import Any

import anyio.lowlevel

from mage_sdk.agents.call_log import CallLog
from mage_sdk.agents.protocol import Player
from mage_sdk.agents.wording import Wording
from mage_sdk.games.protocol import Game, Move, Observation, State
from mage_sdk.games.registry import MAX_REWARD, is_zero_sum
from mage_sdk.records import Episode, Played, Step
from mage_sdk.support.calls import Caller
from mage_sdk.support.errors import InvalidMove, MageError
from mage_sdk.support.rewards import clamp_rounding_error
from mage_sdk.support.texts import storable

type EndObserver = Callable[[Observation], Awaitable[None]]

DEFAULT_MAX_TURNS = 10_000
MAX_LOST_TURNS = 5
"""A single player that loses this many turns in a row forfeits, or it might never finish."""


class RewardOutOfRange(MageError):
    """Raised when an episode's total is outside the game's `reward_range`.

    It stops a tournament. Such failures depend on the result, so the remaining matches would be biased.
    """


def check_totals(totals: Sequence[float], step_rewards: Sequence[Sequence[float]], game: Game) -> list[float]:
    """Return each seat's total without rounding error beyond `reward_range`, or raise `RewardOutOfRange`."""
    low, high = game.reward_range
    totals = [
        clamp_rounding_error(total, (rewards[seat] for rewards in step_rewards), (low, high))
        for seat, total in enumerate(totals)
    ]
    if min(totals) < low or max(totals) > high:
        raise RewardOutOfRange(
            f"the game paid {totals}, outside its reward_range of {low:g} to {high:g}; set reward_range to "
            "the lowest and highest total of an episode, as an attribute of a game class or as an argument "
            f"of an environment: at least reward_range=({min(low, *totals):.9g}, {max(high, *totals):.9g})"
        )
    return totals


def after_forfeit(earned: Sequence[float], forfeits: Sequence[int], game: Game) -> list[float]:
    """Return the totals after a forfeit, which earns the lowest reward.

    In a zero-sum game of two, the other seat gets the highest. Elsewhere the others keep their earnings.
    """
    low, high = game.reward_range
    others_win = game.seats == 2 and is_zero_sum(game)
    return [
        low if seat in forfeits else high if others_win else min(max(reward, low), high)
        for seat, reward in enumerate(earned)
    ]


def successes(state: State, episode: Episode, game: Game) -> list[int]:
    """Return the seats that succeeded: as the state says, or else those above the middle of the range."""
    if (succeeded := getattr(state, "succeeded", None)) and not episode.forfeits:
        return [seat for seat in range(game.seats) if succeeded(seat)]
    middle = sum(game.reward_range) / 2
    return [seat for seat, reward in enumerate(episode.rewards) if reward > middle]


def checked_rewards(paid: Sequence[float], seats: int) -> list[float]:
    """Return a step's rewards as plain numbers. A dictionary is refused, or it would pass for its keys."""
    try:
        rewards = [] if hasattr(paid, "keys") else list(map(float, paid))
    except TypeError, ValueError, OverflowError:
        rewards = []
    if len(rewards) != seats or not hypot(*rewards) <= MAX_REWARD * seats:
        raise MageError(
            f"a game's step must return a list of {seats} finite rewards within ±{MAX_REWARD:g}, not {paid!r}"
        )
    return rewards


@dataclass(slots=True)
class ActiveSeat:
    """The seat whose player is being called, or None. An exception leaves it set, for `Failure.seat`."""

    index: int | None = None


class Referee:
    def __init__(
        self,
        game: Game,
        players: Sequence[Player],
        wordings: Sequence[Wording],
        call_logs: Sequence[CallLog],
        max_turns: int | None,
        end_observers: Mapping[int, EndObserver],
        caller: Caller,
        active_seat: ActiveSeat,
    ) -> None:
        self._active_seat = active_seat
        self._caller = caller
        self._game = game
        self._players = players
        self._wordings = wordings
        self._call_logs = call_logs
        self._end_observers = end_observers
        self._max_turns: int = max_turns or getattr(game, "max_turns", DEFAULT_MAX_TURNS)
        self._talk: bool = getattr(game, "talk", False)
        self._blocks: bool = getattr(game, "blocks", False)

    async def play(self, start: Callable[[], State], *, is_last: Callable[[Episode], bool]) -> Episode:
        """Play one episode. The players then reflect, unless it is the match's last."""
        started: list[State] = []  # filled by the call itself, whose result a cancelled match never gets
        try:
            await self._call_game(lambda: started.append(start()))
            (state,) = started
            episode, earned = await self._play_out(state)
            await self._call_game(self._conclude, state, episode)
            for seat, observe_end in self._end_observers.items():
                to_act = self._caller.call(getattr, state, "to_act")
                if not to_act or seat in to_act:  # a game need not answer for any other seat
                    observation = await self._call_game(state.observe, seat)
                    self._active_seat.index = seat
                    await observe_end(observation)
                    self._active_seat.index = None
        finally:
            if self._blocks and (not started or hasattr(started[0], "close")):
                await self._caller.clean_up_in_thread(lambda: _close(started))
            elif started and hasattr(started[0], "close"):
                self._caller.call(_close, started)
        reflect = not is_last(episode)
        for seat, player in enumerate(self._players):
            self._active_seat.index = seat
            await player.end_episode(
                episode.rewards[seat] - earned[seat], episode.outcomes[seat], reflect=reflect
            )
        self._active_seat.index = None
        return episode

    async def _play_out(self, state: State) -> tuple[Episode, list[float]]:
        seats = self._game.seats
        steps: list[Step] = []
        earned = [0.0] * seats
        lost_turns = 0
        call, in_thread = self._caller.call, self._caller.call_in_thread
        for turn in range(self._max_turns):
            shown = await in_thread(_observations, state) if self._blocks else call(_observations, state)
            if not shown:
                break
            for call_log in self._call_logs:
                call_log.step = turn
            played, rewards = await self._turn(state, shown)
            if rewards is None:
                lost_turns += 1
                if seats > 1 or lost_turns == MAX_LOST_TURNS:
                    return self._forfeited(
                        steps, earned, [m.seat for m in played if m.action is None]
                    ), earned
                self._notify_player(0, self._wordings[0].TURN_LOST)
                rewards = [0.0]
            else:
                lost_turns = 0
            steps.append(Step(played, rewards))
            if any(rewards):
                for seat, reward in enumerate(rewards):
                    earned[seat] += reward
                    self._notify_player(seat, "", reward)
            if turn % 64 == 63:  # bots alone never wait, and would hold the event loop
                await anyio.lowlevel.checkpoint()

        low, high = self._game.reward_range
        if min(earned) < low or max(earned) > high:
            earned = check_totals(earned, [step.rewards for step in steps], self._game)
        return Episode(steps=steps, rewards=earned, outcomes=[]), earned

    def _conclude(self, state: State, episode: Episode) -> None:
        """Ask the game how the episode ended, in one call."""
        if not episode.forfeits:
            if state.to_act:
                episode.cut = True
                episode.outcomes.extend(wording.OUT_OF_TURNS for wording in self._wordings)
            else:
                for seat in range(len(self._players)):
                    episode.outcomes.append(storable(checked_observation(state.observe(seat)).text))
        episode.successes.extend(successes(state, episode, self._game))
        if metrics := getattr(state, "metrics", None):
            episode.metrics = checked_metrics(metrics())

    async def _turn(
        self, state: State, shown: Mapping[int, Observation]
    ) -> tuple[list[Played], list[float] | None]:
        """Collect the moves and play them. There are no rewards if a player has no valid move."""
        seen: dict[int, str] = {}
        moves: dict[int, Move] = {}
        for seat, observation in shown.items():
            seen[seat] = storable(checked_observation(observation).text)
            self._active_seat.index = seat
            moves[seat] = await self._players[seat].act(observation)
        self._active_seat.index = None
        while True:
            played, complete = [], True
            for seat, move in moves.items():
                if move.message is not None and not self._talk:
                    move = moves[seat] = Move(move.action)
                played.append(Played(seat, seen[seat], move.action, move.message))
                complete = complete and move.action is not None
            if not complete:
                return played, None
            try:
                if self._blocks:
                    paid = await self._caller.call_in_thread(state.step, moves)
                else:
                    paid = self._caller.call(state.step, moves)
            except InvalidMove as invalid:
                seat = _at_fault(invalid, moves)
                self._active_seat.index = seat
                moves[seat] = await self._players[seat].reject(invalid.reason)
                self._active_seat.index = None
                continue
            return played, checked_rewards(paid, len(self._players))

    def _notify_player(self, seat: int, text: str, reward: float = 0.0) -> None:
        self._active_seat.index = seat
        self._players[seat].observe(text, reward)
        self._active_seat.index = None

    def _forfeited(self, steps: list[Step], earned: list[float], forfeits: list[int]) -> Episode:
        return Episode(
            steps=steps,
            rewards=after_forfeit(earned, forfeits, self._game),
            outcomes=[
                w.YOU_FORFEIT if seat in forfeits else w.THEY_FORFEIT for seat, w in enumerate(self._wordings)
            ],
            forfeits=forfeits,
        )

    async def _call_game[Result](self, work: Callable[..., Result], *arguments: Any) -> Result:
        if self._blocks:
            return await self._caller.call_in_thread(work, *arguments)
        return self._caller.call(work, *arguments)


def _observations(state: State) -> dict[int, Observation]:
    """Return what each seat that is to move sees."""
    shown = {}
    for seat in state.to_act or ():
        shown[seat] = state.observe(seat)
    return shown


def _close(states: Sequence[State]) -> None:
    for state in states:
        if close := getattr(state, "close", None):
            close()


def checked_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    with suppress(AttributeError, TypeError):
        if all(isinstance(name, str) and isfinite(value) for name, value in metrics.items()):
            return {storable(name): float(value) for name, value in metrics.items()}
    raise MageError(f"a game's metrics must return finite numbers by name, not {metrics!r}")


def checked_observation(observation: Observation) -> Observation:
    if not isinstance(observation, Observation) or not isinstance(observation.text, str):
        raise MageError(f"a game's observe must return an Observation with a text, not {observation!r}")
    return observation


def _at_fault(invalid: InvalidMove, moves: Mapping[int, Move]) -> int:
    if len(moves) == 1:
        return next(iter(moves))
    if invalid.seat is None or invalid.seat not in moves:
        raise MageError(
            f"after a simultaneous move, InvalidMove must name a seat that moved: {invalid.reason}"
        )
    return invalid.seat
