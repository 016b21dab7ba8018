"""Replays a log against the rules of its games."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import isclose

from arena.config.file import Origin
from arena.config.schedule import Fixture, fixtures, stopping_seats
from arena.runs.folder import Run
from mage_sdk import Game, InvalidMove, MageError, MageWarning, Move, State, Transcript, load_game
from mage_sdk._internal import (
    DEFAULT_MAX_TURNS,
    Dealer,
    Episode,
    after_forfeit,
    checked_rewards,
    closed_after,
    is_built_in,
    portable,
    successes,
)
from mage_sdk.support.rewards import clamp_rounding_error

_OLD_FORFEITS = (
    "some forfeits paid the other seat the highest reward, as the first release did in every game; "
    "this game is not zero-sum, so play it again for figures that can be trusted"
)


@dataclass
class Verdict:
    matches: int = 0
    problems: list[str] = field(default_factory=list)


class _Mismatch(Exception):
    pass


def verify(run: Run, games: Iterable[str] = ()) -> Verdict:
    """Replay a run's log against the rules of its games.

    Args:
        run: The run to check.
        games: The specs of its games that are not built in. A log alone cannot make us run code.

    Returns:
        How many `matches` were checked, and a line in `problems` for each that differs from the rules.

    Raises:
        MageError: The run is a recording, or a game of its own is not in `games`.
    """
    if run.is_recording:
        raise MageError(f"{run.folder} is an application's recording, which has no rules to replay")
    trusted = {portable(spec): spec for spec in map(Origin().spec, games)}
    rules = {}
    for entry in run.config.games:
        spec = trusted.get(portable(entry.game))
        if spec is None and not is_built_in(entry.game):
            raise MageError(
                f'this run was played on code of its own; if you trust it, add --game "{entry.game}"'
            )
        rules[entry.game] = load_game(spec or entry.game)
    schedule: dict[str, Fixture] = {}
    later = fixtures(run.config, rules.__getitem__)  # under `until`, most of them may never have been played
    # Another strategy may play something else than what its model said.
    one_call_a_move = {
        name for name, player in run.config.everyone.items() if player.strategy == "reflection"
    }
    verdict = Verdict()
    for transcript in run.transcripts():
        verdict.matches += 1
        while transcript.match not in schedule and (fixture := next(later, None)):
            schedule[fixture.match] = fixture
        try:
            if transcript.match not in schedule:
                raise _Mismatch("it is not in the schedule")
            fixture = schedule[transcript.match]
            _check_match(transcript, fixture, rules[fixture.game.game], stopping_seats(run.config, fixture))
            _check_calls(transcript, one_call_a_move)
        except _Mismatch as mismatch:
            verdict.problems.append(f"match {transcript.match}: {mismatch}")
    return verdict


def _check_match(transcript: Transcript, fixture: Fixture, game: Game, stopping: Sequence[int]) -> None:
    entry = fixture.game
    stops = (n for n, e in enumerate(transcript.episodes, start=1) if set(e.successes) & set(stopping))
    for what, logged, expected in (
        ("game", transcript.game, portable(entry.game)),
        ("players", tuple(transcript.players), fixture.players),
        ("deal", (transcript.deal, transcript.deals), (fixture.deal, entry.deals)),
        ("number of episodes", len(transcript.episodes), next(stops, entry.episodes)),
        ("reward range", transcript.reward_range, tuple(game.reward_range)),
    ):
        if logged != expected:
            raise _Mismatch(f"the log has {logged} as its {what}, and the config gives {expected}")
    max_turns = entry.max_turns or getattr(game, "max_turns", DEFAULT_MAX_TURNS)
    dealer = Dealer(game, transcript.deal, transcript.deals)
    for index, episode in enumerate(transcript.episodes):
        with closed_after(dealer.start(index)) as state:
            try:
                _check_episode(episode, state, game, max_turns)
            except _Mismatch as mismatch:
                raise _Mismatch(f"episode {index + 1}: {mismatch}") from None


def _check_episode(episode: Episode, state: State, game: Game, max_turns: int) -> None:
    rewards_by_seat = zip([0.0] * game.seats, *_replay(episode, state, game), strict=True)
    earned = [clamp_rounding_error(sum(rewards), rewards, game.reward_range) for rewards in rewards_by_seat]
    if episode.forfeits:
        if not set(episode.forfeits) <= set(state.to_act):
            raise _Mismatch("a seat forfeits that was not to move")
        earned = after_forfeit(earned, episode.forfeits, game)
        # Release 0.1 paid the other of two seats the most in every game, and its logs stay valid.
        as_released = [game.reward_range[seat not in episode.forfeits] for seat in range(game.seats)]
        if game.seats == 2 and episode.rewards == as_released != earned:
            warnings.warn(_OLD_FORFEITS, MageWarning, 1)
            earned = as_released
    elif bool(state.to_act) != episode.cut or (episode.cut and len(episode.steps) != max_turns):
        raise _Mismatch("the log and the rules end it at different points")
    _check_rewards(episode.rewards, earned)
    if episode.successes != successes(state, episode, game):
        raise _Mismatch("the log and the rules differ in who succeeded")


def _replay(episode: Episode, state: State, game: Game) -> Iterator[Sequence[float]]:
    for number, step in enumerate(episode.steps, start=1):
        moves = {move.seat: Move(move.action, move.message) for move in step.moves}
        if not moves or sorted(moves) != sorted(state.to_act):
            raise _Mismatch(f"step {number} is not played by the seats that were to move")
        if game.seats == 1 and moves[0].action is None:
            continue
        for seat, move in moves.items():
            legal = state.observe(seat).actions
            if move.action is None or (legal is not None and move.action not in legal):
                raise _Mismatch(f"step {number}: {move.action!r} is not legal")
        try:
            rewards = checked_rewards(state.step(moves), game.seats)
        except InvalidMove as invalid:
            raise _Mismatch(f"step {number} is not legal: {invalid.reason}") from None
        _check_rewards(step.rewards, rewards)
        yield rewards


def _check_calls(transcript: Transcript, players: Collection[str]) -> None:
    played = {
        (index, number, move.seat): move.action
        for index, episode in enumerate(transcript.episodes)
        for number, step in enumerate(episode.steps)
        for move in step.moves
    }
    for call in transcript.calls:
        gave_a_move = call.kind == "play" and call.valid and not call.tool_calls
        if gave_a_move and transcript.players[call.seat] in players:
            action = played.get((call.episode, call.step or 0, call.seat), call.action)
            if action != call.action:
                where = f"episode {call.episode + 1}: seat {call.seat}"
                raise _Mismatch(f"{where} chose {call.action!r}, and {action!r} was played")


def _check_rewards(logged: Sequence[float], due: Sequence[float]) -> None:
    if len(logged) != len(due) or not all(
        isclose(a, b, abs_tol=1e-9) for a, b in zip(logged, due, strict=True)
    ):
        raise _Mismatch(f"the log has the rewards {list(logged)}, and the rules give {list(due)}")
