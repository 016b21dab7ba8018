"""Reads what rating needs of a log into columns of numbers, so that no transcript stays in memory."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NoReturn, Self

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from arena.runs.folder import EpisodeFiles, Log, Run
from mage_sdk import MageError, Transcript
from mage_sdk._internal import MAX_REWARD, check_reward_size, unknown

NEVER = 2**31 - 1
SUM_TOLERANCE = 1e-6
"""Reward sums within this fraction of the reward range are equal. It allows for float32 rounding."""


@dataclass(slots=True)
class CallTally:
    """The totals of one player's calls in one game."""

    calls: int = 0
    moves: int = 0
    """Calls for a move."""
    invalid: int = 0
    truncated: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    cache_write_tokens: int = 0
    uncounted: int = 0
    """Calls whose server gave no usage."""
    seconds: array[float] = field(default_factory=lambda: array("d"))
    decided_by: set[str] = field(default_factory=set)
    decided_in_roles_by: set[str] = field(default_factory=set)
    """A call with a role may be no move, as a plan is none. These count only if there is no other."""
    policies: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Results:
    """Holds the finished matches as record arrays, in schedule order, whatever order they ended in."""

    names: list[str]
    games: list[str]
    tables: list[tuple[str, ...]]
    """The players of a match, in seat order."""
    matches: Any
    """For each match: `game`, `table`, `run`, its `line` and `offset` in the log, and if it has a `fault`."""
    seats: Any
    """For each seat of each match: `match`, `game`, `deal`, `table`, `seats`, `seat`, `player`, the mean
    `reward`, the `first` and the `last`, their `low` and `high` bounds, the episode it `succeeded_in`, and
    `sum_differs`: whether an episode of the match has another reward sum than the game's first episode."""
    deal_seeds: Any
    """The seed of each `deal` of `seats`."""
    rounds: Any
    """For each `match` of `seats`, the place of its deal in the schedule."""
    episodes: Any
    """For each seat of each episode: `game`, `deal`, `table`, `seat`, `player`, `episode`, `reward`, that as
    a `share` of its range, and whether it `won`, `lost` or `forfeited`."""
    calls: dict[tuple[str, str], CallTally]
    """The totals of calls, by game and player."""
    finished: Collection[str]
    copies: int
    """The number of matches that an earlier folder has too. They count once."""
    without: frozenset[str]
    left_out: int
    """The number of matches that were left out, since one of `without` played in them."""
    logs: Sequence[Log | EpisodeFiles]
    """Each run's log."""
    opponents: frozenset[str]
    """The names that are in `[opponents]`, and in no run's `[players]`."""

    @property
    def is_self_play(self) -> Any:
        """For each of `tables`, whether it has several seats and one player holds them all."""
        return np.array([len(table) > len(set(table)) == 1 for table in self.tables], dtype=bool)

    def open_failures(self, run: Run) -> Iterator[Transcript]:
        """Yield the failures in `run` of the matches that have not been finished since."""
        return (
            failure
            for failure in run.failures()
            if failure.match not in self.finished and self.without.isdisjoint(failure.players)
        )

    def shared_episodes(self) -> int:
        """Return the number of episodes that every game has."""
        last = np.zeros(len(self.games), dtype=self.episodes.episode.dtype)
        np.maximum.at(last, self.episodes.game, self.episodes.episode)
        return int(last.min()) + 1

    def of_game(self, game: str) -> Self:
        index = self.games.index(game)
        return replace(
            self,
            matches=self.matches[self.matches.game == index],
            seats=self.seats[self.seats.game == index],
            episodes=self.episodes[self.episodes.game == index],
            calls={key: tally for key, tally in self.calls.items() if key[0] == game},
        )

    def scaled(self) -> Self:
        """Return a copy with every reward scaled from 0 to 1, so that games can be pooled."""
        seats, episodes = self.seats.copy(), self.episodes.copy()
        for column in ("reward", "first", "last"):
            seats[column] = share_of_range(seats[column], seats.low, seats.high)
        seats["low"], seats["high"], episodes["reward"] = 0, 1, episodes.share
        return replace(self, seats=seats, episodes=episodes)


