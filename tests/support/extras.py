"""A pytest plugin that skips, with the reason, each test that needs an extra that is not installed."""

import re
from importlib.util import find_spec

import pytest

EXTRA_MODULES = {
    "alfworld": ("textworld", "fast_downward"),
    "gem": ("gem",),
    "mcp": ("mcp",),
    "pydantic-ai": ("pydantic_ai",),
    "ray": ("ray",),
    "textarena": ("textarena",),
    "trio": ("trio",),
    "webshop": ("bm25s", "ijson", "rapidfuzz", "Stemmer", "textblob"),
}
MISSING_EXTRAS = {
    name: modules for name, modules in EXTRA_MODULES.items() if not all(map(find_spec, modules))
}


def skip_if_extra_is_missing(report, path):
    """Turn a failure into a skip if its cause is the absence of one of `MISSING_EXTRAS`."""
    if not report.failed:
        return report
    # The exception's own lines, without the source code of the traceback.
    message = "".join(
        line for line in report.longreprtext.splitlines() if re.match(r"E |\s+\| \w+Error", line)
    )
    for extra, modules in MISSING_EXTRAS.items():
        causes = [f"the {extra!r} extra", *(f"No module named {module!r}" for module in modules)]
        if any(cause in message.replace("\\'", "'") for cause in causes):
            report.outcome = "skipped"
            report.longrepr = (
                str(path),
                1,
                f"the {extra!r} extra is not installed; `make install-all` adds it",
            )
            break
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_extra_is_missing((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_extra_is_missing((yield), item.path)
