"""What the trainer asks of the arena: matches to learn from, and matches to judge by."""

from collections import Counter
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from arena import Config as Tournament
from arena import load_run, run_tournament
from arena._internal import RUN_FILE, Cluster
from mage_sdk import Agent, MageError
from trainer.advantages import Rollouts
from trainer.collect.failures import despite_failures
from trainer.collect.opponents import next_panel
from trainer.collect.validation import validation_metrics
from trainer.config.run import LEARNER
from trainer.session import BaseSession
from trainer.store.metrics import Metrics
from trainer.store.rewind import UPDATES, VALIDATION, set_aside


class TrainingArena:
    """The `Arena` of a training run. On a `cluster`, our models only say which weights its workers need."""

    def __init__(self, session: BaseSession, cluster: Cluster | None) -> None:
        self.cluster = cluster
        self._session = session
        self._credit = session.config.credit.chosen()
        self._plays: Counter[int] = Counter()
        """How often each update has played."""

    async def play(self, agent: Agent, **changes: Any) -> Rollouts:
        if not isinstance(agent, Agent):
            raise MageError(f"play takes an Agent, such as session.policy, not {agent!r:.60}")
        session, started = self._session, perf_counter()
        config, folder, models = session.config, session.folder, session.models
        update, panel = folder.done + 1, next_panel(config, folder)
        # The arena itself loads the snapshots of a whole model.
        snapshots = {
            name: o.adapter for name, o in panel.items() if o.adapter and name not in models.opponents
        }
        models.keep_views({folder.agent.adapter, *snapshots.values()})
        opponents = models.opponents | {name: models.view(adapter) for name, adapter in snapshots.items()}

        learner = folder.agent.model_copy(update=agent.settings())
        tournament = config.training_round(update, learner, panel, folder.earlier_updates, changes)
        served = [name for name, opponent in tournament.opponents.items() if opponent.kind == "served"]
        if served and "opponents" in changes and models.budget.is_set:
            raise MageError(f"the budget cannot count the calls of {served[0]}; name it in [opponents]")
        is_learner = agent.model is session.policy.model
        self._plays[update] += 1
        log = folder.log(UPDATES, update) / (str(self._plays[update]) if self._plays[update] > 1 else "")
        if config.playbook and (log / RUN_FILE).exists() and not _goes_on(load_run(log).config, tournament):
            set_aside(log)  # the lessons, the recording or `[playbook]` have changed since
        async with models.playing(learner.adapter) if is_learner else nullcontext(agent.model) as model:
            given = ({} if "opponents" in changes else opponents) | {LEARNER: model}
            if LEARNER not in tournament.players:  # the method has named other players, such as a teacher
                del given[LEARNER]
            playing = run_tournament(tournament, log, models=given, ray=self.cluster)
            played = await despite_failures(playing, config.max_failed_share, models.budget)
        session.failed_groups += len(played.failed_groups)
        recipe = config.model_copy(update={"agent": learner})
        matches = played.whole_groups()
        rollouts = Rollouts(matches, LEARNER, played.run, recipe, self._credit, perf_counter() - started)
        session.played.append(rollouts)
        session.has_played = True
        return rollouts

    async def validate(self) -> Metrics:
        folder, models = self._session.folder, self._session.models
        config, agent = self._session.config, folder.agent_at(folder.done)
        tournament = config.validation_round(agent)
        log = folder.log(VALIDATION, folder.done)
        if (log / RUN_FILE).exists() and load_run(log).config.stop_on_success != tournament.stop_on_success:
            set_aside(log)  # an interrupted validation of a release that did not inherit stop_on_success
        async with models.playing(agent.adapter) as learner:
            given = models.validation_opponents | {LEARNER: learner}
            playing = run_tournament(tournament, log, models=given, ray=self.cluster)
            run, failed = await despite_failures(playing, config.max_failed_share, models.budget)
            metrics = await validation_metrics(run, Agent(learner, **agent.settings()))
        metrics |= {"failed_groups": len(failed)} if failed else {}
        folder.record_validation(metrics)
        return metrics


def _goes_on(logged: Tournament, asked: Tournament) -> bool:
    """Return whether the matches of a playbook's update that were logged are among those asked for now."""
    has_same_lessons = logged.players[LEARNER].playbook == asked.players[LEARNER].playbook
    return has_same_lessons and logged.seed == asked.seed and logged.matches <= asked.matches
