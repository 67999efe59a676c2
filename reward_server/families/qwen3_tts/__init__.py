"""Qwen3-TTS: a token is a frame of 16 codes, which say both what is spoken and by whom."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reward_server.errors import InputError
from reward_server.families.family import Family
from reward_server.families.qwen3_tts.config import (
    CODEBOOKS,
    CODEC_CONFIG,
    CODES,
    FRAMES_A_SECOND,
    MODEL_CONFIG,
    STOP_CODE,
    WEIGHTS_FILE,
    CodecSizes,
    read_model_config,
)
from reward_server.families.tokens import StackedVocabulary
from reward_server.files.catalog import matching_files
from reward_server.files.digests import file_digest
from reward_server.files.hub import Repository
from reward_server.settings import Settings

if TYPE_CHECKING:
    import torch

    from reward_server.families.decoder import Decoder
    from reward_server.families.prompt import PromptEncoder

_SMALL, _LARGE = (f"Qwen/Qwen3-TTS-12Hz-{size}-Base" for size in ("0.6B", "1.7B"))


@dataclass(frozen=True, eq=False, kw_only=True)
class Qwen3TtsFamily(Family):
    """A model of it clones clips, has named voices, or makes one up from an instruction."""

    decoder_takes_voices = False

    speakers: tuple[str, ...] = ()
    takes_instructions: bool = False

    def of_model(self, fetch: Callable[[Sequence[str]], Path]) -> Family:
        return self.of_config(read_model_config(fetch([MODEL_CONFIG])))

    def of_config(self, config: Mapping[str, Any]) -> Qwen3TtsFamily:
        kind = config["tts_model_type"]
        is_base, speakers = kind == "base", config["talker_config"].get("spk_id") or ()
        return replace(
            self,
            has_own_voices=not is_base,
            speakers=tuple(speakers) if kind == "custom_voice" else (),
            takes_instructions=not is_base and config.get("tts_model_size") != "0b6",
        )

    def own_voices(self) -> list[str]:
        return list(self.speakers) or ["default"]

    def load_decoder(self, folder: Path, device: torch.device) -> Decoder:
        from reward_server.families.qwen3_tts.decoder import FrameDecoder

        return FrameDecoder.load(folder).to(device)

    def random_decoder(self, device: torch.device) -> Decoder:
        from reward_server.families.qwen3_tts.decoder import FrameDecoder

        return FrameDecoder(CodecSizes()).to(device)

    def load_encoder(self, folder: Path, device: torch.device | None = None) -> PromptEncoder:
        from reward_server.families.qwen3_tts.prompt_encoder import FrameEncoder

        return FrameEncoder(folder, device)

    def identity(self, folder: Path) -> str:
        return (
            f"Qwen3-TTS of {CODEBOOKS} codebooks and width {CodecSizes.read(folder).codebook_dim}"
        )

    def digests(self, folder: Path) -> dict[str, str]:
        files = matching_files(folder, self.decoder_files)
        digests = {name: file_digest(path) for name, path in files.items()}
        return digests | self.speaker_digests(folder)

    def speaker_digests(self, folder: Path) -> dict[str, str]:
        """The network shares its file with the policy, which must not count."""
        from reward_server.families.qwen3_tts.prompt_encoder import speaker_digest

        return {"its speaker network": speaker_digest(folder)}

    def check_settings(self, settings: Settings) -> None:
        if settings.prompt_seconds is not None:
            raise InputError("Qwen3-TTS's decoder takes no prompt, so leave out --prompt-seconds.")


QWEN3_TTS = Qwen3TtsFamily(
    name="qwen3-tts",
    title="Qwen3-TTS",
    licence="Apache-2.0",
    models={"qwen3-tts": Repository(_SMALL, _SMALL), "qwen3-tts-1.7b": Repository(_LARGE, _LARGE)},
    vocabulary=StackedVocabulary(
        codes=CODES,
        others=("<|im_end|>",),
        stops=("<|im_end|>",),
        not_speech_as=None,
        first_hugging_face_id=None,
        codebooks=CODEBOOKS,
        stop_code=STOP_CODE,
    ),
    tokens_a_second=FRAMES_A_SECOND,
    token_pattern=r"<tts_(?:pad|text_\w+)>",
    marker=CODEC_CONFIG,
    policy_weights=WEIGHTS_FILE,
    decoder_files=("speech_tokenizer/*",),
    tokenizer_files=("speech_tokenizer/*",),
    speaker_files=(MODEL_CONFIG, WEIGHTS_FILE),
)
