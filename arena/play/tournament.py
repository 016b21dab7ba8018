"""Plays the matches that a run folder still lacks."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from pathlib import Path

import anyio.abc
import anyio.lowlevel

from arena.config.player import PlayerConfig
from arena.config.schedule import Fixture, count_matches, fixtures
from arena.config.tournament import Config, control_of
from arena.play.budget import Budget, Forecast
from arena.play.cluster import Cluster, join_cluster
from arena.play.lineup import Lineup, LocalLineup, open_models
from arena.play.match_queue import MatchQueue
from arena.play.remote_lineup import open_remote_lineup
from arena.play.stages import Stage, Stages
from arena.runs.folder import Run, load_run
from arena.runs.writer import RunWriter, open_run
from arena.terminal import Progress
from mage_sdk import MageError, Model, ServedModel, Transcript
from mage_sdk._internal import precision_of, task_group, unchanging_code, unknown, watchdog, whole_number
from mage_sdk.match.referee import RewardOutOfRange
from mage_sdk.support.cancellation import check_not_cancelled


class Unfinished(MageError):
    """Some matches of a tournament are still to be played. The same call resumes it.

    Attributes:
        run: The run, with the matches that did finish.
    """

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run = run


async def run_tournament(
    config: Config,
    out: str | os.PathLike[str],
    *,
    models: Mapping[str, Model] | None = None,
    progress: Progress | None = None,
    pilot: int | None = None,
    ray: str | Cluster | None = None,
) -> Run:
    """Play a tournament into a folder, or resume it there.

    Args:
        config: The games and the players.
        out: The run folder.
        models: Gives players, by name, a model that is already open, in place of the one that they name.
            A player's control gets the same model.
        progress: Is called with how many matches are done, and how many there are in all. Under `until`,
            that is the most there can be.
        pilot: Plays only so many of the deals.
        ray: The HOST:PORT of a running Ray cluster, whose workers then play the matches.

    Returns:
        The finished run.

    Raises:
        Unfinished: Some matches broke off, or the budget ran out.
        MageError: The config has a mistake, `out` holds another run, or an episode's total is outside its
            game's `reward_range`.
        OSError: A log cannot be written, as on a full disk. The matches in it are kept, and the run resumes.
    """
    config, folder, given = config.resolved(), Path(out).expanduser(), dict(models or {})
    deals = config.matches if pilot is None else whole_number("pilot", pilot, 1, config.matches)
    if strangers := given.keys() - _agents(config).keys():
        raise MageError(f"models: {unknown('agent', min(strangers), _agents(config))}")
    if config.control:  # a control on other weights would measure more than memory
        controls = {control_of(name): model for name, model in given.items()}
        given = {name: model for name, model in controls.items() if name in config.players} | given
    async with AsyncExitStack() as stack:
        stack.enter_context(unchanging_code())
        stack.enter_context(watchdog(may_signal=config.time_limit is not None))  # a default asks for nothing
        cluster = await stack.enter_async_context(join_cluster(ray))
        writer = stack.enter_context(open_run(folder, config))
        config = writer.in_earlier_precision()
        agents, budget = _agents(config), Budget(config, folder, writer.log)
        if budget.is_set and (unmetered := [name for name in given if agents[name].kind == "served"]):
            raise MageError(f"models: a budget cannot count the calls of a model given for {unmetered[0]}")
        to_open = {n: p for n, p in agents.items() if n not in given and (not cluster or p.kind == "served")}
        opened = await stack.enter_async_context(open_models(to_open, budget.meter_of)) | given
        lineup: Lineup
        if cluster:
            lineup = await stack.enter_async_context(open_remote_lineup(cluster, config, opened))
        else:
            lineup = LocalLineup(config, opened)
        policies = {name: lineup.policies[name] for name in agents if name in lineup.policies}
        own = (name for name in policies if name not in given and agents[name].kind == "local")
        writer.begin(policies, {name: precision_of(policies[name]) for name in own})
        run = load_run(folder)
        attempt = _Attempt(config.model_copy(update={"matches": deals}), run, lineup, opened, writer, budget)
        left = await attempt.play(progress or (lambda done, total: None))
    run = load_run(folder)
    if left:
        count = f"{left:,} of {attempt.total:,} matches"
        if config.until:
            count = f"{left:,} matches before the next look at the results"
        raise Unfinished(f"{count} are unfinished, and are played on resume: {attempt.cause}", run)
    return run


def _agents(config: Config) -> dict[str, PlayerConfig]:
    return {name: player for name, player in config.everyone.items() if player.model}


class _Attempt:
    """Plays the missing matches, until all are done or none can go on."""

    _queue: MatchQueue

    def __init__(
        self,
        config: Config,
        run: Run,
        lineup: Lineup,
        models: Mapping[str, Model],
        writer: RunWriter,
        budget: Budget,
    ) -> None:
        self._config = config
        self._run = run
        self._lineup = lineup
        self._writer = writer
        self._budget = budget
        self._served = {name: model for name, model in models.items() if isinstance(model, ServedModel)}
        self._first_error: str | None = None
        self._range_error: RewardOutOfRange | None = None
        self.total, self.done = count_matches(config), len(writer.finished)
        if self.total < writer.scheduled:
            self.done = self.total - sum(1 for _ in self._missing(Stage()))
        self._forecast = Forecast(budget, config, run.transcripts()) if budget.is_set else None

    @property
    def cause(self) -> str:
        """Why matches were left unfinished."""
        return self._failure or self._budget.describe()

    @property
    def _failure(self) -> str | None:
        if not self._lineup.workers:
            return "every Ray worker has died"
        refusals = (str(model.refusal) for model in self._served.values() if model.refusal)
        return next(refusals, self._first_error)

    async def play(self, progress: Progress) -> int:
        """Return the number of matches that are due, and could not be finished."""
        progress(self.done, self.total)
        if not self._config.until:
            await self._play_stage(Stage(), progress)
            return self.total - self.done
        stages = Stages(self._config, self._run, self._writer.finished)
        for stage in stages:
            await self._play_stage(stage, progress)
            if left := sum(1 for _ in self._missing(stage)):
                if not self._failure:
                    self._writer.end("budget")
                return left
        if stages.is_answered or self.total == self._writer.scheduled:  # a pilot's end is not the cap
            self._writer.end("answered" if stages.is_answered else "cap")
        return 0

    async def _play_stage(self, stage: Stage, progress: Progress) -> None:
        if self._forecast:
            self._forecast.expect(self._missing(stage))
        config = self._config
        limits = {name: p.max_concurrency for name, p in config.everyone.items() if p.kind == "external"}
        agents = [*_agents(config), *limits]
        self._queue = MatchQueue(
            self._missing(stage), agents, config.concurrency, self._allows, self._lineup.workers, limits
        )
        try:
            async with task_group() as tasks:
                if first := self._take():
                    tasks.start_soon(self._work, first, tasks, progress)
        except ExceptionGroup as group:  # every match that ends on a full disk meets the same error
            if all(isinstance(error, OSError) for error in group.exceptions):
                raise group.exceptions[0] from None
            raise
        if self._range_error:
            raise self._range_error
        check_not_cancelled(tasks)

    async def _work(self, fixture: Fixture | None, tasks: anyio.abc.TaskGroup, progress: Progress) -> None:
        """Play one match after another, and start a task for each further match that has room."""
        while fixture and not self._range_error:
            while further := self._take():
                tasks.start_soon(self._work, further, tasks, progress)
            transcript = None if self._is_set_aside(fixture) else await self._play_match(fixture)
            if self._range_error:
                tasks.cancel_scope.cancel()
            progress(self.done, self.total)
            await anyio.lowlevel.checkpoint()  # bots alone never wait
            self._queue.release(fixture)
            if self._forecast:
                self._forecast.end(fixture, transcript)
            fixture = self._take()

    async def _play_match(self, fixture: Fixture) -> Transcript | None:
        if not (transcript := await self._lineup.play(fixture)):
            return None
        self._writer.append(transcript)
        if not transcript.error:
            self.done += 1
        elif transcript.error.kind == RewardOutOfRange.__name__:  # a Ray worker returns only the transcript
            message = f"{transcript.game}: {transcript.error.message}; then use a new output directory"
            self._range_error = self._range_error or RewardOutOfRange(message)
        elif not self._first_error:
            players = " v ".join(transcript.players)
            self._first_error = f"{transcript.error.message}, in match {transcript.match} ({players})"
        return transcript

    def _take(self) -> Fixture | None:
        fixture = self._queue.take()
        if fixture and self._forecast:
            self._forecast.begin(fixture)
        return fixture

    def _missing(self, stage: Stage) -> Iterator[Fixture]:
        due = fixtures(self._config, rounds=stage.rounds, players=stage.players)
        return (fixture for fixture in due if fixture.match not in self._writer.finished)

    def _allows(self, fixture: Fixture) -> bool:
        return self._lineup.workers > 0 and (not self._forecast or self._forecast.allows(fixture))

    def _is_set_aside(self, fixture: Fixture) -> bool:
        """Return whether a server has closed to one of its players."""
        return any(model.refusal for name, model in self._served.items() if name in fixture.players)
