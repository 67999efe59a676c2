"""Text files in the encodings that users save them in."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from reward_server.errors import InputError

_HAN = re.compile("[\u4e00-\u9fff]")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    return "".join(each_line(path))


def each_line(path: Path) -> Iterator[str]:
    """Decoded by byte order mark, else as UTF-8, else as GBK. Every line break becomes `\\n`."""
    try:
        with path.open("rb") as file:
            binary = file if file.seekable() else io.BytesIO(file.read())
            encoding = _encoding(binary, path)
            binary.seek(0)
            with io.TextIOWrapper(binary, encoding) as lines:
                yield from lines
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers from 1."""
    for number, line in enumerate(each_line(path), start=1):
        # Files joined with `cat` keep each part's byte order mark.
        if stripped := line.lstrip("\ufeff").strip():
            yield number, stripped


def keyed_lines(path: Path) -> Iterator[tuple[int, str, str]]:
    """Kaldi's `KEY VALUE`, with the line's number."""
    for number, line in numbered_lines(path):
        key, *value = line.split(maxsplit=1)
        yield number, key, "".join(value)


def _encoding(file: BinaryIO, path: Path) -> str:
    """The whole file is checked first, so that a bad byte late in it wastes no work."""
    start = file.read(4)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), None)
    if marked is None and any(b"\0" in block for block in _blocks(file)):
        raise InputError(f"{path} is binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    if (line := _first_bad_line(file, marked or "utf-8")) is None:
        return marked or "utf-8"
    if marked is None and not _is_damaged_utf8(file) and not _first_bad_line(file, "gb18030"):
        return "gb18030"
    raise InputError(
        f"{path}, line {line}: not valid {marked or 'UTF-8 or GBK'}. Save it as UTF-8."
    )


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(1 << 20), b"")


def _first_bad_line(file: BinaryIO, encoding: str) -> int | None:
    line = 1
    try:
        for text in codecs.iterdecode(_blocks(file), encoding):
            line += text.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None


def _is_damaged_utf8(file: BinaryIO) -> bool:
    """Chinese UTF-8 with a few bad bytes often decodes as GBK too, into nonsense."""
    texts = codecs.iterdecode(_blocks(file), "utf-8", errors="replace")
    return sum(len(_HAN.findall(text)) - text.count("\ufffd") for text in texts) > 0
