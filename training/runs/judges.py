"""Who hears a run's held-out speech: its reward, and then its judge if it has one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from reward_server.audio import SPEECH_RATE
from reward_server.errors import InputError
from reward_server.files import SCORING_CODE, Fingerprint, value_digest
from reward_server.records import Rollout, Score, Scoring
from reward_server.scoring import Scorer, rules_fingerprint
from training.evaluation.judge import Judge, reward_judge_warning
from training.evaluation.rows import JUDGE_REWARD, REWARD_ERROR_RATE, UtteranceRow, is_counted
from training.evaluation.sources.speech import Attempt, SpokenText
from training.recipe.judge import JUDGE_PART, LoadedJudge, judge_files, judge_settings
from training.runs.processes import MAIN_PROCESS_ALONE
from training.runs.record import RunRecord
from training.runs.reward_source import RewardSource
from training.runs.view import judge_fingerprint, reward_recogniser_name

logger = logging.getLogger(__name__)

ROW_RETRIES = 2


class RewardJudge(Judge):
    """Judges by a run's reward. It keeps the latest step's results, by the texts' numbers."""

    recogniser: str
    # Adds to a row, given the speech that was heard.
    further_figures: Callable[[UtteranceRow, np.ndarray | None], UtteranceRow] | None = None

    def __init__(self, source: RewardSource, record: RunRecord, set_names: Sequence[str]) -> None:
        self.recogniser = reward_recogniser_name(record)
        self.warnings = [reward_judge_warning(self.recogniser)]
        self.settings = {}
        self.rules = record.reward.rules
        self.scores: list[Score] = []  # the reward's
        self.failures: dict[int, str] = {}
        self._score = partial(source.score, group=MAIN_PROCESS_ALONE)
        self._fingerprint = judge_fingerprint(record.reward)
        self._set_names = set_names

    @contextmanager
    def judging_a_step(self) -> Iterator[None]:
        self.scores, self.failures = [], {}
        yield

    def reward_fingerprint(self) -> Fingerprint:
        return self._fingerprint

    def score(self, rollouts: Sequence[Rollout]) -> list[Score]:
        if self.further_figures:
            rollouts = [replace(rollout, keep_speech=True) for rollout in rollouts]
        return _with_retries(self._score, rollouts)

    def rows(
        self, attempts: Sequence[Attempt], speech: Sequence[SpokenText], folder: Path
    ) -> list[UtteranceRow]:
        rows = super().rows(attempts, speech, folder)
        if self.further_figures:
            rows = list(map(self.further_figures, rows, self._speech))
        self.failures |= {int(row["id"]): row["message"] for row in rows if not is_counted(row)}
        return [row | self.set_label(int(row["id"])) for row in rows]

    def set_label(self, number: int) -> dict[str, str]:
        return {"set": self._set_names[number]} if self._set_names else {}

    def _results(self, rollouts: Sequence[Rollout | Score]) -> list[Score]:
        scores = super()._results(rollouts)
        self._speech = [score.speech for score in scores]
        self.scores += [replace(score, speech=None) for score in scores]
        return scores


class IndependentJudge(RewardJudge):
    """Has `reward.judge` transcribe the audio that the reward heard, and counts its errors.

    A row's reward, terms and measures stay the reward's. The judge is loaded for one step at a
    time, so that training has all of the device's memory in between.
    """

    def __init__(self, source: RewardSource, record: RunRecord, set_names: Sequence[str]) -> None:
        super().__init__(source, record, set_names)
        self._judge_settings = judge_settings(record.recipe, record.reward)
        self.recogniser, self.warnings = self._judge_settings.recogniser, []
        self._files = record.inputs.only([JUDGE_PART])
        self._judged: list[Score] = []
        own = judge_fingerprint(Scorer.from_settings(self._judge_settings).fingerprint(()))
        self._fingerprint |= own.only(["reward file"]) | Fingerprint(
            {
                "recogniser": self._files.parts[JUDGE_PART],
                "the reward's recogniser": record.reward.parts["recogniser"],
            }
        )
        if self.rules.changes(rules_fingerprint()):  # A server's rules score only the reward.
            both = value_digest([self.rules.digest, rules_fingerprint().digest])
            self.rules |= Fingerprint({SCORING_CODE: both})

    @contextmanager
    def judging_a_step(self) -> Iterator[None]:
        self._judged = []
        with super().judging_a_step(), LoadedJudge(self._judge_settings) as self._judge:
            if changes := self._files.changes(judge_files(self._judge_settings)):
                raise InputError(f"A run's judge cannot change ({changes}). Put it back.")
            yield

    def score(self, rollouts: Sequence[Rollout]) -> list[Score]:
        return super().score([replace(rollout, keep_speech=True) for rollout in rollouts])

    def rows(
        self, attempts: Sequence[Attempt], speech: Sequence[SpokenText], folder: Path
    ) -> list[UtteranceRow]:
        rows = super().rows(attempts, speech, folder)
        for row in filter(is_counted, rows):
            number = int(row["id"])
            row[JUDGE_REWARD] = self._judged[number].reward
            row[REWARD_ERROR_RATE] = self.scores[number].error_rate
        return rows

    def _results(self, rollouts: Sequence[Rollout | Score]) -> list[Score]:
        scores = super()._results(rollouts)
        audible = {
            row: _as_heard(rollout, score)
            for row, (rollout, score) in enumerate(zip(rollouts, scores, strict=True))
            if isinstance(rollout, Rollout) and score.status == "ok"
        }
        heard = _with_retries(self._judge.score, list(audible.values()))
        by_row = dict(zip(audible, heard, strict=True))
        judged = [by_row.get(row, score) for row, score in enumerate(scores)]
        self._judged += judged
        return list(map(_with_judges_transcript, scores, judged))


def run_judge(source: RewardSource, record: RunRecord, set_names: Sequence[str]) -> RewardJudge:
    kind = IndependentJudge if record.recipe.reward.has_judge else RewardJudge
    return kind(source, record, set_names)


def _as_heard(rollout: Rollout, score: Score) -> Rollout:
    return Rollout(
        rollout.text,
        audio=score.speech,
        sample_rate=SPEECH_RATE,
        pinyin=rollout.pinyin,
        language=rollout.language,
        truncated=rollout.truncated,
    )


def _with_judges_transcript(score: Score, judged: Score) -> Score:
    if judged.reward is None:
        return judged
    names = ("transcript", "error_rate", "alignment", "speaking_rate")
    return replace(score, **{name: getattr(judged, name) for name in names})


def _with_retries(score: Scoring, rollouts: Sequence[Rollout]) -> list[Score]:
    scores = score(rollouts)
    for _ in range(ROW_RETRIES):
        failed = [row for row, each in enumerate(scores) if each.cause == "scorer"]
        if not failed:
            break
        logger.warning("Trying %d held-out texts again. %s", len(failed), scores[failed[0]].message)
        for row, again in zip(failed, score([rollouts[row] for row in failed]), strict=True):
            scores[row] = again
    return scores
