"""An example as the policy meets it in training."""

from __future__ import annotations

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from reward_server.corpora import Example
from reward_server.errors import InputError
from reward_server.families import PromptEncoder, load_encoder
from reward_server.settings import Settings
from reward_server.voices import OwnPrompts, Voice, load_voice_bank
from training.policy.front_end import TextFrontEnd, has_front_end
from training.policy.prompt_format import Conditioning, PromptFormat
from training.policy.styles import Style


class Task(TypedDict):
    """One row of the trainer's input."""

    prompt: list[int]  # the ids that the policy is given
    text: str  # what it should say
    columns: dict[str, Any]  # further arguments of its rollouts, such as the voice to decode in
    prompt_cell: Any  # what a score file says of its own prompt: the path, if it has one


@dataclass(frozen=True)
class TaskMaker:
    """Builds an example's prompt. What is drawn for it depends only on its text and the seed.

    With `voices`, the prompt carries one of them, and with `zero_shot` its transcript and speech
    too. With `create`, it carries a style in which the policy is to make up a voice. A row's own
    voice or prompt takes the place of either.
    """

    prompt_format: PromptFormat
    front_end: TextFrontEnd | None = None
    voices: Sequence[Voice] = ()
    seed: int = 0
    zero_shot: bool = False
    create: bool = False
    own_prompts: OwnPrompts | None = None  # which is needed if any row has a prompt of its own

    @classmethod
    def of(
        cls,
        prompt_format: PromptFormat,
        settings: Settings,
        examples: Sequence[Example],
        *,
        text_frontend: bool | None = None,
        zero_shot: bool = False,
        create: bool = False,
        encoder: PromptEncoder | None = None,
    ) -> TaskMaker:
        """Load the voices of the scorer's `settings`, and its encoder, if `examples` need them.

        By default, texts go through the front end only if they do when the policy is served.
        """
        front_end = prompt_format.front_end()
        if text_frontend is None:
            text_frontend = front_end.is_served
        voices: Sequence[Voice] = ()
        if create:
            carries_voices = any(example.voice for example in examples)
        else:
            carries_voices = zero_shot or prompt_format.needs_voice
        if carries_voices:
            voices = load_voice_bank(settings).voices
            zero_shot |= prompt_format.needs_transcript and bool(len(voices[0].prompt.tokens))
            if zero_shot and not any(voice.text for voice in voices):
                raise InputError(
                    f"Zero-shot needs prompts with transcripts, but {settings.prompts} has none."
                )
        own_prompts = None
        if any(example.prompt_audio for example in examples):
            own_prompts = OwnPrompts(encoder or load_encoder(settings, None), stores=True)
        return cls(
            prompt_format,
            front_end if text_frontend else None,
            voices,
            settings.seed,
            zero_shot,
            create,
            own_prompts,
        )

    def __call__(self, example: Example) -> Task:
        front_end = self.front_end if has_front_end(example) else None
        conditioning, voice_columns = self._voice_of(example)
        conditioning = replace(
            conditioning, instruction=example.instruction, language=example.language
        )
        text = example.text
        if front_end is not None:
            text = front_end.whole(text) or text
            if conditioning.transcript:
                transcript = front_end.transcript(conditioning.transcript)
                conditioning = replace(conditioning, transcript=transcript)

        ids = self.prompt_format.prompt_ids(text, conditioning)
        if example.pinyin:  # It counts the characters of the text before its figures are spelled.
            text = example.text
        file = example.prompt_audio.whole_file if example.prompt_audio else None
        return Task(
            prompt=ids,
            text=text,
            columns=example.reward_columns | voice_columns,
            prompt_cell=os.path.abspath(file) if file else {"bytes": None},
        )

    def _voice_of(self, example: Example) -> tuple[Conditioning, dict[str, Any]]:
        """Return the voice as the policy is told it, and as the decoder is."""
        if content := self._prompt_content(example):
            assert self.own_prompts is not None
            prompt = self.own_prompts.voice(content).prompt
            return Conditioning(prompt, example.prompt_text), {"prompt_audio": content}

        rng = random.Random(f"{self.seed} {example.text}")
        if self.create and not example.voice:
            return Conditioning(style=Style.drawn(rng)), {}
        if not self.voices:
            return Conditioning(), {"voice": example.voice}
        if example.voice:
            voice = next(voice for voice in self.voices if voice.name == example.voice)
        else:
            voice = rng.choice([voice for voice in self.voices if voice.text or not self.zero_shot])
        transcript = voice.text if self.zero_shot else ""
        return Conditioning(voice.prompt, transcript), {"voice": voice.name}

    def _prompt_content(self, example: Example) -> bytes | None:
        try:
            return example.prompt_content()
        except InputError as error:
            raise InputError(f"{example.place}: {error}") from error
