"""Two sets of scores for the same texts, and how sure their difference is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from reward_server.errors import SpeechGrpoError
from reward_server.records import Score
from training.evaluation.intervals import change_interval


def compare(before: Sequence[Score], after: Sequence[Score]) -> dict[str, Any]:
    """Means over the texts that both could score, with a paired bootstrap of each change."""
    pairs = [
        pair for pair in zip(before, after, strict=True) if None not in (s.reward for s in pair)
    ]
    if not pairs:
        raise SpeechGrpoError("No held-out text was scored both before and after.")
    result: dict[str, Any] = {
        "before": {},
        "after": {},
        "change": {"texts": len(pairs), "unscored": len(before) - len(pairs)},
    }
    for name in ("reward", "error_rate"):
        old, new = np.array([[getattr(score, name) for score in pair] for pair in pairs]).T
        result["before"][name], result["after"][name] = float(old.mean()), float(new.mean())
        result["change"][name] = {
            "mean": float((new - old).mean()),
            "relative": float(new.mean() / old.mean() - 1) if old.any() else None,
            "interval": change_interval(new - old, np.ones(len(new))),
        }
    return result


def mean_of(scores: Sequence[Score], field: str) -> float:
    """Over the scores that have it, or NaN."""
    values = [value for score in scores if (value := getattr(score, field)) is not None]
    return float(np.mean(values)) if values else np.nan
