"""Which of a clip's sound its transcript does not explain.

A recogniser leaves out what it cannot make sense of, and Whisper leaves out repeats too. With
times, that is the sound between its words. Without them, it is found by counting syllables.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from statistics import median
from typing import NamedTuple

import numpy as np
import regex
from numpy.lib.stride_tricks import sliding_window_view

from reward_server.audio.timing import LEVELS_PER_SECOND, MIN_SWING_DB, SILENT_DB
from reward_server.text.tags import NOTE
from reward_server.text.unit_times import TimedPiece, count_letters

# Sound counts in full from this far below the speech's peak, and not at all from the second.
# Breaths and the noise of a room lie lower.
FULL_BELOW_PEAK_DB, NONE_BELOW_PEAK_DB = 15.0, 25.0

# How far the sound of a piece may lie outside its times, however long they are.
SLACK_SECONDS = 0.04
# Pieces that are mostly shorter than this were timed by one frame, which may lie anywhere in them.
ONE_FRAME_SECONDS, ONE_FRAME_SLACK_SECONDS = 0.13, 0.2
# A piece may last this many times as long as its length takes at the clip's own pace. Its length
# is its syllables and a little more, since a short word takes longer for each.
LONGEST_RATIO, EXTRA_LENGTH = 1.25, 0.7
USUAL_PACE = 0.13  # seconds for a length of 1, which counts in a clip of few pieces
OVERRUN_SHARE = 0.5

# Without times: the level has at most one peak for each syllable, and never stays steady for long.
SPARE_PEAKS = 1
SECONDS_PER_PEAK = 0.15
STEADY_FRAMES = 25

_ZERO = np.zeros(1)
_DIGIT_OR_SIGN = regex.compile(r"[\p{N}\p{Sc}%]")
_CASED_LETTER = regex.compile(r"[\p{Ll}\p{Lu}]")
_OTHER_LETTER = regex.compile(r"[\p{Lo}\p{Lm}]")


class Unexplained(NamedTuple):
    """What is left of a clip once its transcript has explained all that it can."""

    sounds: list[float]  # the seconds of sound in each part of the clip that is left
    levels: np.ndarray  # the clip's, with silence in place of what is left and too faint to count


@lru_cache(maxsize=1 << 14)
def rough_syllables(text: str) -> float:
    """Return about how many syllables a text has in any script, erring towards more."""
    return (
        2 * len(_DIGIT_OR_SIGN.findall(text))
        + 0.4 * len(_CASED_LETTER.findall(text))
        + len(_OTHER_LETTER.findall(text))
    )


def spoken_pieces(transcript: str, pieces: Sequence[TimedPiece]) -> list[TimedPiece]:
    """Leave out punctuation, and notes such as [music], which only say that there was a noise."""
    notes = [
        range(count_letters(transcript[: note.start()]), count_letters(transcript[: note.end()]))
        for note in NOTE.finditer(transcript)
    ]
    if notes:
        letters_before = accumulate((count_letters(piece.text) for piece in pieces), initial=0)
        pieces = [
            piece
            for piece, before in zip(pieces, letters_before, strict=False)
            if not any(before in note for note in notes)
        ]
    return [piece for piece in pieces if rough_syllables(piece.text)]


def unexplained_by_times(levels: np.ndarray, pieces: Sequence[TimedPiece]) -> Unexplained:
    """Return the sound that is left at each edge of a piece.

    Times are inexact. So a piece that is short for its syllables explains some of the gaps beside
    it, and one that is too long for them has swallowed something, which is added to those gaps.
    """
    texts, *times = zip(*pieces, strict=True)
    starts, ends = np.array(times)
    by_one_frame = median((ends - starts).tolist()) < ONE_FRAME_SECONDS
    slack = ONE_FRAME_SLACK_SECONDS if by_one_frame else SLACK_SECONDS
    earliest, latest = starts - slack, ends + slack
    edges = np.arange(len(levels) + 1.0) / LEVELS_PER_SECOND  # of the frames
    in_a_piece = np.zeros(len(levels), bool)
    firsts, lasts = edges.searchsorted([earliest, latest]).tolist()
    for first, last in zip(firsts, lasts, strict=True):
        in_a_piece[first - 1 if first else 0 : last] = True
    if not in_a_piece.any():  # The times lie outside the clip.
        return Unexplained([edges[-1]], levels)
    weights = _weights(levels, in_a_piece)
    sound_so_far = np.concatenate([_ZERO, weights.cumsum()]) / LEVELS_PER_SECOND
    by_start, by_end, by_earliest, by_latest = np.interp(
        [starts, ends, earliest, latest], edges, sound_so_far
    )

    lengths = np.array([rough_syllables(text) + EXTRA_LENGTH for text in texts])
    paces = _sound_between(by_start[:-1], by_start[1:]) / lengths[:-1]
    longest = LONGEST_RATIO * median([*paces.tolist(), USUAL_PACE, USUAL_PACE]) * lengths
    overrun = _sound_between(by_start, by_end) - longest
    overrun[overrun > 0] *= OVERRUN_SHARE  # since it counts on both sides
    left = _sound_between(
        np.concatenate([_ZERO, by_latest]), np.concatenate([by_earliest, sound_so_far[-1:]])
    )
    left[1:] += overrun
    left[:-1] += overrun
    return Unexplained(left.tolist(), np.where(in_a_piece | (weights > 0.5), levels, SILENT_DB))


def _sound_between(so_far: np.ndarray, later: np.ndarray) -> np.ndarray:
    return np.maximum(later - so_far, 0.0)


def unexplained_by_count(levels: np.ndarray, syllables: float) -> Unexplained:
    """Return the sound of the peaks that outnumber the syllables, and that which stays steady."""
    loud = levels.max() - FULL_BELOW_PEAK_DB
    extra_peaks = _count_peaks(levels, loud) - syllables - SPARE_PEAKS
    steady_frames = 0
    if len(levels) >= STEADY_FRAMES:
        windows = sliding_window_view(levels, STEADY_FRAMES)
        low, high = windows.min(axis=1), windows.max(axis=1)
        is_steady = (high - low < MIN_SWING_DB) & (high > loud)
        steady_frames = np.count_nonzero(np.convolve(is_steady, np.ones(STEADY_FRAMES)))
    return Unexplained([SECONDS_PER_PEAK * extra_peaks, steady_frames / LEVELS_PER_SECOND], levels)


def _weights(levels: np.ndarray, speech: np.ndarray) -> np.ndarray:
    """Return how far each frame counts as sound. Noise that lies under the speech too does not."""
    (frames,) = speech.nonzero()
    during_speech = np.sort(levels[frames[0] : frames[-1] + 1])
    peak, background = levels[speech].max(), during_speech[len(during_speech) // 30]
    above_background = min(background + MIN_SWING_DB, peak - FULL_BELOW_PEAK_DB)
    faint = max(peak - NONE_BELOW_PEAK_DB, above_background)
    return ((levels - faint) / (NONE_BELOW_PEAK_DB - FULL_BELOW_PEAK_DB)).clip(0, 1)


def _count_peaks(levels: np.ndarray, loud: float) -> int:
    """Count the times that the level rises by a syllable's swing to be loud, having fallen so."""
    peaks, in_peak, extreme = 0, False, SILENT_DB
    for level in levels.tolist():
        if in_peak and level < extreme - MIN_SWING_DB:
            in_peak, extreme = False, level
        elif not in_peak and level > max(extreme + MIN_SWING_DB, loud):
            peaks, in_peak, extreme = peaks + 1, True, level
        else:
            extreme = max(extreme, level) if in_peak else min(extreme, level)
    return peaks
