"""Computes one player's figures on a leaderboard."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from arena.config.player import PlayerConfig
from arena.rating.intervals import Interval, groups, mean_of
from arena.rating.results import CallTally, Results
from arena.rating.splits import Split, count_matches_in, split_by_opponent, split_by_seat


class Standing(BaseModel):
    """One player's figures on a leaderboard. Intervals are 95%, and lists by episode start with the first.

    Its rewards, wins and gain leave out its matches against itself, unless it has no others. Those matches
    are under its own name in `by_opponent`.

    Attributes:
        name: The player's name.
        elo: The fitted rating. It and the next three are None for a player that is compared with
            nobody, such as one of `[opponents]` in a general-sum game.
        elo_interval: The interval of `elo`.
        rank_range: The best and the worst rank, from 1, that the results allow within its component.
        component: The number of its set of linked players. Ratings compare only within one set.
        nash_average: Its mean score against the mix of players that nobody beats, so at best 0.5. Copies of a
            player do not move it. It and the next are None unless every two rated players have met.
        nash_weight: Its share of that mix.
        tracked_elo: Its classic Elo after the last match of the schedule.
        matches: The number of its finished matches.
        mean_reward: Its mean reward per episode, with the same weight for each match.
        mean_reward_interval: The interval of `mean_reward`.
        reward_by_episode: Its mean reward in each episode of a match.
        reward_intervals: The intervals of `reward_by_episode`.
        win_by_episode: For each episode, the share of matches in which it succeeded.
        draw_by_episode: The share in which it neither won nor lost.
        loss_by_episode: The share in which it did not succeed, and either forfeited, played alone or saw
            another seat succeed.
        pass_at: Pass@1, Pass@2, …: the share of matches with a success in the first k episodes.
        pass_intervals: The intervals of `pass_at`.
        gain: The last episode's mean reward, less the first's.
        gain_interval: The interval of `gain`.
        last: Its mean reward in the episode that ended a match.
        last_interval: The interval of `last`.
        by_opponent: Its `matches`, `reward_by_episode`, `last` and `last_interval` against each opponent.
            Several at one table are joined by commas.
        by_seat: The same from each seat, counted from 1. Games of one seat are in neither.
        forfeits: The number of episodes that it forfeited.
        errors: The number of matches that failed with its error, and have not been finished since.
        calls: The number of calls to its model.
        invalid_rate: The share of its calls for a move whose reply was invalid.
        truncated_rate: The share of its calls whose reply was cut off at the length limit.
        prompt_tokens: The tokens of all its prompts.
        reply_tokens: The tokens of all its replies.
        uncounted_calls: The calls whose server gave no usage, which the tokens and the cost leave out.
        cost: The price of its tokens. None if it has no prices, or no call was counted.
        latency: The median seconds of a call. None if no call was timed.
        latency_p95: The 95th percentile of those seconds.
        decide: The values of `decide` that its moves were made with.
        policies: The policies that answered its calls.
    """

    name: str
    elo: float | None = None
    elo_interval: Interval | None = None
    rank_range: tuple[int, int] | None = None
    component: int | None = None
    nash_average: float | None = None
    nash_weight: float | None = None
    tracked_elo: float
    matches: int
    mean_reward: float
    mean_reward_interval: Interval
    reward_by_episode: list[float]
    reward_intervals: list[Interval]
    win_by_episode: list[float]
    draw_by_episode: list[float]
    loss_by_episode: list[float]
    pass_at: list[float]
    pass_intervals: list[Interval]
    gain: float
    gain_interval: Interval
    last: float
    last_interval: Interval
    by_opponent: dict[str, Split]
    by_seat: dict[int, Split]
    forfeits: int
    errors: int
    calls: int
    invalid_rate: float
    truncated_rate: float
    prompt_tokens: int
    reply_tokens: int
    uncounted_calls: int
    cost: float | None
    latency: float | None
    latency_p95: float | None
    decide: list[str]
    policies: list[str]


def play_figures(results: Results, fair: Results, shown: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each player's name, and the fields of `Standing` that come from its rows of `results`.

    Means over all its opponents are of the rows in `fair`, and lists by episode have at most `shown` entries.
    """
    forfeits = np.bincount(results.episodes.player[results.episodes.forfeited], minlength=len(results.names))
    fair_rows = None if fair is results else _rows_by_player(fair, shown)
    for player, seats, episodes in _rows_by_player(results, shown):
        name = results.names[player]
        figures = {"matches": count_matches_in(seats), "forfeits": forfeits[player]}
        figures["by_opponent"] = split_by_opponent(name, results.tables, seats, episodes)
        if fair_rows:
            _, seats, episodes = next(fair_rows)
        yield name, figures | _reward_figures(results, seats, episodes)


