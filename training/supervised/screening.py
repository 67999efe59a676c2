"""Which clips do not say their transcripts.

A clip is held against the others of its speaker and language, since a recogniser may hear all of
those badly. The worse it hears them, the less it can object to, and in the end it objects to none.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MARGIN = 0.2  # above the usual error rate, beyond what chance explains
DEVIATIONS = 3  # of the binomial error rate of a text that long
LEAST_USUAL_RATE = 0.05  # Even where most clips are heard perfectly, some are not.
FEWEST_CLIPS = 5  # A speaker with fewer is held against the whole language.
BADLY_HEARD = 0.5  # At this usual rate, hardly any wrong transcript can be told.
_NAMED_REASONS = 5


def usual_rates(rates: np.ndarray, speakers: np.ndarray, languages: np.ndarray) -> np.ndarray:
    """Return for each clip the median error rate of its like. NaN stands for one not heard."""
    usual = np.full(len(rates), np.nan)
    heard = np.flatnonzero(~np.isnan(rates))
    for labels, fewest in (([languages], 1), ([languages, speakers], FEWEST_CLIPS)):
        for rows in _groups(heard, labels):
            if len(rows) >= fewest:
                usual[rows] = np.median(rates[rows].clip(max=1))
    return usual


def is_mismatched(rates: np.ndarray, units: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """`units` counts each text's syllables or words."""
    expected = np.maximum(usual, LEAST_USUAL_RATE)
    chance = DEVIATIONS * np.sqrt(expected * (1 - expected) / np.maximum(units, 1))
    return rates.clip(max=1) > expected + chance + MARGIN


def describe_screening(summary: Mapping[str, Any]) -> str:
    """Put a run's `screening.json` into a sentence or two."""
    opening = (
        f"Of {summary['clips']} recordings, {summary['trained']} are trained on "
        f"({60 * summary['hours']:.1f} minutes), {summary['held_out']} are held out and "
        f"{sum(summary['set_aside'].values())} are set aside"
    )
    reasons = [f"{count} because {why}" for why, count in summary["set_aside"].items()]
    if not reasons:
        return f"{opening}."
    return f"{opening}: {'; '.join(reasons[:_NAMED_REASONS])}. set_aside.jsonl lists them."


def _groups(rows: np.ndarray, labels: Sequence[np.ndarray]) -> list[np.ndarray]:
    keys = np.stack([each[rows] for each in labels])
    order = np.lexsort(keys)
    return np.split(rows[order], 1 + np.flatnonzero(np.diff(keys[:, order]).any(axis=0)))
