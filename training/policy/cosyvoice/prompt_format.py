"""The prompts of CosyVoice2 and CosyVoice3."""

from __future__ import annotations

from typing import Any

from reward_server.errors import InputError
from reward_server.families import Decoder, model_folder
from reward_server.families.cosyvoice import COSYVOICE2, COSYVOICE3, START, TASK
from reward_server.text import END_OF_INSTRUCTION
from reward_server.voices import Voice
from training.policy.cosyvoice.front_end import CosyVoiceFrontEnd
from training.policy.cosyvoice.stored_voices import (
    VOICES_FILE,
    read_stored_voices,
    voice_from_entry,
)
from training.policy.cosyvoice.tokenizer import SYSTEM_PROMPT
from training.policy.front_end import TextFrontEnd
from training.policy.prompt_format import NO_TARGET, Conditioning, PromptFormat, TrainingRow

TEXT_BLOCK, SPEECH_BLOCK = 5, 15  # the tokens that take turns in an interleaved row


class CosyVoice2Format(PromptFormat):
    """`<|sos|>`, any instruction, any transcript, the text, `<|task_id|>`, and any clip's codes."""

    family = COSYVOICE2
    marker_token = "<|eos3|>"
    head_rows = 6564
    system_prompt = ""
    longest_sentence = 200
    can_finetune = can_interleave = True

    def _writable_and_ends(self, added_ids: dict[str, int]) -> tuple[list[int], list[int]]:
        head_ids = list(range(self.first_speech_id, self.first_speech_id + self.head_rows))
        return head_ids, head_ids[self.vocabulary.codes :]

    @classmethod
    def check_conditioning(cls, conditioning: Conditioning) -> None:
        if conditioning.style is not None:
            raise InputError("Only Spark-TTS can make up a voice.")

    def front_end(self, max_length: int | None = None) -> TextFrontEnd:
        return CosyVoiceFrontEnd(
            max_length or self.longest_sentence,
            self.tokenizer,
            has_system_prompt=bool(self.system_prompt),
        )

    def stored_voices(self, model: str, hub: str, decoder: Decoder) -> list[Voice]:
        path = model_folder(model, [VOICES_FILE], hub) / VOICES_FILE
        return read_stored_voices(path, self.tokenizer, decoder)

    def stored_voice(self, name: str, entry: Any, decoder: Decoder) -> Voice:
        return voice_from_entry(name, entry, self.tokenizer, decoder)

    def _prompt_parts(self, text: str, conditioning: Conditioning) -> list[str]:
        self.check_conditioning(conditioning)
        # Upstream's callers put an instruction in front of the text or of the transcript.
        text_instruction, _, text = text.rpartition(END_OF_INSTRUCTION)
        clip_instruction, _, transcript = conditioning.transcript.rpartition(END_OF_INSTRUCTION)
        instructions = (conditioning.instruction, clip_instruction, text_instruction)
        instruction = "".join(part.replace(END_OF_INSTRUCTION, "") for part in instructions)
        if self.system_prompt and not instruction.startswith("You are"):
            instruction = f"{self.system_prompt} {instruction}".rstrip()
        if instruction:
            instruction += END_OF_INSTRUCTION

        speech = ""
        if conditioning.voice is not None and transcript:
            speech = self._spell(conditioning.voice.tokens.tolist())
        return [f"{START}{instruction}{transcript}", f"{text}{TASK}{speech}"]

    def interleaved(self, row: TrainingRow) -> TrainingRow:
        """After each block of speech, the policy asks for more text with the marker token."""
        fill, end_of_instruction = self.tokenizer.convert_tokens_to_ids(
            [self.marker_token, END_OF_INSTRUCTION]
        )
        # CosyVoice3 keeps its instruction in front. To CosyVoice2 one is a part of the text.
        start = 1 + (row.prompt.index(end_of_instruction) if self.system_prompt else 0)
        text, speech = row.prompt[start:], row.completion  # with `TASK`, and with the stop
        if (len(speech) - 1) * TEXT_BLOCK <= (len(text) - 1) * SPEECH_BLOCK:
            return row
        ids: list[int] = []
        targets: list[int] = []
        for block, first in enumerate(range(0, len(text), TEXT_BLOCK)):
            read, said = text[first : first + TEXT_BLOCK], speech[block * SPEECH_BLOCK :]
            if first + TEXT_BLOCK < len(text):
                said = said[:SPEECH_BLOCK]
            ids += read + said
            targets += [fill, *[NO_TARGET] * (len(read) - 1), *said]
        given = min(TEXT_BLOCK, len(text))
        return TrainingRow(row.prompt[:start] + ids[:given], ids[given:], targets[given:])

    def token_limits(self, text: str) -> tuple[int, int]:
        _, _, spoken = text.rpartition(END_OF_INSTRUCTION)
        text_tokens = len(self.tokenizer.encode(spoken))
        return 2 * text_tokens, 20 * text_tokens


class CosyVoice3Format(CosyVoice2Format):
    """CosyVoice2's prompt, in which the instruction always opens with a system prompt."""

    family = COSYVOICE3
    marker_token = "<|fill|>"
    head_rows = 6761
    system_prompt = SYSTEM_PROMPT
