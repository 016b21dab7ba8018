"""A served model's settings, and the address, kind of server and key that follow from them."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import Field

from mage_sdk.models.served.clients import OPENAI_URL
from mage_sdk.models.served.dialects import DIALECTS, REMOVABLE_FIELDS, Dialect, Server
from mage_sdk.support.errors import MageError
from mage_sdk.support.validation import Settings

DEFAULT_CONCURRENCY = 1000
CACHE_WRITE_MULTIPLIER = 1.25
"""The default ratio of `cache_write_price` to `prompt_price`, as OpenAI and Anthropic bill it."""
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]


class ServedSettings(Settings):
    """`ServedModel` says what each of these means."""

    providers: ClassVar[frozenset[str]] = frozenset(k for k, d in DIALECTS.items() if k and d.address)
    """The kinds of server that need no `base_url`."""
    removable_fields: ClassVar[frozenset[str]] = REMOVABLE_FIELDS

    base_url: str | None = None
    server: Server | None = None
    api_key_env: str | None = None
    header_env: dict[HeaderName, str] | None = Field(default=None, exclude_if=lambda names: names is None)
    timeout: float = Field(default=300.0, gt=0)
    attempts: int = Field(default=8, ge=1, le=100)
    patience: float = Field(default=1800.0, ge=0)
    max_concurrency: int = Field(default=DEFAULT_CONCURRENCY, ge=1)
    requests_per_minute: float | None = Field(default=None, gt=0)
    extra_body: dict[str, Any] | None = None
    native_tools: bool = Field(default=True, exclude_if=lambda native: native)

    @property
    def dialect(self) -> Dialect:
        if self.server or self.base_url == OPENAI_URL:
            return DIALECTS[self.server or "openai"]
        # Stored runs moved by free text at these addresses, so an address alone must not change that.
        return replace(provider_at(self.base_url or ""), hold=None)

    def with_server_defaults(self) -> Self:
        """Return a copy with a checked address, and with its server's own defaults for what was left out."""
        usual = DIALECTS[self.server]
        if self.server and not usual.address and self.base_url is None:
            raise MageError(
                f"base_url is required for server = {self.server!r}, which has no default address"
            )
        address = _expanded(usual.address or OPENAI_URL) if self.base_url is None else self.base_url
        update: dict[str, Any] = {"base_url": check_base_url(address)}
        if usual.concurrency and "max_concurrency" not in self.model_fields_set:
            update["max_concurrency"] = usual.concurrency
        return self.model_copy(update=update)


class Prices(Settings):
    """What a million tokens cost, in any one currency."""

    prompt_price: float | None = Field(default=None, ge=0, le=1e9)
    reply_price: float | None = Field(default=None, ge=0, le=1e9)
    cache_write_price: float | None = Field(
        default=None, ge=0, le=1e9, exclude_if=lambda price: price is None
    )

    def check_prices(self) -> None:
        if (self.prompt_price is None) != (self.reply_price is None):
            raise MageError("give both prompt_price and reply_price, or neither")
        if self.cache_write_price is not None and (
            self.prompt_price is None or self.cache_write_price < self.prompt_price
        ):
            raise MageError(
                f"cache_write_price = {self.cache_write_price:g} requires a prompt_price that is not higher"
            )

    def cost(
        self, prompt_tokens: float | None, reply_tokens: float | None, cache_write_tokens: float = 0
    ) -> float | None:
        """Return the cost, or None if a price or a count is unknown. Cache writes are prompt tokens."""
        if (
            self.prompt_price is None
            or self.reply_price is None
            or prompt_tokens is None
            or reply_tokens is None
        ):
            return None
        cache_write_price = self.cache_write_price or CACHE_WRITE_MULTIPLIER * self.prompt_price
        surcharge = cache_write_tokens * (cache_write_price - self.prompt_price)
        return (prompt_tokens * self.prompt_price + surcharge + reply_tokens * self.reply_price) / 1e6


def provider_at(base_url: str) -> Dialect:
    """Return the dialect of the provider that owns this address, or else that of an unknown server."""
    parts = urlsplit(base_url)
    host = parts.netloc.lower() if parts.scheme == "https" else ""
    return next((d for d in DIALECTS.values() if d.host and re.fullmatch(d.host, host)), DIALECTS[None])


def check_base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        raise MageError("base_url should look like http://127.0.0.1:8000/v1")
    if parts.username or parts.password or parts.query:
        raise MageError("base_url is written to logs, so it may hold no password or query; use api_key_env")
    return url.rstrip("/")


def read_key(base_url: str, api_key_env: str | None) -> str | None:
    """Return the key in `api_key_env`, or else in the usual variable of the provider at this address."""
    if not (variable := api_key_env or provider_at(base_url).key_variable):
        return None
    return _read_secret(
        variable, "api_key_env names" if api_key_env else f"the key for {base_url} is read from"
    )


def read_headers(header_env: Mapping[str, str] | None) -> dict[str, str]:
    """Return each header of `header_env` with the value of its environment variable."""
    variables = (header_env or {}).items()
    return {header: _read_secret(variable, f"header_env.{header} names") for header, variable in variables}


def _read_secret(variable: str, source: str) -> str:
    # What is not written like a variable's name may be the secret itself, so it is not repeated.
    name = f"the variable {variable}" if variable.isidentifier() and variable.isupper() else "a variable"
    if not (secret := os.environ.get(variable, "").strip()):
        raise MageError(f"{source} {name}, which is not set")
    if not (secret.isascii() and secret.isprintable()):  # the HTTP library would quote it in its own error
        raise MageError(f"{source} {name}, which holds a character that no key has")
    return secret


def _expanded(address: str) -> str:
    def value(variable: re.Match[str]) -> str:
        if not (root := os.environ.get(variable[1], "").strip()):
            raise MageError(f"this kind of server needs a base_url, or the variable {variable[1]}")
        return root.rstrip("/").removesuffix(address[variable.end() :])

    return re.sub(r"\$(\w+)", value, address)
