"""A checkpoint's list of hashes, in the format of `sha256sum`."""

from collections.abc import Collection
from hashlib import file_digest
from pathlib import Path

from mage_sdk.support.errors import MageError

CHECKSUMS_FILE = "SHA256SUMS"


def write_checksums(checkpoint: Path, but: Collection[str]) -> None:
    """List the checkpoint's files with their hashes, `but` those of these names."""
    files = (path for path in sorted(checkpoint.rglob("*")) if path.is_file() and path.name not in but)
    lines = [f"{_checksum(file)}  {file.relative_to(checkpoint).as_posix()}\n" for file in files]
    (checkpoint / CHECKSUMS_FILE).write_text("".join(lines), "utf-8")


def compare_checksums(checkpoint: Path, under: str = "") -> None:
    """Raise a `MageError` for the first file whose name starts with `under` and that has changed."""
    lines = (checkpoint / CHECKSUMS_FILE).read_text("utf-8", "replace").splitlines()
    for line in lines or [""]:
        checksum, _, name = line.partition("  ")
        if not name:
            raise MageError(f"{checkpoint / CHECKSUMS_FILE} is damaged: a line of it names no file")
        if not name.startswith(under):
            continue
        if not (file := checkpoint / name).is_file():
            raise MageError(f"{checkpoint} is damaged: it has no {name}")
        if _checksum(file) != checksum:
            copy = checkpoint.parent.parent / name
            spare = f" (its copy {copy} is sound)" * (copy.is_file() and _checksum(copy) == checksum)
            raise MageError(f"{file} is damaged: it does not match its checksum{spare}")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
