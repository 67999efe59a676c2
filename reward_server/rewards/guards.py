"""Penalties for what a recogniser does not notice. Each is a factor on the reward."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, groupby

import regex

from reward_server.audio.timing import Timing
from reward_server.rewards.config import GuardsConfig
from reward_server.rewards.terms.term import HeardRow
from reward_server.rewards.unexplained import (
    rough_syllables,
    spoken_pieces,
    unexplained_by_count,
    unexplained_by_times,
)
from reward_server.text.comparison import ExpectedText, TextComparison
from reward_server.text.lattice import Unit
from reward_server.text.tags import SPECIAL_TOKEN, without_instruction
from reward_server.text.unit_times import Span, TimedPiece, count_letters

HALVING_SECONDS = 2.0  # of excess time that halve the reward, so that longer is always worse
HALVING_DB = 6.0
UNEXPLAINED_FACTOR = 0.75  # for the least that is over the limit, since a word is that short
# Time that does not count towards speaking too slowly. A mark's and a tag's are no padding either.
SPARE_SECONDS = 0.5
SECONDS_PER_PAUSE = 0.4
SECONDS_PER_NOISE = 1.5
LONGEST_NOISE_SECONDS = 3.0  # of sound that one tag explains
# Time that is added before judging whether speech is too fast.
FAST_MARGIN_SECONDS = 0.1
MAX_MISHEARD_UNITS = 3  # A text this short may be spoken, and yet have no unit heard rightly.
# Speech has ended once it is this far below its peak, and its last unit takes at least this long.
ENDED_BELOW_PEAK_DB = 10.0
SHORTEST_ENDING_SECONDS = 0.2
BREATH_SYLLABLES = 20  # A longer text without any mark must have pauses that it does not show.

# Punctuation that is not within a word or a figure, or a space in a script that needs none.
_PAUSE_MARK = regex.compile(
    r"(?!(?<=\w)['’-]\w|(?<=\d)[.,:]\d|%)[\p{P}\n]|(?<=[\p{lb=ID}\p{lb=SA}])\s+(?=\p{Lo})"
)


def guard_penalties(config: GuardsConfig, row: HeardRow) -> dict[str, float]:
    """Return the factors that are below 1, by name.

    A row without audio can be penalised only for being empty or truncated.
    """
    if not config.enabled:
        return {}
    timing, comparison = row.transcription.timing, row.comparison
    if comparison.heard_nothing or (timing and (timing.steady or _says_none_of_it(comparison))):
        return {"no_speech": 0.0}  # The curve alone leaves a little for saying nothing.

    factors = {}
    if row.rollout.truncated:
        factors["truncated"] = config.truncated
    if timing is not None:
        factors |= _sound_factors(config, row, timing)
        factors |= _rate_factors(config, row.expected, comparison.heard_syllables, timing)
    return {name: factor for name, factor in factors.items() if factor < 1}


def _says_none_of_it(comparison: TextComparison) -> bool:
    if comparison.has_match:
        return False
    return sum(1 for step in comparison.steps if step.expected) > MAX_MISHEARD_UNITS


def _sound_factors(config: GuardsConfig, row: HeardRow, timing: Timing) -> dict[str, float]:
    """Account for each part of the clip, as a unit's sound, as other sound or as silence."""
    pieces = spoken_pieces(row.transcription.transcript, row.transcription.times or ())
    if pieces:
        unexplained = unexplained_by_times(timing.levels, pieces)
    elif row.expected.language.pace is not None:
        unexplained = unexplained_by_count(timing.levels, row.comparison.heard_syllables)
    else:
        syllables = rough_syllables(row.transcription.transcript)
        unexplained = unexplained_by_count(timing.levels, syllables)
    limit = config.unexplained_sound
    excess = sum(seconds - limit for seconds in unexplained.sounds if seconds > limit)
    excess -= LONGEST_NOISE_SECONDS * row.expected.lattice.noises

    factors = _silence_factors(config, row, Timing.of(unexplained.levels, timing.duration), pieces)
    factors["too_quiet"] = 0.5 ** (max(config.quietest - timing.loudness, 0) / HALVING_DB)
    if excess > 0:
        factors["unexplained_sound"] = UNEXPLAINED_FACTOR * _factor_for_excess(excess)
    if _has_repeat(row.comparison):
        factors["repeated"] = config.repeated
    if not row.rollout.truncated and _is_cut_short(row.comparison, timing, pieces):
        factors["cut_short"] = config.cut_short
    return factors


def _has_repeat(comparison: TextComparison) -> bool:
    """Tell whether some run of added units mostly says again what comes just before or after it."""
    units = comparison.heard_units
    end = 0
    for is_added, run in groupby([kind == "added" for kind, _, heard in comparison.steps if heard]):
        start, end = end, end + len(list(run))
        # Where letters are the units, one that is doubled within a word is no repeat.
        if is_added and any(unit.syllables for unit in units[start:end]):
            length = end - start
            around = [*units[max(start - length, 0) : start], *units[end : end + length]]
            said_around = set(map(_sound_of, around))
            if 2 * sum(_sound_of(unit) in said_around for unit in units[start:end]) > length:
                return True
    return False