def share_of_range(reward: Any, low: Any, high: Any) -> Any:
    return np.clip((reward - low) / (high - low), 0, 1)


def read_results(runs: Sequence[Run], without: Collection[str] = ()) -> Results:
    """Read the runs' finished matches, apart from those that one of `without` played in."""
    reader = _Reader(without, detect_conflicts=len(runs) > 1)
    for run in runs:
        reader.read(run._log())
    opponents = frozenset(name for run in runs for name in run.config.opponents)
    return reader.results(opponents.difference(*(run.config.players for run in runs)))


def results_of(outcomes: Iterable[tuple[str, str, float, int]], without: Collection[str]) -> Results:
    """Take each two players, the first one's score and a deal as a match of one episode."""
    reader = _Reader(without)
    for number, (a, b, score, deal) in enumerate(outcomes):
        winners = () if score == 0.5 else (int(score < 0.5),)
        episode = _Episode([score, 1 - score], successes=winners)
        reader.add(_Match(str(number), "", (0, 1), (a, b), deal, [episode], {"round": number}), 0, number, 0)
    return reader.results()


_Reward = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)]


# The parts of a `Transcript` that rating reads. Skipping steps and prompts is most of its speed.
@dataclass(slots=True)
class _Episode:
    rewards: list[_Reward]
    forfeits: tuple[int, ...] = ()
    successes: tuple[int, ...] = ()


@dataclass(slots=True)
class _Call:
    seat: int
    kind: str
    decide: str
    policy: str
    role: str | None = None
    fault: str | None = None
    truncated: bool = False
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cache_write_tokens: int = 0
    seconds: FiniteFloat | None = None


@dataclass(slots=True)
class _Match:
    match: str
    game: str
    reward_range: tuple[_Reward, _Reward]
    players: tuple[str, ...]
    deal: int
    episodes: list[_Episode]
    tags: dict[str, int | str] = field(default_factory=dict)
    calls: tuple[_Call, ...] = ()
    error: object = None
    format: Literal[1] = 1


_MATCH = TypeAdapter(_Match)
_COLUMNS = ("setting", "deal", "round", "repeat", "length", "fault", "run", "line", "offset")


