"""`arena verify` replays a run's log against the rules."""

from typing import Annotated

import typer

from arena.checks.logs import verify
from arena.cli.options import Folder
from arena.runs.folder import load_run
from arena.terminal import say

MOST_PROBLEMS_SHOWN = 20


def verify_command(
    folder: Folder,
    game: Annotated[
        list[str] | None, typer.Option(metavar="SPEC", help="Trust a game that is not built in.")
    ] = None,
) -> None:
    """Replay a run's log against the rules. Exits with 1 if any match differs."""
    verdict = verify(load_run(folder), game or ())
    for problem in verdict.problems[:MOST_PROBLEMS_SHOWN]:
        say(problem)
    say(f"{verdict.matches - len(verdict.problems):,} of {verdict.matches:,} matches follow the rules.")
    raise typer.Exit(1 if verdict.problems else 0)
