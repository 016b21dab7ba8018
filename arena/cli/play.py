"""`arena play` lets a person at the terminal play one match against an agent or a bot."""

import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import anyio
import typer

from arena.cli.display import print_text
from arena.cli.options import Agents, Bots, ConfigFile, GameSpec, Models, settings_from_flags
from arena.config.file import Origin, read_settings
from arena.config.tournament import DEFAULT_TIME_LIMIT, Config, at, resolve_player
from arena.play.lineup import open_models
from arena.terminal import Overrides, one_line, say
from mage_sdk import (
    Agent,
    Bot,
    ExternalAgent,
    MageError,
    MetaEpisode,
    Move,
    Observation,
    Transcript,
    load_game,
)
from mage_sdk._internal import Player, explained, match_action, try_match, unknown, whole_number


def play_command(
    config: ConfigFile = None,
    game: GameSpec = None,
    model: Models = None,
    agent: Agents = None,
    bot: Bots = None,
    overrides: Overrides = None,
    against: Annotated[
        str | None, typer.Option(metavar="NAME", help="Your opponent, if the config has several.")
    ] = None,
    seat: Annotated[int, typer.Option(metavar="N", help="Your seat, from 1.")] = 1,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Deal a match again. By default, random.")
    ] = None,
) -> None:
    """Play a match yourself, and then read what your opponent thought."""
    given = settings_from_flags(config, game, model, agent, bot)
    settings, origin = read_settings(config, overrides or (), given)
    seed = secrets.randbelow(10**6) if seed is None else seed
    anyio.run(play_at_terminal, settings, origin, against, seat, seed)


class _Quit(MageError):
    """Raised when the input ends, or Ctrl-C is pressed."""


class Person:
    """A player at the terminal, who sees what an agent would. A mistyped action is just asked for again."""

    def __init__(self, talk: bool) -> None:
        self._talk = talk
        self._observation = Observation("")
        self._episode = 1
        self._reward = 0.0
        say("\nEpisode 1", "bold")

    async def act(self, observation: Observation) -> Move:
        self._observation = observation
        self.observe(observation.text)
        return self._ask()

    async def reject(self, reason: str) -> Move:
        say(f"That move is invalid: {reason}", "red")
        return self._ask()

    def observe(self, text: str, reward: float = 0.0) -> None:
        self._reward += reward
        if text:
            say(text)

    async def end_episode(self, reward: float = 0.0, outcome: str = "", *, reflect: bool = True) -> None:
        self.observe(outcome, reward)
        say(f"You earn {self._reward + 0.0:+g}.", "cyan")
        self._episode, self._reward = self._episode + 1, 0.0
        if reflect:  # so another episode follows
            say(f"\nEpisode {self._episode}", "bold")

    def _ask(self) -> Move:
        actions, aliases = self._observation.actions, self._observation.aliases
        while True:
            if actions:
                say(f"Actions: {', '.join(actions)}", "dim")
            typed = _read("> ")
            if action := match_action(typed, actions, aliases) if actions else typed:
                return Move(action, (_read("Say, or just Enter: ") or None) if self._talk else None)
            if typed:
                say("That is none of the actions.", "red")


async def play_at_terminal(
    settings: dict[str, Any], origin: Origin, against: str | None, seat: int, seed: int
) -> None:
    """Play the config's first game at the terminal, with its player `against` in all the other seats."""
    with explained(Config, origin.name):
        config = Config.model_validate({"players": {}} | settings)
    with at(origin.name):
        entry = config.resolved_games(origin)[0]
        game = load_game(entry.game)
        opponents = {
            name: resolve_player(name, config.everyone[name], config.defaults, [entry], origin)
            for name in ([_opponent(config, against)] if game.seats > 1 else [])
        }
    seat = whole_number("seat", seat, 1, game.seats) - 1
    async with open_models(opponents) as models:
        others = [p.without_model() or Agent(models[name], **p.settings()) for name, p in opponents.items()]
        say(game.rules(seat))
        players: list[Agent | Bot | ExternalAgent | Player] = [*others * (game.seats - 1)]
        players.insert(seat, Person(getattr(game, "talk", False)))
        plan = MetaEpisode(
            entry.game,
            players,
            episodes=entry.episodes or config.episodes,
            deals=entry.deals or config.deals,
            max_turns=entry.max_turns,
            seed=seed,
            time_limit=config.time_limit or DEFAULT_TIME_LIMIT,
        )
        transcript, error = await try_match(plan)
    _print_ending(transcript, seat, one_line(next(iter(opponents), "")))
    if transcript.error and not isinstance(error, _Quit):
        raise MageError(transcript.error.message)


def _opponent(config: Config, against: str | None) -> str:
    names = list(config.everyone)
    if not names:
        raise MageError("this game needs an opponent; give --bot, --model or --agent")
    if against is None and len(names) > 1:
        raise MageError(f"pick your opponent with --against: {', '.join(names)}")
    if against is not None and against not in names:
        raise MageError(unknown("player", against, names))
    return against or names[0]


def _print_ending(transcript: Transcript, seat: int, name: str) -> None:
    total = sum(rewards[seat] for rewards in transcript.rewards)
    say(f"\nIn all you earn {total + 0.0:+g}. --seed {transcript.seed} deals this match again.", "bold")
    for call in transcript.calls:
        if call.kind == "reflect":
            print_text(f"After episode {call.episode}, {name} reflected", call.reply)


def _read(prompt: str) -> str:
    try:
        with _plain_interrupts():
            return input(prompt).encode(errors="replace").decode().strip()
    except EOFError, KeyboardInterrupt:
        raise _Quit("you left") from None


@contextmanager
def _plain_interrupts() -> Iterator[None]:
    """Let Ctrl-C raise at once. The event loop's handler would only note it, and keep waiting for input."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
