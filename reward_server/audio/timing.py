"""When a clip sounds, from its level in each 40 ms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

FRAMES_A_SECOND = 25  # slow enough to smooth the level of noise
SILENT_DB = -60.0
BELOW_PEAK_DB = 30.0
MIN_SWING_DB = 6.0  # syllables swing by tens of decibels; hiss and hum by two or three
MIN_FRAMES = 3


def sounding(levels: np.ndarray, below_peak: float = BELOW_PEAK_DB) -> np.ndarray:
    """The numbers of the frames that are not silent."""
    return np.flatnonzero(levels > levels.max(initial=SILENT_DB + below_peak) - below_peak)


def swings(levels: np.ndarray) -> bool:
    return len(levels) >= MIN_FRAMES and bool(
        np.ptp(np.quantile(levels, [0.05, 0.98])) >= MIN_SWING_DB
    )


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    duration: float
    leading_silence: float
    trailing_silence: float
    speaking: float  # from the first sound to the last
    longest_pause: float
    steady: bool  # silence, hiss or hum throughout

    @classmethod
    def of(cls, levels: np.ndarray, duration: float) -> Timing:
        frames = sounding(levels)
        if not len(frames):
            return cls(duration, 0.0, duration, 0.0, 0.0, steady=True)
        first, end, gap = (
            int(frames[0]),
            int(frames[-1]) + 1,
            int(np.diff(frames).max(initial=1)) - 1,
        )
        seconds = (n / FRAMES_A_SECOND for n in (first, len(levels) - end, end - first, gap))
        leading, trailing, speaking, pause = seconds
        # Less than a second may be a single syllable, cut close.
        steady = speaking > 1 and not swings(levels[first:end])
        return cls(duration, leading, trailing, speaking, pause, steady)

    def rate(self, syllables: int) -> float:
        return round(syllables / self.speaking, 2) if self.speaking else 0.0
