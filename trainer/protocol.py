"""What a training method is, and the two things that it is given to work with."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from mage_sdk import Agent, Message
from trainer.advantages import Rollouts
from trainer.batch import Batch, Output, Sample
from trainer.config.run import Config
from trainer.loss import Loss
from trainer.store.metrics import Metrics

if TYPE_CHECKING:
    from torch import Tensor


class Session(Protocol):
    """The model in training. It hides threads, ranks and servers."""

    @property
    def config(self) -> Config:
        """The run's resolved config."""

    @property
    def done(self) -> int:
        """How many updates came before this one."""

    @property
    def policy(self) -> Agent:
        """The learner as an agent, with the weights of the last update.

        Raises:
            MageError: This update has made a step. New weights play from the next update on.
        """

    def encode(
        self, messages: Sequence[Message], reply: str, *, ended: bool = True, role: str = "play"
    ) -> Sample:
        """Turn a prompt and any reply to it into a sample, to be scored or imitated.

        Args:
            messages: The prompt, such as one of `Transcript.prompts()`.
            reply: Its text. Each token is a decision over the whole vocabulary, with an advantage of 1.
            ended: Whether the end token follows the reply.
            role: That of its decisions, which chooses the adapter under `optimizer.roles`.

        Raises:
            ContextOverflow: The two do not fit the model's context.
        """

    async def score(self, samples: Sequence[Sample], *, reference: bool = False) -> list[list[float]]:
        """Return the log-probability of each decision of each sample, under the weights as they are now.

        With `reference`, it is under the base model instead.
        """

    async def step(self, batch: Batch, loss: Loss | None = None) -> Metrics:
        """Train on a batch, in as many epochs and minibatches as `[optimizer]` says.

        Args:
            batch: The samples.
            loss: What to lower, as a mean over all decisions. By default it is that of `[loss]`.

        Returns:
            The batch's metrics, and what the steps measured.

        Raises:
            MageError: The batch is empty or of another policy, or the gradient is not finite. New weights
                that are not finite are refused later, when the update is saved.
        """

    async def evaluate(
        self, samples: Sequence[Sample], *, states: bool = False, target: bool = False
    ) -> list[Output]:
        """Return what the weights, as they are now, make of each sample. It carries no gradient.

        Args:
            samples: Any samples. One may have no decisions, if only its state is wanted.
            states: Whether each output has its `state`.
            target: Whether to use the copy that `move_target` keeps, in place of the trained weights.

        Raises:
            MageError: A sample does not fit the model, or there is no target yet.
        """

    async def descend(
        self,
        samples: Sequence[Sample],
        objective: Callable[[list[Output]], Tensor],
        *,
        states: bool = False,
    ) -> Metrics:
        """Make one optimiser step that lowers any differentiable function of whole samples.

        `[loss]` and the `epochs` and `minibatches` of `[optimizer]` do not apply. Its other keys do.

        Args:
            samples: As for `evaluate`.
            objective: Turns the samples' outputs into a tensor of one number. It is called once, in this
                process. Its gradient also reaches any module of yours that it uses, which you then step.
            states: Whether each output has its `state`.

        Returns:
            The objective's value as `loss`, and what the step measured.

        Raises:
            MageError: There are no samples, or the objective or its gradient is not a finite number.
        """

    async def move_target(self, share: float) -> None:
        """Move the target this share of the way to the trained weights, from 0 to 1.

        The target is a copy of those weights that the first call makes. Each checkpoint keeps it.

        Raises:
            MageError: `share` is out of range, or the weights are sharded by `optimizer.fsdp`.
        """


class Arena(Protocol):
    """Plays the learner's matches. They are logged in the training folder, and not played again on resume."""

    async def play(self, agent: Agent, **changes: Any) -> Rollouts:
        """Play this update's groups against the run's opponents. Each call of one update has the same deals.

        Args:
            agent: Who plays as the learner: `session.policy`, or a copy of it with other settings.
            **changes: Keys of a tournament's config, such as `matches` (the number of groups), `repeats`
                (their size), `episodes` or `seed`.

        Returns:
            The matches of the groups in which none broke off. The update's metrics count the other groups.

        Raises:
            arena.Unfinished: A model failed, or matches broke off in more groups than `max_failed_share`.
            MageError: A change is not valid, or this update has made a step already.
        """


class Method(Protocol):
    """A training algorithm: what one update collects, and how that becomes samples and a loss.

    It may also have any of these:

    - `async start(session)`, which runs before the first update of each start or resume. It may raise
      `MageError` to refuse the run.
    - `save(folder)` and `load(folder)`, which keep its own state, such as a buffer, in each checkpoint.
    """

    async def update(self, session: Session, arena: Arena) -> Metrics:
        """Make one update, and return its metrics as a dictionary that JSON can hold."""
