"""Spark-TTS's prompts, and its policy, which is a stock Qwen2 as released."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, Qwen2ForCausalLM

from reward_server.errors import InputError
from reward_server.families import END_OF_TEXT
from reward_server.families.spark import SPARK
from reward_server.files import check_tensors, read_safetensors
from reward_server.text import END_OF_INSTRUCTION
from training.policy.policy import (
    MINI_BACKBONE,
    Policy,
    copy_losslessly,
    read_backbone_config,
    read_weights,
)
from training.policy.prompt_format import Conditioning, PromptFormat
from training.policy.sampling import Sampling

SPARK_SAMPLING = Sampling(temperature=0.8, top_p=0.95, top_k=50)  # It is fixed in its own code.
_HEAD = "lm_head.weight"
_TABLE = "model.embed_tokens.weight"


class SparkFormat(PromptFormat):
    """The text, and then a voice's global tokens to clone or a style to make a voice up in."""

    family = SPARK
    marker_token = "<|bicodec_global_0|>"
    needs_voice = makes_voices = can_finetune = True
    _MAX_TOKENS = 3000

    def _writable_and_ends(self, added_ids: dict[str, int]) -> tuple[list[int], list[int]]:
        vocabulary = self.vocabulary
        writable = [
            id_
            for id_, speech_id in sorted(self._speech_ids.items())
            if speech_id < len(vocabulary.spellings) and speech_id != vocabulary.not_speech
        ]
        end_tokens = (*vocabulary.stops, END_OF_TEXT)
        return writable, [added_ids[token] for token in end_tokens if token in added_ids]

    @classmethod
    def check_conditioning(cls, conditioning: Conditioning) -> None:
        if conditioning.instruction:
            raise InputError("Spark-TTS takes no instruction.")

    def _prompt_parts(self, text: str, conditioning: Conditioning) -> list[str]:
        self.check_conditioning(conditioning)
        _, _, text = text.rpartition(END_OF_INSTRUCTION)
        style, voice = conditioning.style, conditioning.voice
        if style is not None:
            return [
                f"<|task_controllable_tts|><|start_content|>{text}<|end_content|>"
                f"<|start_style_label|><|gender_{style.gender}|><|pitch_label_{style.pitch}|>"
                f"<|speed_label_{style.speed}|><|end_style_label|>"
            ]
        if voice is None:
            raise InputError("Spark-TTS needs a voice to clone, or a style to make one up in.")
        speaker_ids = self.vocabulary.codes + voice.speaker  # Voice tokens follow the codes.
        speaker = self._spell(speaker_ids.tolist())
        speech = ""
        if conditioning.transcript:
            speech = "<|start_semantic_token|>" + self._spell(voice.tokens.tolist())
        return [
            f"<|task_tts|><|start_content|>{conditioning.transcript}{text}<|end_content|>"
            f"<|start_global_token|>{speaker}<|end_global_token|>{speech}"
        ]

    def completion_ids(self, codes: Iterable[int]) -> list[int]:
        *speech, stop = super().completion_ids(codes)
        start, end = self._semantic_marks
        return [*start, *speech, *end, stop]

    @cached_property
    def _semantic_marks(self) -> list[list[int]]:
        ids = self.tokenizer.get_added_vocab()
        marks = (f"<|{edge}_semantic_token|>" for edge in ("start", "end"))
        return [[ids[mark]] if mark in ids else [] for mark in marks]

    def token_limits(self, text: str) -> tuple[int, int]:
        return 0, self._MAX_TOKENS


class SparkPolicy(Policy):
    """The policy of Spark-TTS, whose released `LLM/` is already a Hugging Face folder."""

    format_class = SparkFormat
    files = ("LLM/*",)
    other_policies = ("LLM/model-*.safetensors", "LLM/*.index.json", "LLM/pytorch_model*")

    @classmethod
    def from_released(cls, folder: Path, checkpoint: Path | None, base: str) -> Policy:
        if checkpoint:
            raise InputError(f"{checkpoint} is a .pt file, but a Spark-TTS policy is a folder.")
        llm = folder / "LLM"
        read_backbone_config(llm)  # For a missing folder, this has the clearest error.
        return cls.from_hugging_face(llm, SparkFormat.read(llm), base)

    @classmethod
    def from_hugging_face(cls, folder: Path, prompt_format: PromptFormat, base: str) -> Policy:
        config = read_backbone_config(folder)
        state = read_weights(folder)
        with torch.device("meta"):
            expected = Qwen2ForCausalLM(config).state_dict()
        if config.tie_word_embeddings:
            del expected[_HEAD]
            state.pop(_HEAD, None)
        check_tensors(state, expected, folder)
        model = Qwen2ForCausalLM.from_pretrained(
            None, config=config, state_dict=state, dtype=torch.float32
        )
        model.generation_config = GenerationConfig(
            do_sample=True,
            temperature=SPARK_SAMPLING.temperature,
            top_p=SPARK_SAMPLING.top_p,
            top_k=SPARK_SAMPLING.top_k,
            eos_token_id=prompt_format.ends,
        )
        return cls(model, prompt_format, base)

    @classmethod
    def tokenizer_like_released(cls) -> Any:
        tokenizer = SparkFormat.read_tokenizer(MINI_BACKBONE)
        parts = ("content", "global_token")
        marks = [f"<|{edge}_{part}|>" for edge in ("start", "end") for part in parts]
        tokenizer.add_tokens([*SPARK.vocabulary.spellings, *marks])
        return tokenizer

    @classmethod
    def served_sampling(cls, model: str, hub: str) -> Sampling:
        return SPARK_SAMPLING

    def _released_state(self, folder: Path) -> dict[str, Tensor]:
        released = read_safetensors(folder / SPARK.policy_weights)
        state = dict(self.model.state_dict())
        if _HEAD not in released:  # It is tied to the table.
            del state[_HEAD]
        check_tensors(state, released, f"the policy, for {folder},")
        return copy_losslessly(state, released[_TABLE].dtype)
