"""Adapts a Gymnasium-style text environment, which has `reset` and `step`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from functools import partial
from math import isclose
from random import Random
from typing import Any, SupportsFloat

from mage_sdk.games.isolation import OwnGlobals
from mage_sdk.games.protocol import Move, Observation
from mage_sdk.support.errors import MageError, located
from mage_sdk.support.rewards import RELATIVE_TOLERANCE
from mage_sdk.support.specs import Factory

GEM_REWARDS = (-0.1, 1.0)
"""GEM pays 1 for a task that is solved, and -0.1 for an answer in the wrong format."""
_RESET = ("observation", "info")
_STEP = ("observation", "reward", "terminated", "truncated", "info")


def is_environment(code: object) -> bool:
    """Return whether `code` is an environment or its class, and no game."""
    is_game = hasattr(code, "rules") and hasattr(code, "start")
    return hasattr(code, "reset") and hasattr(code, "step") and not is_game


class GymState:
    def __init__(self, make: Factory, seed: int, best: float) -> None:
        self._globals, self._best = OwnGlobals(seed), best
        self._total = 0.0
        self.to_act: tuple[int, ...] = (0,)
        with self._globals.swapped_in():
            self._env = make()
        if not is_environment(self._env):
            raise MageError(f"an environment has reset and step, and {self._env!r:.60} lacks them")
        self.is_gems = _inherits_from(self._env, "gem.core")
        base: Any = getattr(self._env, "unwrapped", self._env)
        self._extract_answer = base.extractor if _inherits_from(base, "gem.envs.qa_env") else None
        reads_tag = self._extract_answer and self._extract_answer("<answer>a</answer>")
        self._verbatim = bool(reads_tag) or _inherits_from(base, "gem.envs.code_env")
        """Whether it is one of GEM's that read an `<answer>` tag or a code fence, and not a box."""
        try:
            with self._globals.swapped_in():
                self._text, self._info = _checked(self._env.reset(seed=seed), "reset", _RESET)
        except BaseException:
            self.close()
            raise

    def observe(self, seat: int) -> Observation:
        if not self.to_act:
            return Observation(self._text)
        parts = (self._info.get("prefix"), self._text, self._info.get("suffix"))
        text = "\n".join(part.strip("\n") for part in parts if part)
        return Observation(text, _actions_in(self._info), view=self.random_action, verbatim=self._verbatim)

    def step(self, moves: Mapping[int, Move]) -> Sequence[float]:
        action = moves[0].action or ""
        if (
            self.is_gems and not self._verbatim and "\\boxed{" not in action
        ):  # parsing a reply removes its box
            action = f"\\boxed{{{action}}}"
        if self._extract_answer and self._extract_answer(action) is None:
            # GEM 0.1.0 assigns the reward 0 here, and then raises UnboundLocalError.
            self._text, self._info, self.to_act = "", {}, ()
            return [0.0]
        with self._globals.swapped_in():
            stepped = _checked(self._env.step(action), "step", _STEP)
        self._text, reward, terminated, truncated, self._info = stepped
        if not isinstance(reward, SupportsFloat):
            raise MageError(f"an environment's reward must be a number, not {reward!r:.60}")
        self._total += float(reward)
        self.to_act = () if terminated or truncated else (0,)
        return [float(reward)]

    def succeeded(self, seat: int) -> bool:
        """Return what the environment says, or else whether it paid the most, since progress is paid too."""
        is_best = self._total >= self._best or isclose(self._total, self._best, rel_tol=RELATIVE_TOLERANCE)
        return bool(self._info.get("is_success", is_best))

    def random_action(self, seed: int) -> str:
        """Return the environment's own sample of an action. Its chance events stay as they were."""
        with OwnGlobals(seed).swapped_in():
            if not hasattr(self._env, "get_wrapper_attr"):
                return str(self._env.sample_random_action())
            with _replace_generators(self._env.unwrapped, seed):  # Gymnasium's wrappers forward no attribute
                return str(self._env.get_wrapper_attr("sample_random_action")())

    def close(self) -> None:
        if close := getattr(self._env, "close", None):
            close()


