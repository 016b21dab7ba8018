"""Stores the fields of a reply that its provider requires back, and returns them to that provider alone."""

import json
from hashlib import sha256

from mage_sdk.messages import Message
from mage_sdk.models.served.choices import Fields
from mage_sdk.support.texts import storable


def encode_state(origin: str, content: str, fields: Fields) -> str | None:
    """Return the `provider_state` of a message with this `content`. `origin` identifies model and server."""
    state = {"digest": _compute_digest(origin, content), "fields": fields}
    return storable(json.dumps(state, ensure_ascii=False)) if fields else None


def decode_state(origin: str, message: Message) -> Fields:
    """Return the fields to send with `message`. There are none if its content or the `origin` has changed."""
    if not message.provider_state:
        return {}
    state = json.loads(message.provider_state)
    return dict(state["fields"]) if state["digest"] == _compute_digest(origin, message.content) else {}


def _compute_digest(origin: str, content: str) -> str:
    return sha256(json.dumps([origin, content]).encode()).hexdigest()[:16]
