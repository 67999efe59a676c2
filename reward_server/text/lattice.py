"""The ways that a text can be said: a sequence of choices, each between paths of units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from reward_server.records import RowError


class Unit(NamedTuple):
    """A syllable of Chinese, or a word of another language."""

    spellings: tuple[str, ...]  # the first is how it is shown
    sounds: tuple[str, ...] = ()  # pinyin such as `hao3`, with 5 for the neutral tone
    optional: bool = False  # costs nothing to drop or to add
    syllables: int = 1
    starts_word: bool = True
    place: int | None = None  # among the units of the usual reading, once a text is numbered

    def __str__(self) -> str:
        spelling = self.spellings[0]
        if not self.sounds or self.sounds[0] == spelling:
            return spelling
        return f"{spelling} {self.sounds[0]}"


UnitPath = tuple[Unit, ...]  # one way of saying a part of a text
Choice = tuple[UnitPath, ...]  # all the ways of saying that part, the most usual first
# Words for parts that are said one after another, each with its alternatives, the usual first.
Parts = list[list[str]]
ANY_WORD = "<word>"  # the spelling of a unit that every word in Latin letters matches


# In all of a text's paths. It bounds the time that a text of nothing but figures takes to read.
MAX_UNITS = 100_000


def too_many_figures() -> RowError:
    message = "The row has too many figures to compare. Split its text."
    return RowError("error", message, cause="input")


@dataclass(frozen=True)
class Lattice:
    """Every reading of a text. Taking one path from each choice gives one reading."""

    choices: tuple[Choice, ...]
    pauses: int = 0  # marks at which a speaker may stop
    noises: int = 0  # tags for laughs and breaths, which take time too

    @cached_property
    def usual_units(self) -> Sequence[Unit]:
        """The units of the most usual reading."""
        return [unit for choice in self.choices for unit in choice[0]]

    def numbered(self) -> Lattice:
        """Give each unit its place. Another reading's units are spread over the usual one's."""
        choices = []
        start = 0
        for choice in self.choices:
            length = len(choice[0])
            paths = []
            for path in choice:
                units = []
                for index, unit in enumerate(path):
                    units.append(Unit(*unit[:-1], place=start + index * length // len(path)))
                paths.append(tuple(units))
            choices.append(tuple(paths))
            start += length
        return Lattice(tuple(choices), self.pauses, self.noises)


def fixed_choice(unit: Unit) -> Choice:
    """Return a choice whose only path is this unit."""
    return ((unit,),)
