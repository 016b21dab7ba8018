"""Reads a TOML config as editors save it, and applies `--set` to it."""

import codecs
import os
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mage_sdk import MageError
from mage_sdk._internal import Spec

MAX_CONFIG_BYTES = 1_000_000


@dataclass
class Origin:
    """Where settings came from, for messages and for the paths in them."""

    name: str = "config"
    folder: Path = field(default_factory=Path)
    typed: set[tuple[str, ...]] = field(default_factory=set)
    """The keys that the command line gave. Their paths start from the working folder, not from the file's."""
    keys: tuple[str, ...] = ()
    """The place in the config that this speaks of."""

    def of(self, *keys: str) -> Origin:
        """Return the origin of what lies under these keys."""
        return replace(self, keys=(*self.keys, *keys))

    @property
    def is_typed(self) -> bool:
        return any(self.keys[:length] in self.typed for length in range(len(self.keys) + 1))

    def path(self, text: str) -> Path:
        start = Path() if self.is_typed else self.folder
        path = start / Path(text).expanduser()
        if "\\" in text and not path.exists():  # written on Windows
            path = start / text.replace("\\", "/")
        return path.resolve()

    def spec[Given](self, given: Given) -> Given | str:
        """Return a spec in its one spelling, with the whole path of its file. An object stays as it is."""
        if not isinstance(given, str):
            return given
        spec = Spec.parse(given)
        return str(replace(spec, file=str(self.path(spec.file))) if spec.file else spec)


def read_settings(
    path: str | os.PathLike[str] | None, overrides: Iterable[str] = (), given: dict[str, Any] | None = None
) -> tuple[dict[str, Any], Origin]:
    """Merge the file's settings, then those `given` by flags, then each `KEY=VALUE` of `overrides`."""
    settings, origin = {}, Origin("the command line")
    if path is not None:
        settings, origin = _read_toml(Path(path)), Origin(str(path), Path(path).parent)
    for table in [given or {}, *map(_parse_override, overrides)]:
        _merge(settings, table, origin)
    return settings, origin


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise MageError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise MageError(f"{path}: a config may have {MAX_CONFIG_BYTES:,} bytes, and this one has more")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return tomllib.loads(
            data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MageError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise MageError(f"{path} is not valid TOML: {error}") from None


def _parse_override(text: str) -> dict[str, Any]:
    key, equals, value = text.partition("=")
    try:
        table = tomllib.loads(f"{key} = 0") if equals else None
    except tomllib.TOMLDecodeError:
        table = None
    if not table:
        raise MageError(
            f"--set takes KEY=VALUE, such as matches=200 or defaults.memory=history, not {text!r}"
        )
    innermost = table
    while isinstance(inner := next(iter(innermost.values())), dict):
        innermost = inner
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError, RecursionError:
        parsed = value.strip()  # the shell has eaten its quotes
    innermost[next(iter(innermost))] = parsed
    return table


def _merge(settings: dict[str, Any], changes: dict[str, Any], origin: Origin) -> None:
    for key, value in changes.items():
        if isinstance(value, dict):
            if not isinstance(settings.get(key), dict):
                settings[key] = {}
            _merge(settings[key], value, origin.of(key))
        else:
            settings[key] = value
            origin.typed.add((*origin.keys, key))
