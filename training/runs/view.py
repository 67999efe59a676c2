"""Reading a run's results from its folder, whether it is running, stopped or finished."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from reward_server.audio import Audio
from reward_server.errors import InputError, SpeechGrpoError
from reward_server.files import RUN_FOLDER, Fingerprint, dotted, read_json, written_rows
from reward_server.records import Rollout
from reward_server.scoring import Scorer
from reward_server.settings import SHORTCUT_NAMES, Settings, Shortcuts, family_file
from training.evaluation.folder import is_finished, open_evaluation
from training.evaluation.held_out import HeldOutResults
from training.evaluation.judge import reward_judge_warning
from training.evaluation.statistics.figures import Evaluation
from training.report.runs import RunView, failing_texts
from training.runs.folder import RunFolder
from training.runs.migrations import held_out_utterances
from training.runs.record import RunRecord
from training.supervised.by_ear import ResultsByEar

logger = logging.getLogger(__name__)

_DECODING_SETTINGS = ("seed", "voice_per", "max_tokens", *SHORTCUT_NAMES)

RECENT_STEPS = 40  # whose rollouts tell which texts keep failing


class RunAudio:
    """Decodes a run's rollouts again, since only their tokens are kept.

    It uses the run's own `scorer`, or else one that has the same decoder and voices.
    """

    def __init__(self, folder: RunFolder, record: RunRecord, scorer: Scorer | None = None) -> None:
        self._folder = folder
        self._record = record
        self._own_scorer = scorer
        self.obstacle: str | None = None  # why there is no audio, once that has been found

    def of(self, row: Mapping[str, Any]) -> Audio | None:
        """Decode a row of one of the run's score files as a user would hear it."""
        prompt = row.get("prompt_audio")
        if self.scorer is None or isinstance(prompt, dict):  # That was embedded in its corpus.
            return None
        rollout = Rollout(
            row["text"],
            row["tokens"],
            group=row.get("group"),
            voice=None if family_file(self._record.recipe.model) else row["voice"],
            prompt_audio=prompt,
            shortcuts=Shortcuts(),
        )
        (waveform,), rate = self.scorer.speak([rollout])
        return None if waveform is None else Audio(waveform, rate)

    @cached_property
    def scorer(self) -> Scorer | None:
        if self._own_scorer is not None:
            return self._own_scorer
        try:
            return self._matching_scorer()
        except SpeechGrpoError as error:
            self.obstacle = str(error)
            logger.info("There is no audio. %s", error)
            return None

    def _matching_scorer(self) -> Scorer:
        import torch

        settings = Settings(**self._record.recipe.scorer_options())
        if family_file(settings.model):  # The record may not name code to run. Only the user may.
            settings = replace(settings, model=str(self._folder.initial_policy))
        if not (settings.prompts or settings.preset.prompts):
            raise SpeechGrpoError("The recipe has no reward.prompts to speak with.")
        if not torch.cuda.is_available():
            settings = replace(settings, device="cpu")
        theirs = self._record.reward
        # It decodes a dozen rows now and then, which is not worth compiling kernels for.
        decoding = theirs.only(_DECODING_SETTINGS).parts
        settings = replace(settings, backend="fp32", reward="default", shortcuts=None, **decoding)
        scorer = Scorer.from_settings(settings)
        # A family file's codec takes no voice, and a fine-tuning adds to their names.
        parts = ("decoder",) if family_file(settings.model) else ("voices", "decoder")
        if differences := scorer.fingerprint(parts).only(parts).differences(theirs, "there"):
            raise SpeechGrpoError(
                f"This decoder or these voices are not the run's ({differences})."
            )
        return scorer


