"""A model family's speech token ids, and how a policy spells them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from reward_server.records import Rollout, RowError, Token, codebooks_of, integer_tokens

END_OF_TEXT = "<|endoftext|>"  # Qwen's own, which pads
_TOKEN_OR_CHARACTER = re.compile(r"<\|\w+\|>|\S")
_NUMBERED_TOKEN = re.compile(r"<\|(\w+)_([0-9]{1,18})\|>")
# A code with one of these names, given to another family, is an error and not just bad speech.
_WELL_KNOWN_CODE_NAMES = ("s", "bicodec_semantic", "bicodec_global")
_QWEN_TEXT_TOKENS = 151643
_MAX_QUIET_RUN = 5
# This is added to the number of a spelled code that a family lacks. The id is then sure to be out
# of range, and the error can still name the number.
UNKNOWN_CODE_OFFSET = 2**62
# A foreign token's id in a family that has none to spare. No tokenizer has it, and it fits 32 bits.
_FOREIGN_ID = 999_999_999


class SpeechTokens(NamedTuple):
    """What a rollout gives its decoder. Every value is within range."""

    codes: tuple[Token, ...]
    speaker: tuple[int, ...] = ()  # the global tokens of a voice that the policy made up


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that a family's policy can write.

    Ids count from the first speech token: the codes, then any voice tokens, then `others`.
    """

    codes: int  # how many there are
    others: tuple[str, ...]
    stops: tuple[str, ...]  # those of `others` that end the speech
    # The one of `others` that stands for any token foreign to a completion. If all of them are
    # stops, it is None.
    not_speech_as: str | None
    first_hugging_face_id: int | None
    code_name: str = "s"  # as in <|s_12|>
    voice_name: str = ""
    voice_codes: int = 0  # how many voice tokens there are
    voice_length: int = 0  # how many of them make one voice
    # A pattern for the tokens that belong in a completion but make no sound. All get the last id.
    framing: str = ""
    # The codes of silence and breath. The family's own code shortens a long run of them.
    quiet_codes: frozenset[int] = frozenset()
    frame: int = 1  # How many codes are interleaved. Each place has an equal share of the ids.
    codebooks: int = 0  # How many codes a token has, if it is a frame of them.

    @cached_property
    def spellings(self) -> list[str]:
        """Each token as text, by id."""
        return [
            *(f"<|{self.code_name}_{code}|>" for code in range(self.codes)),
            *(f"<|{self.voice_name}_{code}|>" for code in range(self.voice_codes)),
            *self.others,
        ]

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(self._ids[stop] for stop in self.stops)

    @property
    def not_speech(self) -> int:
        return self._ids[self.not_speech_as] if self.not_speech_as else _FOREIGN_ID

    def id_of(self, spelling: str) -> int:
        """Return an id for any token. That of a code which this family lacks is out of range."""
        if spelling in self._ids:
            return self._ids[spelling]
        if self.framing and re.fullmatch(self.framing, spelling):
            return self._framing_id
        numbered = _NUMBERED_TOKEN.fullmatch(spelling)
        # Upstream's client takes <|s_N|> as id N, even where that is a stop and not a code.
        limit = self.codes if self.voice_codes else len(self.spellings)
        if numbered and numbered[1] == self.code_name and int(numbered[2]) < limit:
            return int(numbered[2])
        return self._id_of_foreign(spelling)

    @property
    def codes_a_place(self) -> int:
        return self.codes // self.frame

    def place_of(self, id_: int) -> int:
        """Return the place in a frame at which an id may stand. A stop comes between frames."""
        return id_ // self.codes_a_place if id_ < self.codes else 0

    def split(self, completion: str) -> list[str]:
        return _TOKEN_OR_CHARACTER.findall(completion)

    def ids(self, rollout: Rollout) -> list[Token]:
        """Return the ids of a rollout's tokens or completion, not yet checked for range."""
        if rollout.completion is not None:
            return [self.id_of(token) for token in self.split(rollout.completion)]
        tokens = integer_tokens(rollout.tokens)
        if tokens and (found := codebooks_of(tokens)) != self.codebooks:
            message = f"This model takes {_shape(self.codebooks)}, and not {_shape(found)}."
            raise RowError("error", message, cause="input")
        return tokens

    def speech(self, ids: Iterable[Token], max_tokens: int) -> SpeechTokens:
        """Drop trailing stops and check the rest, so that only valid codes reach a device."""
        codes = list(ids)
        self._check_range(codes)
        speaker = []
        if self.framing:
            voice_ids = range(self.codes, self.codes + self.voice_codes)
            framing_id = self._framing_id
            speaker = [id_ - self.codes for id_ in codes if id_ in voice_ids]
            codes = [id_ for id_ in codes if id_ not in voice_ids and id_ != framing_id]
        while codes and codes[-1] in self.stop_ids:
            codes.pop()

        _check_length(codes, max_tokens)
        if max(codes) >= self.codes:
            position = next(index for index, code in enumerate(codes) if code >= self.codes)
            raise RowError("invalid_token", f"The token at position {position} is not speech.")
        if len(speaker) not in (0, self.voice_length):
            raise RowError(
                "invalid_token", f"{len(speaker)} global tokens; a voice is {self.voice_length}."
            )
        return SpeechTokens(tuple(self.audible(codes)), tuple(speaker))

    def audible(self, codes: Sequence[int]) -> Sequence[int]:
        """Return the codes that the family's own code would hand to the decoder."""
        if not self.quiet_codes:
            return codes
        kept = zip(codes, self.sounding(codes), strict=True)
        return [code for code, sounds in kept if sounds or code >= self.codes]

    def sounding(self, ids: Iterable[Token]) -> list[bool]:
        """Tell for each id whether it becomes a frame of the audio."""
        sounds = []
        quiet_run = 0
        for id_ in ids:
            quiet_run = quiet_run + 1 if id_ in self.quiet_codes else 0
            sounds.append(id_ < self.codes and quiet_run <= _MAX_QUIET_RUN)
        return sounds

    def _id_of_foreign(self, spelling: str) -> int:
        numbered = _NUMBERED_TOKEN.fullmatch(spelling)
        if numbered and numbered[1] in (self.code_name, self.voice_name, *_WELL_KNOWN_CODE_NAMES):
            return UNKNOWN_CODE_OFFSET + int(numbered[2])
        return self.not_speech

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = {spelling: number for number, spelling in enumerate(self.spellings)}
        return ids | {END_OF_TEXT: ids[self.stops[0]]}

    @property
    def _framing_id(self) -> int:
        return len(self.spellings) - 1

    def _check_range(self, ids: list[int]) -> None:
        """No policy of this family writes an id out of range, so that is the caller's error."""
        if ids and min(ids) < 0:
            raise RowError("error", self._explain_stray(min(ids)), cause="input")
        highest = max(set(ids) - {self.not_speech}, default=0)
        if highest >= len(self.spellings):
            raise RowError("error", self._explain_stray(highest), cause="input")

    def _explain_stray(self, stray: int) -> str:
        was_spelled = stray >= UNKNOWN_CODE_OFFSET
        if was_spelled:
            stray -= UNKNOWN_CODE_OFFSET
        if stray < 0:
            cause = "It looks like padding or an ignored label: send only the real tokens."
        elif stray >= _QWEN_TEXT_TOKENS:
            first = self.first_hugging_face_id or f"that of {self.spellings[0]}"
            cause = f"It looks like a Hugging Face id: subtract {first}."
        elif was_spelled:
            cause = "It may come from another model family."
        else:
            cause = "It may be a text token's id, or come from another model family."
        return (
            f"Token {stray} is not among the speech codes, {self.spellings[0]} to "
            f"{self.spellings[self.codes - 1]}. {cause}"
        )


