"""The shop's pages. Each is immutable, and its links lead to other pages."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from mage_sdk.games.webshop.products import Product

if TYPE_CHECKING:
    from mage_sdk.games.webshop.index import Index

PER_PAGE = 10
BUY, BACK, NEXT, PREVIOUS = "buy now", "back to search", "next >", "< prev"
SECTIONS = ("description", "features", "reviews")

type Links = dict[str, Callable[[], Page]]


@dataclass(frozen=True)
class Search:
    def text(self) -> str:
        return "The search page."

    def links(self) -> Links:
        return {}


@dataclass(frozen=True)
class Results:
    index: Index
    found: list[int]
    start: int = 0

    def products(self) -> list[Product]:
        return [self.index.product(number) for number in self.found[self.start : self.start + PER_PAGE]]

    def text(self) -> str:
        lines = [f"{product.asin.lower()}: {_headline(product)}" for product in self.products()]
        heading = f"Results {self.start + 1} to {self.start + len(lines)} of {len(self.found)}:"
        return "\n".join([heading, *lines]) if lines else "Nothing was found."

    def links(self) -> Links:
        links: Links = {product.asin.lower(): partial(Item, product, self) for product in self.products()}
        for label, start in ((NEXT, self.start + PER_PAGE), (PREVIOUS, self.start - PER_PAGE)):
            if 0 <= start < len(self.found):
                links[label] = partial(Results, self.index, self.found, start)
        return links | {BACK: Search}


@dataclass(frozen=True)
class Item:
    product: Product
    results: Results
    chosen: Mapping[str, str] = field(default_factory=dict)

    def text(self) -> str:
        options = (f"{name}: {', '.join(values)}" for name, values in self.product.options.items())
        return "\n".join(filter(None, [_headline(self.product), *options, self.choices()]))

    def choices(self) -> str:
        return " ".join(f"Chosen {name}: {value}." for name, value in sorted(self.chosen.items()))

    def links(self) -> Links:
        others: Links = {name: partial(Section, self, name) for name in SECTIONS}
        others |= {BUY: partial(Receipt, self), PREVIOUS: lambda: self.results, BACK: Search}
        options = [
            (name, value) for name, values in self.product.options.items() for value in dict.fromkeys(values)
        ]
        uses = Counter([*others, *(value for _, value in options)])
        links: Links = {
            value if uses[value] == 1 else f"{name}: {value}": partial(self._choose, name, value)
            for name, value in options
        }
        return links | others

    def _choose(self, name: str, value: str) -> Item:
        return replace(self, chosen={**self.chosen, name: value})


@dataclass(frozen=True)
class Section:
    item: Item
    name: str

    def text(self) -> str:
        """Return the section's text. Reviews are always empty, since the benchmark's files have none."""
        product = self.item.product
        texts = {"description": [product.description], "features": product.features}.get(self.name, [])
        return "\n".join(text.strip() for text in texts).strip() or f"No {self.name}."

    def links(self) -> Links:
        return {PREVIOUS: lambda: self.item, BACK: Search}


@dataclass(frozen=True)
class Receipt:
    item: Item

    def text(self) -> str:
        return f"You buy {self.item.product.asin.lower()}."

    def links(self) -> Links:
        return {}


Page = Search | Results | Item | Section | Receipt


def _headline(product: Product) -> str:
    return f"{' '.join(product.title.split())}, {' to '.join(f'${price:.2f}' for price in product.prices)}"
