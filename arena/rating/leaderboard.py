"""Puts together the ratings and figures of one run, or of several taken as one."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from arena.config.tournament import Until, control_of
from arena.rating import cautions
from arena.rating.comparisons import Control, Pair, against_control, first_seat_advantage, outcomes, pairs
from arena.rating.cycles import find_cycles, nash_averages
from arena.rating.failures import FailedMatch, read_failures
from arena.rating.fit import CENTRE, Fit, last_tracked_elo, track_elo
from arena.rating.intervals import Interval
from arena.rating.outcome_files import read_outcomes
from arena.rating.pooling import players_of, pooled
from arena.rating.ranking import Ranking, Refit, find_comparable_pairs, rank_players
from arena.rating.results import Results, read_results, results_of
from arena.rating.sequential import sequential_fit, whole_deals
from arena.rating.standings import Standing, call_figures, play_figures
from arena.runs.folder import Run, Stop
from mage_sdk import MageError
from mage_sdk._internal import MAX_EPISODES, unknown


class Leaderboard(BaseModel):
    """The ratings and other figures of a set of matches, as `rate` returns them.

    Every interval is a 95% interval, given as (low, high).

    Attributes:
        matches: The number of finished matches.
        errors: The number of matches that broke off and have not been finished since.
        best: The player that is shown to be above all the others, or None. `[opponents]` do not compete.
            It shares a game with each of the others, and no result of the failed matches could displace it.
            Neither it nor any of them has several policies.
        general_sum: Whether the seats' rewards do not have a constant sum, in any of the games. Ratings then
            follow each player's own reward against the same opponents, and `[opponents]` have none.
        until: The question that the run played for, if it had one and is rated alone and whole.
        stopped: Why such a run stopped: it was `"answered"`, or met its `"cap"` or its `"budget"`. None if
            it has not finished.
        players: Each player's figures, best first within each component. Players with no rating come last.
        pairs: Each two players whose ratings compare, both ways round.
        cycles: Lists of players in which each is shown to beat the next, and the last to beat the first.
        controls: What each agent earns beyond its control, the same agent without memory.
        first_seat: The first seat's mean reward in an episode, less the mean of all seats. None if every game
            has one seat.
        first_seat_interval: The interval of `first_seat`.
        warnings: Reasons to read the figures with care, such as matches that are yet to be played.
        games: One leaderboard for each game, by its spec, if there are several. The rewards of the overall
            leaderboard are then scaled from 0 to 1.
    """

    matches: int
    errors: int
    best: str | None = None
    general_sum: bool = False
    until: Until | None = None
    stopped: Stop | None = None
    players: list[Standing]
    pairs: list[Pair]
    cycles: list[list[str]] = Field(default_factory=list)
    controls: list[Control]
    first_seat: float | None
    first_seat_interval: Interval | None
    warnings: list[str]
    games: dict[str, Leaderboard] = Field(default_factory=dict)


def rate(
    run: Run | Sequence[Run], *, anchor: str | None = None, without: Collection[str] = ()
) -> Leaderboard:
    """Rate the players of one run, or of several runs taken as one.

    Intervals are 95%, and treat the matches of one deal as one cluster. A match that is in several runs
    counts once.

    Args:
        run: A run, or a sequence of runs.
        anchor: The player to hold at an Elo of 1000. By default, the mean rating is 1000.
        without: The names of players whose matches are left out.

    Returns:
        The leaderboard of all finished matches.

    Raises:
        MageError: No run is given, a log is damaged, a name means different things in two runs, a match has
            different results in two runs, or `anchor` or one of `without` has no finished match.
    """
    without = [without] if isinstance(without, str) else without
    runs = pooled(run, without)
    return rate_results(runs, read_results(runs, without), anchor)


def rate_results(runs: Sequence[Run], results: Results, anchor: str | None) -> Leaderboard:
    """Return the overall board of results that have been read, with a board for each of several games."""
    if anchor is not None and anchor not in results.names:
        raise MageError(unknown("anchor", anchor, results.names))
    _check_same_opponents(runs, results)
    failures = read_failures(runs, results)
    several = len(results.games) > 1
    shown = results.shared_episodes() if several else MAX_EPISODES
    board = _board(runs, results.scaled() if several else results, failures, anchor, shown)
    for game in results.games if several else ():
        own = [failure for failure in failures if failure.game == game]
        board.games[game] = _board(runs, results.of_game(game), own, anchor, MAX_EPISODES)
        cycles = board.games[game].cycles
        board.warnings += [cautions.of_cycle(cycle, game) for cycle in cycles if cycle not in board.cycles]
    if several:
        entered = _entered(runs, results)
        by_game = [{player.name for player in own.players} for own in board.games.values()]
        board.warnings += cautions.of_strangers([p for p in board.players if p.name in entered], by_game)
    if several and shown <= results.episodes.episode.max():
        first = "episode" if shown == 1 else f"{shown} episodes"
        board.warnings.append(f"games differ in length, so the overall board follows only the first {first}")
    board.warnings += cautions.of_matches(runs, results)
    if any(player.name == anchor and player.elo is None for player in board.players) and board.pairs:
        board.warnings.append(f"anchor {anchor} has no rating, so the mean rating is 1000")
    if len(runs) == 1 and not results.without:
        board.until, board.stopped = runs[0].config.until, runs[0].manifest.stopped
    return board


def rate_outcome_files(
    paths: Sequence[Path], anchor: str | None, without: Collection[str], columns: Sequence[str] = ()
) -> Leaderboard:
    """Rate the rows of CSV files, each as a match of one episode whose rewards are the two scores."""
    board = rate_results([], results_of(read_outcomes(paths, columns), without), anchor)
    board.first_seat = board.first_seat_interval = None  # nothing says that `a` moved first
    board.warnings += cautions.of_spellings([player.name for player in board.players])
    return board


def elo_history(run: Run | Sequence[Run]) -> Iterator[dict[str, float]]:
    """Track classic Elo, with K = 16 and a start of 1000, in the order of the schedule.

    Args:
        run: A run, or a sequence of runs.

    Returns:
        An iterator that gives, after each meeting of two players, their new ratings by name. A match of two
        is one meeting, and a larger one has a meeting for each pair. In a game of one seat, players meet by
        playing the same deal.

    Raises:
        MageError: No run is given, a log is damaged, or a name means different things in two runs.
    """
    return track_elo(outcomes(read_results(pooled(run))))


def _entered(runs: Sequence[Run], results: Results) -> set[str]:
    """Return the names that compete, which those of `[opponents]` do not."""
    return {name for run in runs for name in run.config.players} if runs else set(results.names)


def _check_same_opponents(runs: Sequence[Run], results: Results) -> None:
    """Refuse to pool a general-sum `until` run with other opponents or seats: its fit compares means."""
    rosters: set[frozenset[object]] = {
        frozenset((name, player.weight, run.config.seat) for name, player in run.config.opponents.items())
        or frozenset(run.config.players.keys() - results.without)
        for run in runs
    }
    if len(rosters) > 1 and any(run.config.until for run in runs) and results.seats.sum_differs.any():
        raise MageError(
            f"{', '.join(str(run.folder) for run in runs)} cannot be rated together: with until, a "
            "general-sum game requires the same opponents and seat in each; add all players to one run, and "
            "resume it"
        )


def _fit_results(results: Results) -> Fit | None:
    met = outcomes(results)
    return Fit(met) if met.names else None


def _board(
    runs: Sequence[Run],
    results: Results,
    failures: Sequence[FailedMatch],
    anchor: str | None,
    episodes_shown: int,
) -> Leaderboard:
    met, figures, entered = outcomes(results), results, _entered(runs, results)
    if any(run.config.until for run in runs):
        refit: Refit = partial(sequential_fit, players=entered)
        fit, figures = refit(results), whole_deals(results, entered)
    else:
        fit, refit = Fit(met) if met.names else None, _fit_results
    failed = {name for failure in failures for name in failure.players}
    ratings, ranking, paired = {}, Ranking(), []
    if fit:
        fit.comparable &= find_comparable_pairs(results, fit.names)
        present = failed.union(
            results.names[player] for player in np.flatnonzero(np.bincount(results.seats.player))
        )
        ratings, ranking = fit.ratings(anchor), rank_players(results, fit, entered & present, failures, refit)
        paired = pairs(met, fit, list(ratings))
    tracked, nash = last_tracked_elo(met), nash_averages(list(ratings), paired)
    error_counts = Counter(name for failure in failures for name in failure.raised_by)
    configs, standings = players_of(runs), {}
    for name, played in play_figures(results, figures, episodes_shown):
        tallies = [results.calls[game, name] for game in results.games if (game, name) in results.calls]
        standing = standings[name] = Standing(
            name=name,
            tracked_elo=tracked.get(name, CENTRE),
            errors=error_counts[name],
            **played,
            **call_figures(tallies, configs.get(name)),
        )
        standing.nash_average, standing.nash_weight = nash.get(name, (None, None))
        if rating := ratings.get(name):
            standing.elo, standing.elo_interval = rating.elo, (rating.low, rating.high)
            standing.component, standing.rank_range = rating.component, ranking.rank_ranges[name]
    players = [standings[name] for name in {**ratings, **standings}]
    controlled = {name for run in runs if run.config.control for name in run.config.players}
    controls = (
        against_control(results, p.name, control_of(p.name), failures)
        for p in players
        if p.name in controlled
    )
    first_seat, first_seat_interval = first_seat_advantage(results) or (None, None)
    episodes = dict(zip(results.names, np.bincount(results.episodes.player).tolist(), strict=False))
    cycles = find_cycles(met, paired)
    return Leaderboard(
        matches=len(results.matches),
        errors=len(failures),
        best=ranking.best,
        general_sum=bool(results.seats.sum_differs.any()),
        players=players,
        pairs=paired,
        cycles=cycles,
        controls=[control for control in controls if control],
        first_seat=first_seat,
        first_seat_interval=first_seat_interval,
        warnings=[
            *cautions.of_players(players, sorted(failed - standings.keys())),
            *filter(None, (cautions.of_forfeits(player, episodes[player.name]) for player in players)),
            *map(cautions.of_cycle, cycles),
            *cautions.describe_unconfirmed_best(ranking.unconfirmed_best, len(failures)),
        ],
    )
