"""The times of a text's units."""

import random

from reward_server.text.alignment import Step
from reward_server.text.lattice import Unit
from reward_server.text.unit_times import REACH_SECONDS, TimedPiece, timed_units


def test_a_unit_stays_within_the_nearest_stretch_and_a_tie_goes_to_the_earlier():
    rng = random.Random(0)
    steps = [Step("matched", Unit(("好",)), Unit(("好",)))]
    for _ in range(1000):
        edges = sorted(rng.sample(range(12), 2 * rng.randint(1, 4)))
        stretches = list(zip(edges[::2], edges[1::2], strict=True))
        time = rng.randint(-4, 52) / 4
        distances = [max(first - time, time - last) for first, last in stretches]
        first, last = stretches[distances.index(min(distances))]
        (unit,) = timed_units(steps, [TimedPiece("好", time, time)], stretches)
        assert unit["start"] == round(min(max(time - REACH_SECONDS, first), last), 3)
        assert unit["end"] == round(min(max(time + REACH_SECONDS, first), last), 3)
