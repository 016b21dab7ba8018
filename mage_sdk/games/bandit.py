"""A many-armed bandit whose chances last for a match, and two bots to compare an agent with."""

from collections.abc import Mapping, Sequence
from functools import cache
from random import Random
from string import ascii_uppercase
from typing import ClassVar, NamedTuple

from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.support.errors import InvalidMove, MageError
from mage_sdk.support.specs import Factory, whole_number

MOST_PLANNED_PULLS = 15
"""The longest episode that `bayes` solves. Each further pull nearly doubles its time and memory."""

type Tallies = tuple[tuple[int, int], ...]
"""How often each arm has paid, and how often it has not."""


class Pulls(NamedTuple):
    """What a bot sees: each arm's wins and losses in this episode, and how many pulls are left."""

    tallies: Tallies
    left: int


def _after(tallies: Tallies, arm: int, paid: bool) -> Tallies:
    wins, losses = tallies[arm]
    return (*tallies[:arm], (wins + paid, losses + (not paid)), *tallies[arm + 1 :])


class BanditState:
    def __init__(self, chances: Sequence[float], pulls: int, rng: Random) -> None:
        self._chances, self._pulls, self._rng = chances, pulls, rng
        self._arms = tuple(ascii_uppercase[: len(chances)])
        self._seen = Pulls(((0, 0),) * len(chances), pulls)
        self._news = "First pull."
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        # A group shares its arms, and a pull changes none. Finer anchors would leave most moves alone.
        anchor = str(self._pulls - self._seen.left)
        return Observation(self._news, self._arms if self.to_act else None, anchor, self._seen)

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        action = moves[0].action
        if action not in self._arms:
            raise InvalidMove(f"the actions are {', '.join(self._arms)}")
        arm = self._arms.index(action)
        # One draw a pull, whatever the arm, so that all players of a deal have the same luck.
        paid = self._rng.random() < self._chances[arm]
        self._seen = Pulls(_after(self._seen.tallies, arm, paid), self._seen.left - 1)
        self._news = f"{action} pays {paid:d}."
        self.to_act = (0,) if self._seen.left else ()
        return [float(paid)]

    def draw(self) -> Picture:
        best = max(self._chances)
        rows, labels = [], []
        for arm, chance, (wins, losses) in zip(self._arms, self._chances, self._seen.tallies, strict=True):
            rows.append([Tile(arm, "good" if chance == best else "plain")])
            labels.append(f"chance {chance:.2f}, paid {wins} of {wins + losses}")
        return Picture(rows, "board", labels, f"{self._pulls - self._seen.left} of {self._pulls} pulls")


class Thompson:
    """Draws each arm's chance from what the whole match has shown, and pulls the highest."""

    def __init__(self) -> None:
        self._earlier: Tallies = ()

    def act(self, observation: Observation, rng: Random) -> str:
        draws = [rng.betavariate(wins + 1, losses + 1) for wins, losses in self._with_earlier(observation)]
        return ascii_uppercase[draws.index(max(draws))]

    def observe_end(self, observation: Observation) -> None:
        self._earlier = self._with_earlier(observation)

    def _with_earlier(self, observation: Observation) -> Tallies:
        now: Tallies = observation.view.tallies
        if not self._earlier:
            return now
        return tuple((a[0] + b[0], a[1] + b[1]) for a, b in zip(self._earlier, now, strict=True))


class Bayes:
    """Plays one episode Bayes-optimally, by dynamic programming, and remembers no earlier one."""

    @staticmethod
    def _check_match(game: Bandit, episodes: int, max_turns: int | None) -> None:
        if game.max_turns > MOST_PLANNED_PULLS:
            raise MageError(
                f"bayes plans up to {MOST_PLANNED_PULLS} pulls, not {game.max_turns}; thompson has no limit"
            )

    def act(self, observation: Observation, rng: Random) -> str:
        tallies, left = observation.view
        return ascii_uppercase[max(range(len(tallies)), key=lambda arm: _value_of_pull(tallies, arm, left))]


@cache
def best_value(tallies: Tallies, left: int) -> float:
    """Return what the best play earns in `left` pulls. Sort `tallies`, so that a case is solved once."""
    if not left:
        return 0.0
    return max(_value_of_pull(tallies, tallies.index(tally), left) for tally in set(tallies))


def _value_of_pull(tallies: Tallies, arm: int, left: int) -> float:
    wins, losses = tallies[arm]
    chance = (wins + 1) / (wins + losses + 2)
    won, lost = (best_value(tuple(sorted(_after(tallies, arm, paid))), left - 1) for paid in (True, False))
    return chance * (1 + won) + (1 - chance) * lost


class Bandit:
    """Arms that pay 1 or 0. Their hidden chances are drawn uniformly, and kept for the match."""

    seats = 1
    bots: ClassVar[Mapping[str, Factory]] = {"thompson": Thompson, "bayes": Bayes}

    def __init__(self, arms: int = 5, pulls: int = 10) -> None:
        self._arms = whole_number("arms", arms, 2, len(ascii_uppercase))
        self.max_turns = whole_number("pulls", pulls, 1, 1000)
        self.reward_range = (0.0, float(pulls))

    def rules(self, seat: int) -> str:
        return (
            f"You have {self.max_turns} pulls at {self._arms} arms, A to {ascii_uppercase[self._arms - 1]}. "
            "A pull pays 1 or 0. Each arm has a hidden chance of paying, which is the same in every episode."
        )

    def draw_task(self, rng: Random) -> tuple[float, ...]:
        return tuple(rng.random() for _ in range(self._arms))

    def start(self, rng: Random, task: Sequence[float]) -> BanditState:
        return BanditState(task, self.max_turns, rng)
