"""A recording to Qwen3-TTS's frames, by Mimi, and to its speaker's vector."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reward_server.audio.io import SPEECH_RATE, Audio
from reward_server.audio.resample import resample
from reward_server.console.logs import quiet_transformers
from reward_server.errors import InputError
from reward_server.families.prompt import Prompt, fingerprint_of, long_enough, without_tf32
from reward_server.families.qwen3_tts.config import (
    CODEBOOKS,
    CODEC_CONFIG,
    CODEC_SAMPLE_RATE,
    CODEC_WEIGHTS,
    WEIGHTS_FILE,
    read_model_config,
)
from reward_server.families.qwen3_tts.speaker import EcapaTdnn
from reward_server.files.bounded_json import read_json
from reward_server.files.checkpoints import check_tensors, read_safetensors
from reward_server.files.digests import bytes_digest

SPEAKER_PREFIX = "speaker_encoder."
_MIMI_DECODER = ("decoder", "upsample")  # which the codec lacks, since it has its own


class FrameEncoder:
    """The `PromptEncoder` of Qwen3-TTS. It takes one clip at a time, in fp32.

    Only a Base model has a speaker network. The prompts of any other have no speaker.
    """

    sample_rate = CODEC_SAMPLE_RATE  # A recording must not be brought below it on its way here.

    def __init__(self, folder: Path, device: torch.device | None = None) -> None:
        self._folder = folder
        self._device = device or torch.device("cpu")
        self._config = read_model_config(folder)
        self._has_speakers = self._config["tts_model_type"] == "base"

    @cached_property
    def fingerprint(self) -> str:
        files = [self._folder / CODEC_CONFIG, self._folder / CODEC_WEIGHTS]
        return fingerprint_of(speaker_digest(self._folder), files)

    @cached_property
    def _mimi(self) -> Any:
        from transformers import MimiConfig, MimiModel, logging

        logging.disable_progress_bar()
        config = MimiConfig(**read_json(self._folder / CODEC_CONFIG).get("encoder_config", {}))
        path = self._folder / CODEC_WEIGHTS
        loaded: Any
        with torch.random.fork_rng(devices=[]), quiet_transformers():
            loaded = MimiModel.from_pretrained(
                None,
                config=config,
                state_dict=read_safetensors(path, "encoder."),
                dtype=torch.float32,
                attn_implementation="sdpa",  # The file could name a repository of kernels.
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        mimi, report = loaded
        missing = [key for key in report["missing_keys"] if not key.startswith(_MIMI_DECODER)]
        misshapen = [key for key, *_ in report["mismatched_keys"]]
        if stray := sorted([*missing, *misshapen, *report["unexpected_keys"]]):
            raise InputError(f"The encoder in {path} does not fit its configuration: {stray[0]}.")
        return mimi.eval().to(self._device)

    @cached_property
    def _speaker_network(self) -> EcapaTdnn:
        if not self._has_speakers:
            raise InputError(
                f"{self._folder} has no speaker network, since it is not a Base model. Name one "
                "in the reward file, as terms.speaker.model."
            )
        with torch.random.fork_rng(devices=[]):  # A trainer may share the generator.
            network = EcapaTdnn(**self._config.get("speaker_encoder_config") or {})
        state = read_safetensors(self._folder / WEIGHTS_FILE, SPEAKER_PREFIX)
        check_tensors(state, network.state_dict(), self._folder / WEIGHTS_FILE)
        network.load_state_dict(state)
        return network.to(self._device)

    def __call__(self, audio: Audio) -> Prompt:
        """The clip keeps its band up to 12 kHz, which 16 kHz speech would have lost."""
        clip = torch.from_numpy(audio.at(CODEC_SAMPLE_RATE)).to(self._device)
        speaker = self._vector(clip).cpu() if self._has_speakers else torch.zeros(0)
        return Prompt(self._frames(clip), torch.zeros(0), speaker)

    def tokens(self, speech: Tensor) -> Tensor:
        return self._frames(self._at_own_rate(speech))

    def speaker(self, speech: Tensor) -> Tensor:
        return self.speaker_vectors([speech])[0].cpu()

    def speaker_vectors(self, clips: Sequence[Tensor]) -> Tensor:
        return torch.stack([self._vector(self._at_own_rate(long_enough(clip))) for clip in clips])

    def vector_of(self, speaker: Tensor) -> Tensor:
        return speaker.to(self._device)

    def _at_own_rate(self, speech: Tensor) -> Tensor:
        return resample(speech.to(self._device), SPEECH_RATE, CODEC_SAMPLE_RATE)

    def _frames(self, clip: Tensor) -> Tensor:
        mimi = self._mimi
        with torch.inference_mode(), without_tf32():
            codes = mimi.encode(clip[None, None], num_quantizers=CODEBOOKS).audio_codes
        return codes[0].T.contiguous().cpu()

    def _vector(self, clip: Tensor) -> Tensor:
        network = self._speaker_network
        with torch.inference_mode(), without_tf32():
            return network(clip)


def speaker_digest(folder: Path) -> str:
    """Hash the speaker network's values, in whichever type they are stored."""
    state = read_safetensors(folder / WEIGHTS_FILE, SPEAKER_PREFIX)
    return bytes_digest(b"".join(state[key].float().numpy().tobytes() for key in sorted(state)))
