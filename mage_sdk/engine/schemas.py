"""Guides a reply along a JSON schema, with llguidance.

A token is restricted only where few can follow, as in keys and numbers, so that a log can list them, and
training sees the distribution that was sampled. Within a string any token may be drawn. One that breaks the
schema ends the guidance, and the agent's own check then asks again.
"""

from collections.abc import Sequence
from typing import Any

import llguidance.hf
import numpy as np

from mage_sdk.engine.scheduling.choices import TokenIds
from mage_sdk.support.logging import log

MOST_ALLOWED = 1200
"""Some vocabularies have a token for every number of up to three digits."""
_ONE_LINE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}


class Schemas:
    """Makes the guides of one model."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_token: int) -> None:
        size = max(vocabulary, len(tokenizer))
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, size, end_token)
        self._vocabulary = vocabulary

    def guide(self, schema: dict[str, Any], other_starts: Sequence[int]) -> SchemaGuide:
        """Return a guide for one reply. With one of the `other_starts`, the reply leaves the schema."""
        grammar = llguidance.LLMatcher.grammar_from_json_schema(_closed(schema), overrides=_ONE_LINE)
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            log.info("schema not guided", cause=matcher.get_error())
        return SchemaGuide(matcher, self._vocabulary, other_starts)


class SchemaGuide:
    """Says which tokens may come next in one reply."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int, other_starts: Sequence[int]) -> None:
        self._matcher, self._vocabulary, self._other_starts = matcher, vocabulary, other_starts

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._other_starts = ()

    def allowed(self) -> TokenIds | None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        tokens = np.flatnonzero(np.unpackbits(mask, count=self._vocabulary, bitorder="little"))
        if self._matcher.is_error() or not 0 < len(tokens) <= MOST_ALLOWED:
            return None
        return tuple(sorted({*tokens.tolist(), *self._other_starts}))


def _closed(schema: Any) -> Any:
    """Return a schema whose objects have only the keys that it names, since a small model makes up more."""
    if isinstance(schema, list):
        return [*map(_closed, schema)]
    if not isinstance(schema, dict):
        return schema
    names_keys = schema.get("type") == "object" and "properties" in schema
    closing = {"additionalProperties": False} if names_keys else {}
    return closing | {key: _closed(value) for key, value in schema.items()}
