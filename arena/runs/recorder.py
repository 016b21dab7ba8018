"""Writes an application's episodes as a run folder.

Each episode is a file, since a reward changes it and an erasure removes it, and a log allows neither.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from hashlib import sha256
from math import isfinite, nan
from numbers import Real
from pathlib import Path
from typing import Any

from filelock import FileLock

from arena.config.player import PlayerConfig
from arena.config.tournament import MAX_NAME_LENGTH, Config, GameConfig
from arena.runs.erasure import delete_reports, lock_recording
from arena.runs.folder import EPISODES, PENDING, RUN_FILE, Manifest, load_run
from arena.runs.identity import Identity
from arena.runs.lesson_sources import LessonSources
from arena.runs.storage import package_versions, write_atomically
from mage_sdk import Agent, LocalModel, MageError, Transcript
from mage_sdk._internal import EndedEpisode, Episode, check_reward_size, config_keys, explained, read_file
from mage_sdk.support.rewards import clamp_rounding_error

GAME = "application"
_ARENAS_TAGS = frozenset({"round", "repeat"})
_ID = re.compile(r"[0-9a-f]{24}-[0-9a-f]{16}")
_HALF = re.compile(r"[\ud800-\udfff]")
"""Of a surrogate pair. JSON can carry one in, and no file can hold it."""


class Erased(int):
    """How many episodes an erasure deleted. It is a whole number with one attribute more.

    Attributes:
        lessons: Those that a playbook's editor wrote after reading the subject's episodes, or in place
            of such a lesson. They are still in the playbooks that have them.
    """

    lessons: tuple[str, ...] = ()


class Recorder:
    """Writes an application's episodes as a run folder, which can be rated and trained on.

    Any number of threads and processes may record into one folder. Each method waits for the disk.

    Args:
        folder: The recording. It is started if it does not exist.
        agent: Whose episodes are added. Its model must be open. Without one, the recorder can only give
            rewards and erase.
        name: What the recording calls the agent. A name keeps its settings and its weights.
        reward_range: The lowest and the highest total of an episode. It is needed with an `agent`.

    Raises:
        MageError: The folder holds something else, another range, or another agent of this name.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        agent: Agent | None = None,
        *,
        name: str = "agent",
        reward_range: tuple[float, float] | None = None,
    ) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if not isinstance(agent, Agent | None):
            raise MageError(f"a Recorder takes an Agent, such as Agent(model), not {type(agent).__name__}")
        self._name = name if agent else None
        if agent:
            self._enrol(name, agent, _checked_range(reward_range))
        self._range = _recording(self.folder)[1]

    def add(
        self,
        episode: EndedEpisode,
        *,
        subject: str | None = None,
        tags: Mapping[str, int | str] | None = None,
    ) -> str:
        """Write an episode. Adding it again for the same subject replaces it.

        Args:
            episode: A player's `last_episode`. If its reward is not known yet, it waits for `reward`.
            subject: Whose episode it is, such as a customer's id, for `erase`.
            tags: Texts or whole numbers by name.

        Returns:
            The episode's id.

        Raises:
            MageError: The recorder has no agent, the reward is out of range, or a tag is not allowed.
        """
        if self._name is None:
            raise MageError("to add episodes, give the Recorder their agent and reward_range")
        if not isinstance(episode, EndedEpisode):
            raise MageError(f"add takes a player's last_episode, not a {type(episode).__name__}")
        key = _key(episode.id if subject is None else subject)
        played = Episode(steps=episode.steps, rewards=[0.0], outcomes=[episode.outcome])
        with explained(Transcript, "this episode cannot be recorded"):
            transcript = Transcript(
                match=f"{episode.id}-{key}",
                game=GAME,
                reward_range=self._range,
                players=[self._name],
                deal=int(key[:12], 16),  # so that intervals take one subject's episodes as one cluster
                seed=0,
                deals="fresh",
                tags=tags or {},
                episodes=[played if episode.reward is None else self._paid(played, episode.reward)],
                calls=episode.calls,
            )
        _check_tags(transcript.tags)
        finished, pending = self._places(transcript.match)
        with self._lock():
            is_paid = episode.reward is not None
            if not is_paid and finished.exists():  # a repeated add must not undo a reward that came since
                earlier = read_file(Transcript, finished).episodes[0]
                if (earlier.steps, earlier.outcomes) == (played.steps, played.outcomes):
                    transcript.episodes, is_paid = [earlier], True
            path, other = (finished, pending) if is_paid else (pending, finished)
            write_atomically(path, transcript.model_dump_json() + "\n")
            other.unlink(missing_ok=True)
        return transcript.match

    def reward(self, episode: str, total: float) -> None:
        """Set the total reward of the episode with this id, in place of any earlier one.

        Raises:
            MageError: There is no such episode, or `total` is outside the reward range.
        """
        finished, pending = self._places(episode)
        with self._lock():
            if not (finished.exists() or pending.exists()):
                raise MageError(f"{self.folder} has no episode {episode}; it may have been erased")
            transcript = read_file(Transcript, finished if finished.exists() else pending)
            transcript.episodes = [self._paid(transcript.episodes[0], total)]
            write_atomically(finished, transcript.model_dump_json() + "\n")
            pending.unlink(missing_ok=True)

    def pending(self) -> list[str]:
        """Return the ids of the episodes that wait for a reward, oldest first."""
        return sorted(path.stem for path in (self.folder / PENDING).glob("*.json"))

    def erase(self, subject: str) -> Erased:
        """Delete this subject's episodes, and every report that may replay them.

        Returns:
            How many went, as an `int` whose `lessons` are those that the trainer drew from them.
            `Playbook.without` takes these.
        """
        pattern = f"*-{_key(subject)}.json*"  # with any draft that a kill left
        with self._lock():
            found = [path for part in (EPISODES, PENDING) for path in (self.folder / part).glob(pattern)]
            delete_reports(self.folder)
            for path in found:
                path.unlink(missing_ok=True)
            erased = Erased(len({path.name for path in found if path.suffix == ".json"}))
            sources = LessonSources.read(self.folder)
            erased.lessons = tuple(sources.remove(_key(subject)))
            if erased.lessons:
                sources.write(self.folder)
        return erased

    def _enrol(self, name: str, agent: Agent, reward_range: tuple[float, float]) -> None:
        if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_LENGTH or _HALF.search(name):
            raise MageError(f"a name has 1 to {MAX_NAME_LENGTH} characters of valid Unicode")
        player = PlayerConfig(**agent.settings(), **config_keys(agent.model))
        policy = agent.model.policy if isinstance(agent.model, LocalModel) else None
        if file := next((path for path in (self.folder, *self.folder.parents) if path.is_file()), None):
            raise MageError(f"{file} is a file, and a recording needs a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock():
            manifest = self._manifest(reward_range)
            if earlier := manifest.config.players.get(name):
                before = Identity.of_player(earlier, manifest.policies.get(name), {})
                for change in before.differences(Identity.of_player(player, policy, {})):
                    if change.key != "base_url":  # an application must start, wherever its server has gone
                        raise MageError(
                            f"{self.folder} has another agent called {name!r}: {change}; "
                            "choose another name or folder"
                        )
            players = manifest.config.players | {name: player}
            with explained(Config, str(self.folder)):
                manifest.config = Config(games=manifest.config.games, episodes=1, players=players)
            manifest.policies |= {name: policy} if policy else {}
            write_atomically(self.folder / RUN_FILE, manifest.model_dump_json(indent=2) + "\n")
            for part in (EPISODES, PENDING):
                (self.folder / part).mkdir(exist_ok=True)

    def _manifest(self, reward_range: tuple[float, float]) -> Manifest:
        if (self.folder / RUN_FILE).exists():
            manifest, earlier = _recording(self.folder)
            if earlier != reward_range:
                raise MageError(f"{self.folder} has the reward_range {earlier}, not {reward_range}")
            return manifest
        if found := next((path for path in self.folder.iterdir() if not path.name.startswith(".")), None):
            raise MageError(f"{self.folder} holds {found.name}, and a recording needs a folder of its own")
        return Manifest(
            config=Config(games=[GameConfig(game=GAME, episodes=1, deals="fresh")], players={}),
            policies={},
            sources={},
            scheduled=0,
            versions=package_versions(),
            recorded_range=reward_range,
        )

    def _paid(self, episode: Episode, total: float) -> Episode:
        low, high = self._range
        reward = float(total) if isinstance(total, Real | Decimal) else nan
        if not low <= (reward := clamp_rounding_error(reward, (low, high), (low, high))) <= high:
            raise MageError(f"a reward must be in the reward_range of {low:g} to {high:g}, not {total!r}")
        successes = [0] if reward > (low + high) / 2 else []
        return episode.model_copy(update={"rewards": [reward], "successes": successes})

    def _places(self, episode: str) -> tuple[Path, Path]:
        if not (isinstance(episode, str) and _ID.fullmatch(episode)):
            raise MageError(f"{str(episode)[:60]!r} is not an episode's id, as `add` returns it")
        return self.folder / EPISODES / f"{episode}.json", self.folder / PENDING / f"{episode}.json"

    def _lock(self) -> FileLock:
        return lock_recording(self.folder)


def note_lessons(
    folder: Path, lessons: Iterable[str], replaced: Collection[str], episodes: Collection[str]
) -> bool:
    """Note for `erase` that these lessons were drawn from these episodes, and from the `replaced` lessons.

    Returns:
        False, with nothing noted, if one of the episodes has been erased since.
    """
    recorder = Recorder(folder)
    with recorder._lock():
        if not all(recorder._places(episode)[0].exists() for episode in episodes):
            return False
        sources = LessonSources.read(folder)
        for lesson in lessons:
            sources.add(lesson, (episode.partition("-")[2] for episode in episodes), replaced)
        sources.write(folder)
    return True


def _recording(folder: Path) -> tuple[Manifest, tuple[float, float]]:
    manifest = load_run(folder).manifest
    if manifest.recorded_range is None:
        raise MageError(f"{folder} holds a tournament, and a recording needs a folder of its own")
    return manifest, manifest.recorded_range


def _checked_range(bounds: Any) -> tuple[float, float]:
    match bounds:
        case (Real() as low, Real() as high) if low < high and isfinite(float(high) - float(low)):
            check_reward_size("reward_range", float(low), float(high))
            return float(low), float(high)
    raise MageError(f"reward_range must be an episode's lowest and highest reward, not {bounds!r}")


def _check_tags(tags: Mapping[str, int | str]) -> None:
    for name, value in tags.items():
        if name in _ARENAS_TAGS:
            raise MageError(f"the tag {name!r} is the arena's own; choose another name")
        if _HALF.search(f"{name}{value}"):
            raise MageError(f"the tag {name!r} is not valid Unicode")


def _key(subject: str) -> str:
    if not isinstance(subject, str) or not subject:
        raise MageError(f"a subject is a text, such as a customer's id, not {subject!r}")
    return sha256(subject.encode(errors="surrogatepass")).hexdigest()[:16]
