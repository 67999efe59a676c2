"""Named voices, from the entries of `spk2info.pt` in each of the layouts that are in use."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from reward_server.audio import MAX_PROMPT_SECONDS
from reward_server.errors import InputError
from reward_server.families import Decoder, Prompt
from reward_server.families.cosyvoice.config import FRAMES_PER_TOKEN, MEL_BINS
from reward_server.files import read_checkpoint
from reward_server.voices import Voice

logger = logging.getLogger(__name__)

VOICES_FILE = "spk2info.pt"
MAX_TEXT_IDS = 4000  # of a transcript that is stored as token ids


def read_stored_voices(path: Path, tokenizer: Any, decoder: Decoder) -> list[Voice]:
    """Read the file if there is one. An entry that cannot be used is left out, with a warning."""
    if not path.is_file():
        return []
    voices = []
    for name, entry in read_checkpoint(path).items():
        try:
            voices.append(voice_from_entry(str(name), entry, tokenizer, decoder))
        except InputError as error:
            logger.warning("%s: %s It is left out.", path, error)
    return voices


def voice_from_entry(name: str, entry: Any, tokenizer: Any, decoder: Decoder) -> Voice:
    """Convert one entry. One without both speech tokens and a mel gives only its speaker."""
    embedding = None
    if isinstance(entry, Mapping):
        embedding = _first_given(entry, "flow_embedding", "embedding")
    if embedding is None:
        raise InputError(f"The speaker {name!r} has no embedding.")
    tokens = _first_given(entry, "flow_prompt_speech_token", "speech_token")
    mel = _first_given(entry, "prompt_speech_feat", "speech_feat")
    text = _first_given(entry, "prompt_text", "prompt_text_token")
    if tokens is None or mel is None:
        tokens, mel, text = [], [], None

    try:
        prompt = _prompt_from(embedding, tokens, mel)
        limit = MAX_PROMPT_SECONDS * decoder.tokens_a_second
        if len(prompt.tokens) > limit:
            raise InputError(f"The prompt has {len(prompt.tokens)} tokens. The limit is {limit}.")
        if text is not None and not isinstance(text, str):
            text_ids = torch.as_tensor(text).flatten()
            if len(text_ids) > MAX_TEXT_IDS:
                raise InputError(f"Its text has {len(text_ids)} ids. The limit is {MAX_TEXT_IDS}.")
            text = tokenizer.decode(text_ids.tolist())
        decoder.check_prompt(prompt)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"The speaker {name!r} cannot be used. {error}") from error
    return Voice(name, text or "", prompt)


def add_stored_voices(path: Path, voices: Sequence[tuple[Voice, Sequence[int]]]) -> None:
    """Add voices, each with the ids of its transcript, as CosyVoice's `add_zero_shot_spk` does.

    An entry also has the `embedding` that `inference_sft` reads.
    """
    entries: dict[str, Any] = read_checkpoint(path) if path.is_file() else {}
    for voice, text_ids in voices:
        prompt = voice.prompt
        sequences = {
            "prompt_text": torch.tensor(text_ids, dtype=torch.int32),
            "llm_prompt_speech_token": prompt.tokens.int(),
            "flow_prompt_speech_token": prompt.tokens.int(),
            "prompt_speech_feat": prompt.mel,
        }
        entry = dict.fromkeys(
            ("embedding", "llm_embedding", "flow_embedding"), prompt.speaker[None]
        )
        for key, values in sequences.items():
            entry[key] = values[None]
            entry[f"{key}_len"] = torch.tensor([len(values)], dtype=torch.int32)
        entries[voice.name] = entry
    torch.save(entries, path)


def _first_given(entry: Mapping[str, Any], *keys: str) -> Any:
    return next((entry[key] for key in keys if entry.get(key) is not None), None)


def _prompt_from(embedding: Any, tokens: Any, mel: Any) -> Prompt:
    """Drop the batch dimensions, and cut the tokens and the mel to the same duration."""
    speaker = torch.as_tensor(embedding).cpu().flatten().float()
    tokens = torch.as_tensor(tokens).cpu().flatten().long()
    mel = torch.as_tensor(mel).cpu().float().reshape(-1, MEL_BINS)
    count = min(len(tokens), len(mel) // FRAMES_PER_TOKEN)
    return Prompt(tokens[:count], mel[: FRAMES_PER_TOKEN * count], speaker)
