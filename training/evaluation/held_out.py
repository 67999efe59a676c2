"""The evaluations of a run's checkpoints. Two are only compared on the texts that both scored."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from training.evaluation.rows import JUDGE_REWARD, is_remnant
from training.evaluation.statistics.comparison import PairedComparison, on_shared_texts
from training.evaluation.statistics.figures import Evaluation

HEADLINE = "pinyin_error_rate"
# The figures that a run's summary and metrics lead with, by the names that they have there.
RUN_FIGURES = {"reward": "reward", "error_rate": HEADLINE}


@dataclass(frozen=True)
class HeldOutResults:
    """An evaluation for each step, with a row for each held-out text. Step 0 is the start.

    Its rewards are the judge's, if the run has one.
    """

    evaluations: dict[int, Evaluation]
    follows_judge: bool = True

    @property
    def figure(self) -> str:
        """The reward by which steps are ranked."""
        first = self.evaluations.get(0)
        is_judged = self.follows_judge and first is not None and first.has_independent_judge
        return JUDGE_REWARD if is_judged else "reward"

    @property
    def caveat(self) -> str:
        """What a reader of the verdict should know."""
        return ""

    @property
    def steps(self) -> list[int]:
        """Those that count: scored by step 0's rules, and on enough of the texts that it has."""
        if 0 not in self.evaluations:
            return []
        return [
            step
            for step, evaluation in sorted(self.evaluations.items())
            if not evaluation.rules.changes(self.evaluations[0].rules)
            and not self.is_remnant(0, step)
        ]

    def is_remnant(self, *steps: int) -> bool:
        """Tell whether these steps share too few scored texts for a verdict."""
        return is_remnant(len(self.shared_texts(*steps)), len(self._rewards(steps[0])))

    def shared_texts(self, *steps: int) -> list[int]:
        """Return the numbers of the texts that have a reward at each of the steps."""
        by_text = zip(*map(self._rewards, steps), strict=True)
        return [number for number, rewards in enumerate(by_text) if None not in rewards]

    def mean_rewards(self, *steps: int) -> list[float]:
        """Return each step's mean reward on the texts that they share."""
        texts = self.shared_texts(*steps)
        return [fmean(each[number] for number in texts) for each in map(self._rewards, steps)]

    def best_step(self, kept: Iterable[int]) -> int:
        """Choose among the steps whose policies are kept. It is 0 if all are worse than step 0."""
        best = 0
        for step in sorted(set(self.steps).intersection(kept)):
            if self._gain(0, step) >= 0 and (best == 0 or self._gain(best, step) > 0):
                best = step
        return best

    def is_clearly_worse(self, step: int, than: int) -> bool:
        """Tell whether the change in reward has its 95% interval below 0, however few the texts."""
        comparison = PairedComparison(self.evaluations[than], self.evaluations[step], self.figure)
        change = comparison.change_in(self.figure)
        return change is not None and change.excludes_zero and change.difference < 0

    def comparison(self, step: int, name: str) -> PairedComparison:
        """Compare a step, under this name, with step 0."""
        later = replace(self.evaluations[step], name=name)
        first, later = on_shared_texts([self.evaluations[0], later])
        return PairedComparison(first, later, HEADLINE)

    def best_summary(self, kept: Iterable[int], last_step: int) -> dict[str, float]:
        """If the best step lacks some texts, it has a `before` and `after` on those that it has."""
        step = self.best_step(kept)
        before, reward, after = self.mean_rewards(0, step, last_step)
        summary = {"step": step, "reward": reward}
        texts = self.shared_texts(0, step, last_step)
        if texts != self.shared_texts(0, last_step):
            summary |= {"texts": len(texts), "before": before, "after": after}
        return summary

    def _rewards(self, step: int) -> list[Any]:
        figure = self.figure
        return [row.get(figure) for row in self.evaluations[step].rows()]

    def _gain(self, earlier: int, later: int) -> float:
        before, after = self.mean_rewards(earlier, later)
        return after - before


def before_and_after(comparison: PairedComparison) -> dict[str, Any]:
    """Return the `before`, `after` and `change` of a run's `summary.json`."""
    texts = comparison.baseline.table.statuses.total()
    summary: dict[str, Any] = {
        "before": {},
        "after": {},
        "change": {"texts": comparison.texts, "unscored": texts - comparison.texts},
    }
    for name, figure in RUN_FIGURES.items():
        change = comparison.change_in(figure)
        assert change is not None  # Every text that has been scored has both.
        summary["before"][name] = change.before
        summary["after"][name] = change.after
        summary["change"][name] = {
            "mean": change.difference,
            "relative": change.after / change.before - 1 if change.before else None,
            "interval": change.interval,
        }
    return summary
