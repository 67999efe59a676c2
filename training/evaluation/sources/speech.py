"""What a source of speech gives for an utterance."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from reward_server.audio import MAX_SPEECH_SECONDS, SPEECH_RATE
from reward_server.corpora import AudioSource, Example
from reward_server.files import Fingerprint
from reward_server.records import Rollout, Score

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


class Attempt(NamedTuple):
    """One of the samples that are asked for of a text."""

    item: Example
    sample: int  # from 0

    def file_in(self, folder: Path) -> Path:
        """Return where its audio goes. Samples after the first are in `sample-2` and so on."""
        if self.sample:
            folder = folder / f"sample-{self.sample + 1}"
        return folder / f"{self.item.file_name}.wav"

    def seeds(self, seed: int) -> list[int]:
        """Seed it by its id, so that neither the set's order nor resuming changes what is drawn."""
        return [seed, zlib.crc32(ascii(self.item.id).encode()), self.sample]


@dataclass(frozen=True)
class SpokenText:
    """The result of an attempt. Exactly one of its first four fields is set."""

    audio: AudioSource | None = None
    transcript: str | None = None
    rollout: Rollout | None = None  # tokens, which the judge decodes itself
    failure: Score | None = None
    truncated: bool | None = None
    speaker: Tensor | None = None  # the voice's speaker vector, if the set did not give the voice
    similarity: float | None = None  # to that voice, if it has been measured already
    # The samples at 16 kHz of its audio and of its item's prompt, if they have been read already.
    samples: np.ndarray | None = field(default=None, compare=False)
    prompt_samples: np.ndarray | None = field(default=None, compare=False)

    @classmethod
    def in_file(cls, path: Path, **others: Any) -> SpokenText:
        return cls(AudioSource(os.path.abspath(path)), **others)

    def read(self) -> np.ndarray | None:
        """Return any audio at 16 kHz. An `InputError` gives only the reason."""
        if self.samples is not None or not self.audio:
            return self.samples
        return self.audio.read(MAX_SPEECH_SECONDS).at(SPEECH_RATE)

    @classmethod
    def no_audio(cls, reason: str, truncated: bool | None = None) -> SpokenText:
        """Record a failure of the model's, which counts as if every unit were deleted."""
        return cls(failure=Score.failed("empty", reason), truncated=truncated)

    @classmethod
    def faulty(cls, reason: str) -> SpokenText:
        """Record speech that runs on, or whose samples are no numbers. It counts as no audio."""
        return cls(failure=Score.failed("too_long", reason))

    @classmethod
    def unscored(cls, reason: object) -> SpokenText:
        """Record a failure of the set's or of ours, which is left out of the figures."""
        return cls(failure=Score.failed("error", str(reason)))


class SpeechSource:
    """Where an evaluation's speech comes from: a policy, a server, or what is already stored."""

    name: str  # for people
    gives_audio = True  # rather than transcripts alone
    imitates_prompts = True  # It speaks in the voices of the set's prompts, where there are any.
    draws_voices = False  # for texts without a prompt, and gives their speaker vectors
    needs_decoder = False
    location = Fingerprint()  # where it is, which may change while an evaluation is unfinished
    samples = 1  # of each text
    batch_size = 64  # attempts in a call of `speak`

    def speak(self, attempts: Sequence[Attempt], folder: Path) -> list[SpokenText]:
        """Return a result for each attempt, in order. Any audio that it makes goes in `folder`."""
        raise NotImplementedError

    def expect(self, attempts: Sequence[Attempt]) -> None:
        """Learn which attempts follow those of the next call of `speak`, to prepare meanwhile."""

    def input_files(self) -> Iterable[Path | None]:
        """Return the audio files that it reads."""
        return ()

    def settings_fingerprint(self) -> Fingerprint:
        """Describe what decides its speech, short of what files hold. `speech` is its kind."""
        raise NotImplementedError

    def files_fingerprint(self) -> Fingerprint:
        """Describe the files that decide its speech, by content. This may download a model."""
        return Fingerprint()

    @property
    def sampler(self) -> str | None:
        """How its tokens are drawn, for people, if that is known."""
        return None
