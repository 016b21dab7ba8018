"""Reads CSV files of outcomes or votes. Each row has two players and a score or a winner."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO
from unicodedata import normalize

from arena.config.tournament import MAX_MATCHES, MAX_NAME_LENGTH, MAX_PLAYERS
from mage_sdk import MageError
from mage_sdk.support.errors import unknown

PLAYER_HEADINGS = (("a", "b"), ("left", "right"), ("model_a", "model_b"))
RESULT_ROLES = ("score", "winner")
ROLES = ("a", "b", *RESULT_ROLES, "deal")
TIE_LABELS = frozenset({"tie", "draw", "tie_(bothbad)", "both_bad"})
MAX_TITLE_LINES = 20
MAX_CELL_LENGTH = 2**31 - 1

type Layout = dict[str, str]
"""The normalised heading of each role's column."""


def read_outcomes(
    paths: Sequence[Path], columns: Sequence[str] = ()
) -> Iterator[tuple[str, str, float, int]]:
    """Yield each row's two players, the first one's score, and its deal index.

    Each of `columns` is `ROLE=HEADING`, and overrides the default heading of that role.
    """
    if len({path.resolve() for path in paths}) < len(paths):
        raise MageError("a file of outcomes is given twice")
    overrides = _parse_columns(columns)
    players: set[str] = set()
    deals: dict[str, int] = {}
    count = 0
    for path in paths:
        before = count
        for count, (line, layout, cells) in enumerate(_read_rows(path, overrides), start=before + 1):
            try:
                a, b, score = _parse_outcome(layout, cells)
                players |= {a, b}
                if len(players) > MAX_PLAYERS or count > MAX_MATCHES:
                    raise MageError(f"the limits are {MAX_PLAYERS} players and {MAX_MATCHES:,} rows")
            except MageError as error:
                raise MageError(f"{path}, line {line}: {error}") from None
            yield a, b, score, deals.setdefault(cells["deal"], count) if cells.get("deal") else count
        if count == before:
            raise MageError(f"{path} has a header, and no outcomes")


def _parse_columns(columns: Sequence[str]) -> Layout:
    overrides: Layout = {}
    for column in columns:
        role, _, heading = column.partition("=")
        if not heading.strip():
            raise MageError(f"--column must be ROLE=HEADING, got {column!r}")
        if role not in ROLES:
            raise MageError(f"--column: {unknown('role', role, ROLES)}")
        if role in overrides or {role, *overrides} >= set(RESULT_ROLES):
            raise MageError(f"--column takes each role once, and either score or winner, got {column!r} too")
        overrides[role] = _normalize_label(heading)
    return overrides


def _normalize_label(text: str) -> str:
    """Return `text` in lower case, with underscores for whitespace, so that `Model A` matches `model_a`."""
    return "_".join(normalize("NFKC", text).lower().split())


def _normalize_name(text: str) -> str:
    """Return `text` in NFC, with one ordinary space for each run of whitespace, such as a no-break space."""
    return " ".join(normalize("NFC", text).split())


def _read_rows(path: Path, overrides: Layout) -> Iterator[tuple[int, Layout, dict[str, str]]]:
    """Yield the line number of each non-empty row, the file's layout, and the row's cells by role."""
    previous_limit = csv.field_size_limit(MAX_CELL_LENGTH)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            start, delimiter, headings, layout = _read_header(path, file, overrides)
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
            for row in reader:
                cells, line = [cell.strip() for cell in row], start + reader.line_num
                if any(cells[len(headings) :]):
                    raise MageError(f"{path}, line {line} has more cells than the header")
                if any(cells):
                    by_heading = dict(zip(headings, cells, strict=False))
                    yield line, layout, {role: by_heading.get(name, "") for role, name in layout.items()}
    except UnicodeDecodeError:
        raise MageError(f"{path} is not UTF-8; save it as CSV in UTF-8") from None
    except csv.Error as error:
        raise MageError(f"{path} is not valid CSV: {error}") from None
    finally:
        csv.field_size_limit(previous_limit)


def _read_header(path: Path, file: TextIO, overrides: Layout) -> tuple[int, str, list[str], Layout]:
    """Read up to the header, and return its line number, its delimiter, its headings and their layout."""
    results = [role for role in RESULT_ROLES if role in overrides] or RESULT_ROLES
    layouts = [{"a": a, "b": b, role: role} | overrides for a, b in PLAYER_HEADINGS for role in results]
    for number, line in enumerate(islice(file, MAX_TITLE_LINES + 1), start=1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            headings = [_normalize_label(cell) for cell in cells]
            if found := [layout for layout in layouts if set(layout.values()) <= set(headings)]:
                layout = {"deal": "deal"} | _select_layout(path, found)
                if twice := [name for name in layout.values() if headings.count(name) > 1]:
                    raise MageError(f"{path} has the column {twice[0]} twice")
                return number, delimiter, headings, layout
    expected = "; ".join(dict.fromkeys(", ".join(layout.values()) for layout in layouts))
    raise MageError(
        f"{path} is neither a run directory nor a CSV file with one of these sets of columns: {expected}. "
        "Name other columns as in --column a=HEADING --column b=HEADING --column winner=HEADING"
    )


def _select_layout(path: Path, layouts: Sequence[Layout]) -> Layout:
    """Return the layout of a header that matches `layouts`. The columns `a, b, score` take precedence."""
    first = layouts[0]
    is_native = (first["a"], first["b"], first.get("score")) == ("a", "b", "score")
    if not is_native and (other := next((layout for layout in layouts if layout != first), None)):
        options = " ".join(f"--column {role}={heading}" for role, heading in first.items())
        raise MageError(
            f"{path} has both the columns {', '.join(first.values())} and {', '.join(other.values())}; "
            f"choose one set, as in {options}"
        )
    return first


def _parse_outcome(layout: Layout, cells: Mapping[str, str]) -> tuple[str, str, float]:
    a, b = (_normalize_name(cells[role]) for role in "ab")
    if not all(0 < len(name) <= MAX_NAME_LENGTH for name in (a, b)):
        raise MageError(f"{layout['a']} and {layout['b']} must be names of 1 to {MAX_NAME_LENGTH} characters")
    if "winner" in cells:
        return a, b, _parse_winner(layout, a, b, _normalize_name(cells["winner"]))
    try:
        score = float(cells["score"].replace(",", "."))  # no score has thousands, so a comma is a decimal one
    except ValueError:
        score = -1
    if not 0 <= score <= 1:
        raise MageError(
            f"the score of {layout['a']} runs from 0 for a loss to 1 for a win, "
            f"and is not {cells['score'][:40]!r}"
        )
    return a, b, score


def _parse_winner(layout: Layout, a: str, b: str, winner: str) -> float:
    """Return the score of `a`. `winner` is a player's name, a player column's heading or role, or a tie."""
    label = _normalize_label(winner)
    readings = {
        1.0: winner == a or label in (layout["a"], "a"),
        0.0: winner == b != a or label in (layout["b"], "b"),
        0.5: label in TIE_LABELS,
    }
    match [score for score, applies in readings.items() if applies]:
        case [score]:
            return score
        case []:
            expected = f"{layout['a']!r}, {layout['b']!r}, 'tie', {a!r} or {b!r}"
            raise MageError(f"{layout['winner']} must be {expected}, got {winner[:40]!r}")
        case _:
            raise MageError(
                f"{layout['winner']} {winner!r} is both a player's name and a label; rename the player"
            )
