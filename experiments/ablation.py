"""Trains the arms of one recipe on equally many episodes, and measures each beside the untrained start.

A study is a file in `experiments/ablations`. It compares a method with its ablations, or several methods.
"""

import shutil
import sys
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from re import sub
from statistics import fmean

import anyio
from pydantic import Field

import arena
import trainer
from arena.config.player import PlayerConfig
from experiments.trials import AGENT, EXAMPLES, FIRST_SEED, Lab, figure_of, preparation
from mage_sdk import MageError, load_game
from mage_sdk.support.seeds import derive_seed
from mage_sdk.support.validation import Settings

FILES = {file.stem: file for file in sorted((Path(__file__).parent / "ablations").glob("*.toml"))}
SEEDS = range(FIRST_SEED, FIRST_SEED + 3)
TUNING_SEED = 0


class Study(Settings):
    recipe: str
    """A file in `examples`."""
    episodes: int
    """The most that an arm may play in training."""
    arms: dict[str, list[str]]
    """The overrides of each."""
    tuning: list[list[str]] = Field(default_factory=list)
    """Each arm is trained once with each of these overrides, on the tuning seed, and keeps the best."""

    @classmethod
    def named(cls, name: str) -> Study:
        keys = tomllib.loads(FILES[name].read_text("utf-8"))
        return cls.model_validate({"recipe": f"methods/{name}.toml"} | keys)


async def ablate(name: str, lab: Lab) -> None:
    if lab.only_seed not in (None, *SEEDS):
        raise MageError(f"{name} has no seed {lab.only_seed}, only {', '.join(map(str, SEEDS))}")
    study, folder = Study.named(name), lab.out / name
    bench = _Bench(lab, study, await prepared(study.recipe, folder), folder)
    seeds = SEEDS if lab.only_seed is None else [lab.only_seed]
    start = bench.config(next(iter(study.arms.values())), TUNING_SEED)
    untrained = await bench.play(start, start.agent, folder / "untrained", len(SEEDS))
    print(f"  untrained: {figure_of([untrained])}", flush=True)
    for arm, overrides in study.arms.items():
        tuned = await bench.tune(arm, overrides)
        agents = [await bench.trained(arm, [*overrides, *tuned], seed) for seed in seeds]
        runs = [await bench.measure(agent) for agent in agents]
        cells = [f"{figure_of(runs)}"]
        if start.episodes > 1:
            controls = [await bench.measure(agent, memory=False) for agent in agents]
            cells.append(f"memory off {figure_of(controls)}")
        each = ", ".join(f"{_last_reward(run):.3f}" for run in runs)
        cells += [f"seeds {each}", f"{fmean(agent.episodes for agent in agents):,.0f} episodes", *tuned]
        print(f"  {arm}: {'; '.join(cells)}", flush=True)


async def prepared(recipe: str, folder: Path) -> Path:
    """Run a recipe's preparation in `folder`, on a copy of the examples. Return the recipe's copy."""
    copy = shutil.copytree(EXAMPLES, folder / "examples", dirs_exist_ok=True) / recipe
    for command in preparation(copy):
        if not (done := folder / f"prepared-{derive_seed(*command):x}").exists():
            process = await anyio.run_process([sys.executable, *command], cwd=folder, check=False)
            if process.returncode:
                raise MageError(f"{recipe} was not prepared: {process.stderr.decode()}")
            done.touch()
    return copy


def episodes_logged(training: Path) -> int:
    """Count the episodes of a training folder's updates."""
    logs = (arena.load_run(file.parent) for file in training.glob("updates/**/run.json"))
    return sum(len(match.episodes) for log in logs for match in log.transcripts())


@dataclass(frozen=True)
class _Trained:
    config: trainer.Config
    folder: Path
    episodes: int


@dataclass(frozen=True)
class _Bench:
    lab: Lab
    study: Study
    recipe: Path
    folder: Path

    def config(self, overrides: Iterable[str], seed: int) -> trainer.Config:
        keys = [*overrides, f"seed={seed}", "agent.dtype=float32", "keep_logs=0", *self.lab.overrides]
        return trainer.load_config(self.recipe, keys)

    async def tune(self, arm: str, overrides: Sequence[str]) -> list[str]:
        rewards = []
        for number, keys in enumerate(self.study.tuning, start=1):
            agent = await self.trained(arm, [*overrides, *keys], TUNING_SEED, f"tuning-{number}")
            rewards.append(_last_reward(await self.measure(agent)))
        return self.study.tuning[rewards.index(max(rewards))] if rewards else []

    async def trained(self, arm: str, overrides: Sequence[str], seed: int, label: str = "") -> _Trained:
        """Train one arm with one seed, within the study's budget."""
        config = self.config(overrides, seed)
        folder = self.folder / sub(r"\W+", "-", arm).strip("-") / (label or f"seed-{seed}") / "training"
        await trainer.train(config, folder)
        if (played := episodes_logged(folder)) > self.study.episodes:
            raise MageError(f"{arm} played {played:,} episodes, and its study allows {self.study.episodes:,}")
        return _Trained(config, folder, played)

    async def measure(self, trained: _Trained, *, memory: bool = True) -> arena.Run:
        config, folder = trained.config, trained.folder
        agent = PlayerConfig(agent=str(folder), device=config.agent.device, dtype="float32")
        if memory:
            return await self.play(config, agent, folder.with_name("measured"))
        return await self.play(
            config, agent.model_copy(update={"memory": "none"}), folder.with_name("memory-off")
        )

    async def play(
        self, config: trainer.Config, agent: PlayerConfig, folder: Path, shares: int = 1
    ) -> arena.Run:
        """Play a seed's share of a figure's matches, on deals that all arms of that seed share."""
        usual = self.config([], config.seed)  # an arm may train in another way, but all are measured alike
        seats = 1 if usual.seat else load_game(str(usual.game)).seats
        tournament = arena.Config(
            game=usual.game,
            deals=usual.deals,
            episodes=usual.episodes,
            max_turns=usual.max_turns,
            seat=usual.seat,
            matches=max(shares * self.lab.matches // seats // len(SEEDS), 2),
            seed=derive_seed("evidence", config.seed, shares),
            players={AGENT: agent},
            opponents=usual.opponents,
        )
        return await arena.run_tournament(tournament, folder)


def _last_reward(run: arena.Run) -> float:
    return figure_of([run]).by_episode[-1]
