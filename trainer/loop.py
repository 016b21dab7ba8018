"""A whole training run. Every method, ours or yours, goes through this loop."""

from collections.abc import Callable
from typing import cast

from arena._internal import join_cluster
from mage_sdk.support.cancellation import isolate_cancellation
from trainer.collect.arena import TrainingArena
from trainer.collect.validation import validation_is_due
from trainer.config.unused_keys import warn_of_unused_keys
from trainer.frozen_session import open_frozen_session
from trainer.protocol import Method, Session
from trainer.session import open_session
from trainer.store.folder import TrainingFolder
from trainer.store.frozen_folder import FrozenFolder
from trainer.store.metrics import Metrics


async def run_loop(
    method: Method,
    folder: TrainingFolder,
    updates: int,
    on_update: Callable[[Metrics], None] | None = None,
    ray: str | None = None,
) -> None:
    """Go on from the folder's newest checkpoint, until it has had so many `updates`."""
    if folder.done >= updates and not validation_is_due(folder):
        return
    opening = open_frozen_session(folder) if isinstance(folder, FrozenFolder) else open_session(folder)
    inactive_keys = ["optimizer.tune"] * isinstance(folder, FrozenFolder) + ["ray_workers"] * (ray is None)
    async with join_cluster(ray) as cluster, opening as session:
        arena = TrainingArena(session, cluster)
        await session.start(method)  # it gets its own state back, and may refuse this run
        session.record_run()  # nothing is written before this

        if validation_is_due(folder):  # the last run was stopped in the middle of one
            await arena.validate()
        learner = cast(Session, session)  # a frozen one has no `step`, and its method takes none
        first_update, has_reported = folder.done + 1, False
        while folder.done < updates:
            with isolate_cancellation("the method's update"):
                metrics = await method.update(learner, arena)  # play, assign credit, and step
            metrics = await session.save(method, metrics)  # a checkpoint, which adds one to `done`
            if validation_is_due(folder):
                metrics = metrics | {"validation": await arena.validate()}
            if not has_reported and (folder.done >= updates or (session.has_played and session.has_learned)):
                warn_of_unused_keys(folder.recipe, range(first_update, folder.done + 1), inactive_keys)
                has_reported = True
            if on_update:
                on_update(metrics)
