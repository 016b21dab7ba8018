"""Attributes failed matches to players, and imputes their worst-case results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from arena.rating.results import Results
from arena.runs.folder import Run
from mage_sdk import Transcript

_MODEL_ERRORS = frozenset({"ModelError", "ContextOverflow", "EndpointClosed", "Refused"})
"""The values of `Failure.kind` that identify a model's error in a log without `Failure.seat`."""


@dataclass(frozen=True, slots=True)
class FailedMatch:
    """A match that failed and has not been finished since. `raised_by` is empty if the game raised."""

    game: str
    deal: int
    players: tuple[str, ...]
    raised_by: frozenset[str]


def read_failures(runs: Iterable[Run], results: Results) -> list[FailedMatch]:
    """Return the last attempt at each failed match that `results` lacks."""
    failures = {
        failure.match: FailedMatch(
            failure.game, failure.deal, tuple(failure.players), _attribute_error(failure, run)
        )
        for run in runs
        for failure in results.open_failures(run)
    }
    return list(failures.values())


def _attribute_error(failure: Transcript, run: Run) -> frozenset[str]:
    if failure.error and failure.error.seat is not None:
        return frozenset({failure.players[failure.error.seat]})
    is_model_error = failure.error and failure.error.kind in _MODEL_ERRORS
    return frozenset(name for name in failure.players if is_model_error and run.config.everyone[name].model)


def impute_failures(
    results: Results, failures: Sequence[FailedMatch], leader: str, rival: str | None
) -> Results:
    """Add `failures` to `results.seats`, with the rewards that most favour `rival` over `leader`."""
    names = _index_items([*results.names, *(name for failure in failures for name in failure.players)])
    games = _index_items([*results.games, *(failure.game for failure in failures)])
    deals = _index_items([*results.deal_seeds.tolist(), *(failure.deal for failure in failures)])
    rows = []
    for table, failure in enumerate(failures, start=len(results.tables)):
        default = 1.0 if leader in failure.players else 0.0 if rival in failure.players else 0.5
        for seat, name in enumerate(failure.players):
            reward = {leader: 0.0, rival: 1.0}.get(name, default)
            rows.append(
                (
                    games[failure.game],
                    deals[failure.deal],
                    table,
                    len(failure.players),
                    seat,
                    names[name],
                    reward,
                )
            )
    imputed = np.zeros(len(rows), results.seats.dtype)
    imputed[["game", "deal", "table", "seats", "seat", "player", "reward"]] = rows
    imputed["high"] = 1
    return replace(
        results,
        names=list(names),
        games=list(games),
        tables=[*results.tables, *(failure.players for failure in failures)],
        seats=np.concatenate((results.seats, imputed)).view(np.recarray),
    )


def _index_items[Item](items: Iterable[Item]) -> dict[Item, int]:
    return {item: index for index, item in enumerate(dict.fromkeys(items))}
