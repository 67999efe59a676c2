"""Evaluating a run's policy on its held-out texts: before training, and at each checkpoint.

Each result is an ordinary evaluation, whose speech is the policy's tokens. It measures what a user
would get: the served sampler, decoded with no shortcut.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from reward_server.audio import write_wav
from reward_server.corpora import Example
from reward_server.errors import TooFewScoredError
from reward_server.files import Fingerprint, atomic_folder, write_json_lines, written_rows
from reward_server.records import Rollout
from reward_server.settings import SHORTCUT_NAMES, Shortcuts
from training.data.splits import Split
from training.evaluation.folder import UTTERANCES_FILE, NothingScoredError, evaluate
from training.evaluation.held_out import HEADLINE, RUN_FIGURES
from training.evaluation.rows import (
    JUDGE_REWARD,
    REWARD_ERROR_RATE,
    TERM_PREFIX,
    is_counted,
    is_remnant,
)
from training.evaluation.sets import column_digests
from training.evaluation.sources.speech import Attempt, SpeechSource, SpokenText
from training.evaluation.statistics.figures import FigureTable, figure_named
from training.generation.sampler import PolicySampler
from training.grpo.rollouts import rollout_row
from training.policy.folders import read_policy
from training.policy.sampler_choice import served
from training.policy.tasks import Task
from training.runs.board import Board
from training.runs.folder import SAVED_CLIPS, RunFolder
from training.runs.judges import run_judge
from training.runs.record import RunRecord
from training.runs.reward_source import RewardSource
from training.runs.view import RunAudio, open_checkpoint, policy_name, read_held_out
from training.update.policy_trainer import PolicyTrainer

logger = logging.getLogger(__name__)

TENSORBOARD_CLIPS = 4
TEXTS_A_CALL = 20  # which bounds a server's reply, when that brings their audio
_JUDGED_FIGURES = (JUDGE_REWARD, REWARD_ERROR_RATE)
_TRACKED_FIGURES = ("speaking_rate", "similarity", "quality", "pitch_range", *_JUDGED_FIGURES)


class HeldOutEvaluator:
    """Evaluates a run's steps, and keeps their `results`. Only the main process has one."""

    def __init__(
        self,
        trainer: PolicyTrainer,
        record: RunRecord,
        split: Split,
        source: RewardSource,
        folder: RunFolder,
        tensorboard: Board,
    ) -> None:
        self._trainer = trainer
        self._record = record
        self._folder = folder
        self._tensorboard = tensorboard
        self._tasks = [trainer.task_of(example) for example in split.held_out]
        self._texts = _HeldOutTexts(split.held_out, self._tasks)
        self._judge = run_judge(source, record, split.held_out_sets)
        has_shortcuts = any(source.fingerprint.only(SHORTCUT_NAMES).parts.values())
        self._shortcuts = Shortcuts() if has_shortcuts else None
        self.audio = RunAudio(folder, record, source.scorer)
        self.results = read_held_out(folder, record, self.audio)

    def evaluate(self, step: int) -> None:
        """Evaluate the trainer's current weights, and send the figures to the trackers.

        Raise `TooFewScoredError` if too few texts could be compared with step 0.
        """
        logger.info("Scoring %d held-out texts at step %d.", len(self._tasks), step)
        speak = partial(self._speak, self._live_sampler)
        self._evaluate(step, speak, saves_audio=True, tracks=True)
        self._log_result(step)

    def evaluate_outdated_steps(self, kept_steps: Sequence[int]) -> None:
        """Judge again the stored tokens of each step that was scored before an upgrade.

        Any of `kept_steps` that has no tokens is spoken again, by the policy that is kept of it.
        """
        results = self.results
        outdated = {
            step
            for step, evaluation in results.evaluations.items()
            if evaluation.rules.changes(self._judge.rules) or (step == 0 and not results.steps)
        }
        unspoken = set(kept_steps) - results.evaluations.keys()
        if not (steps := sorted(outdated | unspoken)):
            return
        logger.info(
            "The run's baseline or later results are outdated or missing, so the held-out texts "
            "are scored again, for steps %s.",
            ", ".join(map(str, steps)),
        )
        for step in steps:
            if step in unspoken:
                self._evaluate(step, partial(self._speak_as_kept, step), saves_audio=step == 0)
                continue
            had_enough = step == 0 or not results.is_remnant(step)
            try:
                self._evaluate(step, partial(self._stored_rollouts, step))
            except TooFewScoredError:
                if had_enough:  # A fault must not take a step out of the comparison.
                    raise

    def _evaluate(
        self,
        step: int,
        speak: Callable[[], list[Rollout]],
        *,
        saves_audio: bool = False,
        tracks: bool = False,
    ) -> None:
        """Store the step's evaluation and its score file, unless too few texts are scored."""
        folder, judge = self._folder, self._judge
        speech = _TokenSpeech(step, self._record, speak, self._shortcuts)
        with atomic_folder(folder.evaluation(step), key_file=UTTERANCES_FILE) as draft:
            try:
                with judge.judging_a_step():
                    evaluation = evaluate(self._texts, speech, judge, judge.warnings, draft)
            except NothingScoredError as error:
                self._check_enough_are_scored(step)
                raise TooFewScoredError(
                    f"The held-out texts fail at step {step}. {error}"
                ) from None
            self._check_enough_are_scored(step)
            if tracks:
                self._track(_means(evaluation.table), step)
            if saves_audio:
                self._write_audio(speech.rollouts[:SAVED_CLIPS], step)
            self._trainer.writer.wait()  # The step's checkpoint has to reach the disk first.
            write_json_lines(folder.score_file(step), self._score_rows(speech.rollouts))
        self.results.evaluations[step] = open_checkpoint(folder, step, self._record, self.audio)

    def _log_result(self, step: int) -> None:
        evaluation = self.results.evaluations[step]
        table = evaluation.table
        figures = "; ".join(
            f"{table.title(name)}: {figure_named(name).show(table.ratios(name).overall())}"
            for name in (HEADLINE, "reward", *_JUDGED_FIGURES)
            if name in table.measured
        )
        logger.info("Held out at step %d, judged by %s. %s.", step, evaluation.judge, figures)
        if step and (sentence := self.results.comparison(step, evaluation.name).judges_dissent):
            logger.warning("%s", sentence)

    def _score_rows(self, rollouts: Sequence[Rollout]) -> Iterator[dict[str, Any]]:
        for number, (example, task) in enumerate(zip(self._texts, self._tasks, strict=True)):
            labels = {"id": number, **self._judge.set_label(number)}
            if example.category:
                labels["category"] = example.category
            score = self._judge.scores[number]
            yield labels | rollout_row(rollouts[number], score, task["prompt_cell"])

    def _track(self, means: Mapping[str, float], step: int) -> None:
        for name, mean in means.items():
            self._tensorboard.add_scalar(f"held_out/{name}", mean, step)
        if self._record.recipe.trl.report_to:  # transformers files these under `eval`.
            self._trainer.log({f"eval_{name}": mean for name, mean in means.items()})

    @cached_property
    def _live_sampler(self) -> PolicySampler:
        recipe = self._record.recipe
        return self._trainer.sampler.served_with(served(recipe.model, recipe.hub))

    def _speak(self, sampler: PolicySampler) -> list[Rollout]:
        return sampler.rollouts(self._tasks, self._trainer.generate(self._tasks, sampler=sampler))

    def _speak_as_kept(self, step: int) -> list[Rollout]:
        recipe, args = self._record.recipe, self._trainer.args
        policy = read_policy(str(self._folder.best_policy(step)), recipe.hub)
        sampling = served(recipe.model, recipe.hub)
        half = args.bf16 or args.fp16
        return self._speak(PolicySampler.of(policy, sampling, args.device, half=half))

    def _stored_rollouts(self, step: int) -> list[Rollout]:
        rows = written_rows(self._folder.score_file(step))
        return [
            Rollout(row["text"], row["tokens"], truncated=bool(row["truncated"]), **task["columns"])
            for task, row in zip(self._tasks, rows, strict=True)
        ]

    def _check_enough_are_scored(self, step: int) -> None:
        """A text that step 0 lacks cannot be compared either."""
        failures, texts = dict(self._judge.failures), len(self._tasks)
        for row, first in enumerate(self.results.evaluations[0].rows() if step else ()):
            if not is_counted(first):
                failures.setdefault(row, first["message"])
        if is_remnant(texts - len(failures), texts):
            raise TooFewScoredError(
                f"{len(failures)} of the {texts} held-out texts could not be scored at step "
                f"{step}, which is over a quarter, so the rest give no verdict. The first: "
                f"{failures[min(failures)]}"
            )

    def _write_audio(self, rollouts: Sequence[Rollout], step: int) -> None:
        """Decode the rollouts again, since a score comes without its audio."""
        if self.audio.scorer is None:
            return
        waveforms, rate = self.audio.scorer.speak(rollouts)
        for number, waveform in enumerate(waveforms):
            path = self._folder.clip(number, step)
            path.unlink(missing_ok=True)
            if waveform is None:
                continue
            write_wav(path, waveform, rate)
            if number < TENSORBOARD_CLIPS:
                self._tensorboard.add_audio(f"held_out/{number}", waveform, step, rate)