def _rows_by_player(results: Results, shown: int) -> Iterator[tuple[int, Any, Any]]:
    is_shown = results.episodes.episode < shown
    for (player, seats), (_, episodes) in zip(
        groups(results.seats.player), groups(results.episodes.player), strict=True
    ):
        yield player, results.seats.take(seats), results.episodes.take(episodes[is_shown[episodes]])


def _reward_figures(results: Results, seats: Any, episodes: Any) -> dict[str, Any]:
    # Against itself a player wins what it loses, which would pull its figures towards a draw.
    if (own := results.is_self_play[seats.table]).any() and not own.all():
        seats, episodes = seats[~own], episodes[~results.is_self_play[episodes.table]]
    low, high = float(seats.low.min()), float(seats.high.max())
    by_episode = [episodes.take(rows) for _, rows in groups(episodes.episode)]
    rewards = [mean_of(own.reward, own.deal, low, high) for own in by_episode]
    passes = [mean_of(seats.succeeded_in <= k, seats.deal, 0, 1) for k in range(len(by_episode))]
    widest = high - low if len(by_episode) > 1 or (seats.last != seats.first).any() else 0.0
    gain, gain_interval = mean_of(seats.last - seats.first, seats.deal, -widest, widest)
    last, last_interval = mean_of(seats.last, seats.deal, low, high)
    mean_reward, mean_reward_interval = mean_of(seats.reward, seats.deal, low, high)
    return {
        "mean_reward": mean_reward,
        "mean_reward_interval": mean_reward_interval,
        "reward_by_episode": [mean for mean, _ in rewards],
        "reward_intervals": [interval for _, interval in rewards],
        "win_by_episode": [own.won.mean() for own in by_episode],
        "draw_by_episode": [(~own.won & ~own.lost).mean() for own in by_episode],
        "loss_by_episode": [own.lost.mean() for own in by_episode],
        "pass_at": [mean for mean, _ in passes],
        "pass_intervals": [interval for _, interval in passes],
        "gain": gain,
        "gain_interval": gain_interval,
        "last": last,
        "last_interval": last_interval,
        "by_seat": split_by_seat(seats, episodes),
    }


def call_figures(tallies: Sequence[CallTally], player: PlayerConfig | None) -> dict[str, Any]:
    """Return the fields of `Standing` that come from one player's calls."""
    calls, moves, invalid, truncated, prompt_tokens, reply_tokens, uncounted = (
        sum(getattr(tally, count) for tally in tallies)
        for count in ("calls", "moves", "invalid", "truncated", "prompt_tokens", "reply_tokens", "uncounted")
    )
    tokens = prompt_tokens, reply_tokens, sum(tally.cache_write_tokens for tally in tallies)
    seconds = np.concatenate([[], *(tally.seconds for tally in tallies)])
    latency, latency_p95 = np.percentile(seconds, [50, 95]) if len(seconds) else (None, None)
    return {
        "calls": calls,
        "invalid_rate": invalid / max(moves, 1),
        "truncated_rate": truncated / max(calls, 1),
        "prompt_tokens": prompt_tokens,
        "reply_tokens": reply_tokens,
        "uncounted_calls": uncounted,
        "cost": player.cost(*tokens) if player and uncounted < calls else None,
        "latency": latency,
        "latency_p95": latency_p95,
        "decide": sorted({way for tally in tallies for way in tally.decided_by or tally.decided_in_roles_by}),
        "policies": sorted({policy for tally in tallies for policy in tally.policies}),
    }
