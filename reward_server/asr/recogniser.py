"""What the pipeline asks of a recogniser, and which one a folder holds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from reward_server.errors import InputError
from reward_server.rewards.heard import Heard


class Recogniser(Protocol):
    def transcribe(
        self, clips: Sequence[Tensor], languages: Sequence[str], *, exact: bool = False
    ) -> list[Heard | None]:
        """Clips are mono 16 kHz, on the device, each in `zh`, `en` or `auto`.

        `exact` asks for fp32. None marks a row whose numbers were not finite.
        """


def load_recogniser(folder: Path, device: torch.device, half: bool, likelihood: bool) -> Recogniser:
    if (folder / "config.yaml").is_file():
        from reward_server.asr.sensevoice import SenseVoice

        return SenseVoice.load(folder, device, half, likelihood)
    if (folder / "config.json").is_file() and b'"whisper"' in (folder / "config.json").read_bytes():
        if likelihood:
            raise InputError("The likelihood term needs SenseVoice, but --asr is a Whisper.")
        from reward_server.asr.whisper import Whisper

        return Whisper(folder, device, half)
    raise InputError(
        f"{folder} holds neither SenseVoice (config.yaml) nor Whisper in the transformers "
        "layout (config.json)."
    )
