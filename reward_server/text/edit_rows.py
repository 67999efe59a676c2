"""The rows of Levenshtein's table as sets of bits, so that a whole row is worked out at once.

Column `n` of a row holds the fewest edits that account for the first `n` heard units, less the
cost of adding them all. One more heard unit then saves 0, 1 or 2 edits: a match saves a drop and
an addition, and a substitution saves one of them. Bit `n` of a set stands for heard unit `n`.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

# The cost in column 0, the heard units that save at least one edit, and those that save two.
Row = tuple[int, int, int]
FIRST_ROW: Row = (0, 0, 0)
_ALL = -1  # which has every bit set


def cost_at(row: Row, column: int) -> int:
    first, one, two = row
    before = (1 << column) - 1
    return first - (one & before).bit_count() - (two & before).bit_count()


def next_row(above: Row, matches: int, required: int, is_optional: bool) -> tuple[Row, int, int]:
    """Return an expected unit's row, and the cheapest ways into its cells.

    Those are the heard units with which it can be paired, and the columns in which it can be
    dropped. It `matches` some of the heard units, and those in `required` cost an edit to add.
    """
    first, one, two = above
    # What a pair with each heard unit saves: at least nothing, at least one edit, and two.
    if is_optional:
        pair_none, pair_one, pair_two = matches | required, matches & required, 0
    else:
        pair_none, pair_one, pair_two = _ALL, matches | required, matches & required
        first += 1
    # The row's lead is how much more it has saved than the row above, before each heard unit.
    # That unit raises the lead to what the pair saves, and then takes off what it saved above.
    none = ~one
    lead_two = _carried(pair_two & none, none)
    lead_one = _carried((pair_one & none) | ((pair_two | lead_two) & ~two), none)
    no_lead = ~lead_one
    pairs = pair_none & (pair_one | (none & no_lead)) & (pair_two | ~(two | lead_two))
    # A heard unit now saves what it did above or what the pair does, less the lead.
    one, two = one | pair_one, two | pair_two
    return (first, (one & no_lead) | (two & ~lead_two), two & no_lead), pairs, no_lead


def _carried(starts: int, through: int) -> int:
    """Return the bits that follow one of `starts`, at once or after a run of bits in `through`.

    These are the carries of an addition, as in Myers's bit-parallel algorithm.
    """
    either = starts | through
    return (starts + either) ^ starts ^ either


def cheapest_of(rows: Collection[Row]) -> Row:
    """Return the row that has, in each column, the least of these rows' costs."""
    size = max(one.bit_length() for _, one, _ in rows) // 8 + 1
    packed = b"".join(bits.to_bytes(size, "little") for _, *sets in rows for bits in sets)
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    changes = np.empty((len(rows), 8 * size + 1), np.int32)
    changes[:, 0] = [-first for first, _, _ in rows]
    changes[:, 1:] = bits.reshape(len(rows), 2, -1).sum(1, np.uint8)
    saved = changes.cumsum(1, np.int32).max(0)
    savings = saved[1:] - saved[:-1]
    return -saved.item(0), _as_bits(savings > 0), _as_bits(savings > 1)


def _as_bits(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
