"""Qwen3-TTS's policy, from its released folder and back."""

from __future__ import annotations

import itertools
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from reward_server.errors import InputError
from reward_server.families import Family, model_family, model_folder
from reward_server.families.qwen3_tts.config import (
    CODEBOOKS,
    MODEL_CONFIG,
    STOP_CODE,
    WEIGHTS_FILE,
    check_supported,
    read_model_config,
)
from reward_server.families.qwen3_tts.prompt_encoder import SPEAKER_PREFIX, FrameEncoder
from reward_server.files import check_tensors, read_json, read_safetensors, write_json
from training.policy.named_voices import NAMED_VOICES, VOICE_FILES, read_named_voices
from training.policy.policy import MINI_BACKBONE, Policy, copy_losslessly, read_weights
from training.policy.prompt_format import PromptFormat
from training.policy.qwen3_tts.model import Talker, TalkerConfig
from training.policy.qwen3_tts.prompt_format import TwoTrackFormat
from training.policy.qwen3_tts.sizes import released_config
from training.policy.sampling import Sampling

GENERATION_CONFIG = "generation_config.json"
_MAKERS_SAMPLING = {"temperature": 0.9, "top_p": 1.0, "top_k": 50}
_CODEC_TABLE = "talker.model.codec_embedding.weight"
_FIRST_VOICE_ROW = 3000  # of that table, where the makers put a fine-tuned speaker
# From our name for a tensor to the released one. `{}` stands for each of the later codebooks.
_RENAMES = (
    (r"^model\.embed_tokens\.", "model.codec_embedding."),
    (r"^lm_head\.", "codec_head."),
    (r"^text\.table", "model.text_embedding.weight"),
    (r"^text\.", "text_projection."),
    (r"^predictor\.embed_tokens\.", "code_predictor.model.codec_embedding.{}."),
    (r"^predictor\.lm_head\.", "code_predictor.lm_head.{}."),
    (r"^predictor\.narrow\.", "code_predictor.small_to_mtp_projection."),
    (r"^predictor\.", "code_predictor.model."),
    (r"^", "talker."),
)


class TalkerPolicy(Policy):
    """The talker and its code predictor. The speaker network stays with the base model."""

    format_class = TwoTrackFormat
    model_type = TalkerConfig.model_type
    files = (
        *(MODEL_CONFIG, GENERATION_CONFIG, WEIGHTS_FILE),
        *("tokenizer*.json", "vocab.json", "merges.txt"),
    )

    @classmethod
    def for_family(cls, family: Family) -> type[Policy]:
        own = {"family": family, "can_finetune": not family.has_own_voices}
        own_format = type("OwnFormat", (TwoTrackFormat,), own)
        return type("OwnPolicy", (cls,), {"format_class": own_format})

    @classmethod
    def from_released(cls, folder: Path, checkpoint: Path | None, base: str) -> Policy:
        if checkpoint:
            raise InputError(f"{checkpoint} is a .pt file, but a Qwen3-TTS policy is a folder.")
        config = _read_config(folder)
        state = read_safetensors(folder / WEIGHTS_FILE)
        state = {key: tensor for key, tensor in state.items() if not key.startswith(SPEAKER_PREFIX)}
        expected = _expected_tensors(config)
        check_tensors(state, released_tensors(expected), folder / WEIGHTS_FILE)
        parts = {name: [state[key] for key in _released_keys(name)] for name in expected}
        own = {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in parts.items()}
        tokenizer = TwoTrackFormat.read_tokenizer(folder)
        prompt_format = TwoTrackFormat(tokenizer, config.released, config.non_streaming_mode)
        return cls(_loaded(config, own), prompt_format, base)

    @classmethod
    def from_hugging_face(cls, folder: Path, prompt_format: PromptFormat, base: str) -> Policy:
        config = TalkerConfig.from_json_file(folder / MODEL_CONFIG)
        state = read_weights(folder)
        check_tensors(state, _expected_tensors(config), folder)
        return cls(_loaded(config, state), prompt_format, base)

    @classmethod
    def random(cls, name: str, device: torch.device) -> Policy:
        tokenizer = TwoTrackFormat.read_tokenizer(MINI_BACKBONE)
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"])
        released = released_config(name)
        config = TalkerConfig.of(released, later_sampling=_MAKERS_SAMPLING, non_streaming_mode=None)
        with device:
            model = Talker(config).eval()
        model.lm_head.weight.data[STOP_CODE] = 0  # It is then hardly ever among the likeliest.
        return cls(model, TwoTrackFormat(tokenizer, released, None), name)

    @classmethod
    def served_sampling(cls, model: str, hub: str) -> Sampling:
        settings = _generation_settings(model_folder(model, [GENERATION_CONFIG], hub))
        penalty = settings.get("repetition_penalty", 1.05)
        return Sampling(**_sampling(settings, "", "do_sample"), repetition_penalty=penalty)

    def check_fits(self, model: str, hub: str) -> None:
        """A voice is known by its number among the model's, so both must have the same ones."""
        super().check_fits(model, hub)
        own, other = self.prompt_format.family, model_family(model, hub)
        if (own.has_own_voices, own.own_voices()) != (other.has_own_voices, other.own_voices()):
            raise InputError(
                f"{model} has other voices than the policy. Give the one it came from."
            )

    def with_layout(self, layout: str) -> Policy:
        config = self.model.config
        config.non_streaming_mode = layout == "whole"
        own = TwoTrackFormat(self.prompt_format.tokenizer, config.released, layout == "whole")
        return replace(self, prompt_format=own)

    def _released_state(self, folder: Path) -> dict[str, Tensor]:
        released = read_safetensors(folder / WEIGHTS_FILE)
        state = released_tensors(self.model.state_dict())
        speaker = {key: each for key, each in released.items() if key.startswith(SPEAKER_PREFIX)}
        check_tensors(state | speaker, released, f"the policy, for {folder},")
        if self._voice_names:  # The export becomes a CustomVoice model, with no speaker network.
            assert self.source is not None
            if not speaker:
                raise InputError(
                    f"{folder} cannot encode the policy's voices. Give its Base model."
                )
            table, speaker = state[_CODEC_TABLE].clone(), {}
            voices = read_named_voices(self.source, FrameEncoder(folder))
            for row, voice in enumerate(voices, _FIRST_VOICE_ROW):
                table[row] = voice.prompt.speaker
            state[_CODEC_TABLE] = table
        return copy_losslessly(state, released[_CODEC_TABLE].dtype) | speaker

    @property
    def _voice_names(self) -> list[str]:
        """The makers' code looks a name up in lower case."""
        clips = sorted(self.source.glob(VOICE_FILES[0])) if self.source else []
        return [clip.stem.lower() for clip in clips]

    def _complete_export(self, folder: Path) -> None:
        mode = self.model.config.non_streaming_mode
        if names := self._voice_names:
            config = read_model_config(folder)
            config["tts_model_type"] = "custom_voice"
            config["talker_config"]["spk_id"] = dict(zip(names, itertools.count(_FIRST_VOICE_ROW)))
            config["talker_config"]["spk_is_dialect"] = dict.fromkeys(names, False)
            write_json(folder / MODEL_CONFIG, config)
            shutil.rmtree(folder / NAMED_VOICES)
            mode = bool(mode)  # A Base model's default is not a CustomVoice model's.
        if mode is not None:  # The makers' code takes it as an argument, and ignores this entry.
            settings = _generation_settings(folder) | {"non_streaming_mode": mode}
            write_json(folder / GENERATION_CONFIG, settings)


