"""Chinese characters as syllables, with every tone that connected speech can give them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache, partial

from reward_server.text.lattice import Choice, Unit, UnitPath
from reward_server.text.mandarin.lexicon import character_readings, word_readings
from reward_server.text.mandarin.polyphone_model import LikelyReadings
from reward_server.text.mandarin.polyphones import FOREIGN_WORD, READ_BY_NEIGHBOURS, lone_readings
from reward_server.text.mandarin.segmenter import Word, is_word, segment

_ALWAYS_NEUTRAL = "的得地了着么"  # Where these are neutral, careful speech leaves them so.
_ERHUA = Unit(("儿",), ("er5", "er2"), optional=True, syllables=0, starts_word=False)


def han_units(
    han: str, before: Word, after: Word, likely: LikelyReadings | None, start: int
) -> list[Unit]:
    """Return a unit for each character. `before` and `after` stand for the run's neighbours.

    The run is at `start` in the text of `likely`, which a transcript does not have.
    """
    words = [before, *segment(han), after]
    units: list[Unit] = []
    for previous, word, following in zip(words, words[1:], words[2:], strict=False):
        text, first = word.text, len(units)
        if len(text) > 1:
            units += _likely_units(text, likely, start + first) if likely else _usual_units(text)
            if text[0] == "得" and len(previous.text) == 1 and previous.pos == "v":
                # 做得到 is 做 得 到, however it was segmented.
                units[first] = units[first]._replace(sounds=(*units[first].sounds, "de5"))
        elif likely or text in READ_BY_NEIGHBOURS:
            by_model = partial(likely.at, start + first) if likely else None
            units.append(Unit((text,), lone_readings(text, previous, following, by_model)))
        else:
            units += _usual_units(text)

        if "儿" in text:
            for at in range(max(first, 1), len(units)):
                if text[at - first] != "儿" or units[at - 1].optional:
                    continue
                is_listed = len(text) > 1
                if "er5" in units[at].sounds if is_listed else _takes_erhua(previous, bool(likely)):
                    units[at] = _ERHUA
    return units


@lru_cache(maxsize=1 << 15)
def _usual_units(word: str) -> tuple[Unit, ...]:
    """Return a word's units, with the readings that they have where the context does not decide."""
    if len(word) == 1:
        return (Unit((word,), lone_readings(word, FOREIGN_WORD, FOREIGN_WORD)),)
    return tuple(
        Unit((word[index],), _with_full_tones(word[index], sounds), starts_word=index == 0)
        for index, sounds in enumerate(word_readings(word) or ())
    )


def _likely_units(word: str, likely: LikelyReadings, place: int) -> list[Unit]:
    """Return the units of the word at this place in a text."""
    units = list(_usual_units(word))
    for index, listed in enumerate(word_readings(word) or ()):
        if len(listed) > 1:
            sounds = _with_full_tones(word[index], _narrowed(listed, likely, place + index))
            units[index] = units[index]._replace(sounds=sounds)
    return units


def _narrowed(listed: tuple[str, ...], likely: LikelyReadings, place: int) -> tuple[str, ...]:
    """Let the model choose where the dictionaries give a word's character several readings."""
    if any(sound[-1] == "5" or sound[:-1] in ("yi", "bu") for sound in listed):
        return listed
    by_model = likely.at(place, listed, is_listed=True)
    return tuple(sound for sound in listed if sound in by_model) or listed


def _takes_erhua(word: Word, is_in_text: bool) -> bool:
    """Tell whether a 儿 after this word only colours its last syllable, and does not mean "child".

    A writer may add it to any noun. A speaker may add it only where a dictionary has it.
    """
    if word.pos.startswith("m") or word.text in "一有生养的":
        return False
    return is_in_text or is_word(word.text + "儿") or is_word(word.text[-1] + "儿")


@cache
def _with_full_tones(character: str, sounds: tuple[str, ...]) -> tuple[str, ...]:
    """Add the tone that careful speech gives back to a neutral syllable."""
    if character in "一不":
        # Dictionaries list these with or without their sandhi, which `with_sandhi` adds later.
        others = [sound for sound in sounds if sound[:2] not in ("yi", "bu") or sound[-1] == "5"]
        sounds = (character_readings(character)[0], *others)
    full_tones = []
    if character not in _ALWAYS_NEUTRAL:
        full_tones = [_full_tone(character, sound) for sound in sounds if sound[-1] == "5"]
    return tuple(dict.fromkeys((*sounds, *full_tones)))


def _full_tone(character: str, neutral: str) -> str:
    """Return the character's commonest reading of this syllable with a tone, if it has one."""
    for reading in character_readings(character):
        if reading[:-1] == neutral[:-1] and reading != neutral:
            return reading
    return neutral


def with_sandhi(clause: Sequence[Choice]) -> list[Choice]:
    """Add the tones that each syllable takes before the next. Its own stay valid too."""
    # The clause is walked backwards, carrying the sounds with which the rest of it can begin.
    choices: list[Choice] = []
    sounds_after_choice: tuple[str, ...] = ()
    for choice in reversed(clause):
        paths: Choice = ()
        opening_sounds: tuple[str, ...] = ()
        for path in choice:
            units: UnitPath = ()
            next_sounds = sounds_after_choice
            for unit in path[::-1]:
                units = (_with_sandhi_before(unit, next_sounds), *units)
                next_sounds = _either(unit.sounds, next_sounds) if unit.optional else unit.sounds
            paths += (units,)
            opening_sounds = _either(opening_sounds, next_sounds)
        choices.append(paths)
        sounds_after_choice = opening_sounds
    return choices[::-1]


def _either(sounds: tuple[str, ...], others: tuple[str, ...]) -> tuple[str, ...]:
    return tuple({*sounds, *others}) if sounds else others


def _with_sandhi_before(unit: Unit, next_sounds: tuple[str, ...]) -> Unit:
    changed = []
    for sound in unit.sounds:
        if sound[-1] == "3" and _has_tone(next_sounds, "3"):
            changed.append(sound[:-1] + "2")
    if "一" in unit.spellings:
        if _has_tone(next_sounds, "45"):
            changed.append("yi2")
        if _has_tone(next_sounds, "123"):
            changed.append("yi4")
    if "不" in unit.spellings and _has_tone(next_sounds, "4"):
        changed.append("bu2")
    if not changed:
        return unit
    return unit._replace(sounds=tuple(dict.fromkeys((*unit.sounds, *changed))))


def _has_tone(sounds: tuple[str, ...], tones: str) -> bool:
    return any(sound[-1] in tones for sound in sounds)
