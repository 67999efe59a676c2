"""The two configurations of a Qwen3-TTS folder: the model's own, and its codec's."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from reward_server.errors import InputError
from reward_server.files.bounded_json import read_json

MODEL_CONFIG = "config.json"
WEIGHTS_FILE = "model.safetensors"  # of the policy, and of any speaker network
CODEC_CONFIG = "speech_tokenizer/config.json"
CODEC_WEIGHTS = "speech_tokenizer/model.safetensors"

CODEC_SAMPLE_RATE = 24000
FRAME_SAMPLES = 1920
# The steps by which the decoder raises the rate, from frames to samples.
DOUBLINGS = (2, 2)
RATES = (8, 5, 4, 3)
FRAMES_A_SECOND = CODEC_SAMPLE_RATE / FRAME_SAMPLES
CODEBOOKS = 16
CODES = 2048  # in each
STOP_CODE = 2150
MODEL_TYPES = ("base", "custom_voice", "voice_design")


@dataclass(frozen=True)
class CodecSizes:
    """The decoder's sizes, under the makers' names. The defaults are those of the release."""

    codebook_dim: int = 512
    latent_dim: int = 1024
    hidden_size: int = 512
    intermediate_size: int = 1024
    num_hidden_layers: int = 8
    num_attention_heads: int = 16
    head_dim: int = 64
    sliding_window: int = 72
    rope_theta: float = 10000
    rms_norm_eps: float = 1e-5
    decoder_dim: int = 1536

    @classmethod
    def read(cls, folder: Path) -> CodecSizes:
        path = folder / CODEC_CONFIG
        config = _read(path)
        try:
            part = config["decoder_config"]
            check_supported(
                path,
                ("output_sample_rate", config["output_sample_rate"], CODEC_SAMPLE_RATE),
                ("num_quantizers", part["num_quantizers"], CODEBOOKS),
                ("codebook_size", part["codebook_size"], CODES),
                ("upsampling_ratios", part["upsampling_ratios"], list(DOUBLINGS)),
                ("upsample_rates", part["upsample_rates"], list(RATES)),
                ("num_key_value_heads", part["num_key_value_heads"], part["num_attention_heads"]),
                ("hidden_act", part.get("hidden_act", "silu"), "silu"),
                ("rope_scaling", part.get("rope_scaling"), None),
            )
            return cls(**{field.name: part[field.name] for field in fields(cls)})
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} has no {error} entry. Use the file as released.") from error


def read_model_config(folder: Path) -> dict[str, Any]:
    path = folder / MODEL_CONFIG
    config = _read(path)
    talker = config.get("talker_config")
    if not isinstance(talker, dict) or config.get("tts_model_type") not in MODEL_TYPES:
        raise InputError(
            f"{path} is not Qwen3-TTS's: it needs a talker_config, and as its tts_model_type one "
            f"of {', '.join(MODEL_TYPES)}."
        )
    check_supported(
        path,
        ("num_code_groups", talker.get("num_code_groups"), CODEBOOKS),
        ("codec_eos_token_id", talker.get("codec_eos_token_id"), STOP_CODE),
    )
    return config


def check_supported(path: Path, *settings: tuple[str, Any, Any]) -> None:
    """Take each setting's name, its value in the file, and the only one that is implemented."""
    for name, found, supported in settings:
        if found != supported:
            raise InputError(f"{path}: {name} is {found!r}, but only {supported!r} is supported.")


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Download the model's whole folder.")
    config = read_json(path)
    return config if isinstance(config, dict) else {}
