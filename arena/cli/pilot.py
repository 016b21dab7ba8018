"""Projects a whole tournament's tokens, cost and time from its first deals."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic
from typing import Any

import numpy as np

from arena.cli.display import print_table
from arena.play.lineup import endpoint_of, limits_by_endpoint
from arena.rating.intervals import mean_of
from arena.reports.tables import Figure, Row
from arena.runs.folder import Run
from arena.terminal import Progress, say

CALLS, TOKENS, COST, SECONDS = range(4)


@dataclass
class Pace:
    """A progress callback that notes how many matches this command has played, and in what time."""

    show: Progress
    matches: int = 0
    seconds: float = 0.0
    _start: tuple[int, float] | None = None

    def __call__(self, done: int, total: int) -> None:
        before, started = self._start = self._start or (done, monotonic())
        self.matches, self.seconds = done - before, monotonic() - started
        self.show(done, total)


def print_projection(run: Run, deals: int, pace: Pace) -> None:
    config = run.config
    used, waited, finished = _by_deal(run, deals)
    say(f"Projected from {deals:,} of {config.matches:,} deals, with 95% intervals:", "bold")
    served = {name for name in used if config.everyone[name].kind == "served"}
    priced = {name for name in served if config.everyone[name].prompt_price is not None}
    rows = [_row(name, own, config.matches, name in priced) for name, own in sorted(used.items())]
    whole_bill = bool(priced) and priced == served
    total = [_row("all", sum(used.values()), config.matches, whole_bill)] if len(used) > 1 else []
    print_table(rows + total)

    left = run.manifest.scheduled - finished
    share = left / (run.manifest.scheduled * deals / config.matches)
    times = []
    if quickest := max(_bottlenecks(run, used, waited), default=0):
        times.append(f"{_duration(quickest * share)} if replies stay as quick at full concurrency")
    if pace.matches:
        times.append(f"{_duration(pace.seconds / pace.matches * left)} at the pilot's pace")
    say(f"{left:,} matches are left" + (f": {', or '.join(times)}." if times else "."))
    if config.until:
        say("That is if the run reaches its cap. Under until, players drop out and it may stop sooner.")
    say("The same command without --pilot plays them, and keeps the pilot's.")


def _by_deal(run: Run, deals: int) -> tuple[dict[str, Any], dict[str, float], int]:
    """Sum up what the pilot used.

    Returns each agent's calls, tokens, cost and seconds on each of the pilot's deals; the seconds that each
    agent's matches waited for replies; and the number of all finished matches. Where a server gave no usage,
    the tokens and the cost are NaN.
    """
    used: dict[str, Any] = defaultdict(lambda: np.zeros((4, deals)))
    waited: dict[str, float] = defaultdict(float)
    players, finished = run.config.everyone, 0
    for transcript in run.transcripts():
        finished += 1
        if (deal := int(transcript.tags["round"])) >= deals:
            continue
        for call in transcript.calls:
            name = transcript.players[call.seat]
            tokens = [np.nan if count is None else count for count in (call.prompt_tokens, call.reply_tokens)]
            cost = players[name].cost(tokens[0], tokens[1], call.cache_write_tokens)
            used[name][:, deal] += (1, sum(tokens), cost or 0, call.seconds or 0)
        for name in {transcript.players[call.seat] for call in transcript.calls}:
            waited[name] += sum(call.seconds or 0 for call in transcript.calls)
    return used, waited, finished


def _bottlenecks(run: Run, used: dict[str, Any], waited: dict[str, float]) -> Iterator[float]:
    """Yield, for each limit on concurrency or rate, the fewest seconds that the pilot's work could take."""
    yield from (seconds / run.config.concurrency for seconds in waited.values())
    served = {name: player for name, player in run.config.everyone.items() if player.kind == "served"}
    for endpoint, (concurrency, per_minute) in limits_by_endpoint(served).items():
        work = sum((used[name] for name in served if endpoint_of(served[name]) == endpoint), np.zeros((4, 1)))
        yield work[SECONDS].sum() / concurrency
        yield 60 * work[CALLS].sum() / per_minute if per_minute else 0


def _row(name: str, used: Any, all_deals: int, priced: bool) -> Row:
    def projected(values: Any, form: str) -> Figure | str:
        if np.isnan(values).any():
            return "unknown"
        mean, interval = mean_of(values * all_deals, np.arange(len(values)), 0, np.inf)
        return Figure(mean, form, interval if np.isfinite(interval[1]) else None)

    return {
        "player": name,
        "calls": Figure(used[CALLS].mean() * all_deals, ",.0f"),
        "tokens": projected(used[TOKENS], ",.0f"),
        "cost": projected(used[COST], ",.2f") if priced else Figure(None, ""),
    }


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
