"""A transcript against its text: the error rate, and what went wrong."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from reward_server.limits import MAX_TEXT_CHARACTERS
from reward_server.records import RowError
from reward_server.text.alignment import MatchKeys, Step, align
from reward_server.text.config import ComparisonConfig
from reward_server.text.fillers import (
    count_free_fillers,
    hesitations,
    note_choice,
    waive_fillers,
    with_optional_fillers,
)
from reward_server.text.language import Language
from reward_server.text.languages import (
    check_figures_were_comparable,
    check_language_tags,
    language_named,
    language_of,
)
from reward_server.text.lattice import ANY_WORD, Choice, Lattice, Unit, UnitPath
from reward_server.text.lexicon import merge_versions
from reward_server.text.literal import LiteralLanguage, compare_literally, read_literally
from reward_server.text.spoken import read_aloud, split_row_pinyin
from reward_server.text.tags import (
    NOTE,
    SPECIAL_TOKEN,
    TAG,
    count_noises,
    explain_unknown_tag,
    has_speech,
    listed_tags,
    space_for,
    tags_in,
    without_instruction,
)

EDITS = ("substituted", "dropped", "added")


@dataclass(frozen=True)
class ExpectedText:
    """A text that is ready to be compared with transcripts."""

    lattice: Lattice
    language: Language  # in which the text and its transcripts are read
    tags: tuple[str, ...] = ()  # that are silent, and that a recogniser may repeat
    speech: str = ""  # the text without them

    @cached_property
    def free_fillers(self) -> int:
        """How many hesitations and notes a transcript may have at no cost."""
        return count_free_fillers(self.lattice, self.language.code) + len(self.tags)


@dataclass(frozen=True)
class TextComparison:
    """How one transcript differs from its text."""

    error_rate: float  # which can exceed 1
    steps: Sequence[Step]

    @property
    def closest_reading(self) -> list[Unit]:
        """The text's units, in the reading that is closest to the transcript.

        A word that was heard rightly has the transcript's spelling, such as `color` for `colour`.
        """
        units = []
        for kind, expected, heard in self.steps:
            if expected and heard and kind == "matched" and not expected.sounds:
                units.append(heard)
            elif expected and kind != "waived":
                units.append(expected)
        return units

    @cached_property
    def heard_units(self) -> Sequence[Unit]:
        return [heard for _, _, heard in self.steps if heard]

    @cached_property
    def heard_syllables(self) -> int:
        return sum(unit.syllables for unit in self.heard_units)

    @property
    def heard_nothing(self) -> bool:
        """Whether the transcript is empty, or holds only punctuation, tags and fillers."""
        return all(unit.optional for unit in self.heard_units) and not self.has_match

    @property
    def has_match(self) -> bool:
        """Whether any unit of the text was heard."""
        return any(step.kind == "matched" for step in self.steps)

    def edits(self) -> list[dict[str, Any]]:
        """Return a score's `alignment`. An edit's `position` counts the text's units before it."""
        edits = []
        position = 0
        for kind, expected, heard in self.steps:
            if kind in EDITS:
                edits.append(
                    {
                        "kind": kind,
                        "position": position,
                        "expected": str(expected) if expected else None,
                        "heard": str(heard) if heard else None,
                    }
                )
            if expected:
                position += 1
        return edits


