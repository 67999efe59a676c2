"""Text files in the encodings that users save them in."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path

from reward_server.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """Decode by byte order mark, else as UTF-8, else as GBK. Every line ends in `\\n`."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return _decode(raw, path).replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers from 1."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        # Files joined with `cat` keep each part's byte order mark.
        if stripped := line.lstrip("\ufeff").strip():
            yield number, stripped


def _decode(raw: bytes, path: Path) -> str:
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), None)
    if marked is None and b"\0" in raw:
        raise InputError(f"{path} is binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    try:
        return raw.decode(marked or "utf-8")
    except UnicodeDecodeError as error:
        if marked is None and not _is_damaged_utf8(raw):
            try:
                return raw.decode("gb18030")
            except UnicodeDecodeError:
                pass
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: not valid {marked or 'UTF-8 or GBK'}. Save it as UTF-8."
        ) from error


def _is_damaged_utf8(raw: bytes) -> bool:
    """Chinese UTF-8 with a few bad bytes often decodes as GBK too, into nonsense."""
    text = raw.decode("utf-8", errors="replace")
    return sum("\u4e00" <= c <= "\u9fff" for c in text) > text.count("\ufffd")
