"""How sure a figure is. Texts are resampled whole, since a text's samples are not independent."""

from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np

MOST_RESAMPLES, FEWEST_RESAMPLES = 10_000, 1000
DRAWS = 10_000_000  # over all resamples, where that leaves enough of them
DRAWS_AT_ONCE = 500_000
_NORMAL = NormalDist()


def ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> list[float]:
    """The 95% bootstrap interval of one's sum over the other's, whose values are all positive.

    It is corrected for bias and skew (BCa) and widened for a small set. Errors are rare and come
    in bursts, and on such figures plain percentiles miss the truth too often.
    """
    count, value = len(numerators), float(numerators.sum() / denominators.sum())
    influence = numerators - value * denominators
    if np.abs(influence).max() <= 1e-12 * np.abs(numerators).max():
        return [value, value]
    rng, ratios = np.random.default_rng(0), []
    resamples = min(max(DRAWS // count, FEWEST_RESAMPLES), MOST_RESAMPLES)
    at_once = min(max(DRAWS_AT_ONCE // count, 1), resamples)
    for _ in range(math.ceil(resamples / at_once)):
        drawn = rng.integers(count, size=(at_once, count))
        ratios.append(numerators[drawn].sum(1) / denominators[drawn].sum(1))
    resampled = np.concatenate(ratios)

    tied = np.isclose(resampled, value, rtol=1e-9, atol=1e-12)
    below = np.mean((resampled < value) & ~tied) + tied.mean() / 2
    bias = _NORMAL.inv_cdf(min(max(float(below), 1e-4), 1 - 1e-4))
    skew = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5)
    student = 1.96 + 2.4 / (count - 1) + 3 / (count - 1) ** 2
    reach = min(student * math.sqrt(count / (count - 1)), 4)
    levels = [_NORMAL.cdf(bias + z / max(1 - skew * z, 0.1)) for z in (bias - reach, bias + reach)]
    return np.quantile(resampled, levels).tolist()
