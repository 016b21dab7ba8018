"""Moves a release's files in and out of the repository, and compares what it noted with what happens now."""

import json
from math import isclose
from pathlib import Path

from tests.support.commands import ROOT

STORED = Path(__file__).parent / "stored"
RELEASES = sorted(path for path in STORED.glob("[!.]*") if path.is_dir())
PLACEHOLDER = "/RELEASE_ROOT"
BINARY = (".safetensors", ".pt")


def pack(source, target, root):
    """Copy a folder, with the placeholder in place of the path `root`."""
    _copy(source, target, str(root), PLACEHOLDER)
    # SGE's logs name the installed file of its strategy. After an upgrade, that path does not exist.
    _copy(target, target, str(ROOT), "/RELEASE_INSTALLATION")


def unpack(source, root):
    """Copy a stored folder over `root`, whose path takes the place of the placeholder."""
    _copy(source, root, PLACEHOLDER, json.dumps(str(root), ensure_ascii=False)[1:-1])
    return root


def _copy(source, target, old, new):
    for path in source.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            data, copy = path.read_bytes(), target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data if path.suffix in BINARY else data.replace(old.encode(), new.encode()))


def read(path):
    return json.loads(path.read_bytes())


def read_lines(path):
    """A last line that a kill cut short is left out."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def note(release, topic, entries):
    """Write a table with one entry on each line."""
    lines = (f"{json.dumps(k)}:{json.dumps(plain(v), separators=(',', ':'))}" for k, v in entries.items())
    (release / f"{topic}.json").write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def noted(release, topic):
    """A release from before a topic was added has no entries for it."""
    return read(path) if (path := release / f"{topic}.json").exists() else {}


def plain(value):
    """The value as JSON would hold it. An object becomes a table of its fields, without its class's name."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "__dataclass_fields__"):
        return {name: plain(getattr(value, name)) for name in value.__dataclass_fields__}
    raise TypeError(f"{value!r} cannot be noted")


def assert_kept(then, now, *, tolerance=0.0, ignore=()):
    """All of `then` must be in `now`, whose tables may have gained keys. A `format` may have risen."""
    __tracebackhide__ = True
    losses = list(_losses(then, plain(now), "", tolerance, {"format", *ignore}))
    assert not losses, "\n".join(losses[:10])


def _losses(then, now, path, tolerance, ignore):
    if isinstance(then, dict) and isinstance(now, dict):
        for key in (key for key in then if key not in ignore):
            if key in now:
                yield from _losses(then[key], now[key], f"{path}/{key}", tolerance, ignore)
            else:
                yield f"{path}/{key} is gone"
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from _losses(*pair, f"{path}/{index}", tolerance, ignore)
    elif then != now and not (
        isinstance(then, float)
        and isinstance(now, int | float)
        and isclose(then, now, rel_tol=tolerance, abs_tol=tolerance)
    ):
        yield f"{path} was {then!r:.600}, and is now {now!r:.600}"
