"""Cheap marks that change when a file does."""

from __future__ import annotations

import os
from pathlib import Path


def file_stamp(path: Path) -> str:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return "absent"
    return f"{os.path.abspath(path)}:{status.st_size}:{status.st_mtime_ns}"


def setting_stamp(value: object) -> object:
    """A setting's value, with the stamps of the file or the folder's files that it may name."""
    if not isinstance(value, str | Path) or not os.path.exists(value):
        return value
    files = (
        sorted(filter(Path.is_file, Path(value).glob("*")))
        if os.path.isdir(value)
        else [Path(value)]
    )
    return os.path.abspath(value), [file_stamp(path) for path in files if path.suffix != ".partial"]