class TextComparer:
    """Compares transcripts with their texts, as a reward's `[compare]` section asks.

    `expect(text, pinyin)` reads a text, and `compare(text, pinyin, transcript)` compares a
    transcript with it. `language_code(text)` only tells its language. All take the row's language
    last, if it has one, and raise `RowError` for a row that cannot be scored.

    `family_tags` returns the model's own tags, and is called only for a text that has a tag. A text
    with any other is refused, unless `silent_tags` has it. With None, every tag is silent.
    """

    def __init__(
        self, config: ComparisonConfig, family_tags: Callable[[], Collection[str]] | None = None
    ) -> None:
        self._config = config
        self._family_tags = family_tags
        self._listed_tags = listed_tags(config.silent_tags)
        # A group repeats its text, and its good rollouts repeat their transcript.
        self.language_code = lru_cache(maxsize=1024)(self._language_code)
        self.expect = lru_cache(maxsize=1024)(self._expect)
        self.compare = lru_cache(maxsize=1024)(self._compare)
        self.expect("肖有1个", None)  # This loads Mandarin's dictionaries and model, or grammars.

    def _language_code(self, text: str, language: str | None = None) -> str:
        """Return the code of the text's language. This is far quicker than reading the text."""
        _check_length(len(text), "text")
        text = self._listed_tags.sub(space_for, text)
        if not has_speech(text):
            raise _nothing_to_pronounce()
        check_language_tags(text, language)
        return language_of(text, language)

    def _expect(self, text: str, pinyin: str | None, language: str | None = None) -> ExpectedText:
        if pinyin and self._config.reading != "spoken":
            raise RowError(
                "error",
                'A row\'s own pinyin needs a reward with reading = "spoken".',
                cause="input",
            )
        code = self.language_code(text, language)
        listed, others = tags_in(text, self._listed_tags)
        text = self._listed_tags.sub(space_for, text)
        speech = without_instruction(text)
        if self._config.reading == "spoken":
            rules = language_named(code)
            self._check_tags(others)
            speech = TAG.sub(space_for, speech)
            lattice = self._read(speech, partial(_read_text, rules), pinyin)
            lattice = with_optional_fillers(lattice, speech, rules.code)
            lattice = replace(lattice, noises=count_noises(listed + others))
            lattice = self._in_configured_units(lattice, "text")
        else:
            rules = LiteralLanguage(code)
            lattice = read_literally(text, self._config)
        if not lattice.usual_units:
            raise _nothing_to_pronounce()
        return ExpectedText(lattice.numbered(), rules, (*listed, *others), speech)

    def _check_tags(self, tags: Sequence[str]) -> None:
        """Nothing shows whether an unknown tag is to be read aloud, so neither way is paid for."""
        if tags and self._family_tags is not None:
            known = self._family_tags()
            if unknown := [tag for tag in tags if tag not in known]:
                raise RowError("error", explain_unknown_tag(unknown[0]), cause="input")

    def _read(
        self, text: str, read: Callable[[str, str | None], Lattice], pinyin: str | None = None
    ) -> Lattice:
        """Read a text with the lexicon's forms of its words. `read` takes a part and its pinyin."""
        if self._config.lexicon is None:
            return read(text, pinyin)
        passages = self._config.lexicon.passages(text)
        pinyins = split_row_pinyin([versions[0] for versions in passages], pinyin)
        choices: list[Choice] = []
        pauses = len(passages) - 1  # Each was cut off at a pause, if it has one.
        for (written, *others), own_pinyin in zip(passages, pinyins, strict=True):
            lattices = [read(written, own_pinyin), *(read(other, None) for other in others)]
            choices += merge_versions([lattice.choices for lattice in lattices])
            pauses += lattices[0].pauses
        return Lattice(tuple(choices), pauses)

    def _read_transcript(self, transcript: str, expected: ExpectedText) -> Lattice:
        """Of what it has in brackets, only notes and known tags are not words that were said."""
        language = expected.language
        transcript = SPECIAL_TOKEN.sub(space_for, transcript)
        parts = _tag_or_note((*self._config.silent_tags, *expected.tags)).split(transcript)
        choices: list[Choice] = []
        for index, part in enumerate(parts):
            if index % 2 and part not in expected.speech:
                choices.append(note_choice(part))
            elif part:
                words = TAG.sub(lambda tag: re.sub(r"[\W_]", " ", tag[0]), part)
                said = self._read(words, lambda words, _: language.read(words, is_transcript=True))
                choices += said.choices
        fillers = {*hesitations(language.code), *parts[1::2]}
        return Lattice(waive_fillers(choices, fillers, expected.free_fillers))

    def _compare(
        self, text: str, pinyin: str | None, transcript: str, language: str | None = None
    ) -> TextComparison:
        _check_length(len(transcript), "transcript")
        expected = self.expect(text, pinyin, language)
        if self._config.reading == "spoken":
            return self._compare_as_spoken(expected, transcript)
        error_rate, steps = compare_literally(expected.lattice, transcript, self._config)
        return TextComparison(error_rate, steps)

    def _compare_as_spoken(self, expected: ExpectedText, transcript: str) -> TextComparison:
        language, units = expected.language, self._config.units
        heard = self._in_configured_units(self._read_transcript(transcript, expected), "transcript")
        heard_choices = language.respaced(heard.choices, expected.lattice.choices)
        keys: MatchKeys
        if units.endswith("pinyin"):
            heard_choices = language.with_homophones(heard_choices, expected.lattice.choices)
            keys = partial(language.sound_keys, toned=units == "toned-pinyin")
        else:
            paths = (path for choice in expected.lattice.choices for path in choice)
            written = {unit.spellings[0] for path in paths for unit in path}
            keys = partial(_spelling_keys, written)
        steps = align(expected.lattice.choices, heard_choices, keys)
        check_figures_were_comparable(steps, language.code)

        # Errors are always divided by the usual reading's length, so that a longer reading earns
        # no discount.
        usual_units = expected.lattice.usual_units
        if self._config.units == "words":
            word_count = sum(1 for unit in usual_units if unit.starts_word)
            return TextComparison(_count_wrong_words(steps) / max(word_count, 1), steps)
        edit_count = sum(1 for step in steps if step.kind in EDITS)
        return TextComparison(edit_count / len(usual_units), steps)

    def _in_configured_units(self, lattice: Lattice, name: str) -> Lattice:
        """Check the lattice's length, and split its words into letters if characters count."""
        _check_length(len(lattice.usual_units), f"{name}, with its figures spelled out,")
        if self._config.units != "characters":
            return lattice
        choices = tuple(tuple(map(_split_into_letters, choice)) for choice in lattice.choices)
        return Lattice(choices, lattice.pauses, lattice.noises)


