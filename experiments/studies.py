"""Each study prints its rows: the mean reward in each episode, and the last one's 95% interval."""

from collections.abc import Awaitable, Callable
from functools import partial
from math import ceil, comb

import trainer
from arena.config.player import PlayerConfig
from experiments.ablation import FILES, ablate
from experiments.adaptation import Yardstick
from experiments.controls import kuhn_best_response
from experiments.notes import picked_notes, written_notes
from experiments.trials import Lab, Trial, print_row
from mage_sdk.games.rps.roshambo import names

REPLAY = Trial("replay", "two-layer/kuhn-replay.toml")
FRESH = Trial("fresh", "two-layer/kuhn-fresh.toml")
TICTACTOE = Trial("tictactoe", "two-layer/tictactoe.toml", seeds=1)
SMOL_REPLAY, SMOL_FRESH, SMOL_REFLECT = (
    Trial(f"smol-{name}", f"kuhn-{name}.toml", seeds=1) for name in ("replay", "fresh", "reflect")
)
SMOL_NOTES = Trial("smol-notes", "kuhn-notes.toml", seeds=2)

RPS = Trial("rps", "two-layer/rps.toml", seeds=3)
_ADAMW = [
    "updates=800",
    "loss.entropy={start=0.08, end=0.01, updates=800}",
    "optimizer.algorithm=adamw",
    "optimizer.learning_rate={start=2e-3, end=2e-4, updates=800}",
    "optimizer.weight_decay=0",
]
RPS_ADAMW = Trial("rps-adamw", RPS.config, _ADAMW, seeds=3)
RPS_ABLATIONS = (
    Trial("rps-old-pool", RPS.config, _ADAMW, seeds=1, without=["opponents"]),
    Trial("rps-no-prediction", RPS.config, [*_ADAMW, "loss.prediction=0"], seeds=1),
    Trial(
        "rps-paper-credit",
        RPS.config,
        [*_ADAMW, "method=mage", "groups=8", "group_size=8"],
        seeds=1,
        without=["credit"],
    ),
)
SMOL_RPS = Trial("smol-rps", "rps.toml", seeds=1)
KUHN_UNSEEN = Trial("kuhn-unseen", "two-layer/kuhn-unseen.toml", seeds=3)
BANDIT = Trial("bandit", "two-layer/bandit.toml", seeds=3)
THE_43 = Yardstick([f"roshambo(name={name!r})" for name in names()], turns=20, share=0.1)

_PAPER = "two-layer/kuhn-paper.toml"
METHODS = {
    "Our recipe": REPLAY,
    "MAGE as published": Trial("mage", _PAPER),
    "Final reward alone": Trial("final", _PAPER, ["method=final"]),
    "LaMer": Trial("lamer", _PAPER, ["method=lamer"]),
    "GiGPO": Trial("gigpo", _PAPER, ["method=gigpo", "group_size=24"]),
    "MAGE, groups that mix opponents": Trial("mixed", _PAPER, ["credit.group_by=mixed"]),
    "Our recipe, an evolving population": Trial("population", "two-layer/kuhn-population.toml"),
}


async def memory(trial: Trial, lab: Lab) -> None:
    print_row(trial.name, await lab.with_and_without_memory(trial))


async def methods(lab: Lab) -> None:
    for name, trial in METHODS.items():
        episodes = episodes_played(await lab.config(trial, lab.seeds(trial)[0]))
        print_row(name, {"episodes": f"{episodes:,}", **await lab.with_and_without_memory(trial)})


async def unseen(lab: Lab) -> None:
    """On fresh deals, since a replayed one shows cards that a best response does not see."""
    for bot in ("cfr", "nash", "random"):
        figures = await lab.with_and_without_memory(FRESH, bot)
        print_row(bot, {**figures, "best response": f"{kuhn_best_response(bot):.3f}"})


async def never_met(trial: Trial, yardstick: Yardstick, lab: Lab, control: bool = True) -> None:
    cells = {"trained": await yardstick.measure(lab, trial)}
    if control:
        cells["memory off"] = await yardstick.measure(lab, trial, memory=False)
    print_row(trial.name, cells)


async def best_bots(lab: Lab) -> None:
    """Hold the two best of the 43 to the yardstick of our agents."""
    for name in ("greenberg", "iocainebot"):
        bot = PlayerConfig(bot=f"roshambo(name={name!r})")
        mean, margin = await THE_43.score(lab, RPS, lab.seeds(RPS)[0], name, bot)
        print_row(name, {"a throw": f"{mean:.3f} ± {margin:.3f}"})


async def tictactoe(lab: Lab) -> None:
    met, never_met = "mcts(simulations=100)", "mcts(simulations=1000)"
    untrained = await lab.figure(TICTACTOE, "untrained", met)
    print_row(met, {"untrained": untrained, **await lab.with_and_without_memory(TICTACTOE, met)})
    print_row(never_met, await lab.with_and_without_memory(TICTACTOE, never_met))


def episodes_played(config: trainer.Config) -> int:
    """By learners, in training and in selection."""
    matches = config.updates * config.groups * config.group_size
    if population := config.population:
        pairs = comb(population.size, 2) + population.size * len(config.opponents)
        matches *= population.size
        matches += ceil(config.updates / population.every) * population.matches * 2 * pairs
    return matches * config.episodes


STUDIES: dict[str, Callable[[Lab], Awaitable[None]]] = {
    **{trial.name: partial(memory, trial) for trial in (REPLAY, FRESH, SMOL_REPLAY, SMOL_FRESH)},
    SMOL_REFLECT.name: partial(picked_notes, SMOL_REFLECT),
    SMOL_NOTES.name: partial(written_notes, SMOL_NOTES),
    **{trial.name: partial(never_met, trial, THE_43) for trial in (RPS, RPS_ADAMW)},
    **{trial.name: partial(never_met, trial, THE_43, control=False) for trial in RPS_ABLATIONS},
    SMOL_RPS.name: partial(never_met, SMOL_RPS, THE_43),
    "rps-bots": best_bots,
    KUHN_UNSEEN.name: partial(never_met, KUHN_UNSEEN, Yardstick(first_episode=8)),
    BANDIT.name: partial(never_met, BANDIT, Yardstick(), control=False),
    "methods": methods,
    "unseen": unseen,
    "tictactoe": tictactoe,
    **{name: partial(ablate, name) for name in FILES},
}
