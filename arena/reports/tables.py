"""Lays out a leaderboard as tables, which the terminal, the exports and the report each format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, override

from arena.rating.intervals import Interval
from arena.rating.leaderboard import Leaderboard
from arena.rating.splits import Split
from arena.rating.standings import Standing

TableName = Literal["ratings", "episodes", "opponents", "seats", "pairs", "nash", "control", "calls"]
MOST_EPISODES_SHOWN = 4
ALL_GAMES = "All games, with rewards scaled from 0 to 1"


@dataclass(frozen=True)
class Figure:
    """A number in a table, with its format spec and perhaps an interval."""

    value: float | None
    form: str
    interval: Interval | None = None

    def parts(self) -> tuple[str, str]:
        """Return the value and the interval as they are printed."""
        if self.value is None:
            return "-", ""
        value, *ends = (format(number, self.form) for number in (self.value, *(self.interval or ())))
        return value, f"[{', '.join(ends)}]" if ends else ""

    @override
    def __str__(self) -> str:
        return " ".join(self.parts()).rstrip()


class Chance(Figure):
    """A probability. It is an estimate, so it is never rounded to 0% or 100%."""

    @override
    def parts(self) -> tuple[str, str]:
        value, interval = super().parts()
        step = 10 ** -(2 + int(self.form.strip(".%")))
        if value == format(0, self.form):
            value = f"<{step:{self.form}}"
        elif value == format(1, self.form):
            value = f">{1 - step:{self.form}}"
        return value, interval


@dataclass(frozen=True)
class Rank:
    best: int
    worst: int

    @override
    def __str__(self) -> str:
        return str(self.best) if self.best == self.worst else f"{self.best}-{self.worst}"


Cell = str | Figure | Rank
"""One cell of a table. A text may be a user's or a model's, so it must be escaped."""
type Row = dict[str, Cell]
"""A row's cells by their headings."""


def boards(board: Leaderboard) -> dict[str, Leaderboard]:
    """Return the leaderboards by title, the overall one last. That of a single game has no title."""
    return board.games | {ALL_GAMES if board.games else "": board}


def rows_of(board: Leaderboard, table: TableName) -> list[Row]:
    return list(_TABLES[table](board))


def first_seat(board: Leaderboard) -> str | None:
    if board.first_seat is None:
        return None
    advantage = Figure(board.first_seat, "+z.3f", board.first_seat_interval)
    return f"The first seat earns {advantage} an episode beyond the mean of all seats."


def episode_cells(rewards: Sequence[float], episodes: int) -> Row:
    """Return a cell for each of so many `episodes`. Of a long match, only three are shown."""
    shown = range(episodes) if episodes <= MOST_EPISODES_SHOWN else (0, 1, episodes - 1)
    return {f"ep. {n + 1}": Figure(rewards[n] if n < len(rewards) else None, "+z.2f") for n in shown}


def _most_episodes(board: Leaderboard) -> int:
    return max((len(player.reward_by_episode) for player in board.players), default=0)


def _ratings(board: Leaderboard) -> Iterator[Row]:
    episodes = _most_episodes(board)
    for player in board.players:
        row: Row = {
            "player": player.name,
            "rank": Rank(*player.rank_range) if player.rank_range else Figure(None, ""),
            "Elo": Figure(player.elo, "z.0f", player.elo_interval),
        }
        if board.general_sum:
            row["mean reward"] = Figure(player.mean_reward, "+z.2f", player.mean_reward_interval)
        row |= episode_cells(player.reward_by_episode, episodes)
        if episodes > 1:
            row["gain"] = Figure(player.gain, "+z.2f", player.gain_interval)
        yield row


def _episodes(board: Leaderboard) -> Iterator[Row]:
    for player in board.players:
        for index, reward in enumerate(player.reward_by_episode):
            yield {
                "player": player.name,
                "episode": Figure(index + 1, "d"),
                "reward": Figure(reward, "+z.2f", player.reward_intervals[index]),
                "win": Figure(player.win_by_episode[index], ".1%"),
                "draw": Figure(player.draw_by_episode[index], ".1%"),
                "loss": Figure(player.loss_by_episode[index], ".1%"),
                "Pass@k": Figure(player.pass_at[index], ".1%", player.pass_intervals[index]),
            }


