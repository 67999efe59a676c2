"""An evaluation's figures, each a ratio of two sums over its texts."""

from __future__ import annotations

import itertools
import math
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from reward_server.asr import recogniser_spells
from reward_server.audio import Audio
from reward_server.files import Fingerprint
from reward_server.text import counts_characters
from training.evaluation.rows import (
    COUNTED_STATUSES,
    JUDGE_REWARD,
    REWARD_ERROR_RATE,
    TERM_PREFIX,
    UtteranceRow,
    figure_in,
    is_counted,
)
from training.evaluation.statistics.intervals import FEWEST_TEXTS, TOO_FEW_TEXTS, ratio_interval
from training.evaluation.words import EditCounts

_FIGURES_AT_ONCE = 4  # whose intervals are resampled, each in memory of its own


class Figure(NamedTuple):
    """How one of the reported figures is averaged, judged and shown."""

    title: str
    percent: bool = True
    # A figure that is pooled over characters or words is a row's `edits` over its `units`.
    edits: tuple[str, ...] = ()
    units: str = "units"
    higher_is_better: bool = False
    least: float = 0
    most: float = math.inf  # Insertions can take an error rate past 100%.

    def show(self, value: float) -> str:
        return f"{100 * value:.2f}%" if self.percent else f"{value:.3f}"

    def show_change(self, change: float) -> str:
        """Give the change its sign. A percentage changes by points, so it gets no `%`."""
        return f"{100 * change:+.2f}" if self.percent else f"{change:+.3f}"

    def show_interval(self, estimate: Estimate) -> str:
        if estimate.too_few_texts:
            return TOO_FEW_TEXTS
        low, high = estimate.interval
        return f"{self.show(low)} to {self.show(high)}"


REPORTED_FIGURES = {
    "error_rate": Figure("{unit} error", edits=EditCounts._fields),
    "written_error_rate": Figure(
        "{unit} error, as written", edits=("written_edits",), units="written_units"
    ),
    "seed_tts_error_rate": Figure("{unit} error, by Seed-TTS-eval's rules"),
    "pinyin_error_rate": Figure("{sound_error}"),
    REWARD_ERROR_RATE: Figure("{sound_error}, as the reward heard it"),
    "reward": Figure("Reward", percent=False, higher_is_better=True, most=1),
    JUDGE_REWARD: Figure("The judge's reward", percent=False, higher_is_better=True, most=1),
    "substitutions": Figure("Substitutions", edits=("substitutions",)),
    "deletions": Figure("Deletions", edits=("deletions",)),
    "insertions": Figure("Insertions", edits=("insertions",)),
    "similarity": Figure(
        "Speaker similarity", percent=False, higher_is_better=True, least=-1, most=1
    ),
    "quality": Figure("Quality, by DNSMOS", percent=False, higher_is_better=True, least=1, most=5),
    "pitch_range": Figure("Pitch range in semitones", percent=False, higher_is_better=True),
    "speaking_rate": Figure("Syllables a second", percent=False),
    "duration": Figure("Duration in seconds", percent=False),
    "truncated": Figure("Truncated", most=1),
    "guards": Figure("Guards' factor on the reward", percent=False, higher_is_better=True, most=1),
}
# The columns by which figures are broken down, each with its key in a summary.
BREAKDOWNS = {"set": "sets", "category": "categories"}
MAX_GROUPS = 100  # of one column; the rest are taken together
_NO_GROUP, _OTHER_GROUPS = "(none)", "(others)"
_COUNT_KEYS = ("units", *EditCounts._fields)
_BUFFERED_VALUES = 1 << 15
_IN_MEMORY_BYTES = 1 << 18


def figure_named(name: str) -> Figure:
    """Return one of `REPORTED_FIGURES`, or the figure of a term of the reward."""
    if name.startswith(TERM_PREFIX):
        return REPORTED_FIGURES["reward"]._replace(title=f"Term: {name.removeprefix(TERM_PREFIX)}")
    return REPORTED_FIGURES[name]


class Ratios(NamedTuple):
    """A figure's numerator and denominator for each text. Both are 0 where a text lacks it."""

    numerators: np.ndarray
    denominators: np.ndarray

    @property
    def present(self) -> np.ndarray:
        """A mask of the texts that have the figure."""
        return self.denominators > 0

    def select(self, texts: np.ndarray) -> Ratios:
        """Keep the texts that an array of indices, or a mask, picks."""
        return Ratios(self.numerators[texts], self.denominators[texts])

    def overall(self) -> float:
        """Return the figure for all of the texts together."""
        return float(self.numerators.sum() / self.denominators.sum())

    def per_text(self) -> np.ndarray:
        """Return the figure for each text, or NaN where it has none."""
        return self.numerators / np.where(self.present, self.denominators, np.nan)


