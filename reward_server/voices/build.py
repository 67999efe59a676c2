"""Drawing voices from a source and encoding them, once."""

from __future__ import annotations

import hashlib
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from reward_server.audio.io import MIN_PROMPT_SECONDS, Audio, usable_prompt
from reward_server.console.progress import progress_bar
from reward_server.corpora.clips import ClipSource, open_clip_source
from reward_server.corpora.options import ReadOptions
from reward_server.errors import InputError
from reward_server.families.catalog import load_encoder, model_family
from reward_server.families.prompt import Prompt, PromptEncoder, encode_prompts
from reward_server.files.cache import cache_entry
from reward_server.settings import MINI_VOICES, OWN_VOICES, Settings
from reward_server.voices.bank import BANK_VERSION, Voice, VoiceBank
from reward_server.voices.draw import DrawnClip, VoiceDraw, audio_digest, draw_voices

logger = logging.getLogger(__name__)

ENCODED_AT_ONCE = 64


def load_voice_bank(settings: Settings, device: torch.device | None = None) -> VoiceBank:
    source = settings.prompt_source()
    if source == OWN_VOICES:
        names = model_family(settings.model, settings.hub).own_voices()
        voices = [Voice(name, "", Prompt.of_own_voice(number)) for number, name in enumerate(names)]
        return VoiceBank(voices, encoder="", skipped={})
    return voice_bank(source, load_encoder(settings, device), settings.voices, settings.seed)


def voice_bank(
    source_name: str,
    encoder: PromptEncoder,
    count: int,
    seed: int,
    options: ReadOptions | None = None,
) -> VoiceBank:
    """Encode up to `count` of a source's clips, or find that bank in the cache.

    A source that is itself a bank's file is loaded whole.
    """
    if source_name.endswith(".safetensors"):
        bank = VoiceBank.load(Path(source_name).expanduser())
        if bank.encoder != encoder.fingerprint:
            raise InputError(
                f"{source_name} was encoded for another model. "
                "Rebuild it with `reward-server voices`."
            )
        return bank

    source = open_clip_source(source_name, options)
    if source_name != MINI_VOICES:
        source.corpus.announce(len(source.clips), source.clips[0].text if source.clips else "")
    draw = draw_voices(source, count, seed)
    key = hashlib.sha256(repr((encoder.fingerprint, draw.fingerprint_part())).encode())
    with cache_entry(f"voices/v{BANK_VERSION}-{key.hexdigest()[:32]}.safetensors") as path:
        if path.exists():
            try:
                return replace(VoiceBank.load(path), skipped=draw.skipped)
            except InputError as error:
                logger.warning("%s. Rebuilding it.", error)
        bank = VoiceBank(_encode_clips(source, draw, encoder), encoder.fingerprint, draw.skipped)
        if not bank.voices:
            raise InputError(
                f"--prompts {source_name} has no usable clip: it lists {len(source.clips)}, giving "
                f"{bank.summary()}. Prompts are {MIN_PROMPT_SECONDS} to 30 s of speech."
            )
        bank.save(path)
        return bank


def _encode_clips(source: ClipSource, draw: VoiceDraw, encoder: PromptEncoder) -> list[Voice]:
    voices = []
    with progress_bar("voices", len(draw.clips)) as bar:
        for start in range(0, len(draw.clips), ENCODED_AT_ONCE):
            batch = draw.clips[start : start + ENCODED_AT_ONCE]
            prompts = encode_prompts(encoder, [_read_again(source, drawn) for drawn in batch])
            for drawn, prompt in zip(batch, prompts, strict=True):
                voices.append(Voice(drawn.name, drawn.text, prompt))
            bar.update(len(batch))
    return voices


def _read_again(source: ClipSource, drawn: DrawnClip) -> Audio:
    with suppress(InputError):
        audio = usable_prompt(source.clips[drawn.index].read())
        if audio_digest(audio) == drawn.digest:
            return audio
    raise InputError(f"The prompt {drawn.name} changed while the voices were read. Run it again.")
