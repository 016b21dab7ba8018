"""A loss is a sum of named terms, each of which gives a number for every token that was drawn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from mage_sdk import MageError
from trainer.batch import Decision

if TYPE_CHECKING:
    from torch import Tensor

LOG_RATIO_LIMIT = 20.0
"""Keeps `exp` finite."""
Weight = float | Callable[[int], float]


@dataclass
class Tokens:
    """Some of a step's decisions, as a loss term sees them. Each tensor has a row for each decision.

    A call's tokens may be spread over several of these.

    Attributes:
        distribution: The log-probabilities that the model now gives to all that could have been drawn, after
            temperature, top-k and top-p. A column that is barred holds `-inf`.
        logprob: That of the token that was drawn. It and `distribution` carry the gradient.
        old_logprob: The same, when it was drawn.
        advantage: Its advantage.
        reference: Its log-probability under the base model, if a term has `needs_reference = True`.
        decisions: The decisions themselves, with their `role` and `token`.
        done: How many updates came before this one.
        metrics: A term may add a number here, or a tensor with one for each token. The mean is reported.
        surprise: The negative log-probability of what the player was told since its last reply, if a term has
            `needs_surprise = True`. It is 0 after a call's first decision, and carries the gradient.
    """

    distribution: Tensor
    logprob: Tensor
    old_logprob: Tensor
    advantage: Tensor
    reference: Tensor | None = None
    decisions: Sequence[Decision] = ()
    done: int = 0
    metrics: dict[str, Tensor | float] = field(default_factory=dict)
    surprise: Tensor | None = None

    @cached_property
    def entropy(self) -> Tensor:
        """The entropy of each row of `distribution`."""
        # A barred column has probability 0 and log-probability -inf, whose product must be 0.
        return -(self.distribution.exp() * self.distribution.nan_to_num(neginf=0.0)).sum(1)


class Loss:
    """A sum of named terms. Add two of them with `+`.

    Args:
        **terms: Each is a function from `Tokens` to a tensor with one loss for each token. Its mean is
            reported under `loss_terms`.

    Attributes:
        terms: The same, by name.
    """

    def __init__(self, **terms: Callable[[Tokens], Tensor]) -> None:
        self.terms = terms

    def __add__(self, other: Loss) -> Loss:
        if not isinstance(other, Loss):
            raise MageError(f"only a Loss can be added to a loss; write Loss(name=term), not {other!r:.60}")
        if twice := self.terms.keys() & other.terms.keys():
            raise MageError(f"a loss has two terms called {min(twice)!r}")
        return Loss(**self.terms, **other.terms)

    @property
    def needs_reference(self) -> bool:
        """Whether any term reads `Tokens.reference`, which costs another forward pass."""
        return any(getattr(term, "needs_reference", False) for term in self.terms.values())

    @property
    def needs_surprise(self) -> bool:
        """Whether any term reads `Tokens.surprise`, which costs the logits of every token of news."""
        return any(getattr(term, "needs_surprise", False) for term in self.terms.values())

    def __call__(self, tokens: Tokens) -> Tensor:
        """Return each token's loss. Raises `MageError` if a term does not give one for each."""
        total = tokens.logprob.new_zeros(len(tokens.logprob))
        for name, term in self.terms.items():
            try:
                value = tokens.metrics[f"loss_terms/{name}"] = term(tokens)
            except (TypeError, AttributeError) as error:
                if tokens.reference is None and "NoneType" in str(error):
                    advice = "tokens.reference is None unless a term has needs_reference = True"
                    raise MageError(f"the loss term {name} failed with {error!r}; {advice}") from error
                raise
            if getattr(value, "shape", None) != total.shape:
                raise MageError(f"the loss term {name} must return a tensor of the shape of tokens.logprob")
            total = total + value
        return total


def ppo(clip: float = 0.2, dual_clip: float = 3.0) -> Loss:
    """Return PPO's clipped policy loss. `dual_clip` caps the ratio where the advantage is negative."""
    return Loss(ppo=_Ppo(clip, dual_clip))


def entropy(weight: Weight) -> Loss:
    """Return an entropy bonus. Its `weight` is a number, or a function of the number of updates done."""
    return Loss(entropy=_Entropy(weight))


def kl(weight: Weight) -> Loss:
    """Return a penalty on the KL divergence from the base model, with a `weight` as for `entropy`."""
    return Loss(kl=_Kl(weight))


def prediction(weight: Weight) -> Loss:
    """Return a loss for predicting what the game tells the player next, with a `weight` as for `entropy`."""
    return Loss(prediction=_Prediction(weight))


def cross_entropy() -> Loss:
    """Return the loss of imitation: each token's negative log-probability, times its advantage."""
    return Loss(cross_entropy=_cross_entropy)


@dataclass(frozen=True)
class _Ppo:
    clip: float
    dual_clip: float

    def __call__(self, tokens: Tokens) -> Tensor:
        advantage = tokens.advantage
        ratio = (tokens.logprob - tokens.old_logprob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()
        unclipped = ratio * advantage
        objective = unclipped.minimum(ratio.clamp(1 - self.clip, 1 + self.clip) * advantage)
        objective = objective.maximum(self.dual_clip * advantage).where(advantage < 0, objective)
        tokens.metrics["clipped_share"] = (objective != unclipped).float()
        return -objective


@dataclass(frozen=True)
class _Entropy:
    weight: Weight

    def __call__(self, tokens: Tokens) -> Tensor:
        weight = _weight("entropy", self.weight, tokens)
        # The entropy's gradient takes several passes over the whole vocabulary.
        return -weight * tokens.entropy if weight else 0 * tokens.logprob


@dataclass(frozen=True)
class _Kl:
    weight: Weight
    needs_reference = True

    def __call__(self, tokens: Tokens) -> Tensor:
        assert tokens.reference is not None
        d = (tokens.reference - tokens.logprob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        tokens.metrics["kl"] = divergence = d.exp() - d - 1
        return _weight("kl", self.weight, tokens) * divergence


@dataclass(frozen=True)
class _Prediction:
    weight: Weight
    needs_surprise = True

    def __call__(self, tokens: Tokens) -> Tensor:
        assert tokens.surprise is not None
        tokens.metrics["surprise"] = tokens.surprise
        return _weight("prediction", self.weight, tokens) * tokens.surprise


def _cross_entropy(tokens: Tokens) -> Tensor:
    return -tokens.logprob * tokens.advantage


def _weight(name: str, weight: Weight, tokens: Tokens) -> float:
    tokens.metrics[f"{name}_weight"] = now = weight(tokens.done) if callable(weight) else weight
    return now
