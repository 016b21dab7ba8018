"""Specs name games, bots and components: `kuhn`, `mcts(simulations=100)`, `bluff.py:Grudger(patience=2)`."""

import ast
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib.metadata import EntryPoints, entry_points
from math import inf, nan
from pathlib import Path
from typing import Any, override

from mage_sdk.support.errors import MageError, describe, unknown
from mage_sdk.support.file_access import observe_file_access
from mage_sdk.support.redaction import reject_redacted_arguments
from mage_sdk.support.signatures import get_signature
from mage_sdk.support.sources import import_file

MAX_SPEC_LENGTH = 2000
_SPEC = re.compile(r"(?:(?P<file>.+?\.py):)?(?P<name>[\w:./-]+)\s*(?P<call>\(.*\))?", re.DOTALL)

type Factory = Callable[..., Any]


@dataclass(frozen=True)
class Spec:
    name: str
    arguments: Mapping[str, Any]
    file: str | None = None

    @classmethod
    def parse(cls, text: str) -> Spec:
        if len(text) > MAX_SPEC_LENGTH:
            raise MageError(f"a spec may have {MAX_SPEC_LENGTH} characters, and this one has {len(text)}")
        found = _SPEC.fullmatch(text.strip())
        if not found or text.strip().endswith(".py"):
            raise MageError(f"cannot read {text!r}: write name, name(key=value) or file.py:Name(key=value)")
        return cls(found["name"], _literal_arguments(found["call"] or "()", text), found["file"])

    @override
    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in sorted(self.arguments.items()))
        name = f"{self.file}:{self.name}" if self.file else self.name
        return f"{name}({arguments})" if arguments else name

    def spelt(self, kind: str, built_in: Collection[str]) -> Spec:
        """Return this spec with its name in the case of the built-in or installed one that it means."""
        if self.file or self.name in built_in:
            return self
        return replace(self, name=spelling(self.name, [*built_in, *_installed(kind).names]))

    def find(self, kind: str, built_in: Mapping[str, Factory]) -> Factory:
        """Return the class or function of this name: in the spec's file, built in, or from an entry point."""
        if self.file:
            names = vars(import_file(Path(self.file).resolve()))
            if callable(factory := names.get(self.name)):
                return factory  # type: ignore[no-any-return]
            public = (name for name, value in names.items() if callable(value) and name[0] != "_")
            raise MageError(f"{self.file}: {unknown(kind, self.name, public)}")
        if self.name in built_in:
            return built_in[self.name]
        installed = _installed(kind)
        if self.name in installed.names:
            return installed[self.name].load()  # type: ignore[no-any-return]
        if os.path.isfile(file := f"{self.name}.py"):  # noqa: PTH113 - Path.is_file raises on a long name
            raise MageError(f"unknown {kind} {self.name!r}; for your own in {file}, write {file}:Name")
        raise MageError(unknown(kind, self.name, [*built_in, *installed.names]))

    def check_arguments(self, factory: Factory, positional: int = 0) -> None:
        """Refuse arguments that `factory` does not take after its first `positional` ones."""
        reject_redacted_arguments(self.name, self.arguments)
        signature = get_signature(factory)
        try:
            signature.bind(*[None] * positional, **self.arguments)
        except TypeError as error:
            known = list(signature.parameters)[positional:]
            misspelt = [key for key in self.arguments if key not in known]
            raise MageError(
                f"{self}: {unknown('argument', misspelt[0], known) if misspelt else error}"
            ) from None

    def bind(self, function: Factory, positional: int) -> Factory:
        """Return `function` with these arguments given, after its first `positional` ones."""
        self.check_arguments(function, positional)
        bound = partial(function, **self.arguments)
        vars(bound).update(vars(function))  # such as a bot's `blocks`
        return bound

    def bind_some(self, function: Factory) -> Factory:
        """Return `function` with these arguments given, and its others left open."""
        reject_redacted_arguments(self.name, self.arguments)
        known = get_signature(function).parameters
        if misspelt := [key for key in self.arguments if key not in known]:
            raise MageError(f"{self}: {unknown('argument', misspelt[0], known)}")
        return partial(function, **self.arguments)

    def build(self, factory: Factory) -> Any:
        self.check_arguments(factory)
        try:
            with observe_file_access():
                return factory(**self.arguments)
        except Exception as error:
            raise MageError(f"{self}: {describe(error)}") from error


@lru_cache(maxsize=1024)
def portable(text: str) -> str:
    """Return a spec without its file's folder, so that it is the same wherever the project is kept."""
    spec = Spec.parse(text)
    return str(replace(spec, file=Path(spec.file).name) if spec.file else spec)


def spelling(name: str, known: Iterable[str]) -> str:
    """Return the one known name that differs from `name` in case alone, or else `name`."""
    alike = {each for each in known if each.casefold() == name.casefold()}
    return alike.pop() if len(alike) == 1 else name


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """Check an argument that came from a spec, where no type checker has seen it."""
    if type(value) is not int or not low <= value <= high:
        raise MageError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
    return value


def one_of(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise MageError(unknown(name, str(value), known))
    return value


def true_or_false(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise MageError(f"{name} must be True or False, not {value!r}")
    return value


def real_number(name: str, value: object, low: float, high: float = inf, *, above: bool = False) -> float:
    """Check a finite number from `low`, or with `above` one that is more than `low`."""
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else nan
    if not low <= number <= high or number == inf or (above and number == low):
        start, end = ("above", "and up to") if above else ("from", "to")
        limits = f"{start} {low:g}" + f" {end} {high:g}" * (high < inf)
        raise MageError(f"{name} must be a number {limits}, not {value!r:.60}")
    return number


def probability(name: str, value: object) -> float:
    return real_number(name, value, 0, 1)


def _installed(kind: str) -> EntryPoints:
    return entry_points(group="mage_sdk." + re.sub("y$", "ie", kind).replace(" ", "_") + "s")


def _literal_arguments(call: str, text: str) -> dict[str, Any]:
    try:
        node = ast.parse(f"_{call}", mode="eval").body
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.args:
            arguments = {word.arg: ast.literal_eval(word.value) for word in node.keywords if word.arg}
            if len(arguments) == len(node.keywords):
                return arguments
    except SyntaxError, ValueError, TypeError, RecursionError:
        pass
    raise MageError(f"cannot read {text!r}: arguments are key=value, with values such as 3, True or 'text'")
