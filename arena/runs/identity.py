"""Decides whether two players, games or runs are the same.

Resuming a tournament or a training run, rating folders together, and joining a recording all ask here.
"""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import takewhile
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple, Self, override

from arena.config.player import PRICES, PlayerConfig
from arena.runs.code_digests import compute_code_digests, get_file_digests, is_same_version
from arena.runs.folder import Manifest
from mage_sdk import MageError, MageWarning
from mage_sdk._internal import OPENAI_URL, Spec, same_weights, weights_of
from mage_sdk.support.components import are_same_spec
from mage_sdk.support.file_access import is_user_file

type KeyPath = tuple[str, ...]

OPERATIONAL_KEYS = frozenset(
    {"concurrency", "device", "cache_mb", "budget_tokens", "budget_money", *PRICES}
    | {"api_key_env", "timeout", "attempts", "patience", "max_concurrency", "requests_per_minute", "cwd"}
    | {"header_env"}
)
"""These change how a run is carried out, and not what it measures."""
_UNCOMPARED_KEYS = OPERATIONAL_KEYS | {"chat_format"}  # a config of the first release does not state its 1
SPEC_KEYS = frozenset(
    {"game", "bot", "external", "strategy", "wording", "backend", "method", "rule", "terms", "tools"}
)
WEIGHTS_KEYS = frozenset({"model", "adapter"})
_TABLES_OF_NAMES = frozenset({"players", "opponents", "terms", "tools"})


class Change(NamedTuple):
    path: KeyPath
    old: Any
    new: Any

    @property
    def key(self) -> str:
        """The key that changed. For a name that the user chose, such as a player's, it is its table."""
        return _key(self.path)

    @override
    def __str__(self) -> str:
        # Some keys are stored only away from their default, so even one that was typed may be absent.
        is_table = isinstance(self.old or self.new, Mapping)
        old, new = (
            shown(v) + " or at its default" * (v is None and not is_table) for v in (self.old, self.new)
        )
        return f"{'.'.join(self.path)} was {old}, and is now {new}"


@dataclass(frozen=True)
class Identity:
    """What makes a player, a game or a run what it is: its settings, its weights and its code."""

    settings: Mapping[str, Any]
    """As they are stored in JSON."""
    policies: Mapping[KeyPath, str] = field(default_factory=dict)
    """The ids of local weights, by the place of their player in `settings`."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """As `hash_sources` gives them."""
    dtypes: Mapping[KeyPath, str] = field(default_factory=dict)
    """The precisions that are known, placed as `policies` are."""

    @classmethod
    def of_tournament(cls, manifest: Manifest) -> Self:
        config = manifest.config

        def placed(by_name: Mapping[str, str]) -> dict[KeyPath, str]:
            return {("opponents" if n in config.opponents else "players", n): v for n, v in by_name.items()}

        settings = config.model_dump(mode="json")
        return cls(settings, placed(manifest.policies), manifest.sources, placed(manifest.dtypes))

    @classmethod
    def of_player(
        cls, player: PlayerConfig, policy: str | None, sources: Mapping[str, str], dtype: str | None = None
    ) -> Self:
        settings = player.model_dump(mode="json", exclude={"weight"})
        return cls(settings, {(): policy} if policy else {}, sources, {(): dtype} if dtype else {})

    def differences(self, other: Self) -> Iterator[Change]:
        """Yield each way in which `other` is another thing: in its weights, its settings, or its code."""
        for path in {**self.policies, **other.policies}:
            yield from _changes(self._weights(path), other._weights(path), (*path, "policy"))
        yield from self._changed_dtypes(other)
        yield from self._changed_settings(other.settings)
        for path, file, old, new in self._compare_code(other):
            yield Change((*path, "source", file), old, new)

    def check_settings(
        self, later: Mapping[str, Any], folder: Path, may_change: Callable[[Change], bool]
    ) -> list[Change]:
        """Refuse to resume `folder` under settings of another run, or else return those that have changed.

        This needs no model to be loaded.
        """
        changes = list(self._changed_settings(later))
        for change in changes:
            if not may_change(change):
                raise _another_run(folder, change)
        return changes

    def check_weights(self, later: Self, folder: Path) -> None:
        """Refuse to resume `folder` with other weights, or in another precision."""
        for path, policy in later.policies.items():
            if not same_weights(self.policies.get(path, policy), policy):
                name = path[-1] if path[0] == "players" else ".".join(path)
                raise MageError(
                    f"{folder} holds another run: the weights of {name} have changed "
                    f"(policy {self.policies[path]}, now {policy}); choose another --out"
                )
        for change in self._changed_dtypes(later):
            raise _another_run(folder, change)

    def check_code(
        self,
        later: Mapping[str, Any],
        directory: Path,
        *,
        accept_changes: bool,
        has_results: Callable[[KeyPath], bool] = lambda path: True,
    ) -> list[str]:
        """Refuse to resume `directory` after an edit to user code or data that its results depend on.

        `later` is the settings of the resume. With `accept_changes`, return the edited files instead.
        """
        changes = self._compare_code(type(self)(later, sources=hash_sources(later, self)))
        edited = {file: path for path, file, _, _ in changes if has_results(path)}
        for file, path in edited.items():
            cause = f"{file} has changed since this run began, and {'.'.join(path)} depends on it"
            if not accept_changes:
                raise MageError(
                    f"{directory} holds results of other code: {cause}; choose another --out or, if the "
                    "results stay valid (as after a crash fix), add --set accept_code_changes=true"
                )
            warnings.warn(f"{cause}; accept_code_changes keeps the earlier results", MageWarning, 1)
        return list(edited)

    def get_code_digests(self) -> dict[KeyPath, dict[str, str]]:
        """Return the digests of each spec's file and of its dependencies, by their relative paths."""
        files = source_files(self.settings)
        return {path: get_file_digests(self.sources, file, files.values()) for path, file in files.items()}

    def _compare_code(self, other: Self) -> Iterator[tuple[KeyPath, str, str, str]]:
        """Yield the key, the file and both digests wherever both sides know a file and differ on it."""
        other_digests = other.get_code_digests()
        for path, digests in self.get_code_digests().items():
            for file, digest in digests.items():
                if not is_same_version(digest, other_digest := other_digests.get(path, {}).get(file, digest)):
                    yield path, file, digest, other_digest

    def _changed_settings(self, later: Mapping[str, Any]) -> Iterator[Change]:
        for change in _changes(self.settings, later):
            # Only a policy's id can prove that weights in another folder are the same.
            provable = change.key not in WEIGHTS_KEYS or change.path[:-1] in self.policies
            # What "auto" stands for is known only once the model is open.
            undecided = change.key == "dtype" and "auto" in (change.old, change.new)
            if not (change.key in _UNCOMPARED_KEYS or undecided or (provable and was_moved(*change))):
                yield change

    def _changed_dtypes(self, later: Self) -> Iterator[Change]:
        for path, dtype in later.dtypes.items():
            yield from _changes(self.dtypes.get(path, dtype), dtype, (*path, "dtype"))

    def _weights(self, path: KeyPath) -> str | None:
        return weights_of(self.policies[path]) if path in self.policies else None


