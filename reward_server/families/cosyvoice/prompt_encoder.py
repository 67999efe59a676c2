"""A recording to a prompt: the folder's speech tokenizer and CAM++, and the mel."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from reward_server.audio.features import kaldi_fbank, prompt_mel, whisper_log_mel
from reward_server.audio.io import SPEECH_RATE, Audio
from reward_server.errors import InputError
from reward_server.families.campplus import CamPlus
from reward_server.families.campplus_weights import CamPlusWeights
from reward_server.families.cosyvoice.config import (
    FRAMES_PER_TOKEN,
    SAMPLE_RATE,
    DitFlowConfig,
    read_config,
)
from reward_server.families.cosyvoice.speech_tokenizer import TOKENIZER_MEL_BINS, SpeechTokenizer
from reward_server.families.prompt import (
    MAX_DIFFERING_TOKENS,
    Prompt,
    fingerprint_of,
    long_enough,
    probe_clips,
    share_that_differs,
    without_tf32,
)
from reward_server.files.checkpoints import required

logger = logging.getLogger(__name__)

_MAX_RELATIVE_ERROR = 1e-2
_SMALL_NETWORK_BYTES = 2 << 20  # such as mini's, which is quick enough on a CPU


@dataclass(frozen=True)
class _PreparedClip(Audio):
    speech: Tensor  # at 16 kHz
    mel: Tensor


class CosyVoiceEncoder:
    """The `PromptEncoder` of CosyVoice2 and CosyVoice3.

    Its networks run on the device where they give what their files give.
    """

    def __init__(self, folder: Path, device: torch.device | None = None) -> None:
        self._device = device or torch.device("cpu")
        self._config = read_config(folder)
        version = 3 if isinstance(self._config.flow, DitFlowConfig) else 2
        self._tokenizer_path = folder / f"speech_tokenizer_v{version}.onnx"
        self._campplus_path = folder / "campplus.onnx"

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self._config.mel_max_hz, [self._tokenizer_path, self._campplus_path])

    @cached_property
    def _tokenizer(self) -> onnxruntime.InferenceSession:
        return _load_onnx(self._tokenizer_path)

    @cached_property
    def _campplus(self) -> onnxruntime.InferenceSession:
        return _load_onnx(self._campplus_path)

    def tokens(self, speech: Tensor) -> Tensor:
        if self._device.type == "cpu":  # There, one clip is not worth a second copy of the network.
            return self._files_tokens(speech)
        return self.tokens_of([speech])[0]

    def tokens_of(self, clips: Sequence[Tensor]) -> list[Tensor]:
        if self._batched_tokenizer is None:
            return list(map(self._files_tokens, clips))
        return self._batched_tokenizer.tokens_of(clips)

    @cached_property
    def _batched_tokenizer(self) -> SpeechTokenizer | None:
        """The file's weights on the device, if a batch of speech then gets the file's tokens."""
        _ = self._tokenizer  # This raises if the file is damaged.
        try:
            network = SpeechTokenizer.from_onnx(self._tokenizer_path).to(self._device)
        except LookupError as mismatch:
            reason = str(mismatch)
        else:
            clips = probe_clips()
            share = share_that_differs(
                network.tokens_of(clips), list(map(self._files_tokens, clips))
            )
            if share <= MAX_DIFFERING_TOKENS:
                return network
            reason = f"ours differs from it in {share:.0%} of the tokens"
        _note_slow_network(self._tokenizer_path, "speech tokenizer", reason)
        return None

    def _files_tokens(self, speech: Tensor) -> Tensor:
        log_mel = whisper_log_mel(speech, TOKENIZER_MEL_BINS)[None].numpy()
        lengths = np.array([log_mel.shape[2]], dtype=np.int32)
        return _run_onnx(self._tokenizer, log_mel, lengths).long()

    def speaker(self, speech: Tensor) -> Tensor:
        fbank = kaldi_fbank(speech)
        return _run_onnx(self._campplus, (fbank - fbank.mean(dim=0))[None].numpy()).float()

    def speaker_vectors(self, clips: Sequence[Tensor]) -> Tensor:
        clips = [long_enough(clip) for clip in clips]
        if self._batched_campplus is not None:
            return self._batched_campplus(clips)
        return torch.stack([self.speaker(clip.cpu()) for clip in clips]).to(self._device)

    def vector_of(self, speaker: Tensor) -> Tensor:
        return speaker.to(self._device)

    @cached_property
    def _batched_campplus(self) -> CamPlus | None:
        """The file's weights on the device, if it holds CAM++ and they give what the file gives."""
        noise = torch.randn(5 * SPEECH_RATE, generator=torch.Generator().manual_seed(0))
        probe = 0.1 * noise * torch.linspace(0, 60, len(noise)).sin()
        expected = self.speaker(probe)
        try:
            network = CamPlus(CamPlusWeights.from_onnx(self._campplus_path), self._device)
            error = (network([probe.to(self._device)])[0].cpu() - expected).norm() / expected.norm()
            if error < _MAX_RELATIVE_ERROR:
                return network
            reason = f"ours differs from it by {error:.1e}"
        except LookupError as mismatch:
            reason = str(mismatch)
        _note_slow_network(self._campplus_path, "CAM++", reason)
        return None

    def __call__(self, audio: Audio) -> Prompt:
        return self.prompts_of([audio])[0]

    def prompts_of(self, clips: Sequence[Audio]) -> list[Prompt]:
        with ThreadPoolExecutor() as threads:
            prepared = list(threads.map(self.prepared, clips))
        speech, mels = [clip.speech for clip in prepared], [clip.mel for clip in prepared]
        if self._device.type == "cpu":
            rows, speakers = list(map(self.tokens, speech)), list(map(self.speaker, speech))
        else:
            rows = self.tokens_of(speech)
            with without_tf32():
                vectors = self.speaker_vectors([clip.to(self._device) for clip in speech])
            speakers = [vector.clone() for vector in vectors.cpu()]
        prompts = []
        for tokens, mel, speaker in zip(rows, mels, speakers, strict=True):
            count = min(len(tokens), len(mel) // FRAMES_PER_TOKEN)
            prompts.append(Prompt(tokens[:count], mel[: FRAMES_PER_TOKEN * count], speaker))
        return prompts

    def prepared(self, audio: Audio) -> _PreparedClip:
        if isinstance(audio, _PreparedClip):
            return audio
        mel = prompt_mel(torch.from_numpy(audio.at(SAMPLE_RATE)), self._config.mel_max_hz)
        speech = torch.from_numpy(audio.at(SPEECH_RATE))
        return _PreparedClip(audio.samples, audio.rate, speech, mel)


def _note_slow_network(path: Path, usual: str, reason: str) -> None:
    logger.log(
        logging.WARNING if path.stat().st_size > _SMALL_NETWORK_BYTES else logging.DEBUG,
        "%s takes one clip at a time, on the CPU. It is not the usual %s: %s.",
        *(path, usual, reason),
    )


def _load_onnx(path: Path) -> onnxruntime.InferenceSession:
    required(path)
    try:
        return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"{path} does not load ({error}). Download it again.") from error


def _run_onnx(network: onnxruntime.InferenceSession, *inputs: np.ndarray) -> Tensor:
    """Feed by position, as CosyVoice does, and flatten the first output."""
    feed = {slot.name: value for slot, value in zip(network.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(network.run(None, feed)[0]).flatten()
