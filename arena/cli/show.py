"""`arena show` prints one logged match."""

from typing import Annotated

import typer

from arena.cli.display import print_match
from arena.cli.options import Folder
from arena.runs.folder import load_run


def show_command(
    folder: Folder,
    match: Annotated[str, typer.Argument(metavar="MATCH", help="An id, or a place in the log from 0.")],
    prompts: Annotated[bool, typer.Option("--prompts", help="Show each whole prompt too.")] = False,
) -> None:
    """Print one match, move by move."""
    print_match(load_run(folder).find(match), prompts=prompts)
