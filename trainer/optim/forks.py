"""Finds the probability of every choice of a logged call, from the tokens at which its choices part."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from math import exp, prod

from mage_sdk._internal import Call, Sampling, TokenIds, choices_of
from trainer.batch import Decision, Sample

type Score = Callable[[Sequence[Sample]], Awaitable[list[list[float]]]]


async def choice_probabilities(calls: Sequence[tuple[Call, list[int]]], score: Score) -> list[list[float]]:
    """Return those of each call's `choice_ids`. A call comes with the ids that preceded its choice."""
    forks = [dict(_forks(call, before)) for call, before in calls]
    scores = iter(await score([sample for own in forks for sample in own.values()]))
    found = []
    for (call, _), own in zip(calls, forks, strict=True):
        chances: dict[TokenIds, float] = {}
        for start, sample in own.items():
            ways = [
                (exp(logprob), (*start, d.token))
                for d, logprob in zip(sample.decisions, next(scores), strict=True)
            ]
            chances |= {way: 0.0 for _, way in ways}
            chances |= {way: chance for chance, way in cut(ways, call.sampling.top_k, call.sampling.top_p)}
        starts = ([tuple(ids[: n + 1]) for n in range(len(ids))] for ids in call.choice_ids or ())
        found.append([prod(chances.get(start, 1.0) for start in path) for path in starts])
    return found


def cut[Outcome](
    ways: Sequence[tuple[float, Outcome]], top_k: int | None, top_p: float
) -> list[tuple[float, Outcome]]:
    """Apply top-k and then top-p to the chances of one token's outcomes, as sampling does."""
    likeliest = sorted(ways, key=lambda way: way[0], reverse=True)[:top_k]
    enough = top_p * sum(chance for chance, _ in likeliest)
    kept, total = [], 0.0
    for chance, outcome in likeliest:
        if total < enough:
            kept.append((chance, outcome))
            total += chance
    return [(chance / total, outcome) for chance, outcome in kept]


def _forks(call: Call, before: list[int]) -> Iterator[tuple[TokenIds, Sample]]:
    """Yield each start after which several tokens may come, with a sample that scores them all."""
    choices = choices_of(tuple(map(tuple, call.choice_ids or ())))
    uncut = Sampling(call.sampling.temperature)  # scoring would spare each token from top-k and top-p in turn
    role = call.role or call.kind
    for start in dict.fromkeys(ids[:length] for ids in choices.sequences for length in range(len(ids))):
        if len(allowed := choices.allowed(start)) > 1:
            row = [*before, *start]
            decisions = [Decision(len(row) - 1, token, 0.0, allowed, uncut, 0.0, role) for token in allowed]
            yield start, Sample(row, decisions)
