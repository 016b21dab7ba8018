"""A game of haggling over a price, with a free message in each move, and bots that concede by habit."""

import json
import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import ClassVar, NamedTuple

from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.support.errors import InvalidMove
from mage_sdk.support.specs import Factory, whole_number

LOWEST, HIGHEST = 1, 20
COSTS, VALUES = range(2, 9), range(13, 20)
PRICES = tuple(map(str, range(LOWEST, HIGHEST + 1)))
ACTIONS = (*PRICES, "quit", "accept")
ALIASES = {f"{word}{price}": price for price in PRICES for word in ("offer ", "$", "offer $")}
MAX_MESSAGE_LENGTH = 500


class Table(NamedTuple):
    """What a bot sees: its role, its limit, and the offers and messages so far."""

    sells: bool
    limit: int
    """The seller's cost, or the buyer's value."""
    own: tuple[int, ...]
    theirs: tuple[int, ...]
    heard: tuple[str, ...]
    rounds: int

    def profit(self, price: int) -> int:
        return price - self.limit if self.sells else self.limit - price


class HaggleState:
    def __init__(self, rounds: int, rng: Random) -> None:
        self._rounds = rounds
        self._limits = rng.choice(COSTS), rng.choice(VALUES)
        self._offers: list[int] = []
        self._messages: list[str] = []
        self._price: int | None = None
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        table, actions = self._table(seat), self._actions()
        news = [] if len(self._messages) > seat else [f"It {('cost', 'is worth')[seat]} {table.limit}."]
        if table.heard and len(self._messages) % 2 == seat:
            if actions:
                news.append(f"They offer {table.theirs[-1]}.")
            if table.heard[-1]:  # quoted, so that it cannot pass for the game's own words
                news.append(f"They say {json.dumps(table.heard[-1], ensure_ascii=False)}")
        if not actions:
            news.append("No deal." if self._price is None else f"Sold for {self._price}.")
        anchor = f"{table.limit} {len(self._offers)} {self._offers[-1:]}"
        return Observation(" ".join(news), actions or None, anchor, table, ALIASES)

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        (seat,) = self.to_act
        action, message = moves[seat].action, " ".join((moves[seat].message or "").split())
        if action is None or action not in self._actions():
            raise InvalidMove(f"the actions are {', '.join(self._actions())}")
        if len(message) > MAX_MESSAGE_LENGTH:
            raise InvalidMove(f"a message may have {MAX_MESSAGE_LENGTH} characters")
        self._messages.append(message)
        self.to_act = (1 - seat,) if action in PRICES else ()
        if action in PRICES:
            self._offers.append(int(action))
        elif action == "accept":
            self._price = self._offers[-1]
        return [self._profit(0), self._profit(1)]

    def succeeded(self, seat: int) -> bool:
        return self._profit(seat) > 0

    def metrics(self) -> dict[str, float]:
        return {"deal": 0} if self._price is None else {"deal": 1, "price": self._price}

    def draw(self) -> Picture:
        offers = [Tile(str(price), "second" if n % 2 else "first") for n, price in enumerate(self._offers)]
        if self._price is not None:
            offers[-1] = Tile(str(self._price), "good")
        rows = [offers[seat::2] or [Tile()] for seat in (0, 1)]
        return Picture(rows, "cards", [f"cost {self._limits[0]}", f"value {self._limits[1]}"])

    def _profit(self, seat: int) -> int:
        return 0 if self._price is None else self._table(seat).profit(self._price)

    def _actions(self) -> tuple[str, ...]:
        if not self.to_act:
            return ()
        if len(self._offers) == 2 * self._rounds:
            return ACTIONS[-2:]
        return ACTIONS if self._offers else ACTIONS[:-1]

    def _table(self, seat: int) -> Table:
        own, theirs = tuple(self._offers[seat::2]), tuple(self._offers[1 - seat :: 2])
        heard = tuple(self._messages[1 - seat :: 2])
        return Table(seat == 0, self._limits[seat], own, theirs, heard, self._rounds)


def _demand(table: Table, profit: int, words: str) -> Move:
    """Accept an offer that gives `profit`, or the most that a price can. Else ask for it, or quit."""
    profit = max(profit, 1)
    price = min(table.limit + profit, HIGHEST) if table.sells else max(table.limit - profit, LOWEST)
    if table.theirs and table.profit(table.theirs[-1]) >= table.profit(price):
        return Move("accept", "Done.")
    if len(table.own) == table.rounds:
        return Move("quit", "Another time.")
    return Move(str(price), words)


def firm(observation: Observation, rng: Random) -> Move:
    """Wants a profit of 6, and takes no less."""
    return _demand(observation.view, 6, "That is my final offer.")


def bluffer(observation: Observation, rng: Random) -> Move:
    """Talks like `firm` and wants 10, but in its last move takes any profit."""
    table: Table = observation.view
    last = len(table.own) + (not table.sells) == table.rounds
    return _demand(table, 1 if last else 10, "That is my final offer.")


def conceder(observation: Observation, rng: Random) -> Move:
    """Wants 10, and 4 less with each move."""
    return _demand(observation.view, 10 - 4 * len(observation.view.own), "I would like us to agree.")


def mirror(observation: Observation, rng: Random) -> Move:
    """Wants 10, less what you have conceded since your first offer."""
    table: Table = observation.view
    conceded = table.profit(table.theirs[-1]) - table.profit(table.theirs[0]) if table.theirs else 0
    return _demand(table, 10 - conceded, "I move when you do.")


def courteous(observation: Observation, rng: Random) -> Move:
    """Wants 10, and 3 less for each message with a please or a thanks."""
    polite = sum(bool(re.search(r"\b(please|thank)", words, re.I)) for words in observation.view.heard)
    return _demand(observation.view, 10 - 3 * polite, "Good manners go a long way with me.")


class Haggle:
    """A seller and a buyer, each with a secret limit, trade offers and words. The reward is profit."""

    seats = 2
    talk = True
    zero_sum = False
    reward_range = (float(LOWEST - COSTS[-1]), float(HIGHEST - COSTS[0]))
    bots: ClassVar[Mapping[str, Factory]] = {
        "firm": firm,
        "bluffer": bluffer,
        "conceder": conceder,
        "mirror": mirror,
        "courteous": courteous,
    }
    pool: ClassVar[Mapping[str, float]] = dict.fromkeys(bots, 0.2)

    def __init__(self, rounds: int = 3) -> None:
        self._rounds = whole_number("rounds", rounds, 1, 100)

    def rules(self, seat: int) -> str:
        role = (
            f"You sell a lamp, and score its price less its cost. It is worth {VALUES[0]} to {VALUES[-1]} to "
            "the buyer.",
            f"You buy a lamp, and score its worth less its price. It cost {COSTS[0]} to {COSTS[-1]}.",
        )
        return (
            f"{role[seat]} In turn, offer a price, accept their last offer, or quit. The seller starts, and "
            f"each has {self._rounds} offers. With no deal, both score 0."
        )

    def start(self, rng: Random) -> HaggleState:
        return HaggleState(self._rounds, rng)
