"""The family of rock-paper-scissors opponents, of which each deal draws one."""

from random import Random
from typing import override

from mage_sdk.games.rps.throws import WholeMatchBot

CONTEXTS = ((0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (0, 2))
"""How many of its own last throws, and of its opponent's, a bot goes by."""


class Generated(WholeMatchBot):
    """A family: each deal draws one that follows a random table, or that counts your throws to beat them."""

    def start_match(self, rng: Random) -> None:
        self._own_cases, self._their_cases = (3**length for length in rng.choice(CONTEXTS))
        # Each side's last throws are a number in base 3. Those from before the match are made up.
        self._own, self._theirs = rng.randrange(self._own_cases), rng.randrange(self._their_cases)
        self._noise = rng.choice((0.0, rng.uniform(0.0, 0.5)))
        self._counts = rng.random() < 0.5
        contexts = range(self._own_cases * self._their_cases)
        # A row has weights: of its opponent's next throw if it counts, and else of its own.
        if self._counts:
            self._decay = rng.choice((1.0, rng.uniform(0.5, 1.0)))
            self._rows = [[0.0, 0.0, 0.0] for _ in contexts]
        elif rng.random() < 0.5:
            self._rows = [rng.sample((1.0, 0.0, 0.0), 3) for _ in contexts]
        else:
            self._rows = [[rng.gammavariate(0.5, 1.0) for _ in range(3)] for _ in contexts]

    @override
    def record(self, own: int, theirs: int) -> None:
        if self._counts:
            row = self._row()
            row[:] = [count * self._decay for count in row]
            row[theirs] += 1
        self._own = (3 * self._own + own) % self._own_cases
        self._theirs = (3 * self._theirs + theirs) % self._their_cases

    @override
    def throw(self, rng: Random) -> int:
        if rng.random() < self._noise:
            return rng.randrange(3)
        row = self._row()
        if self._counts:
            most = max(row)
            return (rng.choice([throw for throw in range(3) if row[throw] == most]) + 1) % 3
        point = rng.random() * sum(row)
        return (point >= row[0]) + (point >= row[0] + row[1])

    def _row(self) -> list[float]:
        return self._rows[self._own * self._their_cases + self._theirs]