def _splits(
    board: Leaderboard, heading: str, splits_of: Callable[[Standing], Mapping[str, Split]]
) -> Iterator[Row]:
    """Yield a row for each of a player's opponents or seats. A control is a column in its agent's rows."""

    def last(split: Split | None) -> Figure:
        return Figure(split.last, "+z.2f", split.last_interval) if split else Figure(None, "")

    splits, episodes = {player.name: splits_of(player) for player in board.players}, _most_episodes(board)
    controls = {control.name: splits.pop(control.control) for control in board.controls}
    for name, own in splits.items():
        for key, split in own.items():
            row: Row = {"player": name, heading: key, "matches": Figure(split.matches, ",d")}
            row |= episode_cells(split.reward_by_episode, episodes) if episodes > 1 else {}
            row["last episode"] = last(split)
            if controls:
                row["with no memory"] = last(controls.get(name, {}).get(key))
            yield row


def _pairs(board: Leaderboard) -> Iterator[Row]:
    place = {player.name: index for index, player in enumerate(board.players)}
    for pair in board.pairs:
        if place[pair.a] < place[pair.b]:
            yield {
                "player": pair.a,
                "against": pair.b,
                "meetings": Figure(pair.meetings, ",d"),
                "score": Figure(pair.score, ".3f", pair.score_interval),
                "chance above": Chance(pair.chance_above, ".1%"),
            }


def _nash(board: Leaderboard) -> Iterator[Row]:
    ranked = (player for player in board.players if player.nash_average is not None)
    for player in sorted(ranked, key=lambda p: (p.nash_average, p.nash_weight), reverse=True):
        yield {
            "player": player.name,
            "Nash average": Figure(player.nash_average, ".3f"),
            "weight": Figure(player.nash_weight, ".1%"),
        }


def _control(board: Leaderboard) -> Iterator[Row]:
    for control in board.controls:
        yield {
            "player": control.name,
            "deals": Figure(control.deals, ",d"),
            "with memory": Figure(control.with_memory, "+z.2f"),
            "no memory": Figure(control.without_memory, "+z.2f"),
            "last episode, over no memory": Figure(control.last, "+z.2f", control.last_interval),
            "gain, over no memory": Figure(control.gain, "+z.2f", control.gain_interval),
        }


def _calls(board: Leaderboard) -> Iterator[Row]:
    return (_calls_of(player) for player in board.players if player.calls or player.errors)


def _calls_of(player: Standing) -> Row:
    row: Row = {
        "player": player.name,
        "calls": Figure(player.calls, ",d"),
        "invalid": Figure(player.invalid_rate, ".1%"),
        "cut off": Figure(player.truncated_rate, ".1%"),
        "forfeits": Figure(player.forfeits, ",d"),
        "errors": Figure(player.errors, ",d"),
        "tokens in": Figure(player.prompt_tokens, ",d"),
        "tokens out": Figure(player.reply_tokens, ",d"),
        "cost": Figure(player.cost, ",.4f"),
        "median s": Figure(player.latency, ".2f"),
        "p95 s": Figure(player.latency_p95, ".2f"),
    }
    if player.uncounted_calls == player.calls > 0:
        row |= dict.fromkeys(("tokens in", "tokens out", "cost"), "unknown")
    return row


_TABLES: dict[TableName, Callable[[Leaderboard], Iterator[Row]]] = {
    "ratings": _ratings,
    "episodes": _episodes,
    "opponents": lambda board: _splits(board, "opponent", lambda player: player.by_opponent),
    "seats": lambda board: _splits(board, "seat", lambda p: {str(n): own for n, own in p.by_seat.items()}),
    "pairs": _pairs,
    "nash": _nash,
    "control": _control,
    "calls": _calls,
}
