"""What goes into scoring and what comes out."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, TypeVar

import numpy as np

from reward_server.errors import InputError
from reward_server.language_names import language_code
from reward_server.settings import Shortcuts

Status = Literal["ok", "empty", "invalid_token", "too_long", "bad_text", "error"]
# Why a row has no reward: what the caller gave can never be scored, or we failed and may not again.
Cause = Literal["input", "scorer"]
POLICY_FAULTS: tuple[Status, ...] = ("empty", "invalid_token", "too_long")
SPEECH_FIELDS = ("tokens", "completion", "audio", "transcript")
# One step of speech: a code, or a frame with a code from each codebook if its codec has several.
Token = Any


@dataclass(frozen=True)
class Rollout:
    """A text and one attempt to say it, in one of four forms or as audio with a transcript."""

    text: str
    tokens: Sequence[Token] | None = None  # speech codes from 0, not a tokenizer's ids
    _: KW_ONLY
    completion: str | None = None  # "<|s_12|><|s_345|>..."
    audio: str | os.PathLike[str] | np.ndarray | None = None  # a file, or an array of mono floats
    sample_rate: int | None = None  # of that array, which is otherwise taken to be at 16 kHz
    transcript: str | None = None  # Beside audio, it takes the place of a recogniser's.
    pinyin: str | None = None  # the text's own readings, one for each Chinese character
    group: str | int | None = None  # rollouts of a group share a voice; the text by default
    voice: str | None = None  # the name of a voice to use in place of the draw
    seed: int | None = None  # in place of the scorer's seed, for the voice and the noise
    truncated: bool = False  # the policy reached its token limit
    shortcuts: Shortcuts | None = None  # in place of the scorer's; `Shortcuts()` is exact
    language: str | None = None  # of the text; by default it is told from the text's script
    # A recording of the voice to use, in place of one from the bank: a file, or a file's content.
    prompt_audio: str | os.PathLike[str] | bytes | None = field(default=None, repr=False)
    # The row's other columns, for a reward's own terms.
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    measure: bool = False  # also give the score its `measures`, whatever the reward
    keep_speech: bool = False  # also give the score its `speech`

    def __post_init__(self) -> None:
        for name in ("text", "completion", "transcript", "pinyin", "voice", "language"):
            value = getattr(self, name)
            if value is None and name != "text":
                continue
            if not isinstance(value, str):
                raise InputError(f"{name} must be a string, not {type(value).__name__}.")
        is_valid_seed = isinstance(self.seed, Integral) and 0 <= self.seed < 2**63
        if self.seed is not None and not is_valid_seed:
            raise InputError(f"seed is {self.seed!r}, but must be an integer from 0 to 2**63 - 1.")
        if self.sample_rate is not None:
            if not isinstance(self.sample_rate, Real):
                raise InputError(f"sample_rate is {self.sample_rate!r}, but must be a number.")
            if isinstance(self.audio, str | os.PathLike | None):
                raise InputError("sample_rate goes only with an array as audio. Leave it out.")
        if not isinstance(self.shortcuts, Shortcuts | None):
            raise InputError(f"shortcuts must be a Shortcuts, not {type(self.shortcuts).__name__}.")
        if self.language is not None:
            object.__setattr__(self, "language", language_code(self.language))
        if not isinstance(self.prompt_audio, str | os.PathLike | bytes | None):
            raise InputError("prompt_audio must be the path of an audio file, or its bytes.")
        if self.prompt_audio is not None and self.voice:
            raise InputError("Give voice or prompt_audio, since each of them sets the voice.")
        if not isinstance(self.fields, Mapping):
            raise InputError(f"fields must be a dictionary, not {type(self.fields).__name__}.")
        given = [name for name in SPEECH_FIELDS if getattr(self, name) is not None]
        if len(given) != 1 and given != ["audio", "transcript"]:
            raise InputError(
                f"Give exactly one of {', '.join(SPEECH_FIELDS)}, or audio with its transcript; "
                f"found {' and '.join(given) or 'none'}."
            )


@dataclass(frozen=True, kw_only=True)
class Score:
    """A rollout's reward, and the measurements behind it. What was not measured is None."""

    status: Status
    reward: float | None  # None when the status is `bad_text` or `error`
    transcript: str | None = None
    error_rate: float | None = None
    voice: str | None = None
    duration: float | None = None  # seconds of audio
    speaking_rate: float | None = None  # syllables a second, between the first and last sound
    trailing_silence: float | None = None  # seconds
    truncated: bool | None = None
    terms: dict[str, float] | None = None  # the reward is their weighted mean times the penalties
    penalties: dict[str, float] | None = None
    alignment: list[dict[str, Any]] | None = None  # what was substituted, dropped and added
    message: str | None = None  # why the status is not `ok`
    # Each unit of the text, whether it was right, and when it was heard, if the recogniser tells.
    timed_units: list[dict[str, Any]] | None = None
    measures: dict[str, float] | None = None  # similarity, quality and pitch_range, if asked for
    labels: dict[str, str | None] | None = None  # the emotion and event heard, if a term uses them
    cause: Cause | None = None  # None unless the row has no reward
    # Each one's transcript and reward, by its name, if there are several or another stood in.
    recognisers: dict[str, dict[str, Any]] | None = None
    # The samples that the recogniser heard, at 16 kHz, if they were asked for. No file keeps them.
    speech: np.ndarray | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.reward is None and self.cause is None:  # A failure is ours unless we know better.
            object.__setattr__(self, "cause", "input" if self.status == "bad_text" else "scorer")

    def as_dict(self) -> dict[str, Any]:
        """Return its fields by name, but for `speech`. This copies none of them."""
        return {name: value for name, value in vars(self).items() if name != "speech"}

    @classmethod
    def failed(cls, status: Status, message: str, cause: Cause | None = None) -> Score:
        """Return the score of a row that was not transcribed.

        A fault of the policy earns a reward of 0 and an error rate of 1. Any other has no reward.
        """
        # A message may quote a lone surrogate, which no UTF-8 log or file could hold.
        message = message.encode(errors="backslashreplace").decode()
        if status in POLICY_FAULTS:
            return cls(status=status, reward=0.0, transcript="", error_rate=1.0, message=message)
        return cls(status=status, reward=None, message=message, cause=cause)


