"""What the pipeline asks of a recogniser, and which one a folder holds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from reward_server.errors import InputError


class Recogniser(Protocol):
    def transcribe(self, clips: Sequence[Tensor], *, exact: bool = False) -> list[str | None]:
        """Clips are mono 16 kHz, on the device. None marks a row whose numbers were not finite.

        `exact` asks for fp32.
        """


def load_recogniser(folder: Path, device: torch.device, half: bool) -> Recogniser:
    if (folder / "config.yaml").is_file():
        from reward_server.asr.sensevoice import SenseVoice

        return SenseVoice.load(folder, device, half)
    if (folder / "config.json").is_file() and b'"whisper"' in (folder / "config.json").read_bytes():
        from reward_server.asr.whisper import Whisper

        return Whisper(folder, device, half)
    raise InputError(
        f"{folder} holds neither SenseVoice (config.yaml) nor Whisper in the transformers "
        "layout (config.json)."
    )
