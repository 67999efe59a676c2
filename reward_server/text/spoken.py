"""Mandarin and English, which a text may mix, as every way that they could be said."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reward_server.text.cleaning import HAN_RANGES, clean_text
from reward_server.text.english.abbreviations import say_word
from reward_server.text.english.dictionary import homophone_keys, sound_alike
from reward_server.text.english.spacing import respace
from reward_server.text.english.words import word_unit
from reward_server.text.language import PAUSE_MARKS, Language
from reward_server.text.lattice import ANY_WORD, Choice, Lattice, Unit, fixed_choice
from reward_server.text.mandarin.lexicon import syllables, to_simplified
from reward_server.text.mandarin.pinyin import TONED_VOWELS, parse_row_pinyin, with_tone_number
from reward_server.text.mandarin.polyphone_model import LikelyReadings
from reward_server.text.mandarin.polyphones import ANY_NUMBER, CLAUSE_EDGE, FOREIGN_WORD
from reward_server.text.mandarin.roman import say_roman
from reward_server.text.mandarin.segmenter import Word
from reward_server.text.mandarin.signs import GREEK_LETTERS
from reward_server.text.mandarin.syllables import han_units, with_sandhi
from reward_server.text.symbols import read_figure, read_symbol, read_web_address
from reward_server.text.tags import without_instruction
from reward_server.text.templates import expand

_HAN = re.compile(f"[{HAN_RANGES}]")
_DE = re.compile("[的得地]")
_KANA_AND_HANGUL = "\u3041-\u3096\u30a1-\u30fa\uac00-\ud7a3"  # Each letter is a syllable.
_LETTER = rf"(?:[^\W0-9_²³{HAN_RANGES}{_KANA_AND_HANGUL}])"
_INITIALISM = r"(?:[a-zA-Z]\.|Ph\.)+(?:[a-zA-Z]|Sc)\b\.?"  # p.m., U.S., Ph.D.
_PINYIN_INITIAL = r"\[(?:[zcs]h|[bpmfdtnlgkhjqxrzcsyw])\]"
_TOKEN = re.compile(
    rf"(?P<han>[{HAN_RANGES}]+)"
    # CosyVoice3 spells a reading in place of a character or word: [j][ǐ], [R][EH1][D].
    rf"|(?P<pinyin>{_PINYIN_INITIAL}\[[aeiouvü{TONED_VOWELS}]{{1,3}}(?:ng?|r)?\]"
    rf"|\[[{TONED_VOWELS}][iou]?(?:ng?|r)?\])"
    r"|(?P<phonemes>(?:\[[A-Z]{1,2}[012]?\]){2,}|\[[A-Z]{2}[012]\])"
    rf"|(?P<word>{_INITIALISM}|{_LETTER}+(?:'{_LETTER}+)*|[{_KANA_AND_HANGUL}])"
    r"|(?P<symbol>\S)"
)
_INLINE_PINYIN = re.compile(
    rf"(?i:(?:[a-zü]{{1,6}}[1-5])+|[a-z]{{0,4}}[{TONED_VOWELS}][a-z]{{0,3}})"
    rf"(?![0-9]|\.[0-9]|{_LETTER})"
)
# wav2vec2 writes nothing else, so its capitals mark no acronym. Beside a figure they matter: 4K.
_ALL_CAPITALS = re.compile(r"[A-Z'\s.,?!-]+")
# OpenCC keeps 於 wherever it might start a name, as in 位於倫敦.
_VARIANTS = str.maketrans("〇於", "零于")
_CONTEXT_CHARACTERS = 30


class Span(NamedTuple):
    """A part of a text: a run of Chinese characters, a word, a figure, a sign or a pause."""

    as_neighbour: Word  # what a polyphone beside it takes it for
    choices: Sequence[Choice] = ()
    han: str = ""  # Chinese characters have no choices until their neighbours are known.
    start: int = 0  # of those, in the text


class MandarinAndEnglish(Language):
    """A unit is a syllable or a word. The code says in which language figures are said."""

    pace = 1.0

    def read(self, text: str, *, is_transcript: bool = False) -> Lattice:
        return read_aloud(text, self.code, is_transcript=is_transcript)

    def sound_keys(self, unit: Unit, *, toned: bool) -> Iterable[str]:
        if not unit.sounds:
            return [key for word in unit.spellings for key in (word, *homophone_keys(word))]
        if toned:
            return unit.spellings + unit.sounds
        return (*unit.spellings, *[sound.rstrip("123456") for sound in unit.sounds])

    def respaced(self, heard: Sequence[Choice], expected: Sequence[Choice]) -> Sequence[Choice]:
        return respace(heard, expected, sound_alike)


def read_aloud(
    text: str, language: str, pinyin: str | None = None, *, is_transcript: bool = False
) -> Lattice:
    """Return every valid reading of the text, with its figures and signs said in `language`.

    `pinyin` gives a reading for each Chinese character, or `_` to leave one to the context.
    In a transcript, the particle *de* may be spelled in any of its three ways.
    """
    if is_transcript and _ALL_CAPITALS.fullmatch(text):
        text = text.lower()
    cleaned = to_simplified(clean_text(text)).translate(_VARIANTS)
    given_sounds: dict[int, str | None] = {}  # by place, since a figure may take in a character
    if pinyin:
        places = [match.start() for match in _HAN.finditer(cleaned)]
        given_sounds = dict(zip(places, parse_row_pinyin(pinyin, len(places)), strict=False))
    spans = list(split_into_spans(cleaned, language))
    neighbours = [CLAUSE_EDGE, *(span.as_neighbour for span in spans), CLAUSE_EDGE]
    # A transcript's odd characters would mislead the model, and it is only a text that is judged.
    likely = None if is_transcript else LikelyReadings(cleaned)

    clauses: list[list[Choice]] = [[]]
    for before, span, after in zip(neighbours, spans, neighbours[2:], strict=False):
        if span.as_neighbour is CLAUSE_EDGE:
            clauses.append([])
        elif not span.han:
            clauses[-1] += span.choices
        else:
            units = han_units(span.han, before, after, likely, span.start)
            if given_sounds:
                for index, unit in enumerate(units):
                    if given_sound := given_sounds.get(span.start + index):
                        units[index] = unit._replace(sounds=(given_sound,))
            if is_transcript:
                for de in _DE.finditer(span.han):
                    if "de5" not in (unit := units[de.start()]).sounds:
                        units[de.start()] = unit._replace(sounds=(*unit.sounds, "de5"))
            clauses[-1] += map(fixed_choice, units)

    clauses = [clause for clause in clauses if clause]
    choices = tuple(itertools.chain.from_iterable(map(with_sandhi, clauses)))
    return Lattice(choices, pauses=max(len(clauses) - 1, 0))


def check_row_pinyin(text: str, pinyin: str) -> None:
    """Raise `RowError` unless the pinyin is well formed, and fits the text."""
    split_row_pinyin([without_instruction(text)], pinyin)


def split_row_pinyin(parts: Sequence[str], pinyin: str | None) -> list[str]:
    """Return the pinyin of each part of a text, given that of the whole."""
    if not pinyin:
        return [""] * len(parts)
    counts = [len(_HAN.findall(clean_text(part))) for part in parts]
    sounds = (sound or "_" for sound in parse_row_pinyin(pinyin, sum(counts)))
    return [" ".join(itertools.islice(sounds, count)) for count in counts]


def split_into_spans(text: str, language: str) -> Iterator[Span]:
    position = 0
    may_have_address = "." in text or "://" in text
    while token := _TOKEN.search(text, position):
        position = token.end()
        if token["han"]:
            yield Span(FOREIGN_WORD, han=token[0], start=token.start())
        elif may_have_address and (address := read_web_address(text, token.start(), language)):
            position = address.end
            yield Span(FOREIGN_WORD, expand(address.template or ""))
        elif token["symbol"]:
            symbol = read_symbol(token, language)
            position = symbol.end
            if symbol.template is not None:
                as_neighbour = ANY_NUMBER if symbol.is_number else FOREIGN_WORD
                yield Span(as_neighbour, expand(symbol.template))
            elif token[0] in PAUSE_MARKS:
                yield Span(CLAUSE_EDGE)
        elif token["pinyin"]:
            sound = with_tone_number(token[0].replace("[", "").replace("]", ""))
            yield Span(FOREIGN_WORD, [_syllable(sound)])
        elif token["phonemes"]:
            yield Span(FOREIGN_WORD, [fixed_choice(Unit((ANY_WORD,)))])
        elif language == "zh" and (inline := _read_inline_pinyin(text, token.start())):
            choices, position = inline
            yield Span(FOREIGN_WORD, choices)
        elif figure := read_figure(text, token.start(), language):
            position = figure.end
            yield Span(ANY_NUMBER, expand(figure.template or ""))
        else:
            yield Span(FOREIGN_WORD, _read_word(token, language))


def _syllable(sound: str) -> Choice:
    return fixed_choice(Unit((sound,), (sound,)))


def _read_inline_pinyin(text: str, start: int) -> tuple[list[Choice], int] | None:
    """Read zhong4, ZHONG4 or zhòng as that syllable, and return where it ends.

    Short ones in capitals, such as A4 and MI5, are names.
    """
    run = _INLINE_PINYIN.match(text, start)
    if run is None or re.fullmatch("[aeo][1-5]|[A-Z][A-Za-z]?[1-5]", run[0]):
        return None
    written = re.findall("[^1-5]+[1-5]?", run[0].lower().replace("ü", "v"))
    sounds = [each if each[-1].isdigit() else with_tone_number(each) for each in written]
    if not all(sound[:-1] in syllables() for sound in sounds):
        return None
    return list(map(_syllable, sounds)), run.end()


def _read_word(token: re.Match[str], language: str) -> Sequence[Choice]:
    word = token[0]
    if word in GREEK_LETTERS:
        english, mandarin = GREEK_LETTERS[word]
        return expand(f"({mandarin}|{english})" if language == "zh" else english)
    if word.isascii():
        before = token.string[max(token.start() - _CONTEXT_CHARACTERS, 0) : token.start()]
        after = token.string[token.end() : token.end() + _CONTEXT_CHARACTERS]
        in_mandarin = say_roman(word, before, after) if language == "zh" else None
        if template := in_mandarin or say_word(word, before, after):
            return expand(template)
    if "." in word:  # An initialism is read as an acronym.
        word = word.replace(".", "").upper()
    return [fixed_choice(word_unit(word, among_chinese=language == "zh"))]
