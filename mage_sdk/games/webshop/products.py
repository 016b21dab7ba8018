"""Reads the benchmark's product and instruction files, one product at a time."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from random import Random
from typing import Any, Literal

from pydantic import BaseModel

from mage_sdk.support.errors import MageError
from mage_sdk.support.seeds import derive_seed
from mage_sdk.support.validation import explained

DEFAULT_PRICE = 100.0


class Product(BaseModel):
    """One product, as the index stores it."""

    asin: str
    title: str
    description: str = ""
    features: list[str] = []
    prices: list[float] = [DEFAULT_PRICE]
    """One price, or the two ends of a range."""
    options: dict[str, list[str]] = {}
    attributes: list[str] = []
    query: str = ""
    categories: list[str] = []
    instruction: str | None = None
    wanted_attributes: list[str] = []

    @property
    def price(self) -> float:
        """What the buyer pays. The benchmark draws it from the range anew at each start; here it is fixed."""
        return Random(derive_seed("price", self.asin)).uniform(self.prices[0], self.prices[-1])

    @property
    def searched_text(self) -> str:
        options = (f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.title, self.description, *self.features[:1], *options])


class _Option(BaseModel):
    value: str


class _Listing(BaseModel):
    asin: str
    name: str
    full_description: str | None = None
    small_description: list[str] | str | None = None
    pricing: list[float] | str | None = None
    customization_options: dict[str, list[_Option] | None] | Literal[""] | None = None
    query: str
    product_category: str


class _Notes(BaseModel):
    attributes: list[str] = []
    instruction: str | None = None
    instruction_attributes: list[str] | None = None


def read_products(products: Path, instructions: Path) -> Iterator[Product]:
    """Yield the products. As in the benchmark, one whose id is repeated or is no ASIN is left out."""
    import ijson

    with _json_file(instructions, "{") as file:
        notes = dict(ijson.kvitems(file, "", use_float=True))
    seen = {"nan"}
    for number, raw in enumerate(_raw_products(products), start=1):
        with explained(_Listing, f"{products}, product {number}"):
            listing = _Listing.model_validate(raw)
        if listing.asin not in seen and len(listing.asin) <= 10:
            seen.add(listing.asin)
            with explained(_Notes, f"{instructions}, {listing.asin}"):
                note = _Notes.model_validate(notes.pop(listing.asin, {}))
            yield _product(listing, note)


def _raw_products(path: Path) -> Iterator[Any]:
    import ijson

    lines = path.suffix == ".jsonl"
    with _json_file(path, "{" if lines else "[") as file:
        for item in ijson.items(file, "" if lines else "item", multiple_values=lines, use_float=True):
            yield item.get("product", item) if lines and isinstance(item, dict) else item


@contextmanager
def _json_file(path: Path, opening: str) -> Iterator[BufferedReader]:
    import ijson

    with path.open("rb") as file:
        if file.peek().startswith(codecs.BOM_UTF8):
            file.read(len(codecs.BOM_UTF8))
        if not file.peek().lstrip().startswith(opening.encode()):
            raise MageError(f"{path} should be JSON in UTF-8 that starts with {opening}")
        try:
            yield file
        except (ijson.JSONError, UnicodeDecodeError) as error:
            raise MageError(
                f"{path} is not whole JSON in UTF-8: {str(error).splitlines()[0][:200]}"
            ) from None


def _product(listing: _Listing, note: _Notes) -> Product:
    prices, features = listing.pricing or [], listing.small_description or []
    if isinstance(prices, str):
        prices = [float(number) for number in re.findall(r"\d*\.?\d+", prices.replace(",", ""))]
    return Product(
        asin=listing.asin,
        title=listing.name,
        description=listing.full_description or "",
        features=[features] if isinstance(features, str) else features,
        prices=prices[:2] or [DEFAULT_PRICE],
        options={
            name.lower(): [option.value.strip().replace("/", " | ").lower() for option in values]
            for name, values in (listing.customization_options or {}).items()
            if values
        },
        attributes=note.attributes,
        query=listing.query.lower().strip(),
        categories=[part.strip() for part in listing.product_category.split("\u203a")],
        instruction=note.instruction,
        wanted_attributes=note.instruction_attributes or [],
    )
