"""Stores the products and their BM25 index, built once in the user's cache and then mapped into memory."""

import mmap
import re
import shutil
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
from filelock import FileLock

from mage_sdk.games.webshop.goals import Goal, count_goals, goal_of
from mage_sdk.games.webshop.products import Product, read_products
from mage_sdk.support.errors import MageError, describe
from mage_sdk.support.seeds import derive_seed

FORMAT = 1
"""The index's version. It is in the folder's name, so each release finds or builds one that it can read."""
RESULTS = 50


class Index:
    def __init__(self, folder: Path) -> None:
        import bm25s

        self._bm25 = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        # Running totals over the products, from 0: of the bytes of their lines, and of their goals.
        self._offsets, self._goals = np.load(folder / "totals.npy", mmap_mode="r")
        with (folder / "products.jsonl").open("rb") as file:
            self._lines = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(self._lines) != self._offsets[-1]:
            raise ValueError("its products are cut short")
        self.goals = int(self._goals[-1])

    def product(self, number: int) -> Product:
        return Product.model_validate_json(self._lines[self._offsets[number] : self._offsets[number + 1]])

    def goal(self, number: int) -> Goal:
        product = int(np.searchsorted(self._goals, number, side="right")) - 1
        return goal_of(self.product(product), number - int(self._goals[product]))

    def search(self, query: str) -> list[int]:
        """Return the best products that have a word of the query. Ties keep the order of the file."""
        scores = self._bm25.get_scores_from_ids(self._bm25.get_tokens_ids(_tokenizer()(query)))
        least = np.partition(scores, -RESULTS)[-RESULTS] if len(scores) > RESULTS else 0
        found = np.flatnonzero((scores >= least) & (scores > 0))
        return list(map(int, found[np.argsort(-scores[found], kind="stable")][:RESULTS]))


def open_index(products: Path, instructions: Path) -> Index:
    from platformdirs import user_cache_path

    files = [f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in (products, instructions)]
    folder = user_cache_path("mage-sdk") / f"webshop-{FORMAT}-{derive_seed(*files):012x}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                _build(products, instructions, folder)
    return _open(folder)


@cache
def _open(folder: Path) -> Index:
    try:
        return Index(folder)
    except (OSError, ValueError, EOFError) as error:
        raise MageError(
            f"the index {folder} is damaged ({describe(error)}); delete it to have it rebuilt"
        ) from None


def _build(products: Path, instructions: Path, folder: Path) -> None:
    """Build the index under another name until it is whole, so that a kill leaves no half of one."""
    import bm25s

    draft = folder.with_suffix(".draft")
    draft.mkdir(exist_ok=True)
    try:
        vocabulary: dict[str, int] = defaultdict(count().__next__)
        documents, sizes, tokenize = [], [(0, 0)], _tokenizer()
        with (draft / "products.jsonl").open("wb") as file:
            for product in read_products(products, instructions):
                documents.append(array("i", [vocabulary[word] for word in tokenize(product.searched_text)]))
                sizes.append((file.write(product.model_dump_json().encode() + b"\n"), count_goals(product)))
        totals = np.cumsum(sizes, axis=0, dtype=np.int64).T
        if not totals[1, -1]:
            raise MageError(f"no product in {products} has an instruction in {instructions}")
        np.save(draft / "totals.npy", np.ascontiguousarray(totals))
        bm25 = bm25s.BM25(k1=0.9, b=0.4, csc_backend="scipy")  # as in Pyserini, which the benchmark uses
        bm25.index((documents, dict(vocabulary)), show_progress=False)
        bm25.save(draft, show_progress=False)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _tokenizer() -> Callable[[str], list[str]]:
    """Return a new tokenizer. Each caller needs its own, since a stemmer is not safe on threads."""
    from bm25s.stopwords import STOPWORDS_EN
    from Stemmer import Stemmer

    stem, common = Stemmer("porter", maxCacheSize=0).stemWords, set(STOPWORDS_EN)
    return lambda text: stem([word for word in re.findall(r"\w+", text.lower()) if word not in common])