def tournament_may_change(played: Collection[str], change: Change) -> bool:
    """Return whether a change only adds matches, or touches only a player who has not `played`."""
    match change:
        case (("matches" | "repeats" | "control",), old, new):
            return bool(new > old)
        case (("until", *_), _, _):
            return True
        case (("games", _, "guests", *_), old, new):
            named = [{value} if isinstance(value, str) else set(value or ()) for value in (old, new)]
            return (named[0] ^ named[1]).isdisjoint(played)
        case (("games",), old, new):
            return len(new) > len(old) and all(
                was_moved(*c) for c in _changes(old, new[: len(old)], ("games",))
            )
        case (("players", name, *_), _, _):
            return name not in played
    return False


def was_moved(path: KeyPath, old: Any, new: Any) -> bool:
    """Return whether two values of a key differ only as in a copy of the project, or on a moved server."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    if _key(path) in SPEC_KEYS:
        return are_same_spec(old, new)
    if _key(path) == "base_url":  # OpenAI's address also sets the kind of server, and so how moves are made
        return OPENAI_URL not in (old, new)
    return _key(path) in WEIGHTS_KEYS and Path(old).is_absolute() and Path(new).is_absolute()


def source_files(settings: Mapping[str, Any]) -> dict[KeyPath, Path]:
    """Return the user's files of code that `settings` name, by the place of each spec or command."""
    specs = {path: value for path, value in _leaves(settings) if _key(path) in SPEC_KEYS and value}
    files = {path: Path(file) for path, spec in specs.items() if (file := Spec.parse(spec).file)}
    files = {path: file for path, file in files.items() if is_user_file(file)}
    for path, _ in _leaves(settings):
        if _key(path) == "cwd" and (script := _script_of(reduce(getitem, path[:-1], settings))):
            files[(*path[:-1], "command")] = script
    return files


def _script_of(player: Mapping[str, Any]) -> Path | None:
    """Return the program or the script that a player's command runs, if its `cwd` holds that."""
    words = takewhile(lambda word: not word.startswith("--"), player.get("command", ()))
    named = [Path(player["cwd"], word) for word in words if not word.startswith("-")][:2]
    # `Path.is_file` raises on a long word.
    return next((f for f in named if f.is_relative_to(player["cwd"]) and os.path.isfile(f)), None)  # noqa: PTH113


def hash_sources(settings: Mapping[str, Any], earlier: Identity | None = None) -> dict[str, str]:
    """Return the digests of the user files that `settings` depend on, with the data that `earlier` read."""
    earlier_digests = earlier.get_code_digests() if earlier else {}
    known_files = defaultdict[Path, set[str]](set)
    for path, file in source_files(settings).items():
        known_files[file].update(earlier_digests.get(path, ()))
    return compute_code_digests(known_files)


def shown(value: Any) -> str:
    return "absent" if value is None else json.dumps(value, ensure_ascii=False)[:100]


def _another_run(folder: Path, change: Change) -> MageError:
    return MageError(f"{folder} holds another run: {change}; change it back, or choose another --out")


def _key(path: KeyPath) -> str:
    parts, key = iter(path), ""
    for key in parts:
        if key in ("extra_body", "header_env"):  # its keys are a server's, and mean nothing to us
            break
        if key in _TABLES_OF_NAMES:
            next(parts, None)
    return key


def _leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, Mapping | list):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(inner, (*path, str(key)))
    else:
        yield path, value


def _changes(old: Any, new: Any, path: KeyPath = ()) -> Iterator[Change]:
    """Yield each key whose value differs, with both values. A missing one is None."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _changes(old.get(key), new.get(key), (*path, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(*pair, (*path, str(index)))
    elif old != new:
        yield Change(path, old, new)
