"""When a clip sounds, from its level in each 40 ms."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

LEVELS_PER_SECOND = 25  # few enough to smooth the level of noise
SILENT_DB = -60.0
SILENT_BELOW_PEAK_DB = 30.0
MIN_SWING_DB = 6.0  # Syllables swing by tens of decibels; hiss and hum by two or three.
MIN_SPEECH_FRAMES = 3
MIN_PAUSE_FRAMES = 5  # Anything shorter may be a quiet consonant.


def sounding_frames(levels: np.ndarray) -> np.ndarray:
    """Return the indices of the frames that are above `SILENT_DB` and near enough the peak."""
    peak = levels.max(initial=SILENT_DB + SILENT_BELOW_PEAK_DB)
    return (levels > peak - SILENT_BELOW_PEAK_DB).nonzero()[0]


def varies_like_speech(levels: np.ndarray) -> bool:
    if len(levels) < MIN_SPEECH_FRAMES:
        return False
    last = len(levels) - 1  # This gives `np.quantile`'s values in a tenth of its time.
    quantiles = np.interp([0.05 * last, 0.98 * last], np.arange(last + 1.0), np.sort(levels))
    quiet, loud = quantiles.tolist()
    return loud - quiet >= MIN_SWING_DB


def stretches_of_sound(sounding: np.ndarray) -> tuple[tuple[float, float], ...]:
    """Return the start and end, in seconds, of each part of a clip that lies between pauses.

    The last part ends with the last sound, since no syllable can be starting after that.
    """
    stretches = []
    start = end = 0
    for frame in sounding.tolist():
        if frame - end >= MIN_PAUSE_FRAMES:
            stretches.append((start, end))
            start = frame
        end = frame + 1
    stretches.append((start, end))
    return tuple(
        (start / LEVELS_PER_SECOND, end / LEVELS_PER_SECOND)
        for start, end in stretches
        if start < end
    )


@dataclass(frozen=True)
class Timing:
    """How a clip divides into sound and silence. All times are in seconds."""

    duration: float
    leading_silence: float
    trailing_silence: float
    speaking: float  # from the first sound to the last
    stretches: tuple[tuple[float, float], ...]  # of sound, each with its start and end
    levels: np.ndarray = field(compare=False, repr=False)  # of its frames, in decibels

    @classmethod
    def of(cls, levels: np.ndarray, duration: float) -> Timing:
        """Measure a clip from its frames' levels. A silent clip is all trailing silence."""
        sounding = sounding_frames(levels)
        if not len(sounding):
            return cls(
                duration,
                leading_silence=0.0,
                trailing_silence=duration,
                speaking=0.0,
                stretches=(),
                levels=levels,
            )
        start = int(sounding[0])
        end = int(sounding[-1]) + 1
        return cls(
            duration,
            leading_silence=start / LEVELS_PER_SECOND,
            trailing_silence=(len(levels) - end) / LEVELS_PER_SECOND,
            speaking=(end - start) / LEVELS_PER_SECOND,
            stretches=stretches_of_sound(sounding),
            levels=levels,
        )

    @property
    def steady(self) -> bool:
        """Whether it is silence, hiss or hum throughout."""
        if self.speaking <= 1:  # Less than a second may be a single syllable, cut close.
            return not self.speaking
        start = round(self.leading_silence * LEVELS_PER_SECOND)
        end = start + round(self.speaking * LEVELS_PER_SECOND)
        return not varies_like_speech(self.levels[start:end])

    @property
    def pauses(self) -> list[tuple[float, float]]:
        """The start and end of each silence between two stretches of sound."""
        return [(before[1], after[0]) for before, after in pairwise(self.stretches)]

    @cached_property
    def loudness(self) -> float:
        """The level that its loudest few frames reach, in decibels. A click does not raise it."""
        return float(np.sort(self.levels)[-MIN_SPEECH_FRAMES:][0])

    def speaking_rate(self, syllables: int) -> float:
        """Return syllables a second, from the first sound to the last."""
        return round(syllables / self.speaking, 2) if self.speaking else 0.0
