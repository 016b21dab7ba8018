"""Finds the data files that some games need, and that we do not ship."""

import os
from pathlib import Path

from mage_sdk.support.errors import MageError


def data_folder(variable: str, remedy: str) -> Path:
    """Return the folder that an environment variable names. If there is none, the error gives `remedy`."""
    if not (value := os.environ.get(variable)):
        raise MageError(f"{variable} is not set; {remedy}")
    if not (folder := Path(value).expanduser().resolve()).is_dir():
        raise MageError(f"{variable} is {folder}, which is no folder; {remedy}")
    return folder