def sampled(observation: Observation, rng: Random) -> str:
    """Takes any listed action, or else one that the environment samples."""
    return rng.choice(observation.actions) if observation.actions else observation.view(rng.getrandbits(31))


class GymGame:
    """A game for one seat, made of a Gymnasium-style text environment, such as one of GEM's.

    Its `reset(seed=...)` must return `(text, info)`, and its `step(action)` must return
    `(text, reward, terminated, truncated, info)`. Each episode has a new environment, seeded by the deal,
    with its own copy of Python's and NumPy's global random state.

    Args:
        env: The environment's class, a function that makes one, or an environment to copy.
        reward_range: The lowest and the highest total of an episode. By default it is (0, 1), or (-0.1, 1)
            for an environment of GEM's.
        rules: The text for an agent's prompt.
        arguments: They go to the class or the function.

    Raises:
        MageError: The environment cannot be made and reset, or its `reset` returns something else.
    """

    seats = 1
    max_turns = 1000

    def __init__(
        self,
        env: Any,
        /,
        *,
        reward_range: tuple[float, float] | None = None,
        rules: str = "The first turn states your task.",
        **arguments: Any,
    ) -> None:
        is_made = is_environment(env) and not isinstance(env, type)
        if not (is_made or callable(env)):
            raise MageError(f"GymGame takes an environment, its class or a function, not {env!r:.60}")
        if is_made and arguments:
            raise MageError(f"this environment has been made, so it takes no argument {min(arguments)!r}")
        if not isinstance(rules, str):
            raise MageError(f"rules must be a text, not {rules!r:.60}")
        self._make = partial(deepcopy, env) if is_made else lambda: env(**deepcopy(arguments))
        self._rules = rules
        self.bots: dict[str, Factory] = {}
        try:
            with (
                closing(GymState(self._make, 0, 0.0)) as trial,
                suppress(AttributeError, NotImplementedError),
            ):
                self.reward_range = reward_range or (GEM_REWARDS if trial.is_gems else (0.0, 1.0))
                trial.observe(0)
                trial.random_action(0)
                self.bots["random"] = sampled
        except Exception as error:
            raise MageError(f"the environment cannot start: {located(error)}") from error

    def rules(self, seat: int) -> str:
        """Return the `rules` that the game was given."""
        return self._rules

    def start(self, rng: Random) -> GymState:
        """Make an environment, and reset it with a seed from `rng`."""
        return GymState(self._make, rng.getrandbits(31), self.reward_range[1])


def _inherits_from(env: object, module: str) -> bool:
    """Return whether a class of `env` is defined in `module`, without importing that module."""
    return any(kind.__module__ == module for kind in type(env).__mro__)


@contextmanager
def _replace_generators(env: Any, seed: int) -> Iterator[None]:
    """Give a Gymnasium environment a temporary `np_random` and `action_space`, both seeded with `seed`."""
    import numpy

    generator, action_space = env.np_random, getattr(env, "action_space", None)
    env.np_random, env.action_space = numpy.random.default_rng(seed), deepcopy(action_space)
    try:
        if action_space is not None:
            env.action_space.seed(seed)
        yield
    finally:
        env.np_random, env.action_space = generator, action_space


def _actions_in(info: Mapping[str, Any]) -> list[str] | None:
    """Return the legal actions. A set has no order that holds in every process, so it is sorted."""
    if (given := info.get("actions")) is None:
        return None
    actions = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [None]
    if not all(isinstance(action, str) for action in actions):
        raise MageError(f"an environment's info['actions'] must be a list of texts, not {given!r:.60}")
    texts = list(map(str, actions))
    return (sorted(texts) if isinstance(given, set | frozenset) else texts) or None


def _checked(result: Any, method: str, parts: Sequence[str]) -> Any:
    match result:
        case (str(), *_, Mapping()) if len(result) == len(parts):
            return result
    raise MageError(
        f"an environment's {method} must return ({', '.join(parts)}), with a text as its observation, "
        f"not {result!r:.80}"
    )
