"""A tournament's config. Resolving it checks all that can be checked before a model loads."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError

from arena.config.file import Origin, read_settings
from arena.config.player import OpponentConfig, PlayerConfig
from arena.config.trained import warn_if_untrained
from mage_sdk import Bot, MageError, load_game
from mage_sdk._internal import (
    MAX_CONCURRENCY,
    MAX_EPISODES,
    Deals,
    Settings,
    Spec,
    bots_of,
    explained,
    most_reply_tokens,
    portable,
    reload_edited,
    spelt_game,
    strategy_of,
    unknown,
    wording_of,
)

MAX_PLAYERS = 200
MAX_NAME_LENGTH = 200
MAX_MATCHES = 10_000_000
DEFAULT_TIME_LIMIT = 600.0

Episodes = Annotated[int, Field(ge=1, le=MAX_EPISODES)]
Turns = Annotated[int, Field(ge=1, le=10**9)]
Weight = Annotated[float, Field(gt=0, le=1e9)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(lambda x: float(x) if type(x) is bool else x)]


class GameConfig(Settings):
    """One of `[[games]]`. What it leaves out comes from the top of the config."""

    game: str
    episodes: Episodes | None = None
    deals: Deals | None = None
    max_turns: Turns | None = None
    opponents: dict[str, Weight] = Field(default_factory=dict, exclude_if=lambda names: not names)
    """Those of `[opponents]` that play this game, each with a factor on its weight. By default all do."""

    guests: list[str] = Field(default_factory=list, exclude_if=lambda names: not names)
    """Those of `[players]` that play only the games that name them here."""

    def admits(self, opponent: str) -> bool:
        """Return whether this opponent plays in this game."""
        return opponent in self.opponents if self.opponents else load_game(self.game).seats > 1


class Margin(Settings):
    """`until = { interval = 20 }` asks for every rating to within so many points, either way."""

    interval: float = Field(gt=0, le=1000)


Until = Literal["best", "ranking"] | Margin


def _read_until(value: Any) -> Any:
    """Pydantic would report a wrong value once for each kind that it is not."""
    if value in (None, "best", "ranking") or isinstance(value, Margin):
        return value
    try:
        return Margin.model_validate(value)
    except ValidationError:
        kinds = '"best", "ranking" or { interval = POINTS }, with POINTS above 0 and up to 1000'
        raise ValueError(f"should be {kinds}, not {repr(value)[:60]}") from None


class PlaySettings(Settings):
    """The keys that a tournament and a training run have in common."""

    episodes: Episodes = 3
    deals: Deals = "fresh"
    max_turns: Turns | None = None
    stop_on_success: bool = False
    """A match ends with the first episode in which one of `players` succeeds."""
    seed: int = 0
    concurrency: int = Field(default=256, ge=1, le=MAX_CONCURRENCY)
    time_limit: float | None = Field(default=None, gt=0, le=1e9, exclude=True)
    """Seconds for one call to a game or a bot, or None for `DEFAULT_TIME_LIMIT`. It is never stored."""
    accept_code_changes: bool = Field(default=False, exclude=True)
    """Whether a resume keeps its results after an edit to user code or data. It is never stored."""
    ray_workers: int | None = Field(default=None, ge=1, exclude=True)
    """The most workers to start on a Ray cluster. It is never stored."""
    opponents: dict[str, OpponentConfig] = Field(default_factory=dict, max_length=MAX_PLAYERS)
    opponent_per: Literal["deal", "match"] = "deal"
    """Whether the repeats of a deal meet one opponent, or each draws its own."""
    self_play: Share = Field(default=0.0, exclude_if=lambda share: not share)
    """The share of deals on which a player holds every seat. `opponents` get the rest."""
    seat: int | None = Field(default=None, ge=1, exclude_if=lambda seat: seat is None)
    """The one seat, from 1, that a player holds against `opponents`."""


class Config(PlaySettings):
    """A tournament: its games, its players, and how many matches they play.

    The keywords are the keys of the TOML file, which `docs/arena.md` lists. A table is a dictionary.

    Raises:
        MageError: A key is unknown, or has a wrong value.
    """

    game: str | None = None
    games: list[GameConfig] = Field(default_factory=list)
    matches: int = Field(default=100, ge=1, le=MAX_MATCHES)
    """Deals, for each pairing and seat. Under `until`, the most."""
    until: Annotated[Until | None, BeforeValidator(_read_until)] = Field(
        default=None, exclude_if=lambda until: until is None
    )
    """The question whose answer ends the run."""
    repeats: int = Field(default=1, ge=1, le=MAX_MATCHES)
    seats: Literal["all", "alternate"] = "all"
    """Whether each deal is played from every seat, or from one seat in turn."""
    control: bool = False
    """Each agent with a memory plays again without it, under the name that `control_of` gives."""
    budget_tokens: int | None = Field(default=None, ge=1, le=10**15)
    """For all calls to served models, over all resumes."""
    budget_money: float | None = Field(default=None, gt=0)
    defaults: PlayerConfig = Field(default=PlayerConfig(), exclude=True)
    players: dict[str, PlayerConfig] = Field(max_length=MAX_PLAYERS)

    @property
    def everyone(self) -> dict[str, PlayerConfig]:
        """The players and the opponents, by name."""
        return self.players | self.opponents

    @property
    def is_round_robin(self) -> bool:
        """Whether the players meet one another, and not a panel of opponents or themselves."""
        return not (self.opponents or self.self_play)

    def players_in(self, game: GameConfig) -> list[str]:
        """Return those of `players` that play this game. A control plays where its agent does."""
        away = {name for entry in self.games for name in entry.guests}.difference(game.guests)
        away |= {control_of(name) for name in away if self.control}
        return [name for name in self.players if name not in away]

    def resolved(self, origin: Origin | None = None) -> Self:
        """Return a checked copy, with defaults applied, whole paths, and every game under `games`.

        `origin` says which file the paths start from. By default they start from the working folder.

        Raises:
            MageError: A game, a bot or a key has a mistake.
        """
        origin = origin or Origin()
        reload_edited()
        with at(origin.name):
            games = self.resolved_games(origin)
            if self.defaults.bot or self.defaults.agent:
                raise MageError("defaults: bot and agent belong to one player")
            if self.defaults.kind == "external" or self.defaults.cwd:
                raise MageError("defaults: external, command and cwd belong to one player")
            for entry in games:
                if strangers := set(entry.guests) - self.players.keys():
                    cause = unknown("player", min(strangers), self.players)
                    raise MageError(f"games: the guests of {entry.game} must be of [players]: {cause}")
            update: dict[str, Any] = {"game": None, "games": games, "defaults": PlayerConfig()}
            for table, players in (("players", self.players), ("opponents", self.opponents)):
                update[table] = {}
                for name, player in players.items():
                    own = [
                        entry
                        for entry in games
                        if (name in self.players_in(entry) if table == "players" else entry.admits(name))
                    ]
                    with at(f"{table}.{name[:MAX_NAME_LENGTH]}"):
                        update[table][name] = resolve_player(
                            name, player, self.defaults, own, origin.of(table, name)
                        )
            if self.control:
                update["players"] = _with_controls(update["players"])
            config = self.model_copy(update=update)
            config._check_panel()
            config._check_self_play()
            config._check_players_can_meet()
            config._check_seat()
            config._check_budget()
            config._check_until()
        return config

    def resolved_games(self, origin: Origin) -> list[GameConfig]:
        """Return the games as `resolved` has them, without looking at the players."""
        if (self.game is None) == (not self.games):
            raise MageError("give either game or [[games]]")
        return [self._resolve_game(game, origin) for game in self.games or [GameConfig(game=self.game or "")]]

    def _resolve_game(self, entry: GameConfig, origin: Origin) -> GameConfig:
        with at("game"):
            spec = spelt_game(origin.of("games" if self.games else "game").spec(entry.game))
            load_game(spec)
        return GameConfig(
            game=spec,
            episodes=entry.episodes or self.episodes,
            deals=entry.deals or self.deals,
            max_turns=entry.max_turns or self.max_turns,
            opponents=entry.opponents,
            guests=sorted(set(entry.guests)),
        )

    def _check_players_can_meet(self) -> None:
        if twice := self.players.keys() & self.opponents.keys():
            raise MageError(f"{min(twice)!r} is both a player and an opponent; rename one")
        if len({portable(entry.game) for entry in self.games}) < len(self.games):
            raise MageError("games: a game is listed twice")
        for entry in self.games:
            seats, players = load_game(entry.game).seats, len(self.players_in(entry))
            if players < (needed := seats if self.is_round_robin else 1):
                raise MageError(f"players: {entry.game} needs at least {needed}, and has {players}")

    def _check_panel(self) -> None:
        has_rivals = any(load_game(entry.game).seats > 1 for entry in self.games)
        for entry in self.games:
            if load_game(entry.game).seats == 1 and (entry.opponents or (self.opponents and not has_rivals)):
                raise MageError(f"opponents: {entry.game} has one seat, so it has no opponents")
            if strangers := entry.opponents.keys() - self.opponents.keys():
                cause = unknown("opponent", min(strangers), self.opponents)
                raise MageError(f"games: {entry.game} may name only those of [opponents]: {cause}")
        for name in self.opponents:
            if not any(entry.admits(name) for entry in self.games):
                raise MageError(f"opponents.{name}: none of [[games]] has it among its opponents")

    def _check_self_play(self) -> None:
        if not self.self_play:
            return
        if all(load_game(entry.game).seats == 1 for entry in self.games):
            raise MageError(f"self_play: {self.games[0].game} has one seat, so it has no opponents")
        if self.self_play == 1 and self.opponents:
            raise MageError("self_play: at 1 it leaves no deal to [opponents]; lower it, or leave them out")
        if self.self_play < 1 and not self.opponents:
            raise MageError("self_play: below 1 it needs [opponents], who get the other deals")
        if self.stop_on_success:
            raise MageError("self_play: stop_on_success would end a match with the first win of either seat")

    def _check_seat(self) -> None:
        if self.seat is None:
            return
        if self.self_play == 1:
            raise MageError("seat: under self_play = 1 a player holds every seat; leave one of them out")
        if self.seats != "all":
            raise MageError("give either seat or seats")
        sizes = {entry.game: load_game(entry.game).seats for entry in self.games}
        for game, seats in sizes.items():
            # Beside other games, one that is played alone has no seat to choose.
            if self.seat > seats and (seats > 1 or max(sizes.values()) == 1):
                raise MageError(f"seat: {game} has no seat {self.seat}; it has {seats}, counted from 1")
        if self.is_round_robin and max(sizes.values()) > 1:
            raise MageError("seat: players who meet one another cannot all hold it; give them [opponents]")

    def _check_budget(self) -> None:
        served = {name: player for name, player in self.everyone.items() if player.kind == "served"}
        if (self.budget_tokens or self.budget_money) and not served:
            raise MageError("a budget counts the calls to served models, and no player has a base_url")
        for name, player in served.items():
            if self.budget_money and player.prompt_price is None:
                raise MageError(f"budget_money needs the prompt_price and reply_price of {name}; 0 is free")
            body = {player.dialect.limit: player.max_tokens} | (player.extra_body or {})
            if (self.budget_tokens or self.budget_money) and not most_reply_tokens(body):
                raise MageError(f"a budget needs a limit on replies, and the extra_body of {name} lifts it")

    def _check_until(self) -> None:
        if self.until is None:
            return
        if self.self_play == 1:
            raise MageError("until: under self_play = 1 nobody is rated, so there is no answer to wait for")
        if len(self.players if isinstance(self.until, str) else self.everyone) < 2:
            raise MageError("until: it compares players, and there is only one")
        rosters = [set(self.players_in(entry)) for entry in self.games]
        for a, b in combinations(self.players, 2) if isinstance(self.until, str) else ():
            if not any({a, b} <= roster for roster in rosters):
                raise MageError(f"until={self.until!r} cannot compare {a} and {b}, which share no game")


def control_of(name: str) -> str:
    return f"{name} (no memory)"


def _with_controls(players: dict[str, PlayerConfig]) -> dict[str, PlayerConfig]:
    controls = {
        control_of(name): player.model_copy(update={"memory": "none"})
        for name, player in players.items()
        if player.model and player.memory != "none"
    }
    if not controls:
        raise MageError("control: none of [players] is an agent with a memory")
    for name, control in controls.items():
        if players.get(name, control).model_dump() != control.model_dump():
            raise MageError(f"control: the name {name!r} is taken; rename that player")
        if len(name) > MAX_NAME_LENGTH:
            raise MageError(f"control: the name {name!r} would have over {MAX_NAME_LENGTH} characters")
    if len(players | controls) > MAX_PLAYERS:
        raise MageError(f"control: there would be over {MAX_PLAYERS} players")
    return players | controls


def resolve_player(
    name: str, player: PlayerConfig, defaults: PlayerConfig, games: Sequence[GameConfig], origin: Origin
) -> PlayerConfig:
    if not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise MageError(f"a name has 1 to {MAX_NAME_LENGTH} characters")
    agent, player = player.agent, player.resolved(defaults, origin)
    if player.bot:
        known: set[str] = set()
        for entry in games:
            try:
                Bot(player.bot).maker(game := load_game(entry.game), entry.episodes or 1, entry.max_turns)
            except MageError as error:
                raise type(error)(f"{error}{_remedy(player, entry, games)}") from error.__cause__
            known.update(bots_of(game))
        return player.model_copy(update={"bot": str(Spec.parse(player.bot).spelt("bot", known))})
    strategy_of(player), wording_of(player)
    if agent:
        warn_if_untrained(name, origin.of("agent").path(agent), [(g.game, g.deals) for g in games])
    return player


def _remedy(player: PlayerConfig, failed: GameConfig, games: Sequence[GameConfig]) -> str:
    """Return what to do about a bot of `[players]` that only another of the games has."""
    bot = Spec.parse(player.bot or "").name.lower()
    homes = [entry.game for entry in games if bot in bots_of(load_game(entry.game))]
    if not homes or failed.game in homes or isinstance(player, OpponentConfig):
        return ""
    return f"; to play only {homes[0]}, name it in that game's guests"


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read and check a tournament's TOML file.

    Args:
        path: The file. Paths in it start from its folder.
        overrides: Each is `KEY=VALUE`, as for `--set`.

    Returns:
        The resolved config.

    Raises:
        MageError: The file cannot be read, or has a mistake. The message names the key.
    """
    return parse_config(*read_settings(path, overrides))


def parse_config(settings: dict[str, Any], origin: Origin) -> Config:
    with explained(Config, origin.name):
        return Config.model_validate(settings).resolved(origin)


@contextmanager
def at(place: str) -> Iterator[None]:
    """Start the message of any mistake in this block with `place`."""
    try:
        yield
    except MageError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__