class _HeldOutTexts:
    """The held-out examples, each with its number for an id and its text as the policy says it."""

    source = "the held-out texts"

    def __init__(self, examples: Sequence[Example], tasks: Sequence[Task]) -> None:
        self._examples = [
            replace(example, id=str(number), text=task["text"])
            for number, (example, task) in enumerate(zip(examples, tasks, strict=True))
        ]
        self.size = len(self._examples)
        texts = column_digests(["a text"], ([task["text"]] for task in tasks))
        self.fingerprint = Fingerprint({"set": {"the number of texts": self.size, **texts}})

    def __iter__(self) -> Iterator[Example]:
        return iter(self._examples)


class _TokenSpeech(SpeechSource):
    """A step's tokens for every held-out text, which `speak` gives all at once."""

    def __init__(
        self,
        step: int,
        record: RunRecord,
        speak: Callable[[], list[Rollout]],
        shortcuts: Shortcuts | None,
    ) -> None:
        self.name = policy_name(step)
        self.batch_size = TEXTS_A_CALL
        self._step = step
        self._record = record
        self._speak = speak
        self._shortcuts = shortcuts

    @cached_property
    def rollouts(self) -> list[Rollout]:
        return [replace(each, shortcuts=self._shortcuts, measure=True) for each in self._speak()]

    def speak(self, attempts: Sequence[Attempt], folder: Path) -> list[SpokenText]:
        rollouts = (self.rollouts[int(attempt.item.id)] for attempt in attempts)
        return [SpokenText(rollout=each, truncated=each.truncated) for each in rollouts]

    def settings_fingerprint(self) -> Fingerprint:
        return Fingerprint({"speech": f"a run's, at step {self._step}"})

    @property
    def sampler(self) -> str | None:
        return self._record.sampler


def _means(table: FigureTable) -> dict[str, float]:
    """Average each figure over the texts that have it, for the trackers."""
    means = {name: table.ratios(figure).overall() for name, figure in RUN_FIGURES.items()}
    for name in table.measured:
        if name in _TRACKED_FIGURES or name.startswith(TERM_PREFIX):
            means[name] = table.ratios(name).overall()
    for set_name, texts in table.groups("set"):
        for name, figure in RUN_FIGURES.items():
            means[f"{set_name}/{name}"] = table.ratios(figure).select(texts).overall()
    return means
