"""Writes tables as CSV, Markdown or LaTeX. Names are escaped, so none acts as markup or as a formula."""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from io import StringIO
from typing import Literal

from arena.reports.tables import Cell, Figure, Rank, Row
from arena.terminal import one_line

Format = Literal["csv", "markdown", "latex"]
type Tables = Mapping[str, Sequence[Row]]
"""Tables by their titles."""

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$#!@]|:(?=\S)|(?<=www)\.")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # In braces these are no argument of the line break before them, and join in no ligature.
    **{character: f"{{{character}}}" for character in "[]*-`'"},
}


def export(tables: Tables, form: Format) -> str:
    tables = {title: rows for title, rows in tables.items() if rows}
    if form == "csv":
        return _csv(tables)
    write: Callable[[str, Sequence[Row]], str] = _markdown if form == "markdown" else _latex
    return "\n".join(write(title, rows) for title, rows in tables.items())


def _csv(tables: Tables) -> str:
    """Write all tables as one, with unrounded numbers and a column for each end of an interval."""
    records = []
    for title, rows in tables.items():
        for row in rows:
            record: dict[str, object] = {"game": _spreadsheet_text(title)} if title else {}
            for heading, cell in row.items():
                record |= _csv_fields(heading, cell)
            records.append(record)
    writer = csv.DictWriter(
        text := StringIO(), list({key: None for record in records for key in record}), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _csv_fields(heading: str, cell: Cell) -> dict[str, object]:
    if isinstance(cell, str):
        return {heading: _spreadsheet_text(cell)}
    if isinstance(cell, Rank):  # a spreadsheet would take 1-3 for a date
        return {f"best {heading}": cell.best, f"worst {heading}": cell.worst}
    ends = zip((f"{heading} low", f"{heading} high"), cell.interval or (), strict=False)
    return {heading: cell.value, **dict(ends)}


def _spreadsheet_text(text: str) -> str:
    """Escape what looks like a formula, also after a semicolon, where some spreadsheets start a cell."""
    return ";".join(f"'{part}" if _FORMULA.match(part) else part for part in one_line(text).split(";"))


def _markdown(title: str, rows: Sequence[Row]) -> str:
    def text(cell: Cell) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", one_line(cell)) if isinstance(cell, str) else str(cell)

    rule = ["---" if isinstance(cell, str) else "---:" for cell in rows[0].values()]
    lines = [list(map(text, rows[0])), rule, *([text(cell) for cell in row.values()] for row in rows)]
    return f"### {text(title)}\n\n" * bool(title) + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _latex(title: str, rows: Sequence[Row]) -> str:
    def text(cell: Cell) -> str:
        if isinstance(cell, Figure) and cell.value is not None:
            return " ".join(f"${part}$" for part in cell.parts() if part).translate(numeric)
        if isinstance(cell, str):
            return "".join(_LATEX.get(character, character) for character in one_line(cell))
        return str(cell).replace("-", "--")

    numeric = str.maketrans({"%": r"\%", ",": "{,}", " ": r"\ "})
    columns = "".join("l" if isinstance(cell, str) else "r" for cell in rows[0].values())
    head, *body = (
        " & ".join(map(text, line)) + r" \\" for line in [rows[0], *(row.values() for row in rows)]
    )
    lines = [f"% {text(title)}"] * bool(title) + [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head]
    return "\n".join([*lines, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
