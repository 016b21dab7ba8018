"""Makes the goals that a shopper is given, and scores a purchase against one."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from math import inf, prod
from random import Random

from mage_sdk.games.webshop.products import Product
from mage_sdk.support.seeds import derive_seed


@dataclass(frozen=True)
class Goal:
    product: Product
    options: Mapping[str, str]
    price_cap: float

    @property
    def text(self) -> str:
        options = ", and ".join(f"{name}: {value}" for name, value in self.options.items())
        cap = f", and price lower than {self.price_cap:.2f} dollars" if self.price_cap < inf else ""
        return f"{self.product.instruction}{options and f' with {options}'}{cap}"


def count_goals(product: Product) -> int:
    return prod(map(len, product.options.values())) if product.instruction else 0


def goal_of(product: Product, combination: int) -> Goal:
    options = {}
    for name in sorted(product.options, reverse=True):
        combination, place = divmod(combination, len(product.options[name]))
        options[name] = product.options[name][place]
    price = product.price
    caps = [cap for cap in range(10, 1000, 10) if cap > price][:4]
    cap = max(Random(derive_seed("cap", product.asin)).sample(caps, 2)) if len(caps) > 1 else inf
    return Goal(product, dict(sorted(options.items())), cap)


def score(goal: Goal, bought: Product, chosen: Iterable[str]) -> float:
    """Score a purchase from 0 to 1. `chosen` holds the values of the options that were picked."""
    wanted, picked = goal.product.wanted_attributes, list(chosen)
    texts = [text.lower() for text in (bought.title, " ".join(bought.features), bought.description)]
    attributes = sum(
        _is_among(each, bought.attributes) or any(each in text for text in texts) for each in wanted
    )
    options = sum(_is_among(value, picked) for value in goal.options.values())
    met = attributes + options + (bought.price <= goal.price_cap)
    return type_match(goal.product, bought) * (met / (len(wanted) + len(goal.options) + 1))


def type_match(wanted: Product, bought: Product) -> float:
    nouns = _nouns(wanted.title)
    shared = len(set(nouns) & set(_nouns(bought.title))) / len(nouns) if nouns else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    related = wanted.query == bought.query or len(set(wanted.categories) & set(bought.categories)) >= 2
    return 1.0 if related or shared > 0.2 else 0.5


@cache
def tagger() -> Callable[[str], list[tuple[str, str]]]:
    """Return TextBlob's tagger, which ships its lexicon. The benchmark's spaCy model needs a download."""
    from textblob.en import tag

    with warnings.catch_warnings(action="ignore", category=ResourceWarning):  # it leaves its files open
        tag("It loads on first use, which is not safe on threads.")
    return tag  # type: ignore[no-any-return]


def _nouns(title: str) -> list[str]:
    return [word.lower() for word, part in tagger()(title) if part.startswith("NN")]


def _is_among(wanted: str, offered: Iterable[str]) -> bool:
    from rapidfuzz import fuzz, utils

    return any(
        text == wanted or round(fuzz.token_set_ratio(text, wanted, processor=utils.default_process)) > 85
        for text in offered
    )
