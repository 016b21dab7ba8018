"""A tool's return value reaches the model as JSON, or the call fails."""

import json
import sqlite3
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import PurePosixPath
from types import MappingProxyType, SimpleNamespace
from typing import Any

import anyio
import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel

from mage_sdk import Agent
from tests.support.bicycles import call
from tests.support.toys import scripted

LONG_CELL = "x" * 200


@dataclass
class Measurement:
    value: Any


class Report(BaseModel):
    value: Any


def query_rows(sql):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(sql).fetchall()


def run_tool(value):
    def fetch():
        return value

    model = scripted(call("fetch"), "Done.")
    anyio.run(Agent(model, tools=[fetch], decide="reply").player().act, "Go.")
    return model.requests[1].messages[-1].tool_calls[0]


CASES = {
    "sqlite rows": (query_rows("select 1 as id, 'a' as name"), [{"id": 1, "name": "a"}]),
    "repeated columns": (query_rows("select 1 as id, 2 as id"), [[["id", 1], ["id", 2]]]),
    "numpy scalars": ([np.bool_(False), np.int64(2**60 + 1), np.float32(0.1)], [False, 2**60 + 1, 0.1]),
    "numpy key": ({np.int64(1): np.array(2)}, {"1": 2}),
    "numpy array": (np.arange(2000).reshape(2, -1), [[*range(1000)], [*range(1000, 2000)]]),
    "numpy dates": (np.array(["2024-01-03", "NaT"], "M8[ns]"), ["2024-01-03T00:00:00.000000000", None]),
    "structured array": (np.array([(1, 0.5)], [("id", "i4"), ("p", "f4")]), [{"id": 1, "p": 0.5}]),
    "masked array": (np.ma.array([1, 2], mask=[False, True]), [1, None]),
    "long table": (
        pd.DataFrame({"n": range(90), "s": LONG_CELL}),
        [{"n": n, "s": LONG_CELL} for n in range(90)],
    ),
    "missing cells": (
        pd.DataFrame({"day": pd.to_datetime(["2024-01-03", None]), "p": [1e-15, None]}),
        [{"day": "2024-01-03T00:00:00", "p": 1e-15}, {"day": None, "p": None}],
    ),
    "table index": (pd.DataFrame({"k": ["a", "a"], "n": [1, 2]}).groupby("k").sum(), [{"k": "a", "n": 3}]),
    "series": (pd.Series(["a", "a"], name="k").value_counts(), [{"k": "a", "count": 2}]),
    "periods": (
        pd.Series([3], pd.PeriodIndex(["2024-01"], freq="M", name="m")),
        [{"m": "2024-01", "value": 3}],
    ),
    "bins": (pd.cut(pd.Series([1], name="n"), [0, 2]).value_counts(), [{"n": "(0, 2]", "count": 1}]),
    "column types": (pd.DataFrame({"n": [1.5]}).dtypes, [{"index": "n", "value": "float64"}]),
    "matrix": (np.array([[1, 2]]).view(np.matrix), [[1, 2]]),
    "namespace": (SimpleNamespace(path=PurePosixPath("/a")), {"path": "/a"}),
    "missing values": ([pd.NaT, pd.NA, None], [None] * 3),
    "non-finite": ([float("nan"), np.inf], ["NaN", "Infinity"]),
    "containers": (MappingProxyType({"a": deque([range(2), {1: 2}.values()])}), {"a": [[0, 1], [2]]}),
    "bytes": ([b"a", b"\xff"], ["a", {"base64": "/w=="}]),
    "standard types": ((date(2024, 1, 3), Decimal("0.10")), ["2024-01-03", "0.10"]),
    "nested in classes": (
        [Measurement(np.int8(1)), Report(value=np.ones(1))],
        [{"value": 1}, {"value": [1]}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_data_is_sent_as_json(name):
    value, expected = CASES[name]
    tool_call = run_tool(value)
    assert not tool_call.failed, tool_call.result
    assert json.loads(tool_call.result) == expected


def test_a_value_without_a_json_form_fails_and_says_that_the_tool_ran():
    cycle = []
    cycle.append(cycle)
    for value in (object(), {"a": ConnectionError("SECRET")}, Report(value=object()), cycle):
        tool_call = run_tool(value)
        assert tool_call.failed
        assert tool_call.result == (
            f"Error: the tool ran to completion, but its result of type {type(value).__name__} "
            "cannot be serialised as JSON; do not repeat the call"
        )
