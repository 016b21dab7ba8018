"""Strict settings and versioned files, with errors that name the key and the cause."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from mage_sdk.support.errors import MageError, unknown


class Settings(BaseModel):
    """What users write. A misspelt key or a value of the wrong type is an error, never a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    def __init__(self, **settings: Any) -> None:
        with explained(type(self), type(self).__name__):
            super().__init__(**settings)

    # Keeps pydantic from calling this for the tables of a file, whose errors must name the whole key.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]


@contextmanager
def explained(schema: type[BaseModel], source: str) -> Iterator[None]:
    """Turn pydantic's report on `schema` into one line that starts with `source`."""
    try:
        yield
    except ValidationError as error:
        raise MageError(f"{source}: {_first_problem(schema, error)}") from None


def read_versioned[Schema: BaseModel](schema: type[Schema], data: bytes, source: str) -> Schema:
    """Parse stored JSON. A newer format is told apart from damage."""
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        return schema.model_validate_json(data)
    except ValidationError as error:
        for problem in error.errors():
            if problem["loc"] == ("format",) and isinstance(problem["input"], int):
                raise MageError(
                    f"{source} has format {problem['input']}, which this release does not know; "
                    "upgrade mage-sdk"
                ) from None
        raise MageError(f"{source} is damaged: {_first_problem(schema, error)}") from None


def read_file[Schema: BaseModel](schema: type[Schema], path: Path) -> Schema:
    return read_versioned(schema, path.read_bytes(), str(path))


def _first_problem(schema: type[BaseModel], error: ValidationError) -> str:
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    *parents, key = [str(part) for part in problem["loc"]] or [""]
    if problem["type"] == "extra_forbidden":
        return _at(parents, unknown("key", key, _keys_under(schema, parents)))
    if problem["type"] == "missing":
        return _at(parents, f"the key {key!r} is missing")
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if problem["type"] in ("model_type", "dict_type"):
        cause = "should be a table"
    if problem["type"] not in ("value_error", "json_invalid"):
        cause += f", not {json.dumps(problem['input'], default=str, ensure_ascii=False)[:60]}"
    return _at([*parents, key], cause)


def _at(path: list[str], cause: str) -> str:
    return f"{'.'.join(path)}: {cause}" if any(path) else cause


def _keys_under(schema: type[BaseModel], path: list[str]) -> list[str]:
    for part in path:
        if field := schema.model_fields.get(part):
            schema = _schema_in(field.annotation) or schema
    return list(schema.model_fields)


def _schema_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_schema_in, get_args(annotation))), None)
