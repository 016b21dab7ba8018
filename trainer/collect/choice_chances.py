"""Finds the exact probability with which a local model answers a request with each of its choices."""

from dataclasses import replace
from math import exp

from mage_sdk import Model, Request
from trainer.optim.forks import cut

type Branch = tuple[float, list[str]]
"""The chance of one token, and the choices that go on with it."""


async def choice_chances(model: Model, request: Request) -> dict[str, float]:
    """Return the chance of each of the request's choices. It takes one call fewer than there are choices.

    A reply gives the chance of the token that it drew. The other tokens share the rest as they do when that
    one is barred, so asking again without it gives the next. The request must not `think`.
    """
    choices = list(request.choices or ())
    if len(choices) == 1:
        return {choices[0]: 1.0}
    chances: dict[str, float] = {}
    for chance, branch in cut(await _branches(model, request, choices), request.top_k, request.top_p):
        within = await choice_chances(model, replace(request, choices=branch))
        chances |= {choice: chance * share for choice, share in within.items()}
    return {choice: chances.get(choice, 0.0) for choice in choices}


async def _branches(model: Model, request: Request, choices: list[str]) -> list[Branch]:
    """Split the choices at the first token in which they differ. The chances are before top-k and top-p."""
    branches: list[Branch] = []
    rest, fork = 1.0, None
    while True:
        reply = await model.complete(replace(request, choices=choices, top_k=None, top_p=1.0, seed=0))
        assert reply.choice_ids and reply.token_ids and reply.logprobs
        if fork is None:
            columns = zip(*reply.choice_ids, strict=False)
            fork = next(place for place, tokens in enumerate(columns) if len(set(tokens)) > 1)
        tokens = {choice: ids[fork] for choice, ids in zip(choices, reply.choice_ids, strict=True)}
        drawn, share = reply.token_ids[fork], exp(reply.logprobs[fork])
        branches.append((rest * share, [choice for choice in choices if tokens[choice] == drawn]))
        rest, choices = rest * (1 - share), [choice for choice in choices if tokens[choice] != drawn]
        if len({tokens[choice] for choice in choices}) == 1:
            return [*branches, (rest, choices)]