class _Reader:
    def __init__(self, without: Collection[str], *, detect_conflicts: bool = False) -> None:
        self._detect_conflicts = detect_conflicts
        self._first_results: dict[str, tuple[int, int, int]] = {}
        """By match id, the hash of its result, and the run and line in which it first occurs."""
        self._without = frozenset(without)
        self._left_out: Counter[tuple[str, ...]] = Counter()
        self._settings: dict[tuple[str, tuple[str, ...], tuple[float, float]], int] = {}
        """A number for each distinct game, table of players and reward range."""
        self._matches = array("q")
        """The values of `_COLUMNS`, match after match."""
        self._rewards = array("d")
        """All rewards, by match, episode and seat. The next two arrays hold indices into it."""
        self._successes = array("q")
        self._forfeits = array("q")
        self._calls: dict[tuple[str, str], CallTally] = defaultdict(CallTally)
        self._finished: set[str] = set()
        self._copies = 0
        self._logs: list[Log | EpisodeFiles] = []

    def read(self, log: Log | EpisodeFiles) -> None:
        run = len(self._logs)
        self._logs.append(log)
        lines: dict[str, int] = {}
        for number, line, offset in log.lines():
            try:
                match = _MATCH.validate_json(line if offset else line.removeprefix(b"\xef\xbb\xbf"))
                if (first := lines.setdefault(match.match, number)) != number:
                    raise log.repeated(number, first)
                if self._detect_conflicts and not match.error and self._without.isdisjoint(match.players):
                    self._check_conflict(match, run, number)
                if match.match in self._finished:
                    self._copies += 1
                elif not match.error:
                    self.add(match, run, number, offset)
            except ValidationError, IndexError, OverflowError, TypeError:
                _explain_damage(log, number, line)

    def _check_conflict(self, match: _Match, run: int, line: int) -> None:
        """Refuse a match whose id has another result in an earlier run, since keeping either is arbitrary."""
        digest = hash(repr(match.episodes))  # hash(-1.0) == hash(-2.0), so rewards are hashed as text
        first_digest, first_run, first_line = self._first_results.setdefault(match.match, (digest, run, line))
        if digest != first_digest:
            raise MageError(
                f"{self._logs[first_run].place(first_line)} and {self._logs[run].place(line)} have different "
                f"results for match {match.match} ({' v '.join(match.players)}); rate the directories "
                "separately, or replay one with another seed or player name"
            )

    def add(self, match: _Match, run: int, line: int, offset: int) -> None:
        self._finished.add(match.match)
        if self._without and not self._without.isdisjoint(match.players):
            self._left_out[match.players] += 1
            return
        seats, rewards, fault = range(len(match.players)), self._rewards, False
        if not (seats and match.episodes and match.reward_range[0] < match.reward_range[1]):
            raise IndexError
        for episode in match.episodes:
            if len(episode.rewards) != len(seats):
                raise IndexError
            for seat in episode.successes:
                self._successes.append(len(rewards) + seats[seat])
            for seat in episode.forfeits:
                self._forfeits.append(len(rewards) + seats[seat])
                fault = True
            rewards.fromlist(episode.rewards)
        if match.calls:
            fault |= _tally(match.calls, [self._calls[match.game, name] for name in match.players])
        setting = self._settings.setdefault(
            (match.game, match.players, match.reward_range), len(self._settings)
        )
        tags: Any = match.tags
        order = [setting, match.deal, tags.get("round", 0), tags.get("repeat", 0)]
        self._matches.fromlist([*order, len(match.episodes), fault, run, line, offset])

    def results(self, opponents: frozenset[str] = frozenset()) -> Results:
        settings = sorted(self._settings)
        games = sorted({game for game, _, _ in settings})
        tables = [players for _, players, _ in settings]
        names = sorted({name for players in tables for name in players})
        if strangers := self._without.difference(*self._left_out):
            raise MageError(
                f"without: {unknown('player', min(strangers), set(names).union(*self._left_out))}"
            )
        if self._without and not names:
            raise MageError(f"without {', '.join(sorted(self._without))}, no match is left to rate")
        place = {name: index for index, name in enumerate(names)}
        game = np.array([games.index(game) for game, _, _ in settings], dtype=int)
        size = np.array([len(players) for players in tables], dtype=int)
        low, high = np.array([bounds for _, _, bounds in settings]).reshape(-1, 2).T
        seated = np.array([place[name] for players in tables for name in players], dtype=int)

        played = self._in_order(np.argsort([self._settings[setting] for setting in settings]), size)
        match, seat = _expand(size[played.table])
        table = played.table[match]
        deal_seeds, deal = np.unique(played.deal, return_inverse=True)
        seats = _records(
            match=match,
            game=game[table],
            deal=deal[match],
            table=table,
            seats=size[table],
            seat=seat,
            player=seated[_starts(size)[table] + seat],
            low=low[table],
            high=high[table],
            **dict.fromkeys(("reward", "first", "last"), np.zeros(len(match))),
            succeeded_in=np.full(len(match), NEVER),
            sum_differs=np.zeros(len(match), dtype=bool),
        )
        episodes = self._episodes(seats, played.start[match], played.length[match])
        kept = {column: played[column] for column in ("table", "fault", "run", "line", "offset")}
        matches = _records(game=game[played.table], **kept)
        return Results(
            names,
            games,
            tables,
            matches,
            seats,
            deal_seeds,
            played["round"].copy(),
            episodes,
            dict(self._calls),
            self._finished,
            self._copies,
            self._without,
            self._left_out.total(),
            self._logs,
            opponents,
        )

    def _in_order(self, table_of_setting: Any, size: Any) -> Any:
        """Return the matches as scheduled, each with its `table` and the `start` of its rewards."""
        logged = dict(zip(_COLUMNS, np.asarray(self._matches).reshape(-1, len(_COLUMNS)).T, strict=True))
        logged["table"] = table_of_setting[logged["setting"]]
        logged["start"] = _starts(size[logged["table"]] * logged["length"])
        return _records(**logged)[np.lexsort([logged[key] for key in ("repeat", "table", "deal", "round")])]

    def _episodes(self, seats: Any, start: Any, length: Any) -> Any:
        """Return a record for each seat of each episode, and fill in their summaries in `seats`."""
        row, episode = _expand(length)
        first_seat = start[row] + episode * seats.seats[row]
        cell = first_seat + seats.seat[row]
        reward = np.asarray(self._rewards)[cell]
        won, forfeited = (_mask(places, len(cell))[cell] for places in (self._successes, self._forfeits))
        beaten = _mask(first_seat[won], len(cell))[first_seat]

        seats["reward"] = np.bincount(row, reward, len(seats)) / length
        seats["first"], seats["last"] = reward[_starts(length)], reward[_starts(length) + length - 1]
        np.minimum.at(seats.succeeded_in, row[won], episode[won])
        # A forfeit pays the lowest reward, so it changes the sum in a zero-sum game too.
        has_forfeit = _mask(first_seat[forfeited], len(cell))[first_seat]
        sampled = ((seats.seat == 0) & (seats.seats > 1))[row] & ~has_forfeit
        _mark_differing_sums(seats, row[sampled], np.bincount(first_seat, reward)[first_seat[sampled]])
        return _records(
            **{name: seats[name].astype(np.int32)[row] for name in ("game", "deal", "table", "player")},
            seat=seats.seat.astype(np.int16)[row],
            episode=episode.astype(np.int32),
            reward=reward,
            share=share_of_range(reward, seats.low[row], seats.high[row]),
            won=won,
            lost=~won & (beaten | forfeited | (seats.seats == 1)[row]),
            forfeited=forfeited,
        )


