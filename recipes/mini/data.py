"""The labelled corpus, as the training steps read it."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import soundfile
import torch
from phonetics import Timing
from torch import Tensor

from reward_server.audio.features import prompt_mel

TOKEN_SAMPLES = 960
NOISE_FLOOR = 1e-4  # Kokoro's pauses are digital silence, which a log spectrum makes too much of


@dataclass(frozen=True)
class Book:
    """The training sentences, and how to speak and write their syllables."""

    sentences: list[tuple[str, list[str]]]  # text, and a syllable or pause for each character
    characters: dict[str, str]
    timing: Timing

    @classmethod
    def read(cls, folder: Path) -> Book:
        book = json.loads((folder / "book.json").read_text(encoding="utf-8"))
        spans = (json.loads(path.read_text())["spans"] for path in sorted(folder.glob("0*.json")))
        return cls(book["sentences"], book["characters"], Timing(spans))


@dataclass(frozen=True)
class Speech:
    """Every passage end to end, one voice after another."""

    audio: Tensor  # [tokens, 960]
    mel: Tensor  # [tokens, 2, 80]
    pitch: Tensor  # [tokens, 2]
    tokens: Tensor
    voice: Tensor  # [tokens]
    spans: list[tuple[str, int, int]]  # syllable or pause, first token, token count

    @classmethod
    def read(cls, folder: Path, device: torch.device) -> Speech:
        passages = {path: json.loads(path.read_text()) for path in sorted(folder.glob("0*.json"))}
        paths = sorted(passages, key=lambda path: passages[path]["voice"])
        voices = sorted({passage["voice"] for passage in passages.values()})
        tokens: list[int] = []
        pitch, voice, spans = [], [], []
        for passage in (passages[path] for path in paths):
            count = len(passage["tokens"])
            for unit, start, n in passage["spans"]:  # the last pause may lie in trimmed silence
                start = min(start, count - 1)
                spans.append((unit, len(tokens) + start, min(n, count - start)))
            tokens += passage["tokens"]
            pitch += passage["pitch"]
            voice += [voices.index(passage["voice"])] * len(passage["tokens"])
        with ThreadPoolExecutor() as pool:
            clips = pool.map(
                lambda p: soundfile.read(p.with_suffix(".ogg"), dtype="float32")[0], paths
            )
        audio = torch.cat([torch.from_numpy(clip) for clip in clips]).to(device)
        audio += NOISE_FLOOR * torch.randn_like(audio)
        return cls(
            audio.view(len(tokens), TOKEN_SAMPLES),
            prompt_mel(audio, 8000).view(len(tokens), 2, -1),
            torch.tensor(pitch, device=device).view(-1, 2),
            torch.tensor(tokens, device=device),
            torch.tensor(voice, device=device),
            spans,
        )

    def crops(self, count: int, length: int) -> Tensor:
        """[count, length] indices of random stretches."""
        device = self.tokens.device
        starts = torch.randint(len(self.tokens) - length, (count, 1), device=device)
        return starts + torch.arange(length, device=device)


def speaker_vectors(device: torch.device) -> Tensor:
    """[voices, 192]: what the speaker network learns to output and the flow to read."""
    return torch.randn(8, 192, generator=torch.Generator().manual_seed(0)).to(device)
