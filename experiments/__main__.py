"""python -m experiments NAME... trains, measures and prints a table. The same command resumes."""

from pathlib import Path
from typing import Annotated

import anyio
import typer

from arena.terminal import make_app, run_app
from experiments.studies import STUDIES
from experiments.trials import Lab
from mage_sdk import MageError
from mage_sdk.support.errors import unknown

app = make_app("Run the experiments of docs/results.md.")


@app.command(help=f"NAME is one of: {', '.join(STUDIES)}.")
def main(
    names: Annotated[list[str], typer.Argument(metavar="NAME...")],
    out: Path = Path("runs/experiments"),
    matches: Annotated[int, typer.Option(min=20, help="Meta-episodes behind each figure.")] = 20_000,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", help="Change a key of each training.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Run this seed alone. The whole study later takes up its work.")
    ] = None,
) -> None:
    if strangers := set(names) - STUDIES.keys():
        raise MageError(unknown("experiment", min(strangers), STUDIES))
    for name in names:
        print(f"\n{name}", flush=True)
        anyio.run(STUDIES[name], Lab(out.resolve(), matches, overrides or (), seed))


if __name__ == "__main__":
    run_app(app)
