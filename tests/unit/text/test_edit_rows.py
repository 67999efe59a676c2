"""The rows of bits, against Levenshtein's table worked out cell by cell."""

import random

import pytest

from reward_server.text.edit_rows import FIRST_ROW, cheapest_of, cost_at, next_row


def as_bits(flags):
    return sum(flag << position for position, flag in enumerate(flags))


def follow_a_path(rng, row, costs, additions):
    """Add some random units to both forms of a row, and check every cell and every way into it."""
    for _ in range(rng.randint(0, 4)):
        share, drop = rng.choice([0.05, 0.3, 0.8]), int(rng.random() < 0.7)
        matches = [rng.random() < share for _ in additions]
        by_drop = [cost + drop for cost in costs]
        by_pair = [costs[at] + (not matches[at]) - added for at, added in enumerate(additions)]
        costs = [by_drop[0]]
        for paired, dropped in zip(by_pair, by_drop[1:], strict=True):
            costs.append(min(paired, dropped, costs[-1]))

        row, pairs, drops = next_row(row, as_bits(matches), as_bits(additions), not drop)
        for column, cost in enumerate(costs):
            assert cost_at(row, column) == cost
            assert drops >> column & 1 == (by_drop[column] == cost)
            assert column == 0 or pairs >> column - 1 & 1 == (by_pair[column - 1] == cost)
    return row, costs


@pytest.mark.parametrize("length", [0, 1, 2, 7, 8, 9, 31, 70])
def test_the_rows_are_those_of_the_plain_table(length):
    rng = random.Random(length)
    for _ in range(40):
        required_share = rng.choice([0.2, 0.8, 1])
        additions = [rng.random() < required_share for _ in range(length)]
        row, costs = FIRST_ROW, [0] * (length + 1)
        for _ in range(5):
            ends = [follow_a_path(rng, row, costs, additions) for _ in range(rng.randint(1, 3))]
            row = cheapest_of([row for row, _ in ends])
            costs = [min(cells) for cells in zip(*(costs for _, costs in ends), strict=True)]
            assert [cost_at(row, column) for column in range(length + 1)] == costs