@lru_cache(maxsize=256)
def _tag_or_note(tags: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"({listed_tags(set(tags)).pattern}|{NOTE.pattern})")


def _nothing_to_pronounce() -> RowError:
    return RowError("bad_text", "The text has nothing to pronounce.")


def _spelling_keys(written: Collection[str], unit: Unit) -> tuple[str, ...]:
    """A syllable that the text writes in pinyin has no spelling but its sound."""
    return (*unit.spellings, *(sound for sound in unit.sounds if sound in written))


def _read_text(language: Language, text: str, pinyin: str | None) -> Lattice:
    if not pinyin:
        return language.read(text)
    if language.code not in ("zh", "en"):
        raise RowError(
            "error", f"pinyin is for Mandarin, but the language is {language.code}.", cause="input"
        )
    return read_aloud(text, language.code, pinyin)


def _split_into_letters(path: UnitPath) -> UnitPath:
    """Give each letter of a word its own unit. The first letter keeps the word's syllables."""
    units = []
    for unit in path:
        if unit.sounds or unit.spellings[0] == ANY_WORD or not unit.syllables:
            units.append(unit)
            continue
        for index, letter in enumerate(unit.spellings[0]):
            is_first = index == 0
            syllables = unit.syllables if is_first else 0
            units.append(
                Unit((letter,), optional=unit.optional, syllables=syllables, starts_word=is_first)
            )
    return tuple(units)


def _count_wrong_words(steps: Sequence[Step]) -> int:
    """Count the text's words that have an edit, and the words that were added.

    Chinese is still aligned by character, since one slip can change how a whole clause is
    segmented into words.
    """
    wrong_words = set()
    word_number = 0
    added_words = 0
    for kind, expected, heard in steps:
        if expected and expected.starts_word:
            word_number += 1
        if kind in ("substituted", "dropped"):
            wrong_words.add(word_number)
        elif kind == "added":
            if heard and heard.starts_word:
                added_words += 1
            elif added_words == 0:  # Otherwise it is taken for the rest of an added word.
                wrong_words.add(word_number)
    return len(wrong_words) + added_words


def _check_length(length: int, name: str) -> None:
    if length > MAX_TEXT_CHARACTERS:
        raise RowError(
            "error",
            f"The {name} has {length} characters. The limit is {MAX_TEXT_CHARACTERS}.",
            cause="input",
        )
