"""Kuhn poker on OpenSpiel's rules, and its bots."""

from collections.abc import Mapping, Sequence
from functools import cache
from random import Random
from typing import ClassVar, NamedTuple

from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.games.spiel import require_openspiel, spiel_game
from mage_sdk.support.errors import InvalidMove
from mage_sdk.support.specs import Factory, true_or_false, whole_number

CARDS = "JQK"
ACTIONS = ("pass", "bet")
ALIASES = {"check": "pass", "fold": "pass", "call": "bet"}

# The last action of a history of passes and bets, as the other seat hears of it.
_VERBS = {"p": "pass", "b": "bet", "pp": "pass", "pb": "bet", "bp": "fold", "bb": "call"}


class Hand(NamedTuple):
    """What a bot sees: its card, and the actions so far as `p` and `b`."""

    card: str
    history: str

    @property
    def facing_bet(self) -> bool:
        return self.history.endswith("b")


class KuhnState:
    def __init__(self, rng: Random) -> None:
        self._cards = rng.sample(CARDS, 2)
        self._history = ""
        self._state = spiel_game("kuhn_poker").new_initial_state()
        for card in self._cards:
            self._state.apply_action(CARDS.index(card))
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        card, history = self._cards[seat], self._history
        news = []
        if len(history) <= seat:
            news.append(f"You hold {card}.")
        if history and len(history) % 2 == seat:
            news.append(f"They {_VERBS[history[-2:]]}.")
        if not self.to_act and not history.endswith("bp"):
            news.append(f"They show {self._cards[1 - seat]}.")
        actions = ACTIONS if self.to_act else None
        return Observation(" ".join(news), actions, card + history, Hand(card, history), ALIASES)

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        action = moves[self.to_act[0]].action
        if action not in ACTIONS:
            raise InvalidMove("the actions are pass and bet")
        self._state.apply_action(ACTIONS.index(action))
        self._history += action[0]
        self.to_act = () if self._state.is_terminal() else (self._state.current_player(),)
        rewards: list[float] = self._state.rewards()
        return rewards

    def draw(self) -> Picture:
        history = self._history
        verbs = [_VERBS[history[max(end - 2, 0) : end]] for end in range(1, len(history) + 1)]
        rows = [[Tile(self._cards[0], "first")], [Tile(self._cards[1], "second")]]
        labels = [", ".join(verbs[seat::2]) for seat in (0, 1)]
        return Picture(rows, "cards", labels, f"Pot {2 + history.count('b')}")


def conservative(observation: Observation, rng: Random) -> str:
    """Bets or calls with the King only."""
    return "bet" if observation.view.card == "K" else "pass"


def aggressive(observation: Observation, rng: Random) -> str:
    """Always bets or calls, but folds the Jack to a bet."""
    hand: Hand = observation.view
    return "pass" if hand.card == "J" and hand.facing_bet else "bet"


def intermediate(observation: Observation, rng: Random) -> str:
    """Bets or calls with the King, passes the Jack, and bets the Queen but folds it to a bet."""
    hand: Hand = observation.view
    return "bet" if hand.card == "K" or (hand.card == "Q" and not hand.facing_bet) else "pass"


# The chance of a bet with J, Q and K. Kuhn's equilibria let the first seat bluff the Jack with any
# chance from 0 to 1/3; this is the middle one.
_EQUILIBRIUM = {"": (1 / 6, 0, 1 / 2), "p": (1 / 3, 0, 1), "b": (0, 1 / 3, 1), "pb": (0, 1 / 2, 1)}


def nash(observation: Observation, rng: Random) -> str:
    """Samples from an equilibrium."""
    hand: Hand = observation.view
    return ACTIONS[rng.random() < _EQUILIBRIUM[hand.history][CARDS.index(hand.card)]]


class Generated:
    """A family: each deal draws every card's chances to bet and to call from Beta(0.2, 0.2)."""

    def start_match(self, rng: Random) -> None:
        # Either seat has just these six decisions, so one draw serves both.
        self._chances = {card: (rng.betavariate(0.2, 0.2), rng.betavariate(0.2, 0.2)) for card in CARDS}

    def act(self, observation: Observation, rng: Random) -> str:
        hand: Hand = observation.view
        return ACTIONS[rng.random() < self._chances[hand.card][hand.facing_bet]]


class Cfr:
    """Samples from OpenSpiel's CFR average policy; `greedy` takes its likeliest action."""

    def __init__(self, iterations: int = 1000, greedy: bool = False) -> None:
        self._chance_of_bet = _solve(whole_number("iterations", iterations, 1, 100_000))
        self._greedy = true_or_false("greedy", greedy)

    def act(self, observation: Observation, rng: Random) -> str:
        chance = self._chance_of_bet[observation.view]
        return ACTIONS[chance > (0.5 if self._greedy else rng.random())]


@cache
def _solve(iterations: int) -> dict[Hand, float]:
    import pyspiel

    solver = pyspiel.CFRSolver(spiel_game("kuhn_poker"))
    for _ in range(iterations):
        solver.evaluate_and_update_policy()
    table = solver.tabular_average_policy().policy_table()
    return {Hand(CARDS[int(key[0])], key[1:]): dict(chances)[1] for key, chances in table.items()}


class Kuhn:
    """Poker with three cards and one bet. The reward is chips."""

    seats = 2
    reward_range = (-2.0, 2.0)
    bots: ClassVar[Mapping[str, Factory]] = {
        "conservative": conservative,
        "aggressive": aggressive,
        "intermediate": intermediate,
        "nash": nash,
        "cfr": Cfr,
        "generated": Generated,
    }
    pool: ClassVar[Mapping[str, float]] = {"conservative": 0.3, "aggressive": 0.3, "intermediate": 0.4}

    def __init__(self) -> None:
        require_openspiel()

    def rules(self, seat: int) -> str:
        return (
            "You play Kuhn poker for chips. Each player antes 1 and holds one of three cards: J < Q < K. "
            "In turn you pass, or bet 1. Facing a bet, bet calls and pass folds. "
            "If nobody folds, the higher card takes the pot."
        )

    def start(self, rng: Random) -> KuhnState:
        return KuhnState(rng)
