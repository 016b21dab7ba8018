"""The customers of `shop.py`, in SQLite. A turn is saved before it is answered, so a kill loses none."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple


class Conflict(Exception):
    """This is not the customer's next turn."""


class Customer(NamedTuple):
    turn: int = 0
    said: str = ""
    answer: str = "{}"
    price: int | None = None
    """The seller's last, if they are haggling."""
    memory: str = "{}"


class Store:
    """Any number of threads and processes may share the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._transaction() as db:
            db.execute(
                f"CREATE TABLE IF NOT EXISTS customers (name PRIMARY KEY, {', '.join(Customer._fields)})"
            )

    def read(self, name: str) -> Customer:
        with closing(self._connect()) as db:
            return _customer(db, name)

    @contextmanager
    def changing(self, name: str, before: Customer) -> Iterator[Callable[[Customer], object]]:
        """No lock is held while the model answers, so of two requests for a turn, the first to save wins."""
        with self._transaction() as db:
            if _customer(db, name) != before:
                raise Conflict("another request took this turn")
            yield lambda after: db.execute("REPLACE INTO customers VALUES (?, ?, ?, ?, ?, ?)", (name, *after))

    @contextmanager
    def deleting(self, name: str) -> Iterator[None]:
        with self._transaction() as db:
            db.execute("DELETE FROM customers WHERE name = ?", (name,))
            yield

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(self._connect()) as db, db:
            db.execute("PRAGMA secure_delete = ON")  # or old text would stay in the file's free pages
            db.execute("BEGIN IMMEDIATE")
            yield db

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, timeout=60)


def _customer(db: sqlite3.Connection, name: str) -> Customer:
    row = db.execute("SELECT * FROM customers WHERE name = ?", (name,)).fetchone()
    return Customer(*row[1:]) if row else Customer()
