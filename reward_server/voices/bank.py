"""Encoded prompts, and the file that stores them."""

from __future__ import annotations

import hashlib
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
            "checksum": self._checksum(),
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
                bank = cls(voices, metadata["encoder"], json.loads(metadata["skipped"]))
        except InputError:
            raise
        except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"Cannot read the voice bank {path}: {error}") from error
        if metadata.get("checksum") not in (None, bank._checksum()):  # the first banks have none
            raise InputError(f"Cannot read the voice bank {path}: its contents are damaged")
        return bank

    def _checksum(self) -> str:
        digest = hashlib.sha256()
        for voice in self.voices:
            digest.update(ascii((voice.name, voice.text)).encode())
            for part in _PARTS:
                digest.update(getattr(voice.prompt, part).numpy().tobytes())
        return digest.hexdigest()
