"""How a family's policy is prompted, and what the ids that it writes mean."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from transformers import Qwen2Tokenizer

from reward_server.errors import InputError
from reward_server.families import Decoder, Family, Prompt
from reward_server.records import Rollout, Token
from reward_server.voices import Voice
from training.policy.front_end import TextFrontEnd
from training.policy.styles import Style

NO_TARGET = -1
_SPARE_SECONDS, _SECONDS_A_CHARACTER = 5, 1  # the longest that a served sentence may last


class TrainingRow(NamedTuple):
    """A sequence to fine-tune on, in the tokenizer's ids."""

    prompt: list[int]
    completion: list[int]
    targets: list[int]  # what the policy should write in each place of the completion, if anything


@dataclass(frozen=True)
class Conditioning:
    """What a policy is told besides its text."""

    voice: Prompt | None = None
    transcript: str = ""  # of the voice's clip, whose speech the policy then continues
    instruction: str = ""
    style: Style | None = None  # of a voice that the policy is to make up
    language: str | None = None  # of the text, for a policy that can be told it


class PromptFormat:
    """A family's prompts, and the map from its tokenizer's ids to its `Vocabulary`'s.

    `first_speech_id`, `writable` and `ends` are the tokenizer's ids: that of speech code 0, all
    that the policy may write, and those that end its turn.
    """

    family: Family
    marker_token: str  # which only this family's tokenizer has
    needs_voice = False  # whether every prompt must carry a voice or a style
    makes_voices = False  # whether it takes a style
    needs_transcript = False  # whether it can clone a clip only together with its transcript
    can_finetune = False  # whether `completion_ids` lays speech out as its makers train on it
    can_interleave = False
    # The layout in which its named voices are served, if an export builds each in as one vector.
    named_voice_layout: str | None = None
    reads_voice_names = False  # whether its prompts spell out the name of one of its own voices
    longest_sentence = 80  # in Chinese characters, that it is asked to say at one go

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = self.family.vocabulary
        added_ids = self._token_ids()
        self._speech_ids = {id_: self.vocabulary.id_of(token) for token, id_ in added_ids.items()}
        self.first_speech_id = added_ids[self.vocabulary.spellings[0]]
        self.writable, self.ends = self._writable_and_ends(added_ids)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(cls.read_tokenizer(folder))

    @classmethod
    def read_tokenizer(cls, folder: Path) -> Any:
        try:
            return Qwen2Tokenizer.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises bare ones
            raise InputError(f"Cannot read the tokenizer in {folder}: {error}") from error

    @cached_property
    def legal(self) -> list[list[int]]:
        """The writable ids for each place in a frame. Most families' frames have just one."""
        places: list[list[int]] = [[] for _ in range(self.vocabulary.frame)]
        for id_, speech_id in zip(self.writable, self.speech_ids(self.writable), strict=True):
            places[self.vocabulary.place_of(speech_id)].append(id_)
        return places

    def _token_ids(self) -> dict[str, int]:
        """Return the tokenizer's id of each token that may belong in a completion."""
        if not self.fits(self.tokenizer):
            raise InputError(
                f"{self.tokenizer.name_or_path} is not a policy of {self.family.title}: its "
                "tokenizer lacks the speech tokens."
            )
        return self.tokenizer.get_added_vocab()

    @classmethod
    def fits(cls, tokenizer: Any) -> bool:
        """Tell whether this family's tokens have been added to the tokenizer."""
        added_ids = tokenizer.get_added_vocab()
        return cls.marker_token in added_ids and cls.family.vocabulary.spellings[0] in added_ids

    def _writable_and_ends(self, added_ids: dict[str, int]) -> tuple[list[int], list[int]]:
        raise NotImplementedError

    @classmethod
    def check_conditioning(cls, conditioning: Conditioning) -> None:
        """Raise if it has something that this family cannot be told."""
        raise NotImplementedError

    def front_end(self, max_length: int | None = None) -> TextFrontEnd:
        """Return its text front end. `max_length` is for a model that can say less than most."""
        return TextFrontEnd(max_length or self.longest_sentence)

    def stored_voices(self, model: str, hub: str, decoder: Decoder) -> list[Voice]:
        """Return the named voices that a model's folder has, already encoded."""
        return []

    def stored_voice(self, name: str, entry: Any, decoder: Decoder) -> Voice:
        """Convert one voice from the form in which the family's folders store it."""
        raise InputError(
            f"{self.family.title} has no stored voices. Give the speaker {name!r} as a clip, in "
            "prompt_speech_16k."
        )

    def prompt(self, text: str, conditioning: Conditioning) -> str:
        return "".join(self._prompt_parts(text, conditioning))

    def prompt_ids(self, text: str, conditioning: Conditioning) -> list[int]:
        parts = self._prompt_parts(text, conditioning)
        return [id_ for part in parts for id_ in self.tokenizer.encode(part)]

    def _prompt_parts(self, text: str, conditioning: Conditioning) -> list[str]:
        """Return the prompt in the parts that the family's own code tokenises separately."""
        raise NotImplementedError

    def token_limits(self, text: str) -> tuple[int, int]:
        """Return the fewest and the most tokens in which the text may be spoken."""
        seconds = _SPARE_SECONDS + _SECONDS_A_CHARACTER * len(text.encode()) / 3
        return 1, math.ceil(seconds * self.family.tokens_a_second)

    def decoder_voice(self, voice: Prompt, conditioning: Conditioning) -> Prompt:
        """Return what the decoder is given of a voice, when the policy was told this."""
        return voice

    def completion_ids(self, codes: Iterable[Token]) -> list[int]:
        """Return all that the policy should write in order to say a recording's codes."""
        stop = self.tokenizer.convert_tokens_to_ids(self.vocabulary.stops[0])
        return [*map(self._code_ids.__getitem__, codes), stop]

    def interleaved(self, row: TrainingRow) -> TrainingRow:
        """Lay the row out for text that arrives as it is spoken, if the family `can_interleave`."""
        return row

    @cached_property
    def _code_ids(self) -> list[int]:
        codes = self.vocabulary.spellings[: self.vocabulary.codes]
        return self.tokenizer.convert_tokens_to_ids(codes)

    def speech_ids(self, ids: Iterable[int]) -> list[Token]:
        """Convert the tokenizer's ids to the vocabulary's."""
        known, not_speech = self._speech_ids, self.vocabulary.not_speech
        return [known.get(id_, not_speech) for id_ in ids]

    def rollout(self, text: str, ids: Sequence[int], **fields: Any) -> Rollout:
        """Make a rollout of the tokenizer's ids, ignoring any that follow the end of the turn."""
        ends = set(self.ends)
        end = next((index for index, id_ in enumerate(ids) if id_ in ends), None)
        if end is None:
            return Rollout(text, self.speech_ids(ids), truncated=True, **fields)
        return Rollout(text, self.speech_ids(ids[:end]), truncated=False, **fields)

    def _spell(self, speech_ids: Iterable[int]) -> str:
        return "".join(self.vocabulary.spellings[id_] for id_ in speech_ids)
