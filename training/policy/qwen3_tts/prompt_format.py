"""Qwen3-TTS's prompts, which have a track of text and a track of codes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from reward_server.errors import InputError
from reward_server.families import Prompt
from reward_server.families.qwen3_tts import QWEN3_TTS, Qwen3TtsFamily
from reward_server.families.qwen3_tts.config import CODEBOOKS, CODES, STOP_CODE
from reward_server.files import read_json
from reward_server.language_names import language_code
from reward_server.records import Token
from reward_server.text import END_OF_INSTRUCTION
from training.policy.frames import NO_CODE, Frame, FramePrompt
from training.policy.prompt_format import Conditioning, PromptFormat

_FEWEST_FRAMES = 2
_NO_INSTRUCTIONS = (
    "This model takes no instruction. Of Qwen3-TTS's, only CustomVoice and VoiceDesign at 1.7B do."
)
_LANGUAGE_NAMES = {
    **{"zh": "chinese", "en": "english", "ja": "japanese", "ko": "korean", "de": "german"},
    **{"fr": "french", "ru": "russian", "pt": "portuguese", "es": "spanish", "it": "italian"},
}


class TwoTrackFormat(PromptFormat):
    """Any instruction, the language, the speaker, and then the text in one of two layouts.

    The whole text may come before the first frame, or else a token of it comes with each frame.
    As in the makers' code, the second is the default of a Base model alone.
    """

    family: Qwen3TtsFamily = QWEN3_TTS
    needs_voice = True
    named_voice_layout = "whole"

    def __init__(
        self, tokenizer: Any, released: dict[str, Any], non_streaming_mode: bool | None
    ) -> None:
        self.tokenizer = tokenizer
        self.family = QWEN3_TTS.of_config(released)
        self.vocabulary = self.family.vocabulary
        self.can_finetune = not self.family.has_own_voices
        self.first_speech_id = 0
        self.writable, self.ends = [*range(CODES), STOP_CODE], [STOP_CODE]
        self.legal = [self.writable]
        self._released, self._talker = released, released["talker_config"]
        self._streams_text = not (
            self.family.has_own_voices if non_streaming_mode is None else non_streaming_mode
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = read_json(folder / "config.json")
        return cls(cls.read_tokenizer(folder), config["released"], config["non_streaming_mode"])

    @classmethod
    def check_conditioning(cls, conditioning: Conditioning) -> None:
        if conditioning.style is not None:
            raise InputError("Qwen3-TTS takes no style. Give a VoiceDesign model an instruction.")
        if conditioning.instruction and not cls.family.takes_instructions:
            raise InputError(_NO_INSTRUCTIONS)

    def prompt_ids(self, text: str, conditioning: Conditioning) -> FramePrompt:
        inline, _, text = text.rpartition(END_OF_INSTRUCTION)
        instruction = conditioning.instruction or inline
        self.check_conditioning(Conditioning(style=conditioning.style))
        if instruction and not self.family.takes_instructions:
            raise InputError(_NO_INSTRUCTIONS)
        encode, talker = self.tokenizer.encode, self._talker
        pad, bos, eos = (self._released[f"tts_{n}_token_id"] for n in ("pad", "bos", "eos"))

        opening = f"<|im_start|>user\n{instruction}<|im_end|>\n" if instruction else ""
        texts = encode(f"{opening}<|im_start|>assistant\n")
        codes: list[Sequence[int]] = [[] for _ in texts]
        speaker = self._speaker(conditioning.voice)
        codes += [[marker] for marker in self._thought(conditioning.language, speaker)]
        vectors = {len(codes): speaker} if isinstance(speaker, Tensor) else {}
        if speaker is not None:
            codes.append([talker["spk_id"][speaker]] if isinstance(speaker, str) else [])
        texts += [*[pad] * (len(codes) - len(texts)), bos]
        codes.append([talker["codec_pad_id"]])

        words, speech = [*encode(text), eos], [[talker["codec_bos_id"]]]
        if self._continues(conditioning):
            assert conditioning.voice is not None
            words = encode(conditioning.transcript) + words
            speech += conditioning.voice.tokens.tolist()
        if not self._streams_text:
            texts += words
            codes += [[talker["codec_pad_id"]]] * len(words)
            words = []
        texts += itertools.islice(itertools.chain(words, itertools.repeat(pad)), len(speech))
        table = np.array([[*row, *[NO_CODE] * (CODEBOOKS - len(row))] for row in codes + speech])
        return FramePrompt(texts, table, vectors, [*words[len(speech) :], pad])

    def prompt(self, text: str, conditioning: Conditioning) -> str:
        raise InputError("Qwen3-TTS's prompts and frames cannot be written as text.")

    def decoder_voice(self, voice: Prompt, conditioning: Conditioning) -> Prompt:
        return voice if self._continues(conditioning) else voice.speaker_alone()

    def token_limits(self, text: str) -> tuple[int, int]:
        return _FEWEST_FRAMES, super().token_limits(text)[1]

    def completion_ids(self, codes: Iterable[Token]) -> list[int]:
        return [*map(Frame.of, codes), STOP_CODE]

    def speech_ids(self, ids: Iterable[int]) -> list[Token]:
        return [id_.codes if isinstance(id_, Frame) else (id_,) for id_ in ids]

    def _continues(self, conditioning: Conditioning) -> bool:
        voice = conditioning.voice
        return bool(conditioning.transcript and voice is not None and len(voice.tokens))

    def _speaker(self, voice: Prompt | None) -> Tensor | str | None:
        """Return a clip's vector, or the name of one of the model's voices if it has any."""
        is_clip = voice is not None and voice.speaker.is_floating_point()
        if self.family.has_own_voices:
            if is_clip:
                raise InputError(
                    "Only a Base model of Qwen3-TTS can clone a clip. Leave out the prompts, and "
                    f"use this model's own voices: {', '.join(self.family.own_voices())}."
                )
            speakers = self.family.speakers
            return speakers[int(voice.speaker) if voice else 0] if speakers else None
        if voice is None or not is_clip:
            raise InputError(
                "A Base model of Qwen3-TTS speaks in the voice of a clip. Give it some, with "
                "--prompts, or in a recipe as reward.prompts."
            )
        if len(voice.speaker) not in (1, self._talker["hidden_size"]):
            raise InputError(
                "The voice was not encoded by the Base model that this policy is from."
            )
        return voice.speaker

    def _thought(self, language: str | None, speaker: Tensor | str | None) -> list[int]:
        """Name the language if the model knows it. A voice's dialect stands in for Chinese."""
        talker = self._talker
        name = _LANGUAGE_NAMES.get(language_code(language or "auto") or "")
        if isinstance(speaker, str) and name in (None, "chinese"):
            name = talker["spk_is_dialect"].get(speaker) or name
        start, end = talker["codec_think_bos_id"], talker["codec_think_eos_id"]
        if name not in talker["codec_language_id"]:
            return [talker["codec_nothink_id"], start, end]
        return [talker["codec_think_id"], start, talker["codec_language_id"][name], end]
