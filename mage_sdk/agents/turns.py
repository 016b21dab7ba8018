"""Makes a player of a function that answers one `Turn` at a time."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from mage_sdk.agents.replies import parse_action
from mage_sdk.agents.statements import tagged
from mage_sdk.agents.wording import Wording, lines
from mage_sdk.games.protocol import Move, Observation
from mage_sdk.support.errors import MageError
from mage_sdk.support.thinking import without_thinking

_WORDING = Wording()


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """What the function of an `ExternalAgent` is given when it is to move.

    Attributes:
        rules: The game's rules, and how many episodes the match has.
        prompt: The next message for a language model: the `news`, the observation with its legal actions,
            and how to answer. After a `fault`, it states that in place of the observation.
        observation: What the seat sees now.
        news: What it has been told since its last turn, such as an episode's outcome and score.
        fault: Why its last answer to this observation was refused, or None on the first try.
        episode: Counts from 0.
        seat: Counts from 0.
        seed: For its own draws. It is fixed by the match's seed and the seat.
        state: A dictionary that starts empty, lasts for the match, and belongs to this seat alone.
    """

    rules: str
    prompt: str
    observation: Observation
    news: str = ""
    fault: str | None = None
    episode: int = 0
    seat: int = 0
    seed: int = 0
    state: dict[str, Any] = field(default_factory=dict)


class TurnPlayer:
    """A player that asks `answer` for each move. A text is parsed for one of the listed actions."""

    def __init__(self, answer: Callable[[Turn], Awaitable[object]], talk: bool) -> None:
        self._answer = answer
        self._talk = talk
        self._turn = Turn(rules="", prompt="", observation=Observation(""))
        self._news: list[str] = []
        self._reward = 0.0

    async def start_match(self, rules: str, seat: int, seed: int) -> None:
        self._turn = replace(self._turn, rules=rules, seat=seat, seed=seed)

    async def act(self, observation: Observation) -> Move:
        news, self._news = lines(*self._news), []
        self._turn = replace(self._turn, observation=observation, news=news, fault=None)
        return await self._ask(lines(news, observation.text))

    async def reject(self, reason: str) -> Move:
        self._turn = replace(self._turn, news="", fault=reason)
        return await self._ask(_WORDING.invalid(reason))

    def observe(self, text: str, reward: float = 0.0) -> None:
        self._news += [text] if text else []
        self._reward += reward

    async def end_episode(self, reward: float = 0.0, outcome: str = "", *, reflect: bool = True) -> None:
        self._news += [outcome, _WORDING.score(self._reward + reward)]
        self._turn, self._reward = replace(self._turn, episode=self._turn.episode + 1), 0.0

    async def _ask(self, told: str) -> Move:
        seen = self._turn.observation
        how = f"{_WORDING.GENERATE} {_WORDING.TALK}" if self._talk else _WORDING.GENERATE
        is_verbatim = seen.verbatim and not seen.actions
        prompt = (
            told
            if is_verbatim
            else lines(told, _WORDING.actions(seen.actions) if seen.actions else None, how)
        )
        answer = await self._answer(replace(self._turn, prompt=prompt))
        if isinstance(answer, Move):
            return answer
        if not isinstance(answer, str | None):
            raise MageError(f"it must return a text, a Move or None, not {answer!r:.80}")
        text = without_thinking(answer or "")
        if seen.actions:
            action = parse_action(text, seen.actions, seen.aliases)
        else:  # a label, a box or JSON may be data, so only the tag that `prompt` asks for counts
            action = (None if is_verbatim else tagged(text, "action")) or text or None
        return Move(action, tagged(text, "message") if self._talk else None)
