"""`arena rate` prints a leaderboard."""

from pathlib import Path
from typing import Annotated, Literal, get_args

import typer

from arena.cli.display import USUAL_TABLES, print_leaderboard, print_warnings
from arena.cli.options import Anchor, Columns, Folders, Without, are_outcome_files
from arena.rating.leaderboard import Leaderboard, rate, rate_outcome_files
from arena.reports.export import Format, export
from arena.reports.tables import TableName, boards, rows_of
from arena.runs.folder import load_run
from arena.terminal import write_as
from mage_sdk import MageError

_HINTS = {"control": "; `arena run --control` fills it", "nash": "; it needs every two players to have met"}


def rate_command(
    folders: Folders,
    table: Annotated[Literal[TableName, "all"] | None, typer.Option(help="Print just this.")] = None,
    form: Annotated[Format | None, typer.Option("--format", help="Export a table.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
    anchor: Anchor = None,
    without: Without = None,
    column: Columns = None,
) -> None:
    """Print the leaderboard of one run, of several together, or of outcomes from elsewhere."""
    if json and (form or table):
        raise MageError("--json prints every figure, so it takes no --format or --table")
    if form and table == "all":
        raise MageError("--format exports one table; name it, as in --table pairs")
    board = _rate(folders, anchor, without or [], column or [])
    if table and table != "all" and not any(rows_of(own, table) for own in boards(board).values()):
        hint = _HINTS.get(table, "")
        raise MageError(f"the table {table!r} has no rows{hint}")
    if json:
        print(board.model_dump_json(indent=2, ensure_ascii=True))
    elif form and table != "all":
        tables = {title: rows_of(own, table or "ratings") for title, own in boards(board).items()}
        write_as(encoding="utf-8")
        print(export(tables, form), end="")
        print_warnings(board)
    else:
        print_leaderboard(
            board, get_args(TableName) if table == "all" else [table] if table else USUAL_TABLES
        )


def _rate(paths: list[Path], anchor: str | None, without: list[str], columns: list[str]) -> Leaderboard:
    if are_outcome_files(paths, columns):
        return rate_outcome_files(paths, anchor, without, columns)
    return rate([load_run(folder) for folder in paths], anchor=anchor, without=without)
