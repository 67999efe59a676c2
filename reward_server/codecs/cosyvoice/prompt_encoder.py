"""A recording to a prompt: the folder's speech tokenizer and CAM++, and the mel."""

from __future__ import annotations

import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from reward_server.audio.features import RECOGNISER_RATE, kaldi_fbank, prompt_mel, whisper_log_mel
from reward_server.codecs.cosyvoice.config import FRAMES_PER_TOKEN, SAMPLE_RATE, read_config
from reward_server.codecs.prompt import Prompt
from reward_server.errors import InputError
from reward_server.files.audio import Audio

ENCODER_FILES = ("speech_tokenizer_v2.onnx", "campplus.onnx")


class PromptEncoder:
    """Runs on the CPU: each prompt is encoded once and then cached."""

    def __init__(self, folder: Path) -> None:
        self._config = read_config(folder)
        self._paths = [folder / name for name in ENCODER_FILES]
        for path in self._paths:
            if not path.is_file():
                raise InputError(f"{path} is missing. Download the model's whole folder.")

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two folders only if they encode every recording alike."""
        digest = hashlib.sha256(repr(self._config.mel_max_hz).encode())
        for path in self._paths:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    @cached_property
    def _networks(self) -> list[onnxruntime.InferenceSession]:
        networks = []
        for path in self._paths:
            try:
                networks.append(
                    onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
                )
            except Exception as error:  # onnxruntime's errors share no base class
                raise InputError(f"{path} does not load ({error}). Download it again.") from error
        return networks

    def speaker(self, speech: torch.Tensor) -> torch.Tensor:
        """[samples] at 16 kHz to [192]."""
        fbank = kaldi_fbank(speech)
        return _run(self._networks[1], (fbank - fbank.mean(dim=0))[None].numpy()).float()

    def __call__(self, audio: Audio) -> Prompt:
        speech = torch.from_numpy(audio.at(RECOGNISER_RATE))
        log_mel = whisper_log_mel(speech, 128)[None].numpy()
        frames = np.array([log_mel.shape[2]], dtype=np.int32)
        tokens = _run(self._networks[0], log_mel, frames).long()
        mel = prompt_mel(torch.from_numpy(audio.at(SAMPLE_RATE)), self._config.mel_max_hz)
        count = min(len(tokens), len(mel) // FRAMES_PER_TOKEN)
        return Prompt(tokens[:count], mel[: FRAMES_PER_TOKEN * count], self.speaker(speech))


def _run(network: onnxruntime.InferenceSession, *inputs: np.ndarray) -> torch.Tensor:
    """Feed by position, as CosyVoice does, and flatten the first output."""
    feed = {slot.name: value for slot, value in zip(network.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(network.run(None, feed)[0]).flatten()
