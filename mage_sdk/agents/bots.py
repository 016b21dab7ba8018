"""Players that follow code, not a model."""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, override

from mage_sdk.games.protocol import Game, Move, Observation
from mage_sdk.support.calls import Caller, finished
from mage_sdk.support.errors import MageError
from mage_sdk.support.seeds import derive_seed
from mage_sdk.support.sources import cached_until_reload
from mage_sdk.support.specs import Factory, Spec
from mage_sdk.support.texts import storable


def random(observation: Observation, rng: Random) -> str:
    """Takes any legal action."""
    if not observation.actions:
        raise MageError("the bot 'random' needs a game that lists its actions")
    return rng.choice(observation.actions)


def bots_of(game: object) -> Mapping[str, Factory]:
    return {"random": random, **getattr(game, "bots", {})}


class Bot:
    """A player that follows code.

    Args:
        source: A spec, a function `(observation, rng) -> action`, or a class or an object with such a method
            `act`. Each meta-episode gets a new instance of a class, or its own copy of an object. It may
            also have these methods, and any of them or `act` may be `async def`:

            - `start_match(rng)` is called before the first episode, with a `Random` that depends on the deal
              alone. A bot that draws its habits from it is a family, of which each deal meets one member.
            - `observe_end(observation)` is given an episode's last `Observation`. After a forfeit or a cut,
              it is called only if the bot's seat was to move, since a game shows nothing to the others.
            - `end_episode(reward, outcome)` is called after that, for every episode.

    Attributes:
        name: What a transcript calls it.

    Raises:
        MageError: `source` is none of these.
    """

    def __init__(self, source: str | Factory | object) -> None:
        if not (isinstance(source, str) or callable(source) or hasattr(source, "act")):
            raise MageError(f"a bot is a spec, a function or an object with an act method, not {source!r}")
        self._source = source
        self.name: str = (
            source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)
        )

    @override
    def __repr__(self) -> str:
        return f"Bot({self.name!r})"

    def maker(self, game: Game, episodes: int = 1, max_turns: int | None = None) -> Factory:
        """Return a function that makes this bot's code for one meta-episode of `game`.

        Whoever plays that code outside a match calls its `start_match` first, if it has one.

        Args:
            game: The game to play.
            episodes: How many episodes the match has.
            max_turns: The match's cap on an episode's steps, if it has one.

        Raises:
            MageError: The spec names no bot of this game or gives it wrong arguments, or the bot cannot play
                so long a match.
        """
        source = self._source
        if isinstance(source, str):
            make = _from_spec(source, tuple(bots_of(game).items()), Path.cwd() if ".py:" in source else None)
        else:
            make = source if isinstance(source, type) else partial(deepcopy, source)
        # A built-in bot with a limit refuses here, before any play. A spec's class is inside a `partial`.
        if check_match := getattr(getattr(make, "func", make), "_check_match", None):
            check_match(game, episodes, max_turns)
        return make


@cached_until_reload
def _from_spec(text: str, built_in: tuple[tuple[str, Factory], ...], relative_to: Path | None) -> Factory:
    spec = Spec.parse(text).spelt("bot", dict(built_in))
    factory = spec.find("bot", dict(built_in))
    if isinstance(factory, type):
        code = spec.build(factory)
        if not (hasattr(code, "act") or callable(code)):
            raise MageError(f"{text} is not a bot: it has no act(observation, rng)")
        return partial(factory, **spec.arguments)
    function = spec.bind(factory, positional=2)
    return lambda: function


def new_bot(make: Factory, deal: int) -> Any:
    """Return a bot's code, to be played outside a match. If it is a family, it has drawn its member."""
    code = make()
    if hasattr(code, "start_match"):
        finished(_start_match(code, deal))
    return code


def _start_match(code: Any, deal: int) -> Any:
    return code.start_match(Random(derive_seed("bot", deal)))


class BotPlayer:
    """A bot at play. An illegal move is a fault in its code, so it is an error, and not a forfeit."""

    def __init__(self, name: str, make: Factory, rng: Random, caller: Caller) -> None:
        self._name = name
        self._caller = caller
        self._code = code = caller.call(make)
        self._act = getattr(code, "act", code)
        self.observes_end = hasattr(code, "observe_end")
        self._end_episode = getattr(code, "end_episode", None)
        self._blocks = getattr(code, "blocks", False)
        self._rng = rng
        self._reward = 0.0

    async def start_match(self, deal: int) -> None:
        if hasattr(self._code, "start_match"):
            await self._caller.finish(self._caller.call(_start_match, self._code, deal))

    async def act(self, observation: Observation) -> Move:
        if self._blocks:
            answer = await self._caller.call_in_thread(self._act, observation, self._rng)
        else:
            answer = self._caller.call(self._act, observation, self._rng)
        legal = observation.actions
        if not isinstance(answer, str):
            answer = await self._caller.finish(answer)
        elif legal is None or answer in legal:
            return Move(storable(answer))
        move = answer if isinstance(answer, Move) else Move(answer)
        if not isinstance(move.action, str) or (legal is not None and move.action not in legal):
            raise MageError(
                f"the bot {self._name} played {move.action!r}; the actions are {legal or 'texts'}"
            )
        if move.message is not None and not isinstance(move.message, str):
            raise MageError(f"the bot {self._name} said {move.message!r}, and a message must be text")
        return Move(storable(move.action), move.message and storable(move.message))

    async def reject(self, reason: str) -> Move:
        raise MageError(f"the bot {self._name} made an invalid move: {reason}")

    def observe(self, text: str, reward: float = 0.0) -> None:
        self._reward += reward

    async def observe_end(self, observation: Observation) -> None:
        await self._caller.finish(self._caller.call(self._code.observe_end, observation))

    async def end_episode(self, reward: float = 0.0, outcome: str = "", *, reflect: bool = True) -> None:
        total, self._reward = self._reward + reward, 0.0
        if self._end_episode:
            await self._caller.finish(self._caller.call(self._end_episode, total, outcome))
