"""A recording to Spark-TTS's semantic and global tokens."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from reward_server.audio.io import Audio
from reward_server.console.logs import quiet_transformers
from reward_server.errors import InputError
from reward_server.families.prompt import Prompt, fingerprint_of, repeated, without_tf32
from reward_server.families.spark.checkpoint import WEIGHTS_FILE, load_checkpoint
from reward_server.families.spark.config import BICODEC_SAMPLE_RATE, SAMPLES_PER_TOKEN, read_config
from reward_server.families.spark.decoder import BiCodecDecoder
from reward_server.families.spark.speaker import SpeakerVector
from reward_server.families.spark.tokenizer import BiCodecTokenizer
from reward_server.files.checkpoints import required
from reward_server.files.tagged_yaml import read_tagged_yaml

WAV2VEC2_FOLDER = "wav2vec2-large-xlsr-53"
MIXED_LAYERS = (11, 14, 16)  # the hidden states of wav2vec2 whose mean is tokenized
_AT_ONCE = 32  # clips, of which only the speaker is wanted
_LOAD_ERRORS = (OSError, ValueError, RuntimeError, pickle.UnpicklingError, SafetensorError)


class SparkEncoder:
    """The `PromptEncoder` of Spark-TTS.

    It encodes one clip at a time, in fp32, since padding or rounding would change the tokens.
    """

    def __init__(self, folder: Path, device: torch.device | None = None) -> None:
        self._folder = folder
        self._device = device or torch.device("cpu")
        self._config = read_config(folder)
        options = read_tagged_yaml(folder / "config.yaml")
        self._normalises_volume = bool(options.get("volume_normalize", True))
        samples = int(BICODEC_SAMPLE_RATE * options.get("ref_segment_duration", 6))
        self._reference_samples = samples - samples % SAMPLES_PER_TOKEN

    @cached_property
    def fingerprint(self) -> str:
        files = [
            path
            for path in sorted((self._folder / WAV2VEC2_FOLDER).glob("*"))
            if path.is_file() and path.suffix in (".json", ".bin", ".safetensors")
        ]
        settings = self._config, self._normalises_volume, self._reference_samples
        return fingerprint_of(settings, [self._folder / WEIGHTS_FILE, *files])

    @cached_property
    def _tokenizer(self) -> BiCodecTokenizer:
        # Building a network draws random numbers, and a trainer may share the generator.
        with torch.random.fork_rng(devices=[]):
            tokenizer = BiCodecTokenizer(self._config)
        load_checkpoint(tokenizer, self._folder)
        return tokenizer.to(self._device)

    @cached_property
    def _speaker_vector(self) -> SpeakerVector:
        with torch.random.fork_rng(devices=[]):
            return BiCodecDecoder.load(self._folder).speaker.to(self._device)

    @cached_property
    def _wav2vec2(self) -> tuple[Any, Any]:
        """The feature extractor, and the model without the layers whose output is not used."""
        import transformers

        folder = required(self._folder / WAV2VEC2_FOLDER / "config.json").parent
        transformers.logging.disable_progress_bar()
        try:
            with quiet_transformers():  # it lists the pretraining heads that it leaves out
                extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(folder)
                loaded: Any = transformers.Wav2Vec2Model.from_pretrained(
                    folder, dtype=torch.float32, output_loading_info=True
                )
        except _LOAD_ERRORS as error:
            raise InputError(f"Cannot load {folder}: {error}. Download it again.") from error
        model, report = loaded
        missing = sorted(set(report["missing_keys"]) - {"masked_spec_embed"})
        if missing:
            raise InputError(f"{folder} lacks {missing[0]}. Download it again.")
        model.encoder.layers = model.encoder.layers[: max(MIXED_LAYERS) + 1]
        return extractor, model.eval().to(self._device)

    @torch.inference_mode()
    def features(self, speech: Tensor) -> Tensor:
        """Map [samples] to wav2vec2's features [frames, width]."""
        extractor, model = self._wav2vec2
        values = extractor(speech.numpy(), sampling_rate=BICODEC_SAMPLE_RATE, return_tensors="pt")
        # wav2vec2 draws a number for each layer even when it drops none.
        with without_tf32(), torch.random.fork_rng(devices=[]):
            states = model(values.input_values.to(self._device), output_hidden_states=True)
        return torch.stack([states.hidden_states[layer][0] for layer in MIXED_LAYERS]).mean(0)

    @torch.inference_mode()
    def tokens(self, speech: Tensor) -> Tensor:
        return self._tokenizer.semantic_tokens(self.features(speech)).cpu()

    @torch.inference_mode()
    def speaker(self, speech: Tensor) -> Tensor:
        """Return the global tokens of the clip, repeated or cut to the reference length of 6 s."""
        reference = repeated(speech, self._reference_samples)
        with without_tf32():
            return self._tokenizer.global_tokens(reference.to(self._device)).cpu()

    @torch.inference_mode()
    def speaker_vectors(self, clips: Sequence[Tensor]) -> Tensor:
        """Return the vectors that the decoder makes of the clips' global tokens."""
        references = torch.stack([repeated(clip, self._reference_samples) for clip in clips])
        with without_tf32():
            tokens = [self._tokenizer.global_tokens(part) for part in references.split(_AT_ONCE)]
        return self._speaker_vector(torch.cat(tokens))

    @torch.inference_mode()
    def vector_of(self, speaker: Tensor) -> Tensor:
        return self._speaker_vector(speaker[None].to(self._device))[0]

    def __call__(self, audio: Audio) -> Prompt:
        samples = audio.at(BICODEC_SAMPLE_RATE)
        if self._normalises_volume:
            samples = normalise_volume(samples)
        speech = torch.from_numpy(samples)
        return Prompt(self.tokens(speech), torch.zeros(0), self.speaker(speech))


def normalise_volume(samples: np.ndarray) -> np.ndarray:
    """Scale a clip as Spark-TTS does, so that the loudest tenth of audible samples averages 0.2."""
    magnitudes = np.sort(np.abs(samples))
    peak = magnitudes[-1]
    gain = 0.1 / max(peak, 1e-3) if peak < 0.1 else 1.0
    audible = magnitudes[magnitudes > 0.01]  # as they were before that gain
    if len(audible) > 10:
        loud = audible[int(0.9 * len(audible)) : int(0.99 * len(audible))].mean()
        gain = min(gain * np.clip(0.2 / loud, 0.1, 10), 1 / peak)
    return (samples * gain).astype(np.float32)
