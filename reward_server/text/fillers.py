"""Hesitations, and a recogniser's notes of sounds. A few of them cost nothing."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from reward_server.text.lattice import Choice, Lattice, Unit, fixed_choice

# Only sounds that mean nothing are listed, and by language: `um` is a word in German.
_HESITATIONS = {
    "en": "um umm uh uhh uhm er erm ah ahh eh mm",
    "zh": "嗯 呃 um uh",
    "yue": "嗯",
    "de": "äh ähm öh öhm",
    "fr": "euh heu hum",
    "es": "eh em ehm",
    "it": "ehm uhm",
    "ru": "э ээ эээ эм хм ммм",
}
_IN_ANY_LANGUAGE = "hm hmm hmmm mmm"
# A transcript may add this many, and one more for each so many units of its text.
FREE_FILLERS = 2
UNITS_A_FILLER = 20
_WORD_OF_TEXT = re.compile(r"[嗯呃]|(?<![0-9] )(?<![\w'-])[^\W\d嗯呃]{1,10}(?![\w'-])")


def hesitations(code: str) -> list[str]:
    return f"{_HESITATIONS.get(code, '')} {_IN_ANY_LANGUAGE}".split()


def note_choice(note: str) -> Choice:
    """Its spelling keeps its brackets, so that [music] never stands for the word."""
    return fixed_choice(Unit((note,), syllables=0))


def with_optional_fillers(lattice: Lattice, text: str, code: str) -> Lattice:
    """Let a text's hesitations go unsaid, unless it has nothing else.

    Those that are written as something more stay: ER, uh-oh, 5 mm.
    """
    words = [word.casefold() for word in _WORD_OF_TEXT.findall(text) if not word[1:].isupper()]
    unstretched = (re.sub(r"(.)\1\1+", r"\1\1", word) for word in words)
    fillers = {*words, *unstretched}.intersection(hesitations(code))
    if not fillers or all(unit.spellings[0] in fillers for unit in lattice.usual_units):
        return lattice
    choices = waive_fillers(lattice.choices, fillers, len(lattice.choices))
    return Lattice(choices, lattice.pauses, lattice.noises)


def count_free_fillers(expected: Lattice, code: str) -> int:
    """Return how many hesitations and notes a transcript of this text may have at no cost."""
    fillers, units = hesitations(code), expected.usual_units
    in_text = sum(unit.spellings[0] in fillers for unit in units)
    return in_text + FREE_FILLERS + len(units) // UNITS_A_FILLER


def waive_fillers(
    choices: Sequence[Choice], fillers: Collection[str], count: int
) -> tuple[Choice, ...]:
    """Make the first `count` fillers optional. Any more are words like the rest."""
    waived = list(choices)
    for index, choice in enumerate(choices):
        usual = choice[0]
        if count and len(usual) == 1 and usual[0].spellings[0] in fillers:
            waived[index] = ((usual[0]._replace(optional=True),), *choice[1:])
            count -= 1
    return tuple(waived)
