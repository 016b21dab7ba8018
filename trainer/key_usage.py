"""Detects config keys that have no effect, by recording which keys a training run reads.

Any attribute access counts, so a user-defined method needs no declaration. Code must therefore read a key
only where it applies the value, and must read it there whatever the data is.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from mage_sdk.support.validation import Settings

_UNREAD = "_unread_keys"


class TrackedSettings(Settings):
    """Settings that can record reads of their keys.

    `model_copy` shares the record with the original. Reading a key that the copy overrides does not count.
    """

    if not TYPE_CHECKING:  # a type checker would accept any attribute name

        def __getattribute__(self, name):
            value = object.__getattribute__(self, name)
            unread = object.__getattribute__(self, "__dict__").get(_UNREAD)
            if unread and name in unread and unread[name] is value:
                unread.pop(name, None)
            return value


def track_reads[Table: TrackedSettings](table: Table, keys: Iterable[str]) -> Table:
    """Return a copy of `table` in which each of `keys` is unread until it is accessed."""
    tracked = table.model_copy()
    vars(tracked)[_UNREAD] = {key: vars(table)[key] for key in keys}
    return tracked


def share_tracking(source: TrackedSettings, target: TrackedSettings) -> None:
    """Count a read on `target` as a read on `source`, for the keys whose values it has from `source`."""
    vars(target)[_UNREAD] = _get_unread(source)


def track_overrides(copy: TrackedSettings) -> None:
    """Count reads of the keys that `copy` overrides, where it replaces the original for the whole run."""
    unread = _get_unread(copy)
    unread |= {key: vars(copy)[key] for key in unread}


def mark_read(table: TrackedSettings, *keys: str) -> None:
    """Record that `keys` take effect, where that happens without an attribute access."""
    for key in keys:
        _get_unread(table).pop(key, None)


def get_unread_keys(table: TrackedSettings) -> list[str]:
    """Return the tracked keys of `table` that have not been read."""
    return list(_get_unread(table))


def _get_unread(table: TrackedSettings) -> dict[str, Any]:
    unread: dict[str, Any] = vars(table).get(_UNREAD, {})
    return unread
