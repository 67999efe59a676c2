"""A user's codec as a prompt encoder, which turns a clip into the tokens that a policy clones."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from reward_server.audio.io import SPEECH_RATE, Audio
from reward_server.audio.resample import resample
from reward_server.errors import InputError
from reward_server.families.decoder import check_codes
from reward_server.families.from_file.codec_source import CodecSource
from reward_server.families.from_file.tokens import FrameVocabulary
from reward_server.families.prompt import (
    MAX_DIFFERING_TOKENS,
    Prompt,
    probe_clips,
    share_that_differs,
)
from reward_server.files.digests import value_digest

logger = logging.getLogger(__name__)

_NO_SPEAKER_NETWORK = "A family file's codec has no speaker network."


class CodecEncoder:
    """It makes the codec only when it is first given a clip."""

    def __init__(
        self, source: CodecSource, vocabulary: FrameVocabulary, device: torch.device | None
    ) -> None:
        self._source = source
        self._vocabulary = vocabulary
        self._device = device or torch.device("cpu")

    @cached_property
    def fingerprint(self) -> str:
        return value_digest([self._vocabulary.codes, self._source.digests(download=True)])

    def __call__(self, audio: Audio) -> Prompt:
        speech = resample(torch.tensor(audio.samples), audio.rate, SPEECH_RATE)
        return Prompt(self.tokens(speech), torch.zeros(0), self.speaker(speech))

    def tokens(self, speech: Tensor) -> Tensor:
        return self._encode([speech])[0]

    def tokens_of(self, clips: Sequence[Tensor]) -> list[Tensor]:
        if self._takes_batches:
            return self._encode(clips)
        return list(map(self.tokens, clips))

    @cached_property
    def _takes_batches(self) -> bool:
        """A codec that pads a batch may give a clip other codes than it gives it alone."""
        clips = probe_clips()
        try:
            share = share_that_differs(self._encode(clips), list(map(self.tokens, clips)))
        except InputError:  # If it fails on single clips too, they will say so.
            share = 1
        if share > MAX_DIFFERING_TOKENS:
            logger.info("%s takes one clip at a time, since a batch differs.", self._source.title)
        return share <= MAX_DIFFERING_TOKENS

    def _encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        codec = self._codec
        try:
            with self._source.running(), torch.no_grad(), torch.random.fork_rng(devices=[]):
                results = codec.encode([clip.to(self._device, copy=True) for clip in clips])
            pairs = [
                (torch.as_tensor(codes).cpu(), clip)
                for codes, clip in zip(results, clips, strict=True)
            ]
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise InputError(f"{self._source.title} could not encode a clip: {problem}") from error
        return [self._checked(*pair) for pair in pairs]

    def _checked(self, codes: Tensor, speech: Tensor) -> Tensor:
        vocabulary = self._vocabulary
        count = vocabulary.codes_a_place
        check_codes(codes, count, f"{self._source.title} gave a clip's codes. Their list")
        seconds, expected = len(codes) / self._source.tokens_a_second, len(speech) / SPEECH_RATE
        if len(codes) % vocabulary.frame or abs(seconds - expected) > 0.25 + 0.06 * expected:
            raise InputError(
                f"{self._source.title} gave {len(codes)} codes for {expected:.2f} s, "
                f"which is not whole frames of {vocabulary.frame} at "
                f"{self._source.tokens_a_second:g} tokens_a_second."
            )
        return codes.long() + torch.arange(len(codes)) % vocabulary.frame * count

    def speaker(self, speech: Tensor) -> Tensor:
        return torch.zeros(0, dtype=torch.long)

    def speaker_vectors(self, clips: Sequence[Tensor]) -> Tensor:
        raise InputError(_NO_SPEAKER_NETWORK)

    def vector_of(self, speaker: Tensor) -> Tensor:
        raise InputError(_NO_SPEAKER_NETWORK)

    @cached_property
    def _codec(self) -> Any:
        if not self._source.encodes:
            raise InputError(
                f"{self._source.title} has no method encode(clips), so it can use no clip."
            )
        return self._source.make(self._device)
