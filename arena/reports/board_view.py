"""What the page shows of one leaderboard, with the notes that explain it to a newcomer."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal

from arena.config.player import PlayerConfig
from arena.rating.comparisons import Pair
from arena.rating.leaderboard import Leaderboard
from arena.rating.results import Results
from arena.reports.board_charts import adaptation_chart, elo_chart
from arena.reports.pages import Table
from arena.reports.tables import Chance, Row, TableName, first_seat, rows_of
from mage_sdk._internal import spec_of

Kind = Literal["Tournament", "Recording", "Outcomes"]
MOST_IN_GRID = 30
MOST_ROWS = 1000

_ELO = (
    "Elo rates all of a player's results: the higher, the stronger. Brackets hold a 95% interval, and rank "
    "is the range of places that the results allow."
)
_EPISODES: dict[Kind, str] = {
    "Tournament": "A match is one or more episodes of a game, and ep. 1 is the mean reward in the first.",
    "Recording": "Ep. 1 is the mean reward of an episode.",
    "Outcomes": "Each row of the file is a match of one episode, so ep. 1 is the mean score.",
}
_GAIN = "Gain is the last episode's reward less the first's: above 0, a player improves within a match."
_PAIRS = (
    "Score is how the row's player did against the column's, from 0 to 1, with its 95% interval: above "
    "0.5, it earned more. “Rated higher” is the chance that its true Elo, which counts all opponents, is the "
    "higher. So a player can beat another and still be rated below it."
)
_GENERAL_SUM_PAIRS = " In a general-sum game, score compares their own rewards against the same opponents."
_SPLIT = "Each player's mean reward {}, with the 95% interval of the last episode's."
_TABLES: dict[TableName, Table] = {
    "control": Table(
        "What memory adds",
        "Each agent's last-episode reward with and without memory, on the same deals, seats and opponents. "
        "Unlike the leaderboard, it omits their matches against each other.",
        [],
    ),
    "calls": Table(
        "Calls",
        "Requests to each model. A reply is invalid if it names no legal action, and cut off if it met its "
        "limit of tokens. Errors are the matches that failed with this player's error. The median and p95, "
        "the 95th percentile, are the seconds that a call took.",
        [],
    ),
    "nash": Table(
        "Nash averaging",
        "A ranking that copies of a player cannot shift, for results that go in a circle. The Nash average "
        "is a player's mean score against the mix of players that nobody beats, so 0.5 is the most. Its "
        "weight is its share of that mix.",
        [],
    ),
    "opponents": Table("By opponent", _SPLIT.format("against each opponent"), [], folded=True),
    "seats": Table("By seat", _SPLIT.format("from each seat"), [], folded=True),
    "episodes": Table(
        "Episode by episode",
        "The mean reward, and the shares of matches in which that episode was won, drawn and lost. Pass@k "
        "is the share of matches with a win in the first k episodes, where k is the row's episode.",
        [],
        folded=True,
    ),
}
_OF_OUTCOMES: tuple[TableName, ...] = ("nash", "opponents")
"""A file of outcomes says nothing of seats, episodes or calls."""


class BoardView:
    """The tables, the charts and the grid of pairs of one board. A file of outcomes has no `results`."""

    def __init__(
        self, title: str, board: Leaderboard, results: Results | None, pens: Mapping[str, int], kind: Kind
    ) -> None:
        self.title = title
        self.game = title if results and title in results.games else ""
        rows = list(map(_gain_first, rows_of(board, "ratings")))
        has_gain = any("gain" in row for row in rows)
        notes = (_ELO, _EPISODES[kind], _GAIN * has_gain, not board.games and first_seat(board))
        self.ratings = Table("Leaderboard", " ".join(note for note in notes if note), rows)
        self.tables = list(_tables(board, _OF_OUTCOMES if kind == "Outcomes" else _TABLES))

        rewards = adaptation_chart(board, pens)
        if results is None:
            charts = []
        elif kind == "Recording":  # it has no schedule
            charts = [rewards]
        else:
            charts = [elo_chart(board, results.of_game(title) if self.game else results, pens), rewards]
        self.charts = [chart for chart in charts if chart.series]

        pairs = {(pair.a, pair.b): pair for pair in board.pairs}
        names = [player.name for player in board.players[:MOST_IN_GRID]] if pairs else []
        self.grid = {a: [pairs.get((a, b)) for b in names] for a in names}
        in_grid = [row for row in rows_of(board, "pairs") if row["against"] in self.grid]
        cut = f" Only the first {MOST_IN_GRID} players are shown." * (len(rows) > MOST_IN_GRID)
        note = _PAIRS + _GENERAL_SUM_PAIRS * board.general_sum
        self.pairs = Table("Pairs", note + " A cell opens those matches." * bool(results) + cut, in_grid)

        ends = [end for player in board.players for end in player.elo_interval or ()]
        self._lowest, self._highest = min(ends, default=0), max(ends, default=0)
        self._widest_lead = max([0.05, *(pair.score - 0.5 for pair in board.pairs if pair.score)])

    def along(self, elo: float) -> str:
        """Return where `elo` lies on the axis that spans all intervals, as a CSS percentage."""
        return f"{(elo - self._lowest) / (self._highest - self._lowest):.1%}"

    def chance(self, pair: Pair) -> str:
        return str(Chance(pair.chance_above, ".0%"))

    def depth(self, score: float) -> str:
        """Return how strongly to shade a pair's cell for this score, as a CSS percentage."""
        return f"{0.4 * abs(score - 0.5) / self._widest_lead:.0%}"


def what_plays(player: PlayerConfig) -> str:
    """Name the bot or the model behind a player's name."""
    if player.bot is not None:
        return f"bot: {player.bot}"
    if player.kind == "external":  # a command's arguments may hold a secret
        return (
            f"program: {player.command[0]}"
            if player.command
            else f"external agent: {spec_of(player.external)}"
        )
    parts = {f"{player.kind} model": player.model, "adapter": player.adapter, "memory": player.memory}
    parts["lessons"] = str(len(player.playbook)) if player.playbook else None
    parts["strategies"] = str(len(player.graph.strategies)) if player.graph else None
    return ", ".join(f"{key}: {value}" for key, value in parts.items() if value)


def _gain_first(row: Row) -> Row:
    """Move the episodes' columns to the end, since a phone shows only the first few."""
    return dict(sorted(row.items(), key=lambda cell: cell[0].startswith("ep. ")))


def _tables(board: Leaderboard, names: Iterable[TableName]) -> Iterator[Table]:
    for name in names:
        if rows := rows_of(board, name):
            table = replace(_TABLES[name], folded=not board.cycles) if name == "nash" else _TABLES[name]
            cut = f" Only the first {MOST_ROWS:,} rows are shown; `arena rate --table {name}` prints all."
            yield replace(table, rows=rows[:MOST_ROWS], note=table.note + cut * (len(rows) > MOST_ROWS))
