"""How sure a figure is. Texts are resampled whole, since a text's samples are not independent."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

MOST_RESAMPLES, FEWEST_RESAMPLES = 10_000, 1000
DRAWS = 10_000_000  # over all resamples, where that leaves enough of them
DRAWS_AT_ONCE = 500_000
WIDEST = 12.7  # standard errors: Student's for two texts
_NORMAL = NormalDist()


def ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> list[float]:
    """The 95% bootstrap interval of one's sum over the other's, whose values are all positive.

    It is corrected for bias and skew (BCa) and widened for a small set. Errors are rare and come
    in bursts, and on such figures plain percentiles miss the truth too often.
    """
    count, (value, error) = len(numerators), _ratio_and_error(numerators, denominators)
    if not error:
        return [float(value)] * 2
    resampled = np.concatenate(
        [numerators[drawn].sum(1) / denominators[drawn].sum(1) for drawn in _draws(count)]
    )
    tied = np.isclose(resampled, value, rtol=1e-9, atol=1e-12)
    below = np.mean((resampled < value) & ~tied) + tied.mean() / 2
    bias = _NORMAL.inv_cdf(min(max(float(below), 1e-4), 1 - 1e-4))
    influence = numerators - value * denominators
    skew = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5)
    student = 1.96 + 2.4 / (count - 1) + 3 / (count - 1) ** 2
    reach = min(student * math.sqrt(count / (count - 1)), 4)
    levels = [_NORMAL.cdf(bias + z / max(1 - skew * z, 0.1)) for z in (bias - reach, bias + reach)]
    return np.quantile(resampled, levels).tolist()


def change_interval(changes: np.ndarray, denominators: np.ndarray) -> list[float]:
    """The same for paired differences, by the symmetric bootstrap-t.

    Their bursts fall on either side, so their skew is chance. Correcting for it would call equal
    models different about twice as often as it should.
    """
    value, error = _ratio_and_error(changes, denominators)
    distances = []
    for drawn in _draws(len(changes)):
        values, errors = _ratio_and_error(changes[drawn], denominators[drawn])
        distances.append(np.abs(values - value) / np.maximum(errors, 1e-12))
    reach = error * min(np.quantile(np.concatenate(distances), 0.95), WIDEST)
    return [float(value - reach), float(value + reach)]


def _ratio_and_error(above: np.ndarray, below: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Along the last axis. A standard error that is only rounding is 0."""
    total = below.sum(-1)
    value = above.sum(-1) / total
    error = np.sqrt(((above - value[..., None] * below) ** 2).sum(-1)) / total
    return value, error * (error > 1e-12 * np.abs(value))


def _draws(count: int) -> Iterator[np.ndarray]:
    """[resamples, count] places, a few at a time, and the same on every call."""
    rng = np.random.default_rng(0)
    resamples = min(max(DRAWS // count, FEWEST_RESAMPLES), MOST_RESAMPLES)
    at_once = min(max(DRAWS_AT_ONCE // count, 1), resamples)
    for _ in range(math.ceil(resamples / at_once)):
        yield rng.integers(count, size=(at_once, count))