def _read_config(folder: Path) -> Any:
    path, released = folder / MODEL_CONFIG, read_model_config(folder)
    settings = _generation_settings(folder)
    mode = settings.get("non_streaming_mode")
    if not isinstance(mode, bool | None):
        raise InputError(f"{folder / GENERATION_CONFIG}: non_streaming_mode must be true or false.")
    try:
        talker = released["talker_config"]
        predictor = talker["code_predictor_config"]
        for part in (talker, predictor):
            check_supported(
                path,
                ("hidden_act", part["hidden_act"], "silu"),
                ("use_sliding_window", part.get("use_sliding_window", False), False),
                (
                    "rope_type",
                    (part.get("rope_scaling") or {}).get("rope_type", "default"),
                    "default",
                ),
            )
        later = _sampling(settings, "subtalker_", "subtalker_dosample")
        return TalkerConfig.of(released, later_sampling=later, non_streaming_mode=mode)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} has no {error} entry. Use the file as released.") from error


def _generation_settings(folder: Path) -> dict[str, Any]:
    if not (folder / GENERATION_CONFIG).is_file():
        raise InputError(f"{folder / GENERATION_CONFIG} is missing. Download the whole folder.")
    return read_json(folder / GENERATION_CONFIG)


def _sampling(settings: Mapping[str, Any], prefix: str, switch: str) -> dict[str, Any]:
    values = {key: settings.get(prefix + key, usual) for key, usual in _MAKERS_SAMPLING.items()}
    return values if settings.get(switch, True) else values | {"top_k": 1}


def _released_keys(name: str) -> list[str]:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return [name.format(book) for book in range(CODEBOOKS - 1)] if "{}" in name else [name]


def released_tensors(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    released: dict[str, Tensor] = {}
    for name, tensor in state.items():
        keys = _released_keys(name)
        released.update(zip(keys, tensor.chunk(len(keys)), strict=True))
    return released


def _expected_tensors(config: Any) -> dict[str, Tensor]:
    with torch.device("meta"):
        return Talker(config).state_dict()


def _loaded(config: Any, state: dict[str, Tensor]) -> Talker:
    model = Talker.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)
    model.generation_config = GenerationConfig()
    return model