class Estimate(NamedTuple):
    """A figure's value over a set, with its 95% interval."""

    value: float
    interval: list[float]  # It lies within the values of the texts themselves.
    too_few_texts: bool  # for the interval to be trusted, so people are not shown it


class GroupFigures(NamedTuple):
    """The figures of the texts of one category, or of one held-out set."""

    texts: int
    estimates: dict[str, Estimate]


@dataclass(frozen=True)
class Evaluation:
    """One source's speech for a set, as judged. A text's samples are adjacent among its rows."""

    name: str
    rows: Callable[[], Iterable[UtteranceRow]]  # reads them afresh at each call
    audio: Callable[[UtteranceRow], Audio | None]
    judge: str | None = None
    warnings: list[str] = field(default_factory=list)
    fingerprint: Fingerprint = field(default_factory=Fingerprint)  # An old folder may have none.
    settings: dict[str, Any] = field(default_factory=dict)  # its judge's, by name
    sampler: str | None = None  # if a policy spoke it
    rules: Fingerprint = Fingerprint().rules  # by which its rows were scored

    @property
    def judge_spells(self) -> bool:
        """Whether its judge writes the right characters, and not just their sounds."""
        return recogniser_spells(str(self.judge))

    @property
    def has_independent_judge(self) -> bool:
        """Whether it is a run's, with one recogniser behind its errors and another its reward."""
        return JUDGE_REWARD in self.table.measured

    @cached_property
    def table(self) -> FigureTable:
        return FigureTable(self.rows())

    def ids_at(self, indices: Collection[int]) -> dict[int, str]:
        """Look up the ids of some of the table's texts, which it does not keep."""
        ids = (samples[0]["id"] for samples in _counted_texts(self.rows(), Counter()))
        wanted = set(indices)
        first_ids = itertools.islice(ids, max(wanted, default=-1) + 1)
        return {index: item_id for index, item_id in enumerate(first_ids) if index in wanted}


