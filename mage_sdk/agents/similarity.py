"""Finds similar texts by the cosine of their TF-IDF vectors. It needs no model, and draws nothing."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from math import hypot, log

import numpy as np
from numpy.typing import NDArray

type Document = tuple[str, ...]
"""A text in parts. A word in one part does not match the same word in another."""
type Term = tuple[int, str]
_WORD = re.compile(r"\w+|[^\w\s]")  # a board is drawn in signs, so each of those is a word


class Index:
    """Documents, as vectors over their words and their pairs of words."""

    def __init__(self, documents: Sequence[Document]) -> None:
        counts = list(map(_terms, documents))
        holders = Counter(term for own in counts for term in own)
        self._rarity = {term: log((len(documents) + 1) / count) for term, count in holders.items()}
        postings = defaultdict[Term, dict[int, float]](dict)
        for index, own in enumerate(counts):
            for term, value in self._unit_vector(own).items():
                postings[term][index] = value
        self._size = len(documents)
        self._postings = {term: _pack_postings(values, self._size) for term, values in postings.items()}

    def nearest(self, document: Document, count: int) -> list[tuple[int, float]]:
        """Return the indices and the cosines of the `count` most similar documents. Each shares a word."""
        cosines = np.zeros(self._size)
        for term, value in self._unit_vector(_terms(document)).items():
            indices, values = self._postings[term]
            cosines[indices] += value * values
        cutoff = np.partition(cosines, -count)[-count] if count < self._size else 0.0
        candidates = np.flatnonzero(cosines > max(cutoff - 2e-9, 0.0))
        # Rounded, so that equal documents tie, in whatever order their terms were summed.
        rounded = cosines[candidates].round(9)
        order = np.argsort(-rounded, kind="stable")[:count]
        return list(zip(candidates[order].tolist(), rounded[order].tolist(), strict=True))

    def _unit_vector(self, counts: Counter[Term]) -> dict[Term, float]:
        vector = {term: count * self._rarity[term] for term, count in counts.items() if term in self._rarity}
        length = hypot(*vector.values())
        return {term: value / length for term, value in vector.items()}


def _pack_postings(
    values: dict[int, float], size: int
) -> tuple[NDArray[np.intp] | slice, NDArray[np.float64]]:
    """Return a term's document indices and values. A common term is dense, which is faster to add."""
    indices, packed = np.array(list(values)), np.array(list(values.values()))
    if len(values) * 10 < size:
        return indices, packed
    dense = np.zeros(size)
    dense[indices] = packed
    return slice(None), dense


def _terms(document: Document) -> Counter[Term]:
    terms = Counter[Term]()
    for part, text in enumerate(document):
        words = _WORD.findall(text.casefold()) or [""]  # so that one empty part matches another
        terms.update((part, term) for term in (*words, *map(" ".join, pairwise(words))))
    return terms