Scoring = Callable[[Sequence[Rollout]], list[Score]]
Item = TypeVar("Item")


def readable(rows: Iterable[Item | Score]) -> list[Item]:
    """Leave out the rows that could not be read, each of which is already its failed score."""
    return [row for row in rows if not isinstance(row, Score)]


def with_results(rows: Iterable[Any], results: Iterator[Any]) -> list[Any]:
    """Replace each row that could be read with the next of the results."""
    return [row if isinstance(row, Score) else next(results) for row in rows]


def score_readable(score: Scoring, rows: Sequence[Rollout | Score]) -> list[Score]:
    """Score the rollouts among these rows. The failed scores keep their places."""
    return with_results(rows, iter(score(readable(rows))))


class RowError(Exception):
    """Ends one row's scoring with a status other than `ok`."""

    def __init__(self, status: Status, message: str, cause: Cause | None = None) -> None:
        super().__init__(status, message, cause)
        self.score = Score.failed(status, message, cause)


def integer_tokens(tokens: Any) -> list[Token]:
    """Convert a list, an array or a tensor to integers or tuples of them, or raise `RowError`."""
    try:
        values = list(tokens.tolist() if hasattr(tokens, "tolist") else tokens)
        if not codebooks_of(values):
            return [operator.index(value) for value in values]
        frames = [tuple(map(operator.index, frame)) for frame in values]
    except TypeError as error:
        message = f"Tokens must be a flat list of integers, or a list of frames of them: {error}."
        raise RowError("error", message, cause="input") from error
    for position, frame in enumerate(frames):
        if len(frame) != len(frames[0]):
            message = f"Frame {position} has {len(frame)} codes, and the first {len(frames[0])}."
            raise RowError("error", message, cause="input")
    return frames


def codebooks_of(tokens: Any) -> int:
    """Count the codes in the first token if that is a frame, and otherwise return 0."""
    if hasattr(tokens, "shape"):
        return tokens.shape[1] if len(tokens.shape) == 2 else 0
    first = tokens[0] if isinstance(tokens, list | tuple) and tokens else None
    is_frame = isinstance(first, list | tuple) or getattr(first, "ndim", 0) == 1
    return operator.length_hint(first) if is_frame else 0
