"""The `trainer` command."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any, override

import anyio
import typer
from typer.core import TyperGroup

from arena import Unfinished
from arena._internal import (
    Out,
    Overrides,
    Progress,
    RayAddress,
    complain,
    make_group,
    player_of_flag,
    progress_bar,
    read_settings,
    run_app,
    say,
    stdout,
)
from mage_sdk import MageError
from mage_sdk._internal import Precision
from trainer import Config, export, imitate, train, update
from trainer.config.recipe import parse
from trainer.distributed.errors import end_unless_first_to_fail
from trainer.distributed.ranks import rank_and_size
from trainer.reports.report import write_report
from trainer.reports.terminal import Summaries
from trainer.store.disk import writing
from trainer.store.metrics import Metrics
from trainer.tuned import NOTICE, takes_tuned_recipe, tuned_recipe


class _Commands(TyperGroup):
    """Reports what ends a command. Under torchrun, only one rank does."""

    @override
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.Exit:
            raise
        except Exception as error:
            end_unless_first_to_fail()
            if not isinstance(error, Unfinished):
                raise
            complain(f"error: {error}")
            raise typer.Exit(1) from None


app = make_group("Train an agent on-policy from the arena's logs.")
app.info.cls = _Commands
Logs = Annotated[list[Path], typer.Argument(metavar="RUN_FOLDER", help="Outputs of `arena run`.")]


@app.command("run")
def run_command(
    out: Out,
    config: Annotated[
        Path | None, typer.Argument(metavar="CONFIG.toml", help="Or give --game and --model.")
    ] = None,
    game: Annotated[str | None, typer.Option(metavar="SPEC", help="The game, such as kuhn.")] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A local model, or PROVIDER:NAME for a playbook or a graph."),
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="DIR", help="Go on from a trained agent.")] = None,
    overrides: Overrides = None,
    ray: RayAddress = None,
) -> None:
    """Play, update and repeat, or resume doing so."""
    if config is None and not (game and (model or agent)):
        raise MageError("give a config file, or --game with --model or --agent")
    given: dict[str, Any] = {"game": game} if game else {}
    if model:
        given["agent"] = player_of_flag(model, config is not None)
    if agent:
        given["agent"] = given.get("agent", {}) | {"agent": agent}
    is_tuned = config is None and takes_tuned_recipe(read_settings(None, overrides or (), given)[0], out)
    if model and not config:
        # Free reflections would make each update take minutes on a laptop.
        usual = tuned_recipe() if is_tuned else {"agent": {"memory": "history"}}
        given = usual | given | {"agent": usual["agent"] | given["agent"]}
    resolved = parse(Config, *read_settings(config, overrides or (), given))
    if is_tuned:
        say(NOTICE)
    summaries = Summaries(out)
    with _progress_bar("updates") as progress:

        def report(metrics: Metrics) -> None:
            progress(metrics["update"], resolved.updates)
            say(summaries.add(metrics))

        anyio.run(partial(train, resolved, out, on_update=report, ray=ray))
    say(f"The trained agent is in {out}.")


@app.command("update")
def update_command(
    logs: Logs,
    player: Annotated[str, typer.Option(metavar="NAME", help="The player whose calls are trained.")],
    out: Out,
    overrides: Overrides = None,
) -> None:
    """Make one on-policy update from logs that exist already."""
    with _progress_bar("update"):
        metrics = anyio.run(partial(update, logs, player, out, overrides=overrides or ()))
    say(Summaries(out).add(metrics))
    say(f"The trained agent is in {out}.")


@app.command("imitate")
def imitate_command(
    logs: Logs,
    player: Annotated[str, typer.Option(metavar="NAME", help="The player whose replies are copied.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="The local model to train.")],
    out: Out,
    min_reward: Annotated[
        float | None, typer.Option(metavar="X", help="Only matches with this mean reward, or more.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Give a model a supervised warm start from any player's matches."""

    def report(metrics: Metrics) -> None:
        say(f"pass {metrics['update']:>3}  {metrics['calls']:,} calls  loss {metrics['loss']:.3f}")

    with _progress_bar("passes"):
        teach = partial(imitate, min_reward=min_reward, overrides=overrides or (), on_update=report)
        anyio.run(teach, logs, player, model, out)
    say(f"The trained agent is in {out}.")


@app.command("export")
def export_command(
    source: Annotated[str, typer.Argument(metavar="DIR[@N|@best]", help="A trained agent.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or an empty folder.")],
    dtype: Annotated[
        Precision, typer.Option(help="16 bits halve the size, and round the update.")
    ] = "float32",
    base_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where the base model is, if it has moved.")
    ] = None,
) -> None:
    """Write one merged model, with its prompt settings and a model card."""
    with writing(out):
        exported = export(source, out, dtype=dtype, base_model=base_model)
    say(f"The model is in {exported}.")


@app.command("report")
def report_command(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="Training folders.")],
) -> None:
    """Write report.html into the first folder. Several runs are laid over each other."""
    with writing(folders[0]):
        page = write_report(folders)
    say(str(page))


def _progress_bar(label: str) -> AbstractContextManager[Progress]:
    """Return a progress bar. Under torchrun, only rank 0 draws one."""
    return nullcontext(lambda done, total: None) if rank_and_size()[0] else progress_bar(label)


def main() -> None:
    stdout.quiet = rank_and_size()[0] > 0
    run_app(app)
