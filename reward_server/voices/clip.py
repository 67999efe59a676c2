"""A recording that a prompt source offers, not read until it is drawn."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from reward_server.files.audio import Audio, read_audio

MAX_PROMPT_SECONDS = 30  # the speech tokenizer's limit


@dataclass(frozen=True)
class Clip:
    name: str
    text: str
    read: Callable[[], Audio]  # raises InputError with the reason that it cannot be used
    stamp: str = ""  # changes when the recording does

    @classmethod
    def of_file(cls, name: str, text: str, path: Path) -> Clip:
        return cls(name, text, lambda: read_audio(path, MAX_PROMPT_SECONDS), file_stamp(path))


@dataclass(frozen=True)
class Source:
    clips: Sequence[Clip]
    stamp: str  # changes when any clip does

    @classmethod
    def of(cls, clips: Sequence[Clip]) -> Source:
        return cls(clips, repr([(clip.name, clip.text, clip.stamp) for clip in clips]))


def file_stamp(path: Path) -> str:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return "absent"
    return f"{os.path.abspath(path)}:{status.st_size}:{status.st_mtime_ns}"
