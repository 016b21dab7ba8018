"""`arena report` writes a leaderboard and a replay as an HTML page."""

from typing import Annotated

import typer

from arena.cli.options import Anchor, Columns, Folders, Without, are_outcome_files
from arena.reports.report import write_outcomes_report, write_report
from arena.runs.folder import load_run
from arena.terminal import complain, say
from mage_sdk import MageError
from mage_sdk._internal import is_built_in, portable


def report_command(
    folders: Folders,
    anchor: Anchor = None,
    without: Without = None,
    column: Columns = None,
    game: Annotated[
        list[str] | None, typer.Option(metavar="SPEC", help="Load a game of your own, to draw its matches.")
    ] = None,
    match: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Keep this match in a large run's sample.")
    ] = None,
) -> None:
    """Write report.html into the first folder, or beside the first file. It works offline."""
    if are_outcome_files(folders, column):
        if game or match:
            raise MageError("a file of outcomes has no replay, so it takes no --game or --match")
        say(str(write_outcomes_report(folders, anchor, without or (), column or ())))
        return
    runs = [load_run(folder) for folder in folders]
    say(str(write_report(runs, anchor=anchor, without=without or (), games=game or (), matches=match or ())))
    if not game:
        played = (entry.game for run in runs if not run.is_recording for entry in run.config.games)
        for spec in dict.fromkeys(spec for spec in played if not is_built_in(spec)):
            complain(
                f'{portable(spec)} is shown as text; if it has a draw() and you trust it, add --game "{spec}"'
            )
