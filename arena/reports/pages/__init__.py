"""Renders a report as one HTML file that needs no network.

It offers `write_page`, and the `parts` of a page, to the reports of the arena and the trainer. `texts` keeps
local paths out. The files in `styles/` and `scripts/` go into every page, and `scripts/start.js` runs last.
"""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from arena.reports.export import export
from arena.reports.pages.parts import MOST_POINTS, Chart, Series, Table
from arena.reports.pages.texts import as_json, told_apart, without_folders
from arena.reports.tables import Row
from arena.runs.storage import write_atomically
from arena.terminal import printable

__all__ = ["MOST_POINTS", "Chart", "Series", "Table", "as_json", "render_page", "told_apart", "write_page"]

_HERE = Path(__file__).parent


def write_page(template: Path, out: Path, names: Iterable[str] = (), **context: Any) -> Path:
    write_atomically(out, render_page(template, names, **context))
    return out


def render_page(template: Path, names: Iterable[str] = (), **context: Any) -> str:
    """Render a Jinja template that extends `page.html`. Only our own scripts may run in the page.

    Every text loses the folders of its paths, unless it is marked `verbatim`. `names` stay distinct even so.
    """
    import jinja2
    from markupsafe import escape

    aliases = told_apart(names)

    def shown(value: Any) -> Any:
        return aliases.get(value) or without_folders(value) if type(value) is str else value

    def as_csv(rows: Sequence[Row]) -> str:
        return export({"": [{heading: shown(cell) for heading, cell in row.items()} for row in rows]}, "csv")

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, _HERE]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=shown,
    )
    environment.filters |= {
        "as_csv": as_csv,
        "as_json": partial(as_json, shown=shown),
        "verbatim": lambda text: escape(printable(text)),
        "verbatim_json": as_json,
    }
    script = '"use strict";\n' + _joined("scripts/*.js", last="start")
    return environment.get_template(template.name).render(
        style=_joined("styles/*.css", first="base", last="print"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        **context,
    )


def _joined(pattern: str, *, first: str = "", last: str) -> str:
    files = sorted(_HERE.glob(pattern), key=lambda file: (file.stem != first, file.stem == last, file))
    return "\n".join(file.read_text("utf-8") for file in files)
