"""The ways in which a request fails, and the words by which servers tell them apart."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal

from mage_sdk.support.errors import ModelError

OVERFLOW = re.compile(
    "context_length_exceeded|exceeds the context window"  # OpenAI
    "|context length|allowed length"  # vLLM, SGLang, Mistral, OpenRouter
    "|exceed_context_size"  # llama.cpp
    "|prompt is too long|exceed context limit|request_too_large"  # Anthropic
    "|input token count"  # Gemini
    "|maximum prompt length"  # xAI
    "|input is too long"  # Bedrock
    "|reduce the length of the messages",  # Groq
    re.IGNORECASE,
)
NO_QUOTA = re.compile(
    "insufficient_quota|billing_not_active|billing_hard_limit_reached|credit_balance_exhausted"  # OpenAI
    "|_(spend|usage)_limit_exceeded"  # OpenAI's limits on a key, a project or an organization
    r"|credit balance is too low|enforced_spend_limit_reached|your [\w ]*API usage limits"  # Anthropic
    r'|"quotaId": *"\w*PerDay|exceeded its [\w ]*spending cap'  # Gemini
    "|([Kk]ey|[Bb]udget) limit exceeded|free-models-per-day"  # OpenRouter
    "|exceeded_current_quota_error|suspended due to insufficient balance"  # Kimi
    "|used all available credits"  # xAI
)
FILTERED = re.compile(
    r'"code": *"(content_filter|content_policy_violation|(bio|cyber)_policy)"'  # Azure, OpenAI
    "|(prompt|input) was flagged"  # OpenAI, OpenRouter
    "|blocked by content filtering policy"  # Anthropic
    "|Content Exists Risk"  # DeepSeek
)
NEEDS_RESPONSES = re.compile(
    r"(use|in) /?v1/responses|not supported in the v1/chat/completions"  # OpenAI
    "|chatCompletion operation does not work"  # Azure
)
UNSUPPORTED = re.compile("not support|unsupported|not available|is mandatory", re.IGNORECASE)
REJECTED_STATE = re.compile(
    "invalid_encrypted_content"  # OpenAI, after a change of account
    "|Invalid .?signature.? in .?thinking"  # Anthropic, after a change of earlier messages
    "|property .reasoning(_content)?. is unsupported"  # Groq, Cerebras
)
_RETRY_DELAY = re.compile(r'"retryDelay": *"([0-9]+\.?[0-9]*)s"')  # Gemini
BAD_KEY = re.compile("API_KEY_INVALID|pass a valid API key")  # Gemini's 400
OUTPUT_LIMIT = "model output limit was reached"
"""OpenAI's 400 when reasoning has used up the reply's tokens."""
UNREADABLE = "Failed to parse input at pos"
"""llama.cpp's 500 when the model writes bytes that are no text. The same seed would write them again."""


@dataclass(eq=False)
class Transient(Exception):
    """A fault that another attempt may not meet."""

    cause: str
    kind: Literal["failed", "gone", "ours"] = "failed"
    """"gone" means that nothing serves at the address. "ours" costs no attempt: we changed how we ask."""
    wait: float | None = None


class Unreadable(Transient):
    """The server could not read what its model wrote."""


class Filtered(ModelError):
    """Raised when a provider's content filter blocks a request."""


class Refused(ModelError):
    """Raised when the server will not take a request as it was sent."""

    def __init__(self, message: str, said: str = "") -> None:
        super().__init__(message)
        self.said = said

    def names(self, field: str) -> bool:
        """Return whether the server named this field, and did not merely echo it with its value."""
        return bool(re.search(rf"""\b{re.escape(field)}\b(?!\\*["']: ?[-\d{{])""", self.said))

    def is_of_schema(self) -> bool:
        """Return whether the server blames the schema of the reply, and not that of a tool."""
        is_of_tool = "schema for function" in self.said
        return not is_of_tool and any(map(self.names, ("response_format", "schema", "grammar")))


def retry_after(headers: Mapping[str, str], body: str) -> float | None:
    """Return the retry delay in seconds from an error's `headers` or `body`, if they give one."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+\.?[0-9]*", headers.get(name, "")):
            return float(headers[name]) * unit
    if delay := _RETRY_DELAY.search(body):
        return float(delay[1])
    try:
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        return max((date - datetime.now(UTC)).total_seconds(), 0.0)
    except ValueError, TypeError:
        return None
