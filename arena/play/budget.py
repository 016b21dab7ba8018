"""Records what served models have used, in a ledger that survives a kill, and holds them to a budget."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import astuple, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO, Literal

import anyio
import numpy as np
from pydantic import BaseModel, Field

from arena.config.schedule import Fixture
from arena.config.tournament import Config
from arena.runs.folder import SPENDING_FILE
from arena.runs.storage import whole_lines
from mage_sdk import ModelError, Transcript
from mage_sdk._internal import Meter, Usage, portable, read_versioned


class OverBudget(ModelError):
    """Raised in place of a call that could have cost more than is left."""


class Entry(BaseModel):
    """One line of the ledger.

    A request is entered at the most that it can take before it is sent, and corrected afterwards.
    """

    format: Literal[1] = 1
    player: str
    prompt_tokens: int
    reply_tokens: int
    cache_write_tokens: int = Field(default=0, exclude_if=lambda count: not count)


class Budget:
    """Lets no request be sent that could take the run past its limit of tokens or of money.

    An amount is an array of two numbers: tokens and money.
    """

    def __init__(self, config: Config, folder: Path, open_log: Callable[[str], BinaryIO]) -> None:
        self.is_set = bool(config.budget_tokens or config.budget_money)
        self.ran_out = False
        self.largest: dict[str, Any] = defaultdict(lambda: np.zeros(2))
        """The most that has been reserved for one request, by player."""
        self._config = config
        self._players = config.everyone
        self._open_log = open_log
        self._limit = np.array([config.budget_tokens or np.inf, config.budget_money or np.inf])
        self._spent = np.zeros(2)
        self._reserved: dict[int, Any] = {}
        """The amount reserved for each request in flight."""
        self._settled: anyio.Event | None = None
        for number, line, _ in whole_lines(folder / SPENDING_FILE) if self.is_set else ():
            entry = read_versioned(Entry, line, f"{folder / SPENDING_FILE}, line {number}")
            amount = self.amount(
                entry.player, entry.prompt_tokens, entry.reply_tokens, entry.cache_write_tokens
            )
            self._spent += amount
            self.largest[entry.player] = np.maximum(self.largest[entry.player], amount)

    def amount(self, player: str, prompt_tokens: int, reply_tokens: int, cache_write_tokens: int) -> Any:
        """Return the tokens and their cost. A player no longer in the config pays the highest price in it."""
        payers = [self._players[player]] if player in self._players else self._players.values()
        costs = (payer.cost(prompt_tokens, reply_tokens, cache_write_tokens) or 0.0 for payer in payers)
        return np.array([prompt_tokens + reply_tokens, max(costs, key=abs)])

    def covers(self, amount: Any) -> bool:
        return bool((self._spent + amount <= self._limit).all())

    def describe(self) -> str:
        tokens, money = self._config.budget_tokens, self._config.budget_money
        used = [f"{self._spent[0]:,.0f} of {tokens:,} tokens"] if tokens else []
        used += [f"{self._spent[1]:.4g} of {money:g} in money"] if money else []
        return f"the budget does not cover another deal, with {' and '.join(used)} used; raise it to go on"

    def meter_of(self, player: str) -> Meter:
        return partial(self._meter, player)

    @asynccontextmanager
    async def _meter(self, player: str, usage: Usage) -> AsyncIterator[None]:
        reserved = replace(usage)
        if self.is_set:
            await self._reserve(id(usage), most := self.amount(player, *astuple(reserved)))
            self.largest[player] = np.maximum(self.largest[player], most)
        self._write_entry(player, reserved, Usage(0, 0))
        try:
            yield
        finally:
            self._write_entry(player, usage, reserved)
            if self.is_set:
                del self._reserved[id(usage)]
                self._spent += self.amount(player, *astuple(usage))
                if settled := self._settled:
                    self._settled = None
                    settled.set()

    async def _reserve(self, request: int, most: Any) -> None:
        while not self.covers(sum(self._reserved.values(), most)):
            if not self.covers(most):
                self.ran_out = True
                raise OverBudget(self.describe())
            self._settled = self._settled or anyio.Event()
            await self._settled.wait()
        self._reserved[request] = most

    def _write_entry(self, player: str, usage: Usage, entered: Usage) -> None:
        """Append the difference between `usage` and what has been `entered` for the same request."""
        log = self._open_log(SPENDING_FILE)
        entry = Entry(
            player=player,
            prompt_tokens=usage.prompt_tokens - entered.prompt_tokens,
            reply_tokens=usage.reply_tokens - entered.reply_tokens,
            cache_write_tokens=usage.cache_write_tokens - entered.cache_write_tokens,
        )
        log.write(entry.model_dump_json().encode() + b"\n")
        log.flush()


class Forecast:
    """Lets a deal start only if the budget should cover all of it, and all the deals before it.

    So a run stops on a whole deal, and pays for no match that it cannot finish.
    """

    def __init__(self, budget: Budget, config: Config, played: Iterable[Transcript]) -> None:
        self._budget = budget
        self._served = [name for name, player in config.everyone.items() if player.kind == "served"]
        self._games = {entry.game: portable(entry.game) for entry in config.games}
        self._columns = {pair: n for n, pair in enumerate(product(self._games.values(), self._served))}
        """A column for each game and served player, since one game may cost many times what another does."""
        self._max_cost = np.zeros((len(self._columns), 2))
        """The most that a seat has cost in one match, by column."""
        self._measured: set[int] = set()
        self._measuring: set[int] = set()
        self._missing = np.zeros((config.matches, len(self._columns)), dtype=np.int32)
        for transcript in played:
            self._measure(transcript)

    def expect(self, missing: Iterable[Fixture]) -> None:
        for fixture in missing:
            np.add.at(self._missing[fixture.round], self._columns_of(fixture), 1)

    def allows(self, fixture: Fixture) -> bool:
        """Return whether the match may start.

        A player whose cost in a game is not known yet plays one match at a time.
        """
        if not (columns := self._columns_of(fixture)):
            return True
        if self._budget.ran_out or not self._measuring.isdisjoint(columns):
            return False
        # The last request, too, is sent only if the most that it could take fits.
        margin = np.max([self._budget.largest[name] for name in self._served], axis=0)
        return self._budget.covers(self._missing[: fixture.round + 1].sum(0) @ self._max_cost + margin)

    def begin(self, fixture: Fixture) -> None:
        self._measuring |= set(self._columns_of(fixture)) - self._measured

    def end(self, fixture: Fixture, transcript: Transcript | None) -> None:
        self._measuring.difference_update(columns := self._columns_of(fixture))
        np.subtract.at(self._missing[fixture.round], columns, 1)
        if transcript and not transcript.error:
            self._measure(transcript)

    def _columns_of(self, fixture: Fixture) -> list[int]:
        game = self._games[fixture.game.game]
        return [self._columns[game, name] for name in fixture.players if name in self._served]

    def _measure(self, transcript: Transcript) -> None:
        for seat, name in enumerate(transcript.players):
            if (column := self._columns.get((transcript.game, name))) is not None:
                own = [call for call in transcript.calls if call.seat == seat]
                tokens = sum(c.prompt_tokens or 0 for c in own), sum(c.reply_tokens or 0 for c in own)
                cache_writes = sum(call.cache_write_tokens for call in own)
                uncounted = sum(call.prompt_tokens is None for call in own) * self._budget.largest[name]
                max_cost = self._max_cost[column]
                np.maximum(
                    max_cost, self._budget.amount(name, *tokens, cache_writes) + uncounted, out=max_cost
                )
                self._measured.add(column)
