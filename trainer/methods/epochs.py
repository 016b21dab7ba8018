"""Runs `[optimizer]`'s epochs of minibatches for a method that has an objective of its own."""

from collections.abc import Awaitable, Callable, Sequence
from random import Random
from statistics import fmean

from mage_sdk._internal import derive_seed
from trainer.batch import minibatches
from trainer.protocol import Session
from trainer.store.metrics import Metrics


async def in_minibatches[Item](
    session: Session, items: Sequence[Item], step: Callable[[list[Item]], Awaitable[Metrics]]
) -> Metrics:
    """Call `step` on each minibatch. Return the means of what it measured, and one epoch's decisions."""
    settings = session.config.optimizer
    rng = Random(derive_seed("minibatches", session.config.seed, session.done))
    steps = [await step(part) for part in minibatches(items, settings.epochs, settings.minibatches, rng)]
    averaged = steps[0].keys() & {"loss", "grad_norm", "clipped_share"}
    means = {name: fmean(each[name] for each in steps) for name in averaged}
    return steps[-1] | means | {"decisions": sum(each["decisions"] for each in steps) // settings.epochs}
