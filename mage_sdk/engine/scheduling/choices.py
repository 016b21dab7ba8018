"""Which tokens may come next when a reply is held to a set of sequences."""

from collections.abc import Sequence
from functools import lru_cache

type TokenIds = tuple[int, ...]


class Choices:
    """The token sequences that a reply may be. Each ends in an end token, so none is another's start."""

    def __init__(self, sequences: tuple[TokenIds, ...]) -> None:
        self.sequences = sequences
        following: dict[TokenIds, dict[int, None]] = {}
        for sequence in sequences:
            for length, token in enumerate(sequence):
                following.setdefault(sequence[:length], {})[token] = None
        self._following = {start: tuple(tokens) for start, tokens in following.items()}

    def allowed(self, drawn: Sequence[int]) -> TokenIds:
        """Return the tokens that may follow `drawn`: none after a whole sequence, and one if it is forced."""
        return self._following.get(tuple(drawn), ())


@lru_cache(maxsize=4096)
def choices_of(sequences: tuple[TokenIds, ...]) -> Choices:
    return Choices(sequences)
