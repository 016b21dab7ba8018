"""Adds up what a player's calls have used."""

from dataclasses import dataclass

from mage_sdk.messages import Reply


@dataclass(slots=True)
class PlayerUsage:
    """What one player's calls have used. A total is None once a reply has come without its part of it.

    Attributes:
        calls: How many replies the model has given.
        prompt_tokens: The tokens of all prompts.
        reply_tokens: The tokens of all replies, with their reasoning.
        cost: What those cost at the model's prices.
    """

    calls: int = 0
    prompt_tokens: int | None = 0
    reply_tokens: int | None = 0
    cost: float | None = 0.0

    def add(self, reply: Reply) -> None:
        self.calls += 1
        self.prompt_tokens = _sum(self.prompt_tokens, reply.prompt_tokens)
        self.reply_tokens = _sum(self.reply_tokens, reply.reply_tokens)
        self.cost = _sum(self.cost, reply.cost)


def _sum[Amount: (int, float)](total: Amount | None, part: Amount | None) -> Amount | None:
    return None if total is None or part is None else total + part
