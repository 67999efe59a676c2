"""Mandarin text as words with their parts of speech. Only this file uses jieba's internals."""

from __future__ import annotations

import math
import re
import warnings
from functools import cache, lru_cache
from typing import NamedTuple

from reward_server.text.mandarin.lexicon import is_listed, word_readings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It warns about its own regular expressions and imports.
    import jieba

MAX_WORD_CHARACTERS = 8
# jieba looks for words only among the common characters, and leaves any other by itself.
_RUN_OR_RARE_CHARACTER = re.compile("[\u4e00-\u9fd5]+|.")


class Word(NamedTuple):
    """A word and its part of speech, in jieba's tags.

    The first letter of a tag gives the class: a adjective, c conjunction, d adverb, i idiom,
    m numeral, n noun, p preposition, q measure word, r pronoun, t time, u particle, v verb,
    x unknown and z descriptive word. `nr` is a person's name, and `vn` a verb used as a noun.
    """

    text: str
    pos: str


def segment(han: str) -> list[Word]:
    """Split a run of Chinese characters into words that `word_readings` knows, or single ones."""
    words: list[Word] = []
    for run in _RUN_OR_RARE_CHARACTER.findall(_respell_zhe(han)):
        for piece in _likeliest_pieces(run):
            words += _known_words(piece)
    return words


def count_of(word: str) -> int:
    """Return how often the word occurred in the texts behind jieba's dictionary."""
    return _load_counts()[0].get(word, 0)


def is_word(han: str) -> bool:
    return is_listed(han) or count_of(han) > 0


def _likeliest_pieces(han: str) -> list[str]:
    """Split it as jieba's `cut` does without its HMM, but in one pass and half the time."""
    counts, log_total = _load_counts()
    length = len(han)
    # From each place: the log-probability of the best split of the rest, and its first piece's end.
    scores, ends = [0.0] * (length + 1), [0] * length
    for start in reversed(range(length)):
        best = -math.inf
        end = start + 1
        # The start of a longer word is listed too, with a count of 0.
        while end <= length and (count := counts.get(han[start:end])) is not None:
            if count and (score := math.log(count) - log_total + scores[end]) >= best:
                best, ends[start] = score, end
            end += 1
        if not ends[start]:  # A character that starts no word counts as seen once.
            best, ends[start] = scores[start + 1] - log_total, start + 1
        scores[start] = best

    pieces = []
    start = 0
    while start < length:
        pieces.append(han[start : ends[start]])
        start = ends[start]
    return pieces


@lru_cache(maxsize=1 << 16)
def _known_words(piece: str) -> tuple[Word, ...]:
    """Split one of jieba's words into those that have readings."""
    if not piece:
        return ()
    word = _first_word(piece)
    return Word(word, _load_parts_of_speech().get(word, "x")), *_known_words(piece[len(word) :])


def _first_word(han: str) -> str:
    """Return the longest known word with which `han` begins, or else its first character."""
    for length in range(min(len(han), MAX_WORD_CHARACTERS), 1, -1):
        if word_readings(han[:length]):
            return han[:length]
    return han[0]


def _respell_zhe(han: str) -> str:
    """Turn the traditional 著 into 着, except in words such as 著名, where it is read zhu4."""

    def respell(match: re.Match[str]) -> str:
        index = match.start()
        with_previous = han[max(index - 1, 0) : index + 1]
        with_next = han[index : index + 2]
        return "著" if _is_word_with_zhu(with_previous) or _is_word_with_zhu(with_next) else "着"

    return re.sub("著", respell, han)


def _is_word_with_zhu(pair: str) -> bool:
    if len(pair) != 2:
        return False
    return any("zhu4" in readings for readings in word_readings(pair) or ())


@cache
def _load_counts() -> tuple[dict[str, int], float]:
    """Return the count of each word in jieba's dictionary, and the logarithm of their total.

    A tokenizer's `initialize` would print, and keep a cache in the folder that all users share.
    """
    counts, total = jieba.Tokenizer.gen_pfdict(jieba.Tokenizer().get_dict_file())
    return counts, math.log(total)


@cache
def _load_parts_of_speech() -> dict[str, str]:
    """Read the tags from jieba's dictionary file, for the words that `segment` can return.

    The public way, `jieba.posseg`, would initialise jieba's own tokenizer.
    """
    with jieba.Tokenizer().get_dict_file() as file:
        lines = file.read().decode().splitlines()
    entries = (line.split() for line in lines)
    return {word: pos for word, _frequency, pos in entries if len(word) == 1 or is_listed(word)}
