"""What a step learns from: token ids, and the decisions among them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import TYPE_CHECKING, Any, Self

from mage_sdk._internal import Sampling, TokenIds

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Decision:
    """A token that was drawn, and not forced. To change one, use `dataclasses.replace`.

    Attributes:
        position: The place in its sample's row of the token before it.
        token: Its id.
        logprob: Its log-probability when it was drawn.
        allowed: The tokens that could have been drawn. None is the whole vocabulary.
        sampling: The `temperature`, `top_p` and `top_k` that it was drawn with, and is scored with.
        advantage: How much better it did than its baseline.
        role: Its call's role, or else `"play"` or `"reflect"`.
    """

    position: int
    token: int
    logprob: float
    allowed: TokenIds | None
    sampling: Sampling
    advantage: float
    role: str = "play"


@dataclass(frozen=True, slots=True)
class Sample:
    """One call to the model.

    Attributes:
        row: The ids of its prompt and its reply, up to its last decision.
        decisions: The tokens that are trained.
        match: The id of the transcript that it came from, if any.
        call: Its place among that transcript's `calls`.
        news: The places in `row` of the tokens that the player was told since its last reply.
    """

    row: list[int]
    decisions: list[Decision]
    match: str | None = None
    call: int | None = None
    news: range = range(0)

    def with_advantage(self, advantage: float) -> Self:
        """Return a copy in which every decision has this `advantage`."""
        return replace(self, decisions=[replace(each, advantage=advantage) for each in self.decisions])


@dataclass(frozen=True, slots=True)
class Output:
    """What the model makes of one sample. Its tensors are on the CPU, in float32.

    Attributes:
        logprobs: The log-probability of each decision.
        state: The last hidden vector at the last token of the sample's row. It is empty unless `states` were
            asked for.
    """

    logprobs: Tensor
    state: Tensor


@dataclass
class Batch:
    """The samples of one step.

    Attributes:
        groups: The samples. Those of one group stay in one minibatch.
        policy: The policy that played them. A step refuses another policy's, so leave it empty for samples
            from a buffer or a teacher.
        id: Names the matches, so that they are not learned from twice.
        metrics: What the step reports beside its own measurements.
        served: Whether a server drew any of the tokens, which then get importance weights.
    """

    groups: list[list[Sample]]
    policy: str = ""
    id: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    served: bool = False

    @property
    def samples(self) -> list[Sample]:
        """Those of all groups, in order."""
        return [sample for group in self.groups for sample in group]


def minibatches[Item](items: Sequence[Item], epochs: int, count: int, rng: Random) -> Iterator[list[Item]]:
    """Shuffle the items for each epoch, and yield them in `count` parts, or singly if there are fewer."""
    for _ in range(epochs):
        shuffled = rng.sample(items, len(items))
        for start in range(min(count, len(items))):
            yield shuffled[start::count]