class FigureTable:
    """Reduces rows to a few numbers for each scored text, and keeps those out of memory."""

    def __init__(self, rows: Iterable[UtteranceRow]) -> None:
        self.size = 0  # in texts
        self.statuses: Counter[str] = Counter()
        self.counts = dict.fromkeys(_COUNT_KEYS, 0)  # of units and of each kind of edit
        self.confusions: Counter[tuple[str, str]] = Counter()  # of units: (expected, heard)
        self._languages: set[str] = set()
        self._hashes = _SpilledColumn("q")
        self._ratios = {name: _SpilledColumn("d") for name in REPORTED_FIGURES}
        self._unseen_term = _SpilledColumn("d")  # what a term has before any row gives it
        self._group_numbers = {column: _SpilledColumn("h") for column in BREAKDOWNS}
        self._group_names: dict[str, dict[str, int]] = {column: {} for column in BREAKDOWNS}
        for samples in _counted_texts(rows, self.statuses):
            self.size += 1
            self._hashes.extend([hash(samples[0]["id"]), hash(samples[0]["text"])])
            self._add_ratios(samples)
            for column, numbers in self._group_numbers.items():
                numbers.extend([self._group_number(column, samples[0].get(column, _NO_GROUP))])
            for row in samples:
                self._tally(row)

    def hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a hash of each text's id, and one of the text itself."""
        hashes = self._hashes.read()
        return hashes[::2], hashes[1::2]

    def ratios(self, figure: str) -> Ratios:
        """Return the figure's ratios, in the order of the texts."""
        ratios = self._ratios.get(figure, self._unseen_term).read()
        return Ratios(ratios[::2], ratios[1::2])

    def groups(self, column: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each value that one of `BREAKDOWNS` has, with a mask of its texts."""
        names = self._group_names[column]
        if set(names) - {_NO_GROUP}:
            numbers = self._group_numbers[column].read()
            yield from ((name, numbers == number) for name, number in names.items())

    def title(self, figure: str) -> str:
        """Name the figure, in the units of the set's languages."""
        units = {"character" if counts_characters(code) else "word" for code in self._languages}
        unit = " and ".join(sorted(units)).capitalize()
        by_sound = "Pinyin error" if self._languages == {"zh"} else f"{unit} error by sound"
        return figure_named(figure).title.replace("{unit}", unit).replace("{sound_error}", by_sound)

    @property
    def confused_units(self) -> str:
        """What its `confusions` are of, for people."""
        units = {"syllables" if counts_characters(code) else "words" for code in self._languages}
        return " and ".join(sorted(units))

    @cached_property
    def measured(self) -> list[str]:
        """The names of the figures that at least one text has."""
        return [name for name in self._ratios if self.ratios(name).present.any()]

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """The estimate of each figure that at least one text has."""
        return self._estimates_of(np.ones(self.size, bool))

    @cached_property
    def breakdown(self) -> dict[str, dict[str, GroupFigures]]:
        """The figures of each group of texts, by column. A column that no text has is left out."""
        by_column = {
            column: {
                name: GroupFigures(int(texts.sum()), self._estimates_of(texts))
                for name, texts in self.groups(column)
            }
            for column in BREAKDOWNS
        }
        return {column: groups for column, groups in by_column.items() if groups}

    def summary(self) -> dict[str, Any]:
        return {
            "texts": self.size,
            "utterances": sum(self.statuses[status] for status in COUNTED_STATUSES),
            "no_audio": self.statuses["no_audio"],
            "unscored": self.statuses["error"] + self.statuses["bad_text"],
            "counts": dict(self.counts),
            "figures": _as_dicts(self.estimates),
            **{
                BREAKDOWNS[column]: {
                    name: {"texts": group.texts, "figures": _as_dicts(group.estimates)}
                    for name, group in groups.items()
                }
                for column, groups in self.breakdown.items()
            },
        }

    def _add_ratios(self, samples: list[UtteranceRow]) -> None:
        for name in (TERM_PREFIX + term for row in samples for term in row.get("terms") or ()):
            if name not in self._ratios:
                self._ratios[name] = _SpilledColumn("d")
                self._ratios[name].extend(self._unseen_term.read())
        for name, ratios in self._ratios.items():
            ratios.extend(_text_ratio(name, samples))
        self._unseen_term.extend(_text_ratio(TERM_PREFIX, samples))

    def _estimates_of(self, texts: np.ndarray) -> dict[str, Estimate]:
        def estimate(name: str) -> Estimate | None:
            ratios = self.ratios(name)
            ratios = ratios.select(ratios.present & texts)
            if not len(ratios.numerators):
                return None
            interval = ratio_interval(ratios.numerators, ratios.denominators)
            return Estimate(ratios.overall(), interval, len(ratios.numerators) < FEWEST_TEXTS)

        with ThreadPoolExecutor(_FIGURES_AT_ONCE) as threads:
            estimates = zip(self._ratios, threads.map(estimate, self._ratios), strict=True)
        return {name: each for name, each in estimates if each is not None}

    def _group_number(self, column: str, name: str) -> int:
        names = self._group_names[column]
        if name not in names and len(names) >= MAX_GROUPS:
            name = _OTHER_GROUPS
        return names.setdefault(name, len(names))

    def _tally(self, row: UtteranceRow) -> None:
        self._languages.add(row["language"])
        for key in _COUNT_KEYS:
            self.counts[key] += row[key]
        for edit in row["alignment"]:
            if edit["kind"] == "substituted":
                # Each side ends with its reading, which may follow its spelling.
                self.confusions[edit["expected"].split()[-1], edit["heard"].split()[-1]] += 1


class _SpilledColumn:
    """Numbers of one `array` type code, which move to a temporary file once they are many."""

    def __init__(self, type_code: str) -> None:
        self._buffer = array(type_code)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 (ours to keep)

    def extend(self, values: Iterable[float]) -> None:
        self._buffer.extend(values)  # type: ignore[arg-type]
        if len(self._buffer) >= _BUFFERED_VALUES:
            self._flush()

    def read(self) -> np.ndarray:
        self._flush()
        self._file.seek(0)
        return np.frombuffer(self._file.read(), self._buffer.typecode)

    def __del__(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        self._file.write(self._buffer.tobytes())
        del self._buffer[:]


def _as_dicts(estimates: dict[str, Estimate]) -> dict[str, dict[str, Any]]:
    return {name: estimate._asdict() for name, estimate in estimates.items()}


def _counted_texts(
    rows: Iterable[UtteranceRow], statuses: Counter[str]
) -> Iterator[list[UtteranceRow]]:
    """Yield the samples that count, of each text that has any. Tally every row's status."""
    for _, group in itertools.groupby(rows, itemgetter("id")):
        samples = list(group)
        statuses.update(row["status"] for row in samples)
        if counted := [row for row in samples if is_counted(row)]:
            yield counted


def _text_ratio(figure: str, samples: list[UtteranceRow]) -> tuple[float, float]:
    """Return one text's numerator and denominator.

    The numerator is a mean over its samples, so a text weighs the same however many it has.
    """
    if (pooled := REPORTED_FIGURES.get(figure)) and pooled.edits:
        edits = sum(row[key] for row in samples for key in pooled.edits)
        return edits / len(samples), samples[0][pooled.units]
    values = [value for row in samples if (value := figure_in(row, figure)) is not None]
    if not values:
        return 0, 0
    return sum(values) / len(values), 1
