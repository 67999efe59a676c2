"""What a page shows of a run, besides its evaluations and its curves."""

from __future__ import annotations

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from reward_server.audio import Audio
from training.evaluation.held_out import HEADLINE, HeldOutResults
from training.evaluation.statistics.comparison import PairedComparison
from training.evaluation.statistics.figures import Evaluation
from training.report.examples import ShownUtterance, show_utterance
from training.supervised.by_ear import HeardCheckpoint, ResultsByEar

ROLLOUTS_SHOWN = 3  # of the best, and of the worst
FAILING_TEXTS_SHOWN = 10

Row = Mapping[str, Any]


class RolloutAudio(Protocol):
    """Decodes a row of one of a run's score files, if it can."""

    obstacle: str | None  # why it cannot

    def of(self, row: Row) -> Audio | None: ...


class ShownRollout(NamedTuple):
    """One of a step's rollouts, with its score file's row."""

    utterance: ShownUtterance
    row: Row


class FailingText(NamedTuple):
    """A training text that no rollout said rightly."""

    text: str
    rollouts: int
    error_rate: float
    usual_transcript: str


@dataclass(frozen=True)
class RunView:
    """A run as it stands. It need not have scored its held-out texts, or taken a step."""

    name: str
    status: str  # for people, as in "is running at step 40 of 120"
    settings: Mapping[str, Any]  # of its recipe and its reward, by their dotted keys
    metrics: Sequence[Row]
    held_out: HeldOutResults
    shown_step: int | None  # whose `rollouts` these are
    rollouts: Sequence[Row]
    audio: RolloutAudio
    joins: Sequence[tuple[int, str]] = ()  # each fork's step, and a sentence about it
    failing_texts: Sequence[FailingText] = ()
    is_running: bool = False  # whether the run itself is going to write the page again
    chosen_step: int | None = None  # of a fine-tuning, so far. It is 0 until one has been heard.
    screening: Mapping[str, Any] | None = None  # of its recordings

    @property
    def heard_checkpoints(self) -> list[HeardCheckpoint]:
        return self.held_out.checkpoints() if isinstance(self.held_out, ResultsByEar) else []

    @property
    def _compared_step(self) -> int:
        return self.chosen_step or max(self.held_out.steps, default=0)

    @cached_property
    def comparison(self) -> PairedComparison | None:
        """Compares the latest or the chosen step with the start, if both have been evaluated."""
        step = self._compared_step
        if step == 0:
            return None
        name = self.held_out.evaluations[step].name
        is_last = step == self.settings.get("grpo.steps")
        return self.held_out.comparison(step, "the trained policy" if is_last else name)

    def latest(self) -> Evaluation | None:
        """Return the latest evaluation under the run's name, to compare with another run's.

        The name gives the step too, unless that is the run's last.
        """
        if not self.held_out.steps:
            return None
        step = self._compared_step
        is_last = step == self.settings.get("grpo.steps")
        name = self.name if is_last else f"{self.name} at step {step}"
        return replace(self.held_out.evaluations[step], name=name)

    def best_and_worst(self) -> dict[str, list[ShownRollout]]:
        scored = [row for row in self.rollouts if row["reward"] is not None]
        ranked = sorted(scored, key=lambda row: row["reward"])
        middle = len(ranked) // 2
        chosen = {"Best": _varied(ranked[middle:][::-1]), "Worst": _varied(ranked[:middle])}
        return {
            heading: [
                ShownRollout(show_utterance(self.name, row, self.audio.of(row), HEADLINE), row)
                for row in rows
            ]
            for heading, rows in chosen.items()
            if rows
        }


def failing_texts(rollouts: Sequence[Row]) -> list[FailingText]:
    """Put first those that were tried most often, and then those with the most errors."""
    by_text = defaultdict(list)
    for row in rollouts:
        if row["error_rate"] is not None:
            by_text[row["text"]].append(row)
    failing = [
        FailingText(
            text,
            len(rows),
            statistics.fmean(row["error_rate"] for row in rows),
            Counter(row["transcript"] or "" for row in rows).most_common(1)[0][0],
        )
        for text, rows in by_text.items()
        if len(rows) > 1 and all(row["error_rate"] for row in rows)
    ]
    failing.sort(key=lambda each: (-each.rollouts, -each.error_rate))
    return failing[:FAILING_TEXTS_SHOWN]


def differing_settings(runs: Sequence[RunView]) -> dict[str, list[str]]:
    """Return each run's value of every key in which they differ."""
    values = {
        key: [each.settings.get(key) for each in runs] for run in runs for key in run.settings
    }
    return {
        key: ["unset" if value is None else json.dumps(value, ensure_ascii=False) for value in row]
        for key, row in values.items()
        if any(value != row[0] for value in row)
    }


def _varied(rows: Sequence[Row]) -> list[Row]:
    """Take the first few rows, but a second of the same text only if there are no others."""
    firsts = {row["text"]: row for row in reversed(rows)}
    return sorted(rows, key=lambda row: row is not firsts[row["text"]])[:ROLLOUTS_SHOWN]
