"""A population of learners on one base model: they train, meet, and the weakest give way to children.

Each member has a training folder of its own. The run's own checkpoints are each generation's champion.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

from arena import load_run, rate, run_tournament
from arena._internal import RUN_FILE, Cluster, policies_of
from mage_sdk._internal import CHECKPOINTS, WEIGHTS, derive_seed, on_engine, same_weights
from trainer.collect.arena import TrainingArena
from trainer.collect.failures import despite_failures
from trainer.config.run import LEARNER, MAX_UPDATES, Config, Population
from trainer.protocol import Arena, Method, Session
from trainer.session import LocalSession
from trainer.store.checkpoints import Member, discard, read_state
from trainer.store.folder import open_training
from trainer.store.integrity import MEMBERS, offering_way_back
from trainer.store.metrics import Metrics
from trainer.store.rewind import GENERATIONS, UPDATES, set_aside


@dataclass
class Evolution:
    """Each update is a generation, in which every member is trained by a method of its own."""

    new_method: Callable[[], Method]

    async def update(self, session: Session, arena: Arena) -> Metrics:
        assert isinstance(session, LocalSession) and isinstance(arena, TrainingArena)
        config, root, population = session.config, session.folder, session.config.population
        assert population
        members = (
            root.state.members if root.state else [Member(name=_name(n)) for n in range(population.size)]
        )
        generation = root.state.metrics["generation"] + 1 if root.state else 1
        with ExitStack() as stack:
            sessions = {}
            for member in members:
                folder = open_training(root.path / MEMBERS / member.name, member_config(config, member))
                models = replace(session.models, validation_opponents={})
                sessions[member.name] = LocalSession(stack.enter_context(folder), models)
                sessions[member.name].record_run()
            # All births come first, while the parents are as they were when they were chosen.
            for member in members:
                if member.parents and not sessions[member.name].done:
                    await _breed_child(
                        sessions[member.name], [sessions[name] for name in member.parents], population
                    )
            _retire(root.path / MEMBERS, sessions)

            end = max(min(root.done + population.every, config.updates), *(s.done for s in sessions.values()))
            for own in sessions.values():
                await self._train(own, TrainingArena(own, arena.cluster), end)
                session.has_played |= own.has_played
                session.has_learned |= own.has_learned
            standings = await _rate(session, sessions, end, arena.cluster)

        ranked = sorted(members, key=lambda member: -standings[member.name]["elo"])
        born = population.size + (generation - 1) * population.replace
        rng = Random(derive_seed("selection", config.seed, generation))
        champion = sessions[ranked[0].name].folder.checkpoint_at(end)
        session.adopt(champion, select(ranked, population, born, rng))
        listed = {
            member.name: member.model_dump(exclude={"name"}) | standings[member.name] for member in ranked
        }
        return read_state(champion).metrics | {"generation": generation, "members": listed}

    async def _train(self, session: LocalSession, arena: Arena, end: int) -> None:
        await session.start(method := self.new_method())
        with offering_way_back(session.folder.path):
            while session.done < end:
                await session.save(method, await method.update(session, arena))
        session.free_optimizer()


def select(ranked: Sequence[Member], population: Population, born: int, rng: Random) -> list[Member]:
    """Return the survivors, and children of the better half. `born` counts all members so far."""
    survivors = list(ranked[: len(ranked) - population.replace])
    fit = survivors[: max(len(ranked) // 2, 2)]
    children = []
    for number in range(born, born + population.replace):
        parents = rng.sample(fit, min(len(fit), 1 + population.crossover))
        rate_step, entropy_step = (population.setting_factor ** rng.choice((-1, 1)) for _ in range(2))
        children.append(
            Member(
                name=_name(number),
                parents=[parent.name for parent in parents],
                rate_factor=rng.choice(parents).rate_factor * rate_step,
                entropy_factor=rng.choice(parents).entropy_factor * entropy_step,
            )
        )
    return survivors + children


def member_config(config: Config, member: Member) -> Config:
    rates, entropy = config.optimizer.rates.times(member.rate_factor), config.loss.entropy
    return config.model_copy(
        update={
            "population": None,
            "validation": None,
            "tensorboard": False,
            "checkpoint_every": MAX_UPDATES,
            "seed": derive_seed("member", config.seed, member.name),
            "optimizer": config.optimizer.model_copy(update={"learning_rate": rates}),
            "loss": config.loss.model_copy(update={"entropy": entropy.times(member.entropy_factor)}),
        }
    )


async def _breed_child(child: LocalSession, parents: Sequence[LocalSession], population: Population) -> None:
    """Write a child's first checkpoint, at its parents' update, so that its schedules go on from theirs."""
    from trainer.methods.breeding import breed

    update = parents[0].done
    sources = [parent.folder.checkpoint_at(parent.done) for parent in parents]
    state = read_state(sources[0]).model_copy(update={"metrics": {"update": update}})
    save = partial(breed, sources, population.weight_noise, child.config.seed)
    await on_engine(child.models.base, lambda _: child.folder.commit(update, save, state))


async def _rate(
    root: LocalSession, members: Mapping[str, LocalSession], update: int, cluster: Cluster | None
) -> dict[str, Metrics]:
    tournament = root.config.selection_round(update, {name: s.folder.agent for name, s in members.items()})
    learners = {name: session.policy.model for name, session in members.items()}
    log = root.folder.log(GENERATIONS, update)
    met = load_run(log).manifest.policies if (log / RUN_FILE).exists() else {}
    if not all(same_weights(met.get(name, now), now) for name, now in policies_of(learners).items()):
        set_aside(log)  # a member has since gone back to an older checkpoint
    playing = run_tournament(tournament, log, models=root.models.opponents | learners, ray=cluster)
    run, failed = await despite_failures(playing, root.config.max_failed_share, root.models.budget)
    root.failed_groups += len(failed)
    # An opponent does not change, so holding it at 1000 makes generations comparable.
    board = rate(run, anchor=min(root.config.opponents, default=None))
    return {p.name: p.model_dump(include={"elo", "elo_interval", "reward_by_episode"}) for p in board.players}


def _retire(members: Path, living: Mapping[str, object]) -> None:
    """Delete all but the config and the metrics of each member that is not `living`."""
    for folder in members.iterdir():
        if folder.name not in living:
            for name in (UPDATES, CHECKPOINTS, WEIGHTS["lora"]):
                if (folder / name).exists():
                    discard(folder / name)


def _name(number: int) -> str:
    return f"{LEARNER}-{number + 1}"