def _mark_differing_sums(seats: Any, rows: Any, sums: Any) -> None:
    """Set `seats.sum_differs`, given each episode's reward sum and a row of its match, in schedule order."""
    _, first, game = np.unique(seats.game[rows], return_index=True, return_inverse=True)
    differs = np.abs(sums - sums[first][game]) > SUM_TOLERANCE * (seats.high - seats.low)[rows]
    seats["sum_differs"] = _mask(seats.match[rows[differs]], len(seats))[seats.match]


def _tally(calls: Iterable[_Call], tallies: Sequence[CallTally]) -> bool:
    """Add each call to its seat's tally, and return whether any reply was invalid or cut off."""
    fault = False
    for call in calls:
        tally = tallies[call.seat]
        tally.calls += 1
        tally.prompt_tokens += call.prompt_tokens or 0
        tally.reply_tokens += call.reply_tokens or 0
        tally.cache_write_tokens += call.cache_write_tokens
        if call.prompt_tokens is None and call.policy.startswith("served:"):
            tally.uncounted += 1
        tally.policies.add(call.policy)
        if call.seconds is not None:
            tally.seconds.append(call.seconds)
        if call.kind == "play":
            tally.moves += 1
            (tally.decided_in_roles_by if call.role else tally.decided_by).add(call.decide)
        if call.truncated or call.fault is not None:
            tally.truncated += call.truncated
            tally.invalid += call.fault is not None and call.kind == "play"
            fault = True
    return fault


def _explain_damage(log: Log | EpisodeFiles, number: int, line: bytes) -> NoReturn:
    transcript = log.read(number, line)  # the full schema gives a better message
    rewards = [*transcript.reward_range, *(reward for totals in transcript.rewards for reward in totals)]
    check_reward_size(f"{log.place(number)}: its rewards and their range", min(rewards), max(rewards))
    raise MageError(f"{log.place(number)} is damaged: a seat, a deal or a tag is out of range") from None


def _records(**columns: Any) -> Any:
    return np.rec.fromarrays(
        list(columns.values()), [(name, values.dtype) for name, values in columns.items()]
    )


def _mask(places: Any, size: int) -> Any:
    marked = np.zeros(size, dtype=bool)
    marked[np.asarray(places)] = True
    return marked


def _starts(counts: Any) -> Any:
    return np.cumsum(counts) - counts


def _expand(counts: Any) -> tuple[Any, Any]:
    """Given how many parts each item has, return each part's item and its index within that item."""
    item = np.repeat(np.arange(len(counts)), counts)
    return item, np.arange(len(item)) - _starts(counts)[item]
