"""Serialises a tool's return value. The model gets the data or an error, and never the `str` of an object."""

import sys
from base64 import b64encode
from collections import UserString
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from pydantic_core import to_json

from mage_sdk.tools.errors import ToolError


def serialise_result(result: object) -> str:
    """Return a string `result` unchanged, and any other as JSON. NaN and infinity become JSON strings.

    Raises:
        ToolError: `result` has no JSON form. The message says that the tool ran, so that it is not repeated.
    """
    if isinstance(result, str):
        return result
    try:
        return to_json(_convert_value(result), inf_nan_mode="strings", fallback=_convert_unknown).decode()
    except (ValueError, TypeError, RecursionError) as error:
        raise ToolError(
            f"the tool ran to completion, but its result of type {type(result).__name__} "
            "cannot be serialised as JSON; do not repeat the call"
        ) from error


def _convert_unknown(value: object) -> Any:
    """Convert a value inside a pydantic model, or a dictionary key, for which pydantic has no serialiser."""
    if (converted := _convert_value(value)) is value:
        raise TypeError(f"{type(value).__name__} is not JSON serialisable")
    return converted


def _convert_value(value: Any) -> Any:
    """Recursively convert containers, tables and arrays to built-in types. Return other values unchanged."""
    # A value can belong to these libraries only if the tool has imported them.
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return _convert_numpy(value, numpy)
    if isinstance(value, str | int | float | Enum | type | None):
        return value
    if isinstance(value, PurePath | UserString) or (numpy and isinstance(value, numpy.dtype)):
        return str(value)  # the canonical text of the value
    if pandas:
        if isinstance(value, pandas.Period | pandas.Interval | pandas.api.extensions.ExtensionDtype):
            return str(value)
        if value is pandas.NA or value is pandas.NaT:
            return None
        if isinstance(value, pandas.DataFrame | pandas.Series):
            return _convert_table(value, pandas)
    if isinstance(value, bytes | bytearray | memoryview):
        return _convert_bytes(bytes(value))
    if is_dataclass(value) and not hasattr(value, "__pydantic_serializer__"):
        return {field.name: _convert_value(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, SimpleNamespace):
        return _convert_value(vars(value))
    if isinstance(value, Mapping):
        return {key: _convert_value(item) for key, item in value.items()}
    if isinstance(value, Collection) and hasattr(value, "keys"):  # a database row, such as sqlite3.Row
        return _convert_row(value)
    if isinstance(value, Collection) and hasattr(value, "_mapping"):  # a row of SQLAlchemy
        return _build_record(list(value._mapping), [_convert_value(item) for item in value])
    for method in ("to_dicts", "to_pylist", "tolist"):  # polars, pyarrow, torch
        if hasattr(type(value), method):
            return _convert_value(getattr(value, method)())
    if isinstance(value, Collection | Iterator) and not hasattr(value, "__pydantic_serializer__"):
        return [_convert_value(item) for item in value]
    return value


def _convert_row(row: Any) -> Any:
    names = list(row.keys())
    keys = names if len(set(names)) == len(names) else range(len(names))
    return _build_record(names, [_convert_value(row[key]) for key in keys])


def _convert_numpy(value: Any, numpy: Any) -> Any:
    if value is numpy.ma.masked:
        return None
    if isinstance(value, numpy.ndarray):
        value = value.A if isinstance(value, numpy.matrix) else value  # a row of a matrix is a matrix
        return [_convert_value(item) for item in value] if value.ndim else _convert_value(value[()])
    if value.dtype.names:
        return {name: _convert_value(value[name]) for name in value.dtype.names}
    match value.dtype.kind:
        case "M" | "m":  # `item` returns a bare integer for nanoseconds
            return None if numpy.isnat(value) else str(value)
        case "f":  # `item` turns float32(0.1) into 0.10000000149011612
            return float(str(value))
    return _convert_value(value.item())


def _convert_table(table: Any, pandas: Any) -> Any:
    """Convert a DataFrame or a Series to a list of records. A missing cell is None."""
    frame = table.to_frame(table.name or "value") if isinstance(table, pandas.Series) else table
    is_row_number = frame.index.names == [None] and frame.index.equals(pandas.RangeIndex(len(frame)))
    frame = frame if is_row_number else frame.reset_index(allow_duplicates=True)
    columns = [
        [
            None if is_missing else _convert_value(cell)
            for cell, is_missing in zip(c.array, c.isna(), strict=True)
        ]
        for _, c in frame.items()
    ]
    return [_build_record(list(frame.columns), list(row)) for row in zip(*columns, strict=True)]


def _build_record(names: list[Any], values: list[Any]) -> Any:
    """Return a dictionary, or a list of (name, value) pairs if a name is repeated, as after a SQL join."""
    pairs = list(zip(names, values, strict=True))
    return dict(pairs) if len(set(names)) == len(names) else pairs


def _convert_bytes(data: bytes) -> Any:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"base64": b64encode(data).decode()}
