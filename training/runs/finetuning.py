"""The work of a fine-tuning that has been prepared: its steps, and hearing its checkpoints."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate import PartialState

from reward_server.audio import SPEECH_RATE
from reward_server.corpora import AudioSource, Corpus, Example
from reward_server.families import load_encoder
from reward_server.records import Rollout
from reward_server.rewards import load_reward
from reward_server.runtime import on_device
from reward_server.scoring import Scorer
from reward_server.settings import Settings, family_file
from reward_server.voices import OwnPrompts
from training.data.splits import MAIN_HELD_OUT, Split, text_sets
from training.evaluation.held_out import HEADLINE
from training.evaluation.rows import UtteranceRow, is_counted
from training.policy.folders import read_prompt_format
from training.policy.named_voices import voice_clip
from training.policy.policy import read_weights, save_with_weights
from training.policy.prompt_format import Conditioning
from training.policy.tasks import TaskMaker
from training.recipe.judge import LoadedJudge
from training.recipe.schema import Recipe
from training.runs.board import Board
from training.runs.folder import RunFolder
from training.runs.held_out import HeldOutEvaluator
from training.runs.record import RunRecord
from training.runs.recordings import listener_settings, own_voice
from training.runs.reward_source import RewardSource, open_reward_source
from training.runs.run import take_steps_unreviewed, take_steps_with_reviews, write_results
from training.supervised.by_ear import LOSS, RECORDING_ERROR_RATE, SPEAKER_ERROR_RATE, ResultsByEar
from training.supervised.examining import as_rollout, read_clip
from training.supervised.rows import RowTable
from training.supervised.trainer import SupervisedTrainer, supervised_arguments

logger = logging.getLogger(__name__)


def finish_finetuning(recipe: Recipe, folder: RunFolder) -> None:
    """Take the run from the folder's last checkpoint to its summary. Every process calls this."""
    arguments = supervised_arguments(recipe, folder.staging, folder.path.resolve().name)
    with PartialState().main_process_first():
        record = RunRecord.read(folder)
        task_of = _task_maker(recipe, folder)
    with closing(RowTable(folder.rows)) as table:
        trainer = SupervisedTrainer(recipe, arguments, folder.initial_policy, task_of, table)
        if not folder.is_main:
            take_steps_unreviewed(trainer, record, folder)
            return
        with open_reward_source(recipe, folder, record.reward) as source:
            view = take_steps_with_reviews(
                trainer,
                record,
                folder,
                lambda board: RecordingsEvaluator(trainer, record, source, folder, board),
            )
    chosen = view.held_out.best_step(folder.kept_best_steps())
    save_with_weights(
        folder.initial_policy, read_weights(folder.best_policy(chosen)), folder.policy
    )
    write_results(replace(view, chosen_step=chosen), folder)


class _NamedVoiceTasks(TaskMaker):
    """Tells the policy its speaker's name. The decoder takes no voice, and may not know it."""

    def _voice_of(self, example: Example) -> tuple[Conditioning, dict[str, Any]]:
        speaker = str(example.fields.get("speaker", ""))
        return Conditioning(own_voice(self.prompt_format, speaker).prompt), {}


def _task_maker(recipe: Recipe, folder: RunFolder) -> TaskMaker:
    prompt_format = read_prompt_format(folder.initial_policy)
    front_end = prompt_format.front_end() if recipe.data.text_frontend else None
    if prompt_format.family.has_own_voices:
        return _NamedVoiceTasks(prompt_format, front_end)
    encoder = load_encoder(Settings(**recipe.scorer_options()))
    return TaskMaker(prompt_format, front_end, own_prompts=OwnPrompts(encoder, stores=True))


class RecordingsEvaluator(HeldOutEvaluator):
    """Also holds the speech of each held-out text against its recording, if it has one.

    The texts are spoken in the voice that ships. If none does, each is in its recording's.
    """

    _trainer: SupervisedTrainer

    def __init__(
        self,
        trainer: SupervisedTrainer,
        record: RunRecord,
        source: RewardSource,
        folder: RunFolder,
        tensorboard: Board,
    ) -> None:
        recordings = list(Corpus(folder.held_out_list))
        split = _spoken_texts(recordings, record.recipe, folder)
        super().__init__(trainer, record, split, source, folder, tensorboard)
        self._judge.further_figures = self._against_recordings
        self._losses: Sequence[float | None] = ()

        clips = list(map(read_clip, recordings))
        settings = listener_settings(record, as_judge=True)
        with LoadedJudge(settings) as judge:
            self._heard = judge.score(list(map(as_rollout, recordings, clips)))
        self._comparer = Scorer.from_settings(settings)  # of transcripts, so it loads no model
        assert source.scorer is not None
        self._scorer = source.scorer
        self._vectors = None
        reward = load_reward(self._scorer.settings.reward)
        if reward.terms.speaker.model or not family_file(record.recipe.model):
            self._vectors = [self._vectors_of([clip.at(SPEECH_RATE)])[0] for clip in clips]

    def _evaluate(self, step: int, speak: Callable[[], list[Rollout]], **options: bool) -> None:
        """An earlier step that is judged again keeps its losses, since its weights are gone."""
        if options.get("tracks"):
            self._losses = self._trainer.held_out_losses()
        elif earlier := self.results.evaluations.get(step):
            self._losses = [row.get(LOSS) for row in earlier.rows()]
        else:
            self._losses = [None] * len(self._heard)
        super()._evaluate(step, speak, **options)

    def _log_result(self, step: int) -> None:
        assert isinstance(self.results, ResultsByEar)
        heard = self.results.heard(step)
        logger.info("Held out at step %d: %s.", step, heard.describe())
        figures = {LOSS: heard.loss, RECORDING_ERROR_RATE: heard.recording_error_rate}
        self._track({name: value for name, value in figures.items() if value is not None}, step)

    def _vectors_of(self, clips: Sequence[np.ndarray]) -> torch.Tensor:
        networks = self._scorer.term_networks
        with on_device(networks.device), torch.no_grad():
            return networks.speaker([torch.tensor(clip, device=networks.device) for clip in clips])

    def _against_recordings(self, row: UtteranceRow, speech: np.ndarray | None) -> UtteranceRow:
        number = int(row["id"])
        if number >= len(self._heard) or not is_counted(row):
            return row
        own = self._heard[number]
        pair = Rollout(
            own.transcript or "", transcript=row["transcript"] or "", language=row["language"]
        )
        (score,) = self._comparer.score([pair])
        error_rate = row[HEADLINE] if score.error_rate is None else score.error_rate
        similarity = None
        if self._vectors is not None and speech is not None:
            (vector,) = self._vectors_of([speech])
            similarity = float(torch.cosine_similarity(vector, self._vectors[number], dim=0))
        figures = {RECORDING_ERROR_RATE: error_rate, "similarity": similarity}
        return row | figures | {LOSS: self._losses[number], SPEAKER_ERROR_RATE: own.error_rate}


def _spoken_texts(recordings: list[Example], recipe: Recipe, folder: RunFolder) -> Split:
    """The recordings' texts come first, and then the general ones."""
    general, speaker = text_sets(recipe), recipe.sft.speaker
    shipped = AudioSource(str(voice_clip(folder.initial_policy, speaker))) if speaker else None
    texts = [
        replace(
            each, prompt_audio=each.prompt_audio or shipped or each.audio or recordings[0].audio
        )
        for each in (*recordings, *general.held_out)
    ]
    names = [MAIN_HELD_OUT] * len(recordings) + general.held_out_sets if general.held_out else []
    return Split([], texts, held_out_sets=names)
