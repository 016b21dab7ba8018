"""Picks the matches of a run with `until`, a stage at a time.

A choice rests only on whole stages before it. So it does not depend on the order in which matches end, and a
resumed run finds the same choices again from its log.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from arena.config.tournament import Config
from arena.rating.payoffs import find_general_sum_rows
from arena.rating.questions import in_question, stages
from arena.rating.results import read_results
from arena.rating.sequential import sequential_fit
from arena.runs.folder import Run
from mage_sdk import MageError


@dataclass(frozen=True)
class Stage:
    """The matches on the deals of `rounds` in which one of `players` sits. By default, the whole schedule."""

    rounds: range | None = None
    players: Set[str] | None = None


@dataclass
class Stages:
    """Yields each stage. All its matches must be among the `finished` before the next is asked for."""

    config: Config
    run: Run
    finished: Set[str]
    is_answered: bool = False

    def __iter__(self) -> Iterator[Stage]:
        assert self.config.until
        players, results = set(self.config.players), None
        asked = players
        for rounds in stages(self.config.matches):
            yield Stage(rounds, asked)
            if not results or len(results.finished) < len(self.finished):
                results = read_results([self.run])
            so_far = results.rounds[results.seats.match] < rounds.stop
            if len(players) == 1 and find_general_sum_rows(results.seats).all():
                raise MageError(
                    "until requires at least 2 [players] in a general-sum game, where [opponents] have no "
                    "rating; add a player or remove until, and resume"
                )
            fit = sequential_fit(replace(results, seats=results.seats[so_far]), players)
            asked = in_question(self.config.until, fit, players)
            # Later deals are there if the run had another question before, and they count too.
            self.is_answered = not asked and so_far.all()
            if self.is_answered:
                return
