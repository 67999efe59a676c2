"""Each unit of a text, with whether it was said rightly and when it was heard."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from reward_server.text.alignment import Step

Span = tuple[float, float]  # a start and an end, in seconds

# A recogniser may time a piece by any part of its sound, and a slow syllable is this long.
REACH_SECONDS = 0.3
_NOT_HEARD = None, None, None


class TimedPiece(NamedTuple):
    """A word or a smaller piece of a transcript, with its times in seconds.

    A recogniser that times a piece by one frame gives that frame's start and end.
    """

    text: str
    start: float
    end: float


def timed_units(
    steps: Sequence[Step], pieces: Sequence[TimedPiece], stretches: Sequence[Span] = ()
) -> list[dict[str, Any]]:
    """Return a score's `timed_units`: an entry for each step of an alignment, in order.

    `place` counts the units of the text's usual reading, whichever reading was taken. Something
    that was added has the place of the unit after it. A unit's `start` and `end` stay within the
    nearest of the audio's `stretches` of sound, which are in order.
    """
    heard = [unit.spellings[0] for _, _, unit in steps if unit]
    times = _times(_letter_spans(heard, pieces), stretches)
    entries = []
    next_place = 0
    for kind, expected, heard_unit in steps:
        time, start, end = next(times, _NOT_HEARD) if heard_unit else _NOT_HEARD
        place = next_place
        if expected:
            place = next_place if expected.place is None else expected.place
            next_place = place + 1
        if kind != "waived":
            entries.append(
                {
                    "unit": expected.spellings[0] if expected else None,
                    "place": place,
                    "right": kind == "matched",
                    "time": time,
                    "start": start,
                    "end": end,
                }
            )
    return entries


def count_letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def _letter_spans(units: Sequence[str], pieces: Sequence[TimedPiece]) -> list[Span]:
    """Return the times of each unit's first and last letters, if the pieces have any letters.

    Where reading the transcript has changed its letters, as for a figure, the new ones are spread
    over the time of the old.
    """
    written: list[str] = []
    letter_times: list[float] = []
    for text, start, end in pieces:
        written += map(str.lower, filter(str.isalnum, text))
        count = len(written) - len(letter_times)
        for at in range(count):
            letter_times.append(start + (end - start) * (at + 0.5) / count)
    if not written:
        return []
    spelled: list[str] = []
    ends = [0]  # of each unit's letters
    for unit in units:
        spelled += map(str.lower, filter(str.isalnum, unit))
        if len(spelled) == ends[-1]:
            spelled.append("?")
        ends.append(len(spelled))

    times: list[float] = []  # of the units' letters
    changes = Levenshtein.opcodes(spelled, written)
    for _, group in groupby(changes, lambda change: change.tag == "equal"):
        run = list(group)  # of letters that were all kept, or all changed
        count, first = run[-1].src_end - run[0].src_start, run[0].dest_start
        old = letter_times[first : run[-1].dest_end] or [letter_times[max(first - 1, 0)]]
        if len(old) != count:
            old = [old[int((at + 0.5) * len(old) / count)] for at in range(count)]
        times += old
    return [(times[start], times[end - 1]) for start, end in pairwise(ends)]


def _times(
    letter_spans: Sequence[Span], stretches: Sequence[Span]
) -> Iterator[tuple[float, float, float]]:
    """Yield each unit's time, start and end."""
    stretch_ends = [end for _, end in stretches]
    for first_letter, last_letter in letter_spans:
        time = (first_letter + last_letter) / 2
        start, end = first_letter - REACH_SECONDS, last_letter + REACH_SECONDS
        if stretches:
            # This is the first stretch that has not ended, or else the last.
            index = bisect_left(stretch_ends, time, 0, len(stretches) - 1)
            if index and time - stretch_ends[index - 1] <= stretches[index][0] - time:
                index -= 1
            first, last = stretches[index]
            start = first if start < first else last if start > last else start
            end = first if end < first else last if end > last else end
        yield round(time, 3), round(start, 3), round(end, 3)
