"""The voices that ship in a policy's folder, each as a clip and its transcript."""

from __future__ import annotations

from pathlib import Path

from reward_server.audio import Audio, write_wav
from reward_server.families import PromptEncoder
from reward_server.files import atomic_path, read_text
from reward_server.voices import OwnPrompts, Voice

NAMED_VOICES = "named_voices"
VOICE_FILES = (f"{NAMED_VOICES}/*.wav", f"{NAMED_VOICES}/*.txt")


def voice_clip(policy: Path, name: str) -> Path:
    return policy / NAMED_VOICES / f"{name}.wav"


def write_named_voice(policy: Path, name: str, audio: Audio, text: str) -> None:
    write_wav(voice_clip(policy, name), audio.samples.clip(-1, 1), audio.rate)
    with atomic_path(voice_clip(policy, name).with_suffix(".txt")) as draft:
        draft.write_text(text, "utf-8")


def read_named_voices(policy: Path, encoder: PromptEncoder) -> list[Voice]:
    prompts = OwnPrompts(encoder, stores=True)
    return [
        Voice(
            clip.stem,
            read_text(clip.with_suffix(".txt")).strip(),
            prompts.voice(clip.read_bytes()).prompt,
        )
        for clip in sorted(policy.glob(VOICE_FILES[0]))
    ]
