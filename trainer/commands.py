"""The three ways to train. Each checks what it can, picks a method, and hands that to the loop."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from arena import Run, load_run
from arena._internal import at, read_settings
from mage_sdk import MageError, MageWarning
from mage_sdk._internal import refuse_stored_code, require_local_extra, unchanging_code
from trainer.advantages import build_batch
from trainer.collect.logs import each_match_once, player_in
from trainer.config.recipe import ONE_EPISODE_METHODS, Recipe, parse
from trainer.config.run import Config
from trainer.config.unused_keys import track_explicit_keys
from trainer.distributed.ranks import rank_and_size
from trainer.launch import on_rank_zero
from trainer.loop import run_loop
from trainer.methods.graph_memory import GraphMemory
from trainer.methods.imitation import prepare_imitation
from trainer.methods.mage import MageFromLogs
from trainer.methods.registry import method_of
from trainer.protocol import Method
from trainer.store.folder import TrainingFolder, open_training
from trainer.store.frozen_folder import FrozenFolder
from trainer.store.metrics import Metrics
from trainer.store.playbook_folder import PlaybookFolder

Folder = str | os.PathLike[str]


def load_config(path: Folder, overrides: Iterable[str] = ()) -> Config:
    """Read and check a training run's TOML file.

    Args:
        path: The file. Paths in it start from its folder.
        overrides: Each is `KEY=VALUE`, as for `--set`.

    Returns:
        The resolved config.

    Raises:
        MageError: The file cannot be read, or has a mistake. The message names the key.
    """
    config = parse(Config, *read_settings(path, overrides))
    with at(str(path)):
        method_of(config)
    return config


@on_rank_zero
async def train(
    config: Config, out: Folder, *, on_update: Callable[[Metrics], None] | None = None, ray: str | None = None
) -> None:
    """Train an agent by the config's method, or resume doing so. This is `trainer run`.

    Args:
        config: What to play, and how to learn from it.
        out: The training folder. Afterwards it is an agent for `load_agent` and the arena.
        on_update: Is called with the metrics of each update.
        ray: The HOST:PORT of a running Ray cluster, whose workers then play the matches.

    Raises:
        arena.Unfinished: A model failed, too many matches broke off, or the budget ran out. The same call
            resumes.
        MageError: The config has a mistake, `out` holds another run or a damaged checkpoint, or an update
            made numbers that are not finite.
        OSError: The disk is full. The same call resumes.
    """
    with unchanging_code():
        config = track_explicit_keys(config.resolved())
        if ray is not None and config.serving:
            raise MageError("the learner plays either on Ray or on the server of [serving]; leave one out")
        method = method_of(config)
        kind = _kind_of_folder(config, method)
        if kind is TrainingFolder:
            require_local_extra("training")
        elif rank_and_size()[1] > 1:
            what = "a playbook" if config.playbook else "a frozen model"
            raise MageError(f"{what} has no gradients for ranks to share; run it without torchrun")
        with open_training(out, config, kind) as folder:
            await run_loop(method, folder, config.updates, on_update, ray)


@on_rank_zero
async def update(
    logs: Sequence[Folder], player: str, out: Folder, *, overrides: Iterable[str] = ()
) -> Metrics:
    """Make one on-policy update from matches that have been played already. This is `trainer update`.

    Args:
        logs: Run folders or recordings.
        player: The name in them of the local model that learns.
        out: The training folder. If it holds earlier updates, the logs must be of its newest weights, and
            its optimiser goes on.
        overrides: Each is `KEY=VALUE`, as for `--set`.

    Returns:
        The update's metrics.

    Raises:
        MageError: The logs cannot be trained on, are of other weights, or `out` holds another run.
    """
    runs = [load_run(folder) for folder in logs]
    recipe = _recipe_from_logs(runs, player, overrides)
    batch = build_batch(each_match_once(runs, player), player, recipe)
    require_local_extra("training")
    with open_training(out, recipe) as folder:
        if folder.state and folder.state.trained_on == batch.id:
            warnings.warn(f"{out} was already updated on these matches; nothing changed", MageWarning, 2)
        elif (adapter := folder.agent.adapter) and not Path(adapter).exists():
            raise MageError(
                f"{adapter}, which played these logs, is gone (training keeps only the checkpoints of "
                "checkpoint_every); if it has moved, add --set agent.adapter=FOLDER"
            )
        else:
            await run_loop(MageFromLogs(batch), folder, folder.done + 1)
        assert folder.state
        return folder.state.metrics


@on_rank_zero
async def imitate(
    logs: Sequence[Folder],
    player: str,
    model: str,
    out: Folder,
    *,
    min_reward: float | None = None,
    overrides: Iterable[str] = (),
    on_update: Callable[[Metrics], None] | None = None,
) -> None:
    """Give a model a supervised warm start on a player's valid replies. This is `trainer imitate`.

    Args:
        logs: Run folders or recordings.
        player: The name in them of the teacher: any model, or a bot of a built-in game.
        model: The local model that learns.
        out: The training folder.
        min_reward: Leaves out the matches in which the teacher's mean reward is lower.
        overrides: Each is `KEY=VALUE`, as for `--set`. `updates` is the number of passes.
        on_update: Is called with the metrics of each pass.

    Raises:
        MageError: The logs hold nothing to imitate, or `out` holds another run.
    """
    runs = [load_run(folder) for folder in logs]
    recipe, method = await prepare_imitation(runs, player, model, min_reward, overrides)
    recipe = track_explicit_keys(recipe)
    require_local_extra("training")
    with open_training(out, recipe) as folder:
        if folder.state and folder.state.trained_on != method.id:
            raise MageError(
                f"{folder.path} holds another run, which learned from other matches; choose another --out"
            )
        await run_loop(method, folder, recipe.updates, on_update)


def _kind_of_folder(config: Config, method: Method) -> type[TrainingFolder]:
    if config.playbook:
        return PlaybookFolder
    is_frozen = isinstance(method, GraphMemory) and not method.trains_model(config)
    return FrozenFolder if is_frozen else TrainingFolder


def _recipe_from_logs(runs: Sequence[Run], player: str, overrides: Iterable[str]) -> Recipe:
    agent = player_in(runs, player).model_dump(exclude={"weight"})
    for run in runs:
        if (kind := run.config.everyone[player].kind) != "local":
            what = {"bot": "a bot", "external": "an external agent"}.get(kind, "a served model")
            raise MageError(
                f"{run.folder}: {player} is {what}, so its log has no token ids; use `trainer imitate`"
            )
    backend = agent.pop("backend", "auto")
    settings, origin = read_settings(None, overrides, {"agent": agent})
    if isinstance(settings["agent"], dict) and "backend" not in settings["agent"]:
        refuse_stored_code({"backend": backend}, runs[0].folder, "add --set 'agent.{key}={spec}'")
        settings["agent"]["backend"] = backend
    origin.name = f"{player} in {runs[0].folder}"
    recipe = track_explicit_keys(parse(Recipe, settings, origin))
    if recipe.method in ONE_EPISODE_METHODS and any(
        g.episodes != 1 for run in runs for g in run.config.games
    ):
        raise MageError(f"{recipe.method} trains on single episodes, and these logs have several in a match")
    return recipe
