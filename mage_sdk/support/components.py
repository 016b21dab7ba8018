"""A component fills a seam, as a strategy or a loss term does. It is an object, or a spec that names one.

Either is stored as a spec. Reading that back imports nothing: only `build` does.
"""

import inspect
import re
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, PlainSerializer

from mage_sdk.support.errors import MageError, MageWarning
from mage_sdk.support.redaction import are_same_arguments, digest_arguments, omit_arguments
from mage_sdk.support.seeds import derive_seed
from mage_sdk.support.signatures import get_signature
from mage_sdk.support.specs import Factory, Spec, portable

LONGEST_ARGUMENT = 200
"""In characters. A longer one is recorded by its hash, since a spec has a limit."""
MISSPELLING = 0.8
"""How like one of our names a new name must be, to be taken for a slip."""


def spec_of(component: Any, *, keep_numbers: bool = True) -> str:
    """Return the spec that names a component. The arguments bound to user code are redacted."""
    if isinstance(component, str):
        return component
    component, arguments = _code_and_arguments(component)
    recorded = {key: _recordable(value) for key, value in arguments.items()}
    if built_in := getattr(component, "__dict__", {}).get("_spec"):
        return str(Spec(built_in, recorded))
    name = re.sub(r"\W", "", getattr(component, "__name__", type(component).__name__))
    file = getattr(sys.modules.get(component.__module__), "__file__", None) or ""
    file = str(Path(file).resolve()) if file.endswith(".py") else "__main__.py"
    return str(Spec(name, digest_arguments(recorded, keep_numbers=keep_numbers), file))


def list_bound_values(component: Any) -> list[Any]:
    """Return the values that are bound to a component. A spec has none."""
    return [] if isinstance(component, str | None) else list(_code_and_arguments(component)[1].values())


def are_same_spec(first: str, second: str) -> bool:
    """Return whether two stored specs name one component, in any directory, with or without redaction."""
    one, other = Spec.parse(portable(first)), Spec.parse(portable(second))
    is_same_code = (one.file, one.name) == (other.file, other.name)
    return is_same_code and are_same_arguments(one.arguments, other.arguments)


def format_exported_spec(text: str, built_in: Collection[str] = ()) -> str:
    """Return a spec for an export: without its directory, and without arguments that user code may receive.

    The `built_in` names keep their arguments. Any other name without a file keeps its numbers.
    """
    spec = Spec.parse(portable(text))
    if not spec.file and spec.name in built_in:
        return str(spec)
    return str(replace(spec, arguments=omit_arguments(spec.arguments, keep_numbers=not spec.file)))


def _checked(component: Any) -> Any:
    if isinstance(component, int | float | list | dict | None):
        raise ValueError(f"should be a spec, such as 'mine.py:Careful(patience=2)', not {component!r:.60}")
    return component


def _serialize_component(component: Any) -> str:
    return spec_of(component)


def _serialize_tool(component: Any) -> str:
    return spec_of(component, keep_numbers=False)


Component = Annotated[Any, AfterValidator(_checked), PlainSerializer(_serialize_component, when_used="json")]
SecretComponent = Annotated[Any, AfterValidator(_checked), PlainSerializer(_serialize_tool, when_used="json")]
"""A tool. A number that is bound to one may identify a customer, so it is redacted too."""


def omitted_at(default: str | None) -> Any:
    """Return a field that is left out of files while it has this default, as it was in format 1."""
    return Field(default=default, exclude_if=lambda given: given is None or spec_of(given) == default)


def build(
    kind: str, component: Any, built_in: Mapping[str, Factory], needs: Sequence[str], function: bool = False
) -> Any:
    """Return the object that a component stands for. A class is instantiated, and an object is itself.

    It must have the methods that it `needs`. With `function`, a function of one argument will do instead.
    """
    if isinstance(component, str):
        spec = Spec.parse(component)
        factory = spec.find(kind, built_in)
        is_function = function and not isinstance(factory, type)
        built: Any = spec.bind(factory, positional=1) if is_function else spec.build(factory)
    else:
        built = Spec.parse(spec_of(component)).build(component) if isinstance(component, type) else component
    missing = [name for name in needs if not callable(getattr(built, name, None))]
    if missing and not (function and callable(built)):
        raise MageError(f"{spec_of(component)} is not a {kind}: it has no method {missing[0]}")
    return built


def warn_if_misnamed(subclass: type, base: type, hooks: Sequence[str]) -> None:
    """Warn of a user's method that seems meant for one of the `hooks` of `base`, and is never called."""
    if subclass.__module__.partition(".")[0] == base.__module__.partition(".")[0]:
        return
    left = [hook for hook in hooks if getattr(subclass, hook) is getattr(base, hook)]
    # If the class overrides no hook at all, a new method may have been meant for any of them.
    any_method = [hook for hook in hooks if callable(getattr(base, hook))] if left == list(hooks) else []
    for name, value in vars(subclass).items():
        is_new = inspect.isfunction(value) and name[0] != "_" and not hasattr(base, name)
        if is_new and (meant := get_close_matches(name, left, 1, MISSPELLING) or any_method):
            advice = f"did you mean {' or '.join(meant)}? If it is a helper, call it _{name}"
            warnings.warn(f"{subclass.__name__}.{name} overrides nothing; {advice}", MageWarning, 3)


def refuse_stored_code(settings: Mapping[str, Any], source: object, remedy: str) -> None:
    """Refuse stored components that name a file, since a folder from someone else must not run code.

    `remedy` says how to name one again, with `{key}` and `{spec}` filled in.
    """
    in_files = {
        key: spec for key, spec in settings.items() if isinstance(spec, str) and Spec.parse(spec).file
    }
    if in_files:
        remedies = " and ".join(remedy.format(key=key, spec=spec) for key, spec in in_files.items())
        raise MageError(
            f"{source} names a {' and a '.join(in_files)} in a file, and a folder cannot make us run code; "
            f"if you trust it, {remedies}"
        )


def _code_and_arguments(component: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(component, partial):
        code, arguments = _code_and_arguments(component.func)
        return code, arguments | {
            f"arg{n}": value for n, value in enumerate(component.args)
        } | component.keywords
    if inspect.ismethod(component):
        return component, _code_and_arguments(component.__self__)[1]
    if inspect.isfunction(component):  # a list or an object that it closes over is state, and no setting
        closed_over = inspect.getclosurevars(component).nonlocals
        return component, {key: v for key, v in closed_over.items() if isinstance(v, str | int | float)}
    if isinstance(component, type) or inspect.isroutine(component):
        return component, {}
    return type(component), _arguments_of(component)


def _arguments_of(instance: object) -> dict[str, Any]:
    """An object's arguments are its attributes of the same names."""
    if isinstance(instance, BaseModel):
        return {key: getattr(instance, key) for key in instance.model_fields_set}
    arguments = {}
    for key, parameter in get_signature(type(instance)).parameters.items():
        value = getattr(instance, key, getattr(instance, f"_{key}", parameter.default))
        if value is not parameter.default and repr(value) != repr(parameter.default):
            arguments[key] = value
    return arguments


def _recordable(value: Any) -> Any:
    """What a spec cannot hold is recorded by its type, and by a hash if it has the same one next time."""
    try:
        Spec.parse(f"_(value={value!r:.{LONGEST_ARGUMENT}})")
    except MageError:
        is_data = isinstance(value, str | float | tuple | list | dict | Path) and " at 0x" not in repr(value)
        return f"<{type(value).__name__}{f' {derive_seed(repr(value)):x}' * is_data}>"
    return value