def _sound_of(unit: Unit) -> str:
    return (unit.sounds or unit.spellings)[0]


def _is_cut_short(comparison: TextComparison, timing: Timing, pieces: Sequence[TimedPiece]) -> bool:
    """Tell whether the clip ends while it is still loud, or just after its last unit has begun."""
    if timing.levels[-1] > timing.loudness - ENDED_BELOW_PEAK_DB:
        return True
    *units, last_unit = comparison.heard_units
    shortest = SHORTEST_ENDING_SECONDS
    if units and pieces:  # Fast speech has whole syllables that are shorter still.
        pace = (pieces[-1].start - pieces[0].start) / len(units)
        shortest = min(shortest, pace)
    letters = count_letters(last_unit.spellings[0])
    for piece in reversed(pieces):
        letters -= count_letters(piece.text)
        if letters <= 0:
            return last_unit.starts_word and timing.duration - piece.start < shortest
    return False


def _silence_factors(
    config: GuardsConfig, row: HeardRow, timing: Timing, pieces: Sequence[TimedPiece]
) -> dict[str, float]:
    """Penalise each silence that is over its limit, and then the sum of what is within them."""
    leading, trailing = (
        max(seconds - config.edge_silence, 0)
        for seconds in (timing.leading_silence, timing.trailing_silence)
    )
    inner = 0.0
    for start, end in timing.pauses:
        limit = min(config.pause_in_phrase, config.longest_pause)
        if end - start > limit and _is_at_a_mark((start, end), row, timing, pieces):
            limit = config.longest_pause
        inner += max(end - start - limit, 0)

    lattice = row.expected.lattice
    sound = timing.speaking - sum(end - start for start, end in timing.pauses)
    silence = timing.duration - sound - leading - inner - trailing
    allowed = max(config.padding * sound, 2 * config.edge_silence)
    allowed += SECONDS_PER_PAUSE * lattice.pauses + SECONDS_PER_NOISE * lattice.noises
    return {
        "leading_silence": _factor_for_excess(leading),
        "trailing_silence": _factor_for_excess(trailing),
        "long_pause": _factor_for_excess(inner),
        "padding": _factor_for_excess(silence - allowed),
    }


def _is_at_a_mark(pause: Span, row: HeardRow, timing: Timing, pieces: Sequence[TimedPiece]) -> bool:
    """Tell whether as many syllables come before the pause as before one of the text's marks."""
    text = SPECIAL_TOKEN.sub("", without_instruction(row.rollout.text))
    for tag in row.expected.tags:
        text = text.replace(tag, ",")
    phrases = _PAUSE_MARK.split(text)
    *marks, total = accumulate(filter(None, map(rough_syllables, phrases)), initial=0.0)
    if len(phrases) == 1:
        return total > BREATH_SYLLABLES
    middle = sum(pause) / 2
    if pieces:
        before = sum(rough_syllables(word) for word, *times in pieces if sum(times) / 2 < middle)
        # What was misheard, or written in another way, may lie on either side of the pause.
        after = sum(rough_syllables(piece.text) for piece in pieces) - before
        earliest, latest = sorted([before, total - after])
        doubt = 0.5 + 0.02 * total
    else:
        lengths = [(end - start, end < middle) for start, end in timing.stretches]
        share = sum(length for length, is_before in lengths if is_before)
        earliest = latest = total * share / sum(length for length, _ in lengths)
        doubt = 1 + 0.15 * total
    return any(earliest - doubt <= mark <= latest + doubt for mark in marks[1:])


def _rate_factors(
    config: GuardsConfig, text: ExpectedText, heard_syllables: int, timing: Timing
) -> dict[str, float]:
    """The limits are Mandarin's, and move with the language's pace."""
    lattice, pace = text.lattice, text.language.pace
    if pace is None:
        return {}
    text_syllables = sum(unit.syllables for unit in lattice.usual_units)
    slowest_seconds = max(heard_syllables, text_syllables) / (config.slowest * pace)
    spare_seconds = (
        SPARE_SECONDS + SECONDS_PER_PAUSE * lattice.pauses + SECONDS_PER_NOISE * lattice.noises
    )
    max_syllables = (timing.speaking + FAST_MARGIN_SECONDS) * config.fastest * pace
    return {
        "too_slow": _factor_for_excess(timing.speaking - slowest_seconds - spare_seconds),
        "too_fast": min(max_syllables / max(heard_syllables, 1), 1) ** 2,
    }


def _factor_for_excess(seconds: float) -> float:
    return 0.5 ** (max(seconds, 0) / HALVING_SECONDS)
