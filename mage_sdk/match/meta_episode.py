"""A plan for one meta-episode, and the playing of it."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from numbers import Integral
from random import Random

from structlog.contextvars import bind_contextvars, reset_contextvars

from mage_sdk.agents.agent import Agent
from mage_sdk.agents.bots import Bot, BotPlayer
from mage_sdk.agents.call_log import CallLog
from mage_sdk.agents.events import EmittingPlayer, EventEmitter, Hook, check_hook
from mage_sdk.agents.external import ExternalAgent, is_external, seated, wait_for_room
from mage_sdk.agents.player import AgentPlayer
from mage_sdk.agents.protocol import Player
from mage_sdk.agents.registry import wording_of
from mage_sdk.agents.wording import Wording, lines
from mage_sdk.games.protocol import Game
from mage_sdk.games.registry import check_game, load_game, spelt_game
from mage_sdk.match.dealer import Dealer
from mage_sdk.match.referee import ActiveSeat, EndObserver, Referee
from mage_sdk.records import Call, Deals, Episode, Failure, Transcript
from mage_sdk.support.calls import Caller
from mage_sdk.support.cancellation import isolate_cancellation
from mage_sdk.support.errors import MageError, describe, located, unknown
from mage_sdk.support.logging import log
from mage_sdk.support.seeds import derive_seed
from mage_sdk.support.specs import Factory, portable, whole_number
from mage_sdk.support.texts import storable
from mage_sdk.support.watchdog import Watchdog, watchdog

MAX_EPISODES = 10_000
_OUR_WORDING = Wording()

Entrant = Agent | ExternalAgent | Bot | str | Player | Factory
_Seat = Agent | ExternalAgent | Player | tuple[str, Factory]


@dataclass(frozen=True)
class MetaEpisode:
    """A plan for one match: several episodes between the same players, who keep their memory.

    Args:
        game: A game, or its spec.
        players: One for each seat, in order. A text is a bot's spec. An async function, or a class with the
            methods of an `AgentPlayer`, stands for an `ExternalAgent` of it. An object with those methods,
            such as a person at a terminal, holds its seat as it is.
        episodes: How many to play.
        deals: Whether each episode is dealt afresh, or replays the first one's deal.
        seed: With the seat, it fixes each player's own draws.
        deal: It alone fixes the chance events, a game's hidden task, and which member of a family of bots
            plays. By default it is the seed.
        max_turns: Ends an episode after so many steps. By default the game's own cap holds.
        stop_on_success: Ends the match with the first episode in which an agent succeeds, or one of these
            seats.
        names: What the transcript calls the players.
        match: The id in the transcript and in log events.
        tags: Labels for the transcript.
        on_event: A plain function that is given an `Event` for each call, move, episode and note.
        time_limit: The most seconds that one call to the game or to a bot may take. A longer one makes the
            match an error. By default there is no limit. On the main thread, a match with a limit handles
            SIGURG while it plays, unless your program does, to wake a call that sleeps.

    Raises:
        MageError: The game or a bot is unknown, or an argument does not fit.
    """

    game: Game | str
    players: Sequence[Entrant]
    _: KW_ONLY
    episodes: int = 3
    deals: Deals = "fresh"
    seed: int = 0
    deal: int | None = None
    max_turns: int | None = None
    stop_on_success: bool | Sequence[int] = False
    names: Sequence[str] | None = None
    match: str | None = None
    tags: Mapping[str, int | str] = field(default_factory=dict)
    on_event: Hook | None = None
    time_limit: float | None = None

    _game: Game = field(init=False, repr=False, compare=False)
    _seats: list[_Seat] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        game = load_game(self.game) if isinstance(self.game, str) else self.game
        if game is self.game:
            check_game(game, self._game_name())
        if len(self.players) != game.seats or len(self.names or self.players) != game.seats:
            raise MageError(
                f"{self._game_name()} has {game.seats} seats, so it needs as many players and names"
            )
        whole_number("episodes", self.episodes, 1, MAX_EPISODES)
        if self.max_turns is not None:
            whole_number("max_turns", self.max_turns, 1, 10**9)
        limit = self.time_limit
        if limit is not None and (type(limit) not in (int, float) or not limit > 0):
            raise MageError(f"time_limit must be a number of seconds above 0, or None, not {limit!r}")
        if self.deals not in ("fresh", "replay"):
            raise MageError(unknown("value of deals", str(self.deals), ["fresh", "replay"]))
        if type(self.seed) is not int or not (self.deal is None or type(self.deal) is int):
            raise MageError(f"seed and deal must be Python integers, not {self.seed!r} and {self.deal!r}")
        stop = self.stop_on_success
        if not isinstance(stop, bool) and not (
            isinstance(stop, Sequence) and set(stop) <= {*range(game.seats)}
        ):
            raise MageError(f"stop_on_success must be True, False or a list of seats, not {stop!r}")
        self._check_labels()
        check_hook(self.on_event)
        object.__setattr__(self, "_game", game)
        object.__setattr__(self, "_seats", [self._resolve(player) for player in self.players])

    def _resolve(self, player: Entrant) -> _Seat:
        if isinstance(player, str):
            player = Bot(player)
        if isinstance(player, Bot):
            return player.name, player.maker(self._game, self.episodes, self.max_turns)
        if is_external(player):
            return ExternalAgent(player)
        if not isinstance(player, Agent | ExternalAgent | Player):
            raise MageError(
                f"a player is an Agent, a Bot or a bot's spec, or an ExternalAgent, not {player!r}"
            )
        return player

    def _check_labels(self) -> None:
        """Refuse bad labels now. The transcript would refuse them only once the match has been played."""
        if not all(map(_is_label, self.names or ())):
            raise MageError(f"names must be texts of valid Unicode, not {self.names!r}")
        if not (self.match is None or _is_label(self.match)):
            raise MageError(f"match must be a text of valid Unicode, not {self.match!r}")
        if not isinstance(self.tags, Mapping) or not all(
            _is_label(name) and (isinstance(value, Integral) or _is_label(value))
            for name, value in self.tags.items()
        ):
            raise MageError(f"tags must be texts or whole numbers by name, not {self.tags!r}")

    async def run(self) -> Transcript:
        """Play the match, and return its transcript.

        Raises:
            Exception: Whatever a game, a bot or a model raised. `run_many` logs that and goes on.
        """
        transcript, error = await self._attempt()
        if error:
            raise error
        return transcript

    async def _attempt(self, *, owns_task: bool = False) -> tuple[Transcript, Exception | None]:
        deal = self.seed if self.deal is None else self.deal
        game = self._game_name()
        names = self.names or [seat[0] if isinstance(seat, tuple) else _name(seat) for seat in self._seats]
        match = self.match or f"{derive_seed(game, *names, deal, self.seed):012x}"
        episodes: list[Episode] = []
        calls: list[Call] = []
        error, active_seat = None, ActiveSeat()
        context = bind_contextvars(match=match)
        try:
            with (
                watchdog(may_signal=True) as watching,
                isolate_cancellation("the game or a player", owns_task=owns_task),
            ):
                if self.time_limit:
                    watching.start()
                async with AsyncExitStack() as held:
                    await wait_for_room((s for s in self._seats if isinstance(s, ExternalAgent)), held)
                    referee = await self._referee(match, deal, calls, watching, held, active_seat)
                    await self._play_episodes(referee, Dealer(self._game, deal, self.deals), episodes)
            log.debug("match finished", game=game, players=names)
        except Exception as fault:
            error = fault
            log.warning("match failed", cause=describe(fault), exc_info=not isinstance(fault, MageError))
        finally:
            reset_contextvars(**context)
        transcript = Transcript(
            match=match,
            game=game,
            reward_range=self._game.reward_range,
            players=names,
            deal=deal,
            seed=self.seed,
            deals=self.deals,
            tags=self.tags,
            episodes=episodes,
            calls=calls,
            error=error
            and Failure(kind=type(error).__name__, message=storable(located(error)), seat=active_seat.index),
        )
        return transcript, error

    async def _play_episodes(self, referee: Referee, dealer: Dealer, episodes: list[Episode]) -> None:
        for index in range(self.episodes):
            start, is_last = partial(dealer.start, index), partial(self._is_last, index)
            episodes.append(await referee.play(start, is_last=is_last))
            if is_last(episodes[-1]):
                break

    def _is_last(self, index: int, episode: Episode) -> bool:
        if self.stop_on_success is True:
            stops = any(isinstance(self._seats[seat], Agent | ExternalAgent) for seat in episode.successes)
        else:
            stops = any(seat in episode.successes for seat in self.stop_on_success or ())
        return stops or index + 1 == self.episodes

    async def _referee(
        self,
        match: str,
        deal: int,
        calls: list[Call],
        watching: Watchdog,
        held: AsyncExitStack,
        active_seat: ActiveSeat,
    ) -> Referee:
        game, caller = self._game, Caller("the game", self.time_limit, watching)
        players: list[Player] = []
        end_observers: dict[int, EndObserver] = {}
        wordings, call_logs = [_OUR_WORDING] * game.seats, []
        talk: bool = getattr(game, "talk", False)

        def rules_for(seat: int) -> str:
            about_match = wordings[seat].about_match(self.episodes, self.deals, game.seats)
            return lines(caller.call(game.rules, seat), about_match)

        for seat, holder in enumerate(self._seats):
            seed, emit = derive_seed("player", self.seed, seat), EventEmitter(self.on_event, seat, match)
            if isinstance(holder, Agent):
                wordings[seat] = wording_of(holder)
                rules = rules_for(seat)
                call_logs.append(call_log := CallLog(seat, calls))
                players.append(
                    AgentPlayer(
                        holder.model, holder, rules, seed=seed, talk=talk, call_log=call_log, herald=emit
                    )
                )
            else:
                if isinstance(holder, ExternalAgent):
                    seating = seated(holder, rules_for(seat), seat, seed, talk, watching)
                    active_seat.index = seat
                    holder = await held.enter_async_context(seating)
                    held.push(partial(_activate_seat_on_exit, active_seat, seat))
                elif isinstance(holder, tuple):
                    name, make = holder
                    own_caller = Caller(f"the bot {name}", self.time_limit, watching)
                    active_seat.index = seat
                    holder = BotPlayer(name, make, Random(seed), own_caller)
                    await holder.start_match(deal)
                    if holder.observes_end:
                        end_observers[seat] = holder.observe_end
                active_seat.index = None
                players.append(EmittingPlayer(holder, emit) if self.on_event else holder)
        return Referee(game, players, wordings, call_logs, self.max_turns, end_observers, caller, active_seat)

    def _game_name(self) -> str:
        return portable(spelt_game(self.game)) if isinstance(self.game, str) else type(self.game).__name__


def _activate_seat_on_exit(active_seat: ActiveSeat, seat: int, error_type: object, *_: object) -> None:
    """Attribute an error in the `close` that follows to `seat`, unless the match has already failed."""
    if error_type is None:
        active_seat.index = seat


def _is_label(text: object) -> bool:
    return isinstance(text, str) and text == storable(text)


def _name(seat: _Seat) -> str:
    return seat.name if isinstance(seat, ExternalAgent) else "agent"
