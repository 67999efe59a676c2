"""Encoded prompts, and the file that stores them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch

from reward_server.codecs.prompt import Prompt
from reward_server.errors import InputError
from reward_server.files.atomic import atomic_path

FORMAT = "speech-grpo voice bank"
VERSION = 1
_PARTS = ("tokens", "mel", "speaker")


@dataclass(frozen=True)
class Voice:
    name: str
    text: str  # what the prompt says, where the source tells
    prompt: Prompt


@dataclass(frozen=True)
class VoiceBank:
    voices: list[Voice]
    encoder: str  # the fingerprint of what encoded them
    skipped: dict[str, int]  # how many drawn clips were unusable, by reason

    def summary(self) -> str:
        reasons = "; ".join(f"{count} because {reason}" for reason, count in self.skipped.items())
        skipped = f"skipped {sum(self.skipped.values())} clips" + (reasons and f": {reasons}")
        return f"{len(self.voices)} voices, {skipped}"

    def save(self, path: Path) -> None:
        tensors = {
            f"{index}.{part}": getattr(voice.prompt, part).contiguous()
            for index, voice in enumerate(self.voices)
            for part in _PARTS
        }
        metadata = {
            "format": FORMAT,
            "version": str(VERSION),
            "encoder": self.encoder,
            "voices": json.dumps([{"name": v.name, "text": v.text} for v in self.voices]),
            "skipped": json.dumps(self.skipped),
        }
        with atomic_path(path) as draft:
            draft.write_bytes(safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: Path) -> VoiceBank:
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise InputError(
                        f"{path} is not a voice bank. `reward-server voices` makes one."
                    )
                if int(metadata["version"]) > VERSION:
                    raise InputError(
                        f"{path} was written by a newer speech-grpo. Upgrade to read it."
                    )
                voices = [
                    Voice(**entry, prompt=Prompt(*(file.get_tensor(f"{i}.{p}") for p in _PARTS)))
                    for i, entry in enumerate(json.loads(metadata["voices"]))
                ]
                return cls(voices, metadata["encoder"], json.loads(metadata["skipped"]))
        except (safetensors.SafetensorError, OSError, KeyError, json.JSONDecodeError) as error:
            raise InputError(f"Cannot read the voice bank {path}: {error}") from error
