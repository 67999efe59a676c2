"""The fewest edits that turn any way of saying a text into any way of reading a transcript."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from reward_server.text.edit_rows import FIRST_ROW, Row, cheapest_of, cost_at, next_row
from reward_server.text.lattice import ANY_WORD, Choice, Unit, UnitPath, too_many_figures

MatchKeys = Callable[[Unit], Iterable[str]]  # Two units match if they share a key.
# A budget of table cells bounds time and memory. A text of the longest length needs a third of it,
# unless it is nearly all figures.
MAX_TABLE_CELLS = 80_000_000
ROW_OVERHEAD_CELLS = 2000  # what it costs to start a row, counted in cells

StepKind = Literal["matched", "substituted", "dropped", "added", "waived"]


class Step(NamedTuple):
    """One step of an alignment. An optional unit that is dropped or added is `waived`."""

    kind: StepKind
    expected: Unit | None  # the text's unit
    heard: Unit | None  # the transcript's unit


def align(expected: Sequence[Choice], heard: Sequence[Choice], keys: MatchKeys) -> list[Step]:
    """Align the choices of a text with those of a transcript.

    A table is exact over one side's choices, given one reading of the other. So the text's reading
    is chosen first, then the transcript's, and then the text's again.
    """
    heard_paths = [choice[0] for choice in heard]
    best = _EditTable(expected, heard_paths, keys)
    if best.edit_count and any(len(choice) > 1 for choice in heard):
        reverse = _EditTable(heard, best.trace().paths, keys)
        trial = _EditTable(expected, reverse.trace().paths, keys)
        if trial.edit_count < best.edit_count:
            best = trial
    return best.trace().steps


class _Trace(NamedTuple):
    """A cheapest alignment, and the path that it takes through each choice."""

    steps: list[Step]
    paths: list[UnitPath]


# An expected unit, the heard units that it matches, and `next_row`'s ways into its row's cells.
_Moves = tuple[Unit, int, int, int]


class _EditTable:
    """Levenshtein's table between every reading of a text and one reading of a transcript.

    It has a row for each expected unit. The paths of a choice all start from the same row, and the
    next choice starts from the minimum of their last rows. A set of heard units is an integer's
    bits, as in a `Row`.
    """

    def __init__(
        self, expected: Sequence[Choice], heard_paths: Sequence[UnitPath], keys: MatchKeys
    ) -> None:
        self._expected = expected
        self._heard = [unit for path in heard_paths for unit in path]
        self._rows_left = MAX_TABLE_CELLS // (ROW_OVERHEAD_CELLS + len(self._heard))
        self._keys = keys
        self._heard_by_key = by_key = {ANY_WORD: 0}
        self._required = 0  # the heard units that are not optional
        for position, unit in enumerate(self._heard):
            bit = 1 << position
            for key in keys(unit):
                by_key[key] = by_key.get(key, 0) | bit
            if not unit.sounds:
                by_key[ANY_WORD] |= bit
            if not unit.optional:
                self._required |= bit

        # By choice: the last row of each path, and the moves along each path.
        self._rows: list[tuple[list[Row], list[list[_Moves]]]] = []
        row = FIRST_ROW
        for choice in expected:
            row = self._add_choice(choice, row)
        self.edit_count = cost_at(row, len(self._heard)) + self._required.bit_count()

    def _add_choice(self, choice: Choice, start: Row) -> Row:
        """Add the rows of its paths, and return the row from which the next choice starts.

        Paths share their rows for as long as their units are the same, or match nothing.
        """
        keys, heard_by_key = self._keys, self._heard_by_key
        shared: dict[object, tuple[Row, int, int]] = {}
        last_rows, moves_by_path = [], []
        for path in choice:
            row, moves = start, []
            for unit in path:
                matches = 0
                for key in keys(unit):
                    matches |= heard_by_key.get(key, 0)
                identity = matches and (unit.spellings, unit.sounds, unit.syllables)
                place = id(row), identity, unit.optional
                if (found := shared.get(place)) is None:
                    found = shared[place] = next_row(row, matches, self._required, unit.optional)
                row, pairs, drops = found
                moves.append((unit, matches, pairs, drops))
            last_rows.append(row)
            moves_by_path.append(moves)
        self._rows_left -= len(shared)
        if self._rows_left < 0:
            raise too_many_figures()
        self._rows.append((last_rows, moves_by_path))
        return row if len(choice) == 1 else cheapest_of(set(last_rows))

    def trace(self) -> _Trace:
        """Trace a cheapest alignment back from the last cell. A tie goes to the usual path."""
        backwards: list[Step] = []
        paths = []
        column = len(self._heard)
        choices = zip(self._expected[::-1], self._rows[::-1], strict=True)
        for choice, (last_rows, moves_by_path) in choices:
            cheapest = 0
            if len(choice) > 1:
                costs = [cost_at(row, column) for row in last_rows]
                cheapest = costs.index(min(costs))
            paths.append(choice[cheapest])
            for unit, matches, pairs, drops in reversed(moves_by_path[cheapest]):
                # A pair with the heard unit before the column comes first, and then a drop.
                pairs <<= 1
                while not (pairs | drops) >> column & 1:
                    column -= 1
                    backwards.append(_addition(self._heard[column]))
                if pairs >> column & 1:
                    column -= 1
                    kind: StepKind = "matched" if matches >> column & 1 else "substituted"
                    backwards.append(Step(kind, unit, self._heard[column]))
                else:
                    backwards.append(Step("waived" if unit.optional else "dropped", unit, None))
        backwards += map(_addition, reversed(self._heard[:column]))
        return _Trace(backwards[::-1], paths[::-1])


def _addition(unit: Unit) -> Step:
    return Step("waived" if unit.optional else "added", None, unit)
