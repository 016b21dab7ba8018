"""Describes a pydantic model to a language model, and validates the JSON that the language model writes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from math import isfinite
from typing import Any, override

from pydantic import BaseModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import from_json

from mage_sdk.support.texts import storable

MOST_PROBLEMS = 10


class InvalidValue(Exception):
    """Raised by `validate_json`. Its message is written for the language model."""


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats a name. It costs tokens, and a small model copies it into its answer."""

    @override
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    schema.pop("title", None)
    return schema


def validate_json[Value: BaseModel](model: type[Value], source: str) -> Value:
    """Return `source` as an instance of `model`, or raise `InvalidValue`.

    pydantic alone accepts NaN, Infinity, 1e999 and "nan" for a float, and NaN passes most range checks.
    """
    try:
        value = model.model_validate_json(source)
        decoded = from_json(source, allow_inf_nan=False)
    except ValidationError as error:
        raise InvalidValue(_format_errors(error)) from None
    except ValueError as error:
        raise InvalidValue(f"Invalid JSON: {error}") from None
    # The first condition keeps an infinite default valid, and the second a text field that holds "nan".
    if any(map(_converts_to_non_finite, _iter_leaves(decoded))) and any(
        isinstance(leaf, float) and not isfinite(leaf) for leaf in _iter_leaves(value)
    ):
        raise InvalidValue("Input should be a finite number")
    return value


def _iter_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, BaseModel):
        value = [item for name, item in value if name in value.model_fields_set]
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, Collection) and not isinstance(value, str | bytes):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_leaves(item)
    else:
        yield value


def _converts_to_non_finite(leaf: object) -> bool:
    with suppress(ValueError):
        return not isfinite(float(str(leaf)))
    return False


def _format_errors(error: ValidationError) -> str:
    causes = []
    for problem in error.errors()[:MOST_PROBLEMS]:
        path, cause = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        causes.append(f"{path}: {cause}" if path else cause)
    return storable("; ".join(causes))
