"""Leduc poker on OpenSpiel's rules, and its bots."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from random import Random
from typing import ClassVar, NamedTuple

from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.games.spiel import require_openspiel, spiel_game
from mage_sdk.support.errors import InvalidMove
from mage_sdk.support.specs import Factory, whole_number

DECK = "JJQQKK"
ACTIONS = ("fold", "call", "raise")
ALIASES = {"check": "call", "bet": "raise"}


class Hand(NamedTuple):
    """What a bot sees: its card, the board and the betting."""

    card: str
    board: str
    """The shared card, which is empty in the first round."""
    facing_bet: bool
    information: str
    """OpenSpiel's name for all that the seat knows."""

    @property
    def strength(self) -> int:
        """Rate the hand: 2 for a pair or, before the board, a King; 0 for the lowest non-pair; else 1."""
        if self.card == (self.board or "K"):
            return 2
        return int(self.card != ("Q" if self.board == "J" else "J"))


class LeducState:
    def __init__(self, rng: Random) -> None:
        self._cards = rng.sample(range(len(DECK)), 3)
        self._state = spiel_game("leduc_poker").new_initial_state()
        for card in self._cards[:2]:
            self._state.apply_action(card)
        self._board = self._history = ""
        self._news = [[f"You hold {DECK[card]}."] for card in self._cards[:2]]
        self._done: list[list[str]] = [[], []]
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        card, actions = DECK[self._cards[seat]], self._actions()
        hand = Hand(card, self._board, "fold" in actions, self._state.information_state_string(seat))
        return Observation(" ".join(self._news[seat]), actions or None, card + self._history, hand, ALIASES)

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        (seat,) = self.to_act
        action, legal = moves[seat].action, self._actions()
        if action is None or action not in legal:
            raise InvalidMove(f"the actions are {', '.join(legal)}")
        verb = "check" if action == "call" and "fold" not in legal else action
        self._state.apply_action(ACTIONS.index(action))
        self._history += action[0]
        self._done[seat].append(verb)
        self._news[seat] = []
        self._news[1 - seat].append(f"They {verb}.")
        if self._state.is_chance_node():
            self._state.apply_action(self._cards[2])
            self._board = DECK[self._cards[2]]
            self._history += self._board
            for news in self._news:
                news.append(f"The board is {self._board}.")
        self.to_act = () if self._state.is_terminal() else (self._state.current_player(),)
        if not self.to_act and action != "fold":
            for other, news in enumerate(self._news):
                news.append(f"They show {DECK[self._cards[1 - other]]}.")
        rewards: list[float] = self._state.rewards()
        return rewards

    def draw(self) -> Picture:
        first, second = (DECK[card] for card in self._cards[:2])
        rows = [[Tile(first, "first")], [Tile(self._board or "?")], [Tile(second, "second")]]
        return Picture(rows, "cards", [", ".join(self._done[0]), "board", ", ".join(self._done[1])])

    def _actions(self) -> tuple[str, ...]:
        return tuple(ACTIONS[action] for action in self._state.legal_actions())


def _by_strength(observation: Observation, *wishes: str) -> str:
    """Pick from `wishes` for a weak, middling or strong hand. A free fold checks, and a third raise calls."""
    wish: str = wishes[observation.view.strength]
    return wish if wish in (observation.actions or ()) else "call"


def conservative(observation: Observation, rng: Random) -> str:
    """Raises a strong hand, and folds any other to a bet."""
    return _by_strength(observation, "fold", "fold", "raise")


def aggressive(observation: Observation, rng: Random) -> str:
    """Raises whenever it may."""
    return _by_strength(observation, "raise", "raise", "raise")


def caller(observation: Observation, rng: Random) -> str:
    """Never raises and never folds."""
    return "call"


def honest(observation: Observation, rng: Random) -> str:
    """Raises a strong hand, calls with a middling one, and folds a weak one."""
    return _by_strength(observation, "fold", "call", "raise")


def bluffer(observation: Observation, rng: Random) -> str:
    """Bets a weak hand but folds it to a bet, and only calls with a better one."""
    return _by_strength(observation, "fold" if observation.view.facing_bet else "raise", "call", "call")


class Generated:
    """A family: each deal draws its chances to fold, call and raise in 12 cases from Dirichlet(0.2)."""

    def start_match(self, rng: Random) -> None:
        self._weights = {
            (has_board, strength, facing_bet): [
                rng.gammavariate(0.2, 1.0) if facing_bet or action != "fold" else 0.0 for action in ACTIONS
            ]
            for has_board, strength, facing_bet in product((False, True), range(3), (False, True))
        }

    def act(self, observation: Observation, rng: Random) -> str:
        hand: Hand = observation.view
        (wish,) = rng.choices(ACTIONS, self._weights[bool(hand.board), hand.strength, hand.facing_bet])
        return wish if wish in (observation.actions or ()) else "call"


class Cfr:
    """Samples from OpenSpiel's CFR+ average policy."""

    def __init__(self, iterations: int = 50) -> None:
        self._policy = _solve(whole_number("iterations", iterations, 1, 2000))

    def act(self, observation: Observation, rng: Random) -> str:
        chances = self._policy[observation.view.information]
        return ACTIONS[rng.choices(list(chances), list(chances.values()))[0]]


@cache
def _solve(iterations: int) -> dict[str, dict[int, float]]:
    import pyspiel

    solver = pyspiel.CFRPlusSolver(spiel_game("leduc_poker"))
    for _ in range(iterations):
        solver.evaluate_and_update_policy()
    return {key: dict(sorted(row)) for key, row in solver.tabular_average_policy().policy_table().items()}


class Leduc:
    """Poker with six cards, a shared card and two rounds of bets. The reward is chips."""

    seats = 2
    reward_range = (-13.0, 13.0)
    bots: ClassVar[Mapping[str, Factory]] = {
        "conservative": conservative,
        "aggressive": aggressive,
        "caller": caller,
        "honest": honest,
        "bluffer": bluffer,
        "cfr": Cfr,
        "generated": Generated,
    }
    pool: ClassVar[Mapping[str, float]] = {name: 0.2 for name in bots if name not in ("cfr", "generated")}

    def __init__(self) -> None:
        require_openspiel()

    def rules(self, seat: int) -> str:
        return (
            "You play Leduc poker for chips, with two each of J < Q < K. Each player antes 1 and holds one "
            "card. A round of bets comes before one board card, and one after it. A raise is 2, then 4, at "
            "most twice a round. With no bet to face, call checks. "
            "A pair with the board takes the pot, else the higher card."
        )

    def start(self, rng: Random) -> LeducState:
        return LeducState(rng)