@dataclass(frozen=True, kw_only=True)
class StackedVocabulary(Vocabulary):
    """A token is a frame, with a code from each codebook. Such tokens have no spelling."""

    stop_code: int  # which ends the speech, as the first of a frame

    def ids(self, rollout: Rollout) -> list[Token]:
        if rollout.completion is not None:
            message = f"This model has no completions. Give tokens: {_shape(self.codebooks)}."
            raise RowError("error", message, cause="input")
        return super().ids(rollout)

    def speech(self, ids: Iterable[Token], max_tokens: int) -> SpeechTokens:
        frames = list(ids)
        while frames and frames[-1][0] == self.stop_code:
            frames.pop()
        _check_length(frames, max_tokens)
        for position, frame in enumerate(frames):
            if frame[0] == self.stop_code:
                raise RowError("invalid_token", f"The token at position {position} is not speech.")
            if min(frame) < 0 or max(frame) >= self.codes:
                stray = min(frame) if min(frame) < 0 else max(frame)
                message = (
                    f"Frame {position} holds {stray}, but each codebook's codes run from 0 to "
                    f"{self.codes - 1}. Send only the real frames, without padding or offsets."
                )
                raise RowError("error", message, cause="input")
        return SpeechTokens(tuple(frames))

    def sounding(self, ids: Iterable[Token]) -> list[bool]:
        return [frame[0] != self.stop_code for frame in ids]


def _check_length(tokens: Sequence[Token], max_tokens: int) -> None:
    if not tokens:
        raise RowError("empty", "The rollout has no speech tokens.")
    if len(tokens) > max_tokens:
        raise RowError("too_long", f"{len(tokens)} tokens, over the limit of {max_tokens}.")


def _shape(codebooks: int) -> str:
    return f"a list of frames of {codebooks} codes" if codebooks else "a flat list of integers"
