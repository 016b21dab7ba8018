"""Sends structlog events to the standard `mage_sdk` logger, which is silent until an application listens."""

import logging
from typing import Any

import structlog
from structlog.typing import EventDict

_render = structlog.processors.KeyValueRenderer(key_order=["event"])


def _to_record(logger: Any, level: str, event: EventDict) -> dict[str, Any]:
    return {"msg": _render(logger, level, dict(event)), "extra": {"fields": event}}


_logger = logging.getLogger("mage_sdk")
_logger.addHandler(logging.NullHandler())

log = structlog.stdlib.BoundLogger(
    _logger,
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        structlog.processors.format_exc_info,
        _to_record,
    ],
    context={},
)
