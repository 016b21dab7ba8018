"""Offers a player's methods without `await`."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Generic, Protocol

from mage_sdk.agents.drafts import EndedEpisode
from mage_sdk.agents.memory import Memory
from mage_sdk.agents.player import AgentPlayer, Output
from mage_sdk.agents.streaming import MoveStream
from mage_sdk.agents.usage import PlayerUsage
from mage_sdk.games.protocol import Move, Observation, Value


class Loop(Protocol):
    """What a player needs of its `Blocking`."""

    def call[Result](
        self, function: Callable[..., Awaitable[Result]], *arguments: Any, timeout: float | None = None
    ) -> Result: ...

    def _block[T](self, block: AbstractAsyncContextManager[T]) -> AbstractContextManager[T]: ...


class BlockingStream(Generic[Value]):
    """A move that is being made. `for` gives its reply piece by piece, and `move()` gives the move."""

    def __init__(self, blocking: Loop, stream: MoveStream[Value], timeout: float | None) -> None:
        self._call = partial(blocking.call, timeout=timeout)
        self._stream = stream

    @property
    def text(self) -> str:
        """The pieces so far of the present reply."""
        return self._stream.text

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of a typed move as far as `text` has them."""
        return self._stream.fields

    def __iter__(self) -> Iterator[str]:
        while (piece := self._call(anext, self._stream, None)) is not None:
            yield piece

    def move(self) -> Move[Value]:
        """Wait for the rest of the reply, and return the move."""
        return self._call(self._stream.move)


class BlockingPlayer:
    """An `AgentPlayer` whose methods need no `await`. `Blocking.player` makes one.

    A call that passes its `timeout` leaves the player as it was. Every method raises `MageError` if the
    `Blocking` is closed, or if another thread's call to this player is still going on.
    """

    def __init__(self, blocking: Loop, player: AgentPlayer) -> None:
        self._blocking, self._call = blocking, blocking.call
        self._player = player

    @property
    def memory(self) -> Memory:
        """The player's memory now. Pass it as `recall` to carry on in a new player."""
        return self._player.memory

    @property
    def last_episode(self) -> EndedEpisode:
        """The episode that this player has just ended, for `arena.Recorder.add`.

        Raises:
            MageError: The player was made without `record=True`, or has ended no episode.
        """
        return self._player.last_episode

    @property
    def usage(self) -> PlayerUsage:
        """The `calls`, `prompt_tokens`, `reply_tokens` and `cost` of the replies to this player so far."""
        return self._player.usage

    def act(
        self,
        observation: Observation | str,
        actions: Sequence[str] | None = None,
        *,
        output: type[Output] | None = None,
        timeout: float | None = None,
    ) -> Move[Output]:
        """Ask the agent for its move.

        Args:
            observation: What the player sees, as an `Observation` or as text.
            actions: The legal actions, which replace the observation's own. If neither lists any, any text
                may be played.
            output: A pydantic model, of which the move's `value` is a checked instance.
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            The move. Its action is None if no valid reply came.

        Raises:
            TimeoutError: The timeout has passed.
            ModelError: The model gave no reply.
            MageError: An argument is malformed, or `decide` is "choose" and no actions are listed.
        """
        return self._call(partial(self._player.act, observation, actions, output=output), timeout=timeout)

    @contextmanager
    def stream(
        self,
        observation: Observation | str,
        actions: Sequence[str] | None = None,
        *,
        output: type[Output] | None = None,
        timeout: float | None = None,
    ) -> Iterator[BlockingStream[Output]]:
        """Make a move as `act` does, in a `with` block, and give its reply's text as it comes.

        Here `timeout` is the most seconds for each wait.

        Yields:
            The stream. `for` gives pieces of text, and `stream.move()` gives the move. Leaving the block
            before the end frees the request, and leaves the player as it was.
        """
        with self._blocking._block(self._player.stream(observation, actions, output=output)) as stream:
            yield BlockingStream(self._blocking, stream, timeout)

    def reject(self, reason: str, *, timeout: float | None = None) -> Move[Any]:
        """Refuse the last move. The agent is told why, and tries again if it has a retry left.

        Args:
            reason: Why the move is refused.
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            The new move. Its action is None if no retry was left, or no valid reply came.

        Raises:
            TimeoutError: The timeout has passed.
            ModelError: The model gave no reply.
            MageError: There is no move to reject.
        """
        return self._call(self._player.reject, reason, timeout=timeout)

    def observe(self, text: str, reward: float = 0.0, *, episode: int | str | None = None) -> None:
        """Tell the player news that needs no answer. The model is not called.

        Args:
            text: The news, which joins its next prompt.
            reward: A reward to add to an episode's total.
            episode: Which episode earned it, if not the present one: its number from 0, or -1 for the last
                that has ended, or the id that `arena.Recorder.add` gave it. A call that repeats the `text`
                and the `reward` of an earlier one for the same ended episode is ignored.

        Raises:
            MageError: `text` is not a string, `reward` or the total is not finite, or there is no such
                episode.
        """

        async def on_the_loop() -> None:  # where it cannot race with another thread's call
            self._player.observe(text, reward, episode=episode)

        self._call(on_the_loop)

    def end_episode(
        self,
        reward: float | None = 0.0,
        outcome: str = "",
        *,
        reflect: bool = True,
        timeout: float | None = None,
    ) -> None:
        """End the episode, and let the agent reflect on it.

        Args:
            reward: What to add to the rewards already observed, or None if the total is not known yet.
            outcome: How the episode ended, in words for the agent.
            reflect: Whether an agent that keeps reflections writes one now.
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The timeout has passed.
            ModelError: The model gave no reply.
            MageError: `reward` is neither None nor a finite number, or `outcome` is no text.
        """
        self._call(partial(self._player.end_episode, reward, outcome, reflect=reflect), timeout=timeout)
