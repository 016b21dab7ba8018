"""Detects a full context on servers that shorten the reply limit or the prompt without an error."""

import re
from collections.abc import Sequence

from mage_sdk.models.served.choices import Fields
from mage_sdk.models.served.completion import Completion
from mage_sdk.models.served.dialects import Dialect, most_reply_tokens
from mage_sdk.support.thinking import without_thinking

MIN_TRUNCATED_PROMPT_TOKENS = 100
"""A truncated prompt fills at least half of a context, and no context is shorter than twice this."""
MAX_CACHED_PROMPTS = 4096
_WORD = re.compile(r"\w[\w'\u2019]*")


class OverflowDetector:
    """Compares the token counts that one model reports with what it was sent."""

    def __init__(self) -> None:
        self._longest_sequence = 0
        self._prompt_tokens: dict[int, int] = {}
        """The token counts of recent untruncated prompts, by hash."""

    def detect_overflow(self, dialect: Dialect, body: Fields, completion: Completion) -> str | None:
        """Return the evidence that the request in `body` did not fit the context, or None."""
        prompt_tokens, reply_tokens = completion.prompt_tokens, completion.reply_tokens
        if not prompt_tokens or reply_tokens is None:
            return None
        total, limit = prompt_tokens + reply_tokens, most_reply_tokens(body | {"n": 1, "best_of": 1}) or 0
        self._longest_sequence = max(self._longest_sequence, total)
        clamps_limit = dialect.clamps_limit or completion.clamps_limit or completion.is_from_llama_cpp
        is_clamped = clamps_limit and reply_tokens < limit
        # If a longer sequence has fitted, the cause is a server-side limit on replies.
        if completion.truncated and is_clamped and total == self._longest_sequence:
            return f"the context is full at {total:,} tokens, after {reply_tokens} of {limit} reply tokens"
        if dialect.truncates_prompt and (minimum := self._check_prompt(body, prompt_tokens)):
            return (
                f"the server truncated a prompt of at least {minimum:,} tokens to {prompt_tokens:,}; "
                "raise the model's num_ctx"
            )
        return None

    def _check_prompt(self, body: Fields, prompt_tokens: int) -> int | None:
        """Return a lower bound on the prompt's tokens if `prompt_tokens` is below it."""
        messages = body["messages"]
        minimum = _count_min_tokens(messages)
        # The previous turn's exact count tightens the bound. Templates render earlier tool turns differently.
        if "tools" not in body and (previous := self._prompt_tokens.get(_hash_prompt(body, messages[:-2]))):
            minimum = max(minimum, previous + _count_min_tokens(messages[-2:]))
        if MIN_TRUNCATED_PROMPT_TOKENS <= prompt_tokens < minimum:
            return minimum
        self._prompt_tokens[_hash_prompt(body, messages)] = prompt_tokens
        if len(self._prompt_tokens) > MAX_CACHED_PROMPTS:
            del self._prompt_tokens[next(iter(self._prompt_tokens))]
        return None


def _count_min_tokens(messages: Sequence[Fields]) -> int:
    """Return a lower bound: one token per word and one per role. Templates may drop earlier thinking."""
    return sum(1 + len(_WORD.findall(without_thinking(message["content"] or ""))) for message in messages)


def _hash_prompt(body: Fields, messages: Sequence[Fields]) -> int:
    return hash(repr((messages, body.get("reasoning_effort"), body.get("tools"))))
