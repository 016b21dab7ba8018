"""WebShop's turns and rewards, and a shopper that follows a rule."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import ClassVar, NamedTuple

from mage_sdk.games.data import data_folder
from mage_sdk.games.protocol import Move, Observation, Picture, Tile
from mage_sdk.games.webshop.goals import Goal, score, tagger
from mage_sdk.games.webshop.pages import BUY, Item, Page, Receipt, Results, Search, Section
from mage_sdk.support.errors import InvalidMove, MageError, require_extra
from mage_sdk.support.specs import Factory, one_of, true_or_false, whole_number

REWARD = 10.0
TEST_GOALS = 500
MAX_QUERY_LENGTH = 1000
PRODUCT_FILES = ("items_shuffle.json", "items_shuffle_1000.json", "documents.jsonl")
INSTRUCTION_FILES = ("items_ins_v2.json", "items_ins_v2_1000.json")
REMEDY = "get the files that setup.sh in github.com/princeton-nlp/WebShop downloads, and name their folder"

_SEARCH = re.compile(r"search\s*\[\s*(\S.*)\]", re.IGNORECASE | re.DOTALL)


class Screen(NamedTuple):
    """What a bot sees: the instruction, and the options of a product."""

    instruction: str
    options: Mapping[str, Sequence[str]] | None
    """The options that have yet to be chosen, or None if this is no product's page."""


class WebShopState:
    def __init__(self, game: WebShop, goal: Goal) -> None:
        self._game, self._goal = game, goal
        self._page: Page = Search()
        self._news = f"Instruction: {goal.text}"
        self._turns = 0
        self._score = 0.0
        self.to_act: tuple[int, ...] = (0,)

    def observe(self, seat: int) -> Observation:
        page, options = self._page, None
        if isinstance(page, Item):
            options = {
                name: values for name, values in page.product.options.items() if name not in page.chosen
            }
        actions = self._actions() if self.to_act else None
        return Observation(self._news, actions, page.text(), Screen(self._goal.text, options))

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        before, page = self._page, self._follow(moves[0].action or "")
        self._page, self._turns = page, self._turns + 1
        self._news = page.choices() if isinstance(before, Item) and isinstance(page, Item) else page.text()
        if isinstance(page, Receipt):
            self._score = score(self._goal, page.item.product, page.item.chosen.values())
            self.to_act = ()
        elif self._turns == self._game.max_turns:
            self.to_act, self._news = (), "No turns are left."
        return [REWARD * (self._score if self._game.partial_credit else self.succeeded(0))]

    def succeeded(self, seat: int) -> bool:
        return self._score == 1

    def metrics(self) -> dict[str, float]:
        return {"score": self._score}

    def draw(self) -> Picture:
        page, goal = self._page, self._goal
        item = page.item if isinstance(page, Section | Receipt) else page
        shown = (
            page.products() if isinstance(page, Results) else [item.product] if isinstance(item, Item) else []
        )
        lines = [(each.title[:60], each.asin == goal.product.asin) for each in shown]
        if isinstance(item, Item):
            lines += [(f"{k}: {v}", goal.options.get(k) == v) for k, v in item.chosen.items()]
        rows = [[Tile("✓", "good") if wanted else Tile("✗", "muted")] for _, wanted in lines]
        caption = f"Score {self._score:.2f}" if isinstance(page, Receipt) else goal.text
        if not rows:
            return Picture([[Tile("search", "muted")]], "cards", caption=caption)
        return Picture(rows, labels=[label for label, _ in lines], caption=caption)

    def _actions(self) -> tuple[str, ...] | None:
        if not isinstance(self._page, Search):
            return tuple(f"click[{label}]" for label in self._page.links())
        queries = (self._goal.product.instruction, self._goal.text.partition(", and price")[0])
        return None if self._game.free_search else tuple(dict.fromkeys(f"search[{q}]" for q in queries))

    def _follow(self, action: str) -> Page:
        if (actions := self._actions()) and action not in actions:
            raise InvalidMove("it is not one of the listed actions")
        if not isinstance(self._page, Search):
            return self._page.links()[action.removeprefix("click[")[:-1]]()
        if len(action) > MAX_QUERY_LENGTH or not (query := _SEARCH.fullmatch(action.strip())):
            raise InvalidMove(f"write search[your words], in at most {MAX_QUERY_LENGTH} characters")
        return Results(self._game.index, self._game.index.search(query[1]))


def shopper(observation: Observation, rng: Random) -> str:
    """Searches for the instruction, and buys the first result with the options that it names."""
    screen: Screen = observation.view
    actions = observation.actions or [f"search[{screen.instruction}]"]
    if screen.options is None:
        return actions[-1] if actions[0].startswith("search") else actions[0]
    for name, values in screen.options.items():
        if named := [value for value in values if f"{name}: {value}" in screen.instruction]:
            value = max(named, key=len)
            return next(a for a in (f"click[{name}: {value}]", f"click[{value}]") if a in actions)
    return f"click[{BUY}]"


class WebShop:
    """Buy what an instruction asks for, from the files under WEBSHOP_DATA. The reward is 10 for success."""

    seats = 1
    reward_range = (0.0, REWARD)
    blocks = True
    data_variable = "WEBSHOP_DATA"
    bots: ClassVar[Mapping[str, Factory]] = {"shopper": shopper}

    def __init__(
        self,
        split: str = "train",
        turns: int = 12,
        free_search: bool = True,
        partial_credit: bool = False,
        goal: int | None = None,
    ) -> None:
        self.max_turns = whole_number("turns", turns, 1, 1000)
        self.free_search = true_or_false("free_search", free_search)
        self.partial_credit = true_or_false("partial_credit", partial_credit)
        one_of("split", split, ("train", "test", "all"))
        require_extra("webshop", "bm25s", "ijson", "platformdirs", "rapidfuzz", "Stemmer", "textblob")
        from mage_sdk.games.webshop.index import open_index

        folder = data_folder(self.data_variable, REMEDY)
        self.index = open_index(_first_of(folder, PRODUCT_FILES), _first_of(folder, INSTRUCTION_FILES))
        tagger()

        # Goals may number many millions, so those of a split are a range less a few.
        everyone = range(self.index.goals)
        held_out = sorted(Random(0).sample(everyone, min(TEST_GOALS, len(everyone) // 5)))
        self._goals: Sequence[int] = held_out if split == "test" else everyone
        self._skipped = held_out if split == "train" else []
        self.goals = len(self._goals) - len(self._skipped)
        if not self.goals:
            raise MageError(f"{len(everyone)} goals are too few to hold some out; use split='all'")
        self._only = None if goal is None else whole_number("goal", goal, 0, self.goals - 1)

    def rules(self, seat: int) -> str:
        return (
            f"You shop online, with {self.max_turns} turns to buy what the instruction asks for. On the "
            "search page, your action is search[your words]. On other pages, click a listed link. "
            "Choose a product's options before you buy it."
        )

    def start(self, rng: Random) -> WebShopState:
        place = rng.randrange(self.goals) if self._only is None else self._only
        for skipped in self._skipped:
            place += skipped <= place
        return WebShopState(self, self.index.goal(self._goals[place]))


def _first_of(folder: Path, names: Sequence[str]) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise MageError(f"{folder} has no {' or '.join(names)}; {REMEDY}")
