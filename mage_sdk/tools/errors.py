"""Decides what a model, a log and a span may learn about a tool's exception."""

from mage_sdk.support.errors import MageError


class ToolError(MageError):
    """Raise this in a tool to send its message to the model.

    Of any other exception, the model, the logs and the spans get only the type, because a message can contain
    secrets. The `"tool"` event has the exception itself, as `error`.
    """


def redact_error(error: Exception) -> str:
    """Return the message of a `ToolError`, or the type name of any other exception."""
    return str(error) if isinstance(error, ToolError) else type(error).__name__
