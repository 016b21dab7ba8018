"""Trains an agent for each seed, and measures it on deals that neither training nor tuning has used."""

import runpy
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, override

import anyio.to_thread
import typer
from scipy.stats import t

import arena
import trainer
from arena.config.file import read_settings
from arena.config.player import OpponentConfig, PlayerConfig
from arena.rating.standings import Standing
from mage_sdk import MageError, Model, load_game
from mage_sdk.support.seeds import derive_seed
from trainer.config.recipe import ONE_EPISODE_METHODS, parse

EXAMPLES = Path(__file__).parents[1] / "examples"
AGENT = "agent"
FIRST_SEED = 1
"""The small model's recipes are tuned with seeds 0 and 100, which no figure uses."""


@dataclass(frozen=True)
class Trial:
    name: str
    config: str
    """A file in `examples`."""
    overrides: Sequence[str] = ()
    seeds: int = 5
    without: Sequence[str] = ()
    """The file's tables that go back to their defaults."""


@dataclass(frozen=True)
class Figure:
    by_episode: list[float]
    interval: tuple[float, float]
    """Of the last episode: over deals for one seed, and over seeds for several."""

    @classmethod
    def of(cls, standings: Sequence[Standing]) -> Figure:
        means = [fmean(column) for column in zip(*(s.reward_by_episode for s in standings), strict=True)]
        if len(standings) == 1:
            return cls(means, standings[0].reward_intervals[-1])
        last = [standing.reward_by_episode[-1] for standing in standings]
        margin = float(t.ppf(0.975, len(last) - 1)) * stdev(last) / len(last) ** 0.5
        return cls(means, (means[-1] - margin, means[-1] + margin))

    @override
    def __str__(self) -> str:
        low, high = self.interval
        return f"{', '.join(f'{mean:.3f}' for mean in self.by_episode)} [{low:.3f}, {high:.3f}]"


@dataclass(frozen=True)
class Lab:
    out: Path
    matches: int
    overrides: Sequence[str] = ()
    only_seed: int | None = None
    """The one seed to run. It plays the share of `matches` that it has in the whole study."""

    def seeds(self, trial: Trial) -> Sequence[int]:
        seeds = range(FIRST_SEED, FIRST_SEED + trial.seeds)
        if self.only_seed is None:
            return seeds
        if self.only_seed not in seeds:
            raise MageError(f"{trial.name} has no seed {self.only_seed}, only {', '.join(map(str, seeds))}")
        return [self.only_seed]

    def folder(self, trial: Trial, seed: int) -> Path:
        return self.out / trial.name / f"seed-{seed}"

    async def config(self, trial: Trial, seed: int) -> trainer.Config:
        # Left to itself, the precision would differ from one processor to the next.
        keys = [*trial.overrides, f"seed={seed}", "agent.dtype=float32", *self.overrides]
        settings, origin = read_settings(EXAMPLES / trial.config, keys)
        config = parse(trainer.Config, {k: v for k, v in settings.items() if k not in trial.without}, origin)
        if not (commands := preparation(EXAMPLES / trial.config)):
            return config
        ((script, shipped, *options),) = commands  # it builds the model
        model = self.out / "models" / f"{Path(shipped).name}-{seed}"
        if not (model / "tokenizer.json").exists():
            await anyio.to_thread.run_sync(run_script, script, [str(model), *options, f"--seed={seed}"])
        return config.model_copy(update={"agent": config.agent.model_copy(update={"model": str(model)})})

    async def trained(self, trial: Trial, seed: int) -> PlayerConfig:
        config, folder = await self.config(trial, seed), self.folder(trial, seed) / "training"
        await trainer.train(config, folder)
        return PlayerConfig(agent=str(folder), device=config.agent.device, dtype=config.agent.dtype)

    async def play(
        self,
        trial: Trial,
        seed: int,
        label: str,
        agent: PlayerConfig,
        opponent: str | None = None,
        model: Model | None = None,
        share: float = 1.0,
    ) -> arena.Run:
        """Play a `share` of a figure's matches, from every seat, against `opponent` or the game's pool.

        Trials of one seed share their deals.
        """
        config = await self.config(trial, seed)
        game = load_game(str(config.game))
        pool = {opponent: 1.0} if opponent else getattr(game, "pool", {})
        tournament = arena.Config(
            game=config.game,
            deals=config.deals,
            episodes=3 if config.method in ONE_EPISODE_METHODS else config.episodes,
            matches=max(int(share * self.matches) // game.seats // trial.seeds, 2),
            seed=derive_seed("evidence", seed),
            players={AGENT: agent},
            opponents={bot: OpponentConfig(bot=bot, weight=weight) for bot, weight in pool.items()},
        )
        folder = self.folder(trial, seed) / f"{label}-{opponent or 'pool'}"
        return await arena.run_tournament(tournament, folder, models={AGENT: model} if model else {})

    async def figure(
        self, trial: Trial, label: str = "trained", opponent: str | None = None, **changes: Any
    ) -> Figure:
        """`changes` are to the agent's settings."""
        runs = []
        for seed in self.seeds(trial):
            untrained = label == "untrained"
            agent = (await self.config(trial, seed)).agent if untrained else await self.trained(trial, seed)
            runs.append(await self.play(trial, seed, label, agent.model_copy(update=changes), opponent))
        return figure_of(runs)

    async def with_and_without_memory(
        self, trial: Trial, opponent: str | None = None
    ) -> Mapping[str, Figure]:
        return {
            "trained": await self.figure(trial, "trained", opponent),
            "memory off": await self.figure(trial, "forgetful", opponent, memory="none"),
        }


def preparation(recipe: Path) -> list[list[str]]:
    """Return the commands on a recipe's first lines that come before its own, as arguments of Python."""
    starts = ("# python ", "# arena ", "# trainer ")
    lines = takewhile(lambda line: line.startswith(starts), recipe.read_text("utf-8").splitlines())
    commands = [shlex.split(line)[1:] for line in lines][:-1]
    return [command[1:] if command[0] == "python" else ["-m", *command] for command in commands]


def run_script(script: str, arguments: list[str]) -> None:
    app = typer.Typer()
    app.command()(runpy.run_path(str(EXAMPLES.parent / script))["main"])
    app(arguments, standalone_mode=False)


def figure_of(runs: Sequence[arena.Run]) -> Figure:
    return Figure.of([next(p for p in arena.rate(run).players if p.name == AGENT) for run in runs])


def print_row(name: str, cells: Mapping[str, object]) -> None:
    print(f"  {name}: " + "; ".join(f"{label} {cell}" for label, cell in cells.items()), flush=True)