def read_run(path: Path, name: str, step: int | None = None) -> RunView:
    """Read a folder that a run may be writing. `step` is by default the last that is kept."""
    folder = RunFolder(path)
    if not folder.record.is_file() or not RUN_FOLDER.is_ours(path):
        raise InputError(f"{path} is not a run's folder. Give the --output of `train`.")
    record = RunRecord.read(folder)
    kept = folder.rollout_steps()
    if step is not None and step not in kept:
        nearest = sorted(sorted(kept, key=lambda other: abs(other - step))[:3])
        advice = f"The nearest that it has: {str(nearest)[1:-1]}." if kept else "It has none."
        raise InputError(f"{path} has kept no rollouts of step {step}. {advice}")
    shown_step = max(kept, default=None) if step is None else step
    try:
        metrics = folder.read_metrics()
        rollouts = [] if shown_step is None else folder.read_rollouts(shown_step)
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"Cannot read the metrics or rollouts of {path}: {error}.") from error
    steps = record.recipe.stepping.steps
    if folder.is_finished(steps):
        status = f"finished its {steps} steps"
    else:
        state = "running" if folder.is_in_use else "stopped"
        status = f"is {state} at step {metrics[-1]['step'] if metrics else 0} of {steps}"
    audio = RunAudio(folder, record)
    held_out = read_held_out(folder, record, audio)
    settings = shown_settings(record)
    view = RunView(name, status, settings, metrics, held_out, shown_step, rollouts, audio)
    return with_history(view, folder, record)


def with_history(view: RunView, folder: RunFolder, record: RunRecord) -> RunView:
    """Add the run's forks and the texts that keep failing, or what a fine-tuning has chosen."""
    rows = []
    for step in folder.rollout_steps()[-RECENT_STEPS:]:
        with suppress(FileNotFoundError):  # A running run thins them out.
            rows += folder.read_rollouts(step)
    if record.is_finetuning:
        chosen = folder.read_summary().get("chosen_step")
        screening = read_json(folder.screening) if folder.screening.is_file() else None
        chosen = chosen or view.held_out.best_step(view.held_out.steps)
        return replace(view, chosen_step=chosen, screening=screening)
    joins = [(fork.step, fork.describe()) for fork in record.forks]
    return replace(view, joins=joins, failing_texts=failing_texts(rows))


def shown_settings(record: RunRecord) -> dict[str, Any]:
    """Return the settings of the run's recipe and of its reward, by their dotted keys."""
    reward = record.reward.parts.get("reward file", {})
    keys = dotted(record.recipe.model_dump()).items()
    settings = {key: value for key, value in keys if record.recipe.uses(key)}
    return settings | {f"reward file: {key}": value for key, value in reward.items()}


def read_held_out(folder: RunFolder, record: RunRecord, audio: RunAudio) -> HeldOutResults:
    steps = folder.scored_steps()
    kind = ResultsByEar if record.is_finetuning else HeldOutResults
    return kind({step: open_checkpoint(folder, step, record, audio) for step in steps})


def open_checkpoint(folder: RunFolder, step: int, record: RunRecord, audio: RunAudio) -> Evaluation:
    """Read a step's evaluation into memory. Its speech is the tokens in the step's score file."""
    speech = list(written_rows(folder.score_file(step)))
    if is_finished(folder.evaluation(step)):
        evaluation = open_evaluation(folder.evaluation(step))
    else:
        judge = reward_recogniser_name(record)
        evaluation = Evaluation(
            policy_name(step),
            lambda: held_out_utterances(speech),
            lambda _: None,
            judge,
            [reward_judge_warning(judge)],
            judge_fingerprint(record.reward),
            sampler=record.sampler,
        )
    rows = list(evaluation.rows())
    return replace(
        evaluation, rows=lambda: rows, audio=lambda row: audio.of(speech[int(row["id"])])
    )


def policy_name(step: int) -> str:
    return f"the policy of step {step}" if step else "the initial policy"


def reward_recogniser_name(record: RunRecord) -> str:
    if record.recipe.reward.url:
        return "the reward server's"
    return Settings(**record.recipe.scorer_options()).recogniser


def judge_fingerprint(reward: Fingerprint) -> Fingerprint:
    """Describe the terms apart, since runs with other terms still count errors alike."""
    settings = reward.parts.get("reward file")
    if settings is None:
        return Fingerprint()
    comparing = {key: value for key, value in settings.items() if key.startswith("compare.")}
    terms = settings | reward.parts.get("custom terms", {})
    speaker = {
        "the decoder": reward.parts.get("decoder"),
        "the model": terms.get("the speaker model"),
    }
    parts = {"reward file": comparing, "terms": terms, "speaker model": speaker}
    return reward.only(["recogniser", "voices"]) | Fingerprint(parts)
