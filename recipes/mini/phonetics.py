"""Mini's speech tokens: an initial or a toned final, and how far into it a frame lies.

Only the recipe knows this. The trained networks see opaque codes, as the released ones do.
"""

from __future__ import annotations

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pypinyin import Style, lazy_pinyin

INITIALS = ("zh", "ch", "sh", *"bpmfdtnlgkhjqxrzcsyw", "")
FINALS = (
    *("a", "o", "e", "ai", "ei", "ao", "ou", "an", "en", "ang", "eng", "ong", "er"),
    *("i", "ia", "ie", "iao", "iu", "ian", "in", "iang", "ing", "iong"),
    *("u", "ua", "uo", "uai", "ui", "uan", "un", "uang", "v", "ve", "van", "vn", "iz", "ir"),
)
TONES, INITIAL_PARTS, FINAL_PARTS = 5, 2, 3
SILENCE = 0
FIRST_FINAL = 1 + len(INITIALS) * INITIAL_PARTS
USED_CODES = FIRST_FINAL + len(FINALS) * TONES * FINAL_PARTS
PAUSES = "，、。？！"


_each: Any = list  # each character that has no reading stands for itself


def spoken(text: str) -> list[str]:
    """A syllable or a pause for each character, with tone sandhi as a speaker applies it."""
    return lazy_pinyin(
        text, style=Style.TONE3, neutral_tone_with_five=True, tone_sandhi=True, errors=_each
    )


def split_syllable(syllable: str) -> tuple[int, int, int]:
    """`zhong1` to indices of its initial, final and tone, going by sound and not by spelling."""
    initial = next(initial for initial in INITIALS if syllable.startswith(initial))
    final = syllable[len(initial) : -1]
    if initial in ("j", "q", "x", "y") and final.startswith("u"):
        final = "v" + final[1:]
    elif initial == "y" and final in ("an", "e"):
        final = "i" + final
    elif final == "i" and initial in ("z", "c", "s"):
        final = "iz"
    elif final == "i" and initial in ("zh", "ch", "sh", "r"):
        final = "ir"
    elif final == "o" and initial in ("b", "p", "m", "f", "w"):
        final = "uo"
    return INITIALS.index(initial), FINALS.index(final), int(syllable[-1]) - 1


def syllable_tokens(syllable: str, frames: int) -> list[int]:
    initial, final, tone = split_syllable(syllable)
    onset = 2 if frames >= 4 else 1 if frames >= 2 else 0
    first = FIRST_FINAL + (final * TONES + tone) * FINAL_PARTS
    rest = frames - onset
    return [
        *(
            1 + initial * INITIAL_PARTS + part
            for part in range(INITIAL_PARTS - onset, INITIAL_PARTS)
        ),
        # Counted from the end, so that every syllable closes with its last part.
        *(first + FINAL_PARTS - 1 - (rest - 1 - i) * FINAL_PARTS // rest for i in range(rest)),
    ]


def token_factors() -> list[list[int]]:
    """For each code, three rows of a small table whose sum starts its embedding.

    Sharing them lets a final that the corpus has in one tone be spoken in another.
    """
    finals, tones = FIRST_FINAL, FIRST_FINAL + len(FINALS) * FINAL_PARTS
    own = tones + TONES * FINAL_PARTS
    factors = [[code] * 3 for code in range(FIRST_FINAL)]
    for final in range(len(FINALS)):
        factors += [
            [finals + final * FINAL_PARTS + part, tones + tone * FINAL_PARTS + part, own + final]
            for tone in range(TONES)
            for part in range(FINAL_PARTS)
        ]
    return factors


class Timing:
    """Gives tokens to any sentence, with durations drawn from those of the corpus."""

    def __init__(self, passages: Iterable[Sequence[tuple[str, int, int]]]) -> None:
        """A passage is a list of (syllable or pause, first token, token count)."""
        self._frames: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
        for spans in passages:
            for (unit, _, frames), (following, _, _) in itertools.pairwise(spans):
                if unit not in PAUSES and 3 <= frames <= 8:
                    for key in (unit, ""):
                        self._frames[key, following in PAUSES].append(frames)

    def speak(self, units: Sequence[str], rng: random.Random) -> list[int]:
        tokens = [SILENCE]
        for unit, following in itertools.pairwise([*units, "。"]):
            if unit in PAUSES:
                tokens += [SILENCE] * (3 if unit in "，、" else 2)
                continue
            own, general = (self._frames[key, following in PAUSES] for key in (unit, ""))
            frames = rng.choice(own if len(own) >= 5 else general)
            # Kokoro swallows some syllables; out of their context they would be lost.
            tokens += syllable_tokens(unit, max(frames, 4))
        return tokens
