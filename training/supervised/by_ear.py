"""Choosing a checkpoint by how like the held-out recordings it speaks, and not by its loss."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from training.evaluation.held_out import HEADLINE, HeldOutResults

# The figures that the row of a held-out recording has, besides those of any evaluation.
LOSS = "loss"
RECORDING_ERROR_RATE = "recording_error_rate"  # against what the judge heard in the recording
SPEAKER_ERROR_RATE = "speaker_error_rate"  # of the recording itself, against its text


class HeardCheckpoint(NamedTuple):
    """A step's means over the held-out recordings."""

    step: int
    loss: float | None
    error_rate: float  # against the texts
    recording_error_rate: float
    similarity: float | None  # None if the model has no speaker network
    general_error_rate: float | None  # on the texts that have no recording, if there are any

    @property
    def merit(self) -> float:
        return (self.similarity or 0) - self.recording_error_rate

    def describe(self) -> str:
        parts = [
            f"error {self.error_rate:.2%} against the texts and "
            f"{self.recording_error_rate:.2%} against the recordings"
        ]
        for value, form in (
            (self.similarity, "similarity {:.3f}"),
            (self.loss, "loss {:.3f}"),
            (self.general_error_rate, "error on the general texts {:.2%}"),
        ):
            parts += [] if value is None else [form.format(value)]
        return ", ".join(parts)


class ResultsByEar(HeldOutResults):
    """The evaluations of a fine-tuning."""

    @property
    def caveat(self) -> str:
        rows = self.evaluations[0].rows() if self.steps else ()
        own = _mean(rate for row in rows if (rate := row.get(SPEAKER_ERROR_RATE)) is not None)
        if own is None:
            return ""
        return (
            "The verdict is against the texts, so it counts any reading or accent of the speaker's "
            f"own as an error. The held-out recordings themselves have an error of {own:.2%}."
        )

    def checkpoints(self) -> list[HeardCheckpoint]:
        return [self.heard(step) for step in self.steps]

    def best_step(self, kept: Iterable[int]) -> int:
        """Step 0 is no candidate, since it has not learnt the speaker. A tie goes to the later."""
        heard = [self.heard(step) for step in set(self.steps).intersection(kept) - {0}]
        return max(heard, key=lambda each: (each.merit, each.step)).step if heard else 0

    def heard(self, step: int) -> HeardCheckpoint:
        counted = [row for row in self.evaluations[step].rows() if HEADLINE in row]
        rows = [row for row in counted if RECORDING_ERROR_RATE in row]
        has_similarity = any(row["similarity"] is not None for row in rows)
        return HeardCheckpoint(
            step,
            _mean(row[LOSS] for row in rows if row[LOSS] is not None),
            fmean([row[HEADLINE] for row in rows] or [1]),
            # One sentence that runs on must not outweigh all the others.
            fmean([min(row[RECORDING_ERROR_RATE], 1) for row in rows] or [1]),
            _mean(row["similarity"] or 0 for row in rows if has_similarity),
            _mean(row[HEADLINE] for row in counted if RECORDING_ERROR_RATE not in row),
        )


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
