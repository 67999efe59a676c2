"""A prompt, which gives a decoder its voice, and the encoder that makes one from a recording."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from reward_server.audio.io import SPEECH_RATE, Audio, read_speech
from reward_server.files.checkpoints import required
from reward_server.runtime.packing import upload
from reward_server.settings import MINI

# Maps 16 kHz clips to their speaker vectors [clips, width], all on the device.
SpeakerNetwork = Callable[[Sequence[Tensor]], Tensor]
# Between two ways of running a tokenizer. Even in fp32, a rare frame is rounded the other way.
MAX_DIFFERING_TOKENS = 0.02


@dataclass(frozen=True)
class Prompt:
    """A recording of a voice, encoded for a decoder to imitate."""

    tokens: Tensor  # [n] int64, or [n, codebooks]
    mel: Tensor  # [2n, 80]; empty unless the decoder has a flow
    speaker: Tensor  # a vector; for Spark-TTS its 32 global tokens, as int64

    @classmethod
    def of_own_voice(cls, number: int) -> Prompt:
        """Stand for one of a family's `own_voices`, which has no recording."""
        return cls(torch.zeros(0, dtype=torch.long), torch.zeros(0), torch.tensor([number]))

    def ending(self, tokens: int) -> Prompt:
        """Keep the last `tokens` tokens. The speaker vector is unchanged."""
        return Prompt(self.tokens[-tokens:], self.mel[-2 * tokens :], self.speaker)

    def speaker_alone(self) -> Prompt:
        """Drop the tokens and the mel, and keep the speaker vector."""
        return Prompt(self.tokens[:0], self.mel[:0], self.speaker)

    def with_speaker(self, tokens: Sequence[int]) -> Prompt:
        """Take the speaker from global tokens that a Spark-TTS policy wrote, if there are any."""
        if not tokens:
            return self
        return Prompt(self.tokens, self.mel, upload(np.array(tokens, np.int64), self.tokens.device))

    def to(self, device: torch.device) -> Prompt:
        return Prompt(self.tokens.to(device), self.mel.to(device), self.speaker.to(device))


class PromptEncoder(Protocol):
    """Turns recordings into a family's prompts.

    `speech` is [samples] at 16 kHz. Tensors come and go on the CPU, unless a method says otherwise.
    """

    @property
    def fingerprint(self) -> str:
        """A hash that two folders share only if they encode every recording alike."""

    def __call__(self, audio: Audio) -> Prompt: ...

    def tokens(self, speech: Tensor) -> Tensor:
        """Return the speech tokens, in the form of `Prompt.tokens`."""

    def speaker(self, speech: Tensor) -> Tensor:
        """Return the speaker, in the form of `Prompt.speaker`."""

    def speaker_vectors(self, clips: Sequence[Tensor]) -> Tensor:
        """Act as a `SpeakerNetwork`, whose vectors are compared by their cosine."""

    def vector_of(self, speaker: Tensor) -> Tensor:
        """Turn a `Prompt.speaker` into such a vector, on the device."""


@runtime_checkable
class BatchEncoder(Protocol):
    """An encoder that takes many clips at once, and whose policy is told no `Prompt.speaker`."""

    def tokens_of(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Return what `PromptEncoder.tokens` gives for each."""


def prepared_clip(encoder: PromptEncoder, audio: Audio) -> Audio:
    """Do the host's share of `encode_prompts` in advance. Any thread may call this."""
    return encoder.prepared(audio) if hasattr(encoder, "prepared") else audio


def encode_prompts(encoder: PromptEncoder, clips: Sequence[Audio]) -> list[Prompt]:
    """Encode the clips together if the encoder has `prompts_of`, and otherwise one by one."""
    if clips and hasattr(encoder, "prompts_of"):
        return encoder.prompts_of(clips)
    return list(map(encoder, clips))


def encode_recordings(encoder: PromptEncoder, clips: Sequence[Audio]) -> list[Prompt]:
    """Return at least those parts of each clip's prompt that a policy reads or writes."""
    if not isinstance(encoder, BatchEncoder):
        return list(map(encoder, clips))
    speech = [torch.from_numpy(clip.at(SPEECH_RATE)) for clip in clips]
    return [Prompt(tokens, torch.zeros(0), tokens[:0]) for tokens in encoder.tokens_of(speech)]


def probe_clips() -> list[Tensor]:
    """Return speech of three lengths, on which to test a batch against single clips."""
    paths = (MINI / f"voices/{name}.flac" for name in ("a1", "b2", "c3"))
    return [torch.from_numpy(read_speech(path)) for path in paths]


def share_that_differs(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Compare clips' tokens. If any has another number of them, they all count as different."""
    if list(map(len, found)) != list(map(len, expected)):
        return 1.0
    return float((torch.cat(list(found)) != torch.cat(list(expected))).float().mean())


def fingerprint_of(settings: object, paths: Iterable[Path]) -> str:
    """Hash the repr of `settings` and the contents of the files."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in paths:
        with required(path).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def without_tf32() -> AbstractContextManager[None]:
    """Keep cuDNN from rounding, which would change a clip's tokens."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def long_enough(clip: Tensor) -> Tensor:
    """Repeat a 16 kHz clip that is under half a second, since a speaker network needs frames."""
    return repeated(clip, max(len(clip), SPEECH_RATE // 2))


def repeated(clip: Tensor, samples: int) -> Tensor:
    """Repeat or cut a clip to this length."""
    return (
        clip[:samples] if len(clip) >= samples else clip.repeat(-(-samples // len(clip)))[:samples]
    )
