"""The work of a run that has been started: its steps, its final policy and its results."""

from __future__ import annotations

import logging
import random
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from accelerate import PartialState

from reward_server.corpora import Example
from reward_server.diagnostics import candidate_shortcuts, tune_shortcuts
from reward_server.errors import (
    RewardChangedError,
    RewardServerError,
    SpeechGrpoError,
    TooFewScoredError,
)
from reward_server.files import atomic_path, naming_a_full_disk
from reward_server.rewards import weights_in
from reward_server.settings import AUTO, Settings, Shortcuts
from training.data.columns import check_columns_are_scored
from training.data.splits import Split
from training.evaluation.held_out import before_and_after
from training.grpo.trainer import SpeechTrainer, trainer_config
from training.policy.folders import read_prompt_format
from training.policy.policy import save_with_weights
from training.policy.tasks import TaskMaker
from training.recipe.schema import Recipe
from training.report.curves import write_plot
from training.report.page import write_run_report
from training.report.runs import RunView
from training.runs.board import Board
from training.runs.checkpoints import CheckpointKeeper, CheckpointReviewer, EarlierShuffles
from training.runs.collapse import CollapseError, CollapseWatch
from training.runs.folder import RunFolder
from training.runs.gpus import report_gpus
from training.runs.held_out import HeldOutEvaluator
from training.runs.metrics import MetricsLogger, ending_trackers
from training.runs.processes import ALL_PROCESSES, MAIN_PROCESS_ALONE
from training.runs.record import RunRecord
from training.runs.reward_source import RewardSource, open_reward_source
from training.runs.signals import Interrupted, signals_deferred
from training.runs.view import shown_settings, with_history
from training.update.policy_trainer import PolicyTrainer

logger = logging.getLogger(__name__)

TUNING_TEXTS = 64
_TUNING_DRAW = (0,)  # No step draws with this.


def finish_run(recipe: Recipe, split: Split, folder: RunFolder) -> None:
    """Take the run from the folder's last checkpoint to its summary. Every process calls this."""
    config = trainer_config(recipe, folder.staging, folder.path.resolve().name)
    with PartialState().main_process_first():
        record = RunRecord.read(folder)
        prompt_format = read_prompt_format(folder.initial_policy)
        task_of = TaskMaker.of(
            prompt_format,
            Settings(**recipe.scorer_options()),
            split.examples,
            text_frontend=recipe.data.text_frontend,
            zero_shot=recipe.data.zero_shot,
            create=recipe.data.create_voices,
        )
    report_gpus(recipe)

    with open_reward_source(recipe, folder, record.reward) as source:
        score = partial(source.score, group=ALL_PROCESSES)
        probe = partial(source.score, group=MAIN_PROCESS_ALONE)
        ALL_PROCESSES.in_main(partial(check_columns_are_scored, split.examples, probe))
        weights = weights_in(record.reward)
        trainer = SpeechTrainer(
            recipe,
            config,
            folder.initial_policy,
            task_of,
            split.train,
            score,
            split.training_sets,
            weights,
        )
        trainer.add_callback(EarlierShuffles())
        if recipe.reward.shortcuts == AUTO:
            with trainer.own_random_numbers():
                trainer.reward.shortcuts = ALL_PROCESSES.in_main(
                    partial(_tuned_shortcuts, recipe, trainer, split.train, source, folder)
                )
        if not folder.is_main:
            take_steps_unreviewed(trainer, record, folder)
            return
        view = take_steps_with_reviews(
            trainer,
            record,
            folder,
            lambda board: HeldOutEvaluator(trainer, record, split, source, folder, board),
        )
    save_with_weights(folder.initial_policy, trainer.policy_weights(), folder.policy)
    write_results(view, folder)


def take_steps_unreviewed(trainer: PolicyTrainer, record: RunRecord, folder: RunFolder) -> None:
    """This is for every process but the main one."""
    kept = record.recipe.stepping.keep_checkpoints
    _take_steps(trainer, CheckpointKeeper(trainer, folder, kept, reviewer=None), folder)


def take_steps_with_reviews(
    trainer: PolicyTrainer,
    record: RunRecord,
    folder: RunFolder,
    evaluator_with: Callable[[Board], HeldOutEvaluator],
) -> RunView:
    """Train in the main process, which logs, evaluates and reports. Return the finished run."""
    recipe, steps = record.recipe, trainer.args.max_steps
    tensorboard = Board(folder.tensorboard, first_step=folder.step + 1 if folder.step else 0)
    metrics = MetricsLogger(trainer, folder, tensorboard, recipe.rollouts_mib)
    trainer.add_callback(metrics)
    evaluator = evaluator_with(tensorboard)
    held_out = evaluator.results

    def view(status: str) -> RunView:
        step = trainer.state.global_step if trainer.step_rollouts else None
        rows = trainer.step_rollouts
        if step is None and (kept := folder.rollout_steps()):  # It has just been resumed.
            step, rows = kept[-1], folder.read_rollouts(kept[-1])
        name, settings = folder.path.resolve().name, shown_settings(record)
        shown = RunView(name, status, settings, metrics.rows, held_out, step, rows, evaluator.audio)
        return with_history(shown, folder, record)

    def refresh_report() -> None:
        status = f"has reached step {trainer.state.global_step} of {steps}"
        write_run_report(folder.report, [replace(view(status), is_running=True)])

    watch = None
    if not record.is_finetuning:  # A new language may well get worse before it gets better.
        first_step = max((fork.step for fork in record.forks if not fork.keeps_scores), default=0)
        watch = CollapseWatch(metrics.rows, held_out, recipe.grpo.texts_per_step, first_step)
    fork_step = record.forks[-1].step if record.forks else None
    reviewer = CheckpointReviewer(trainer, folder, evaluator, watch, refresh_report, fork_step)
    kept = recipe.stepping.keep_checkpoints
    _take_steps(trainer, CheckpointKeeper(trainer, folder, kept, reviewer), folder)
    return view(f"finished its {steps} steps")


def _tuned_shortcuts(
    recipe: Recipe,
    trainer: SpeechTrainer,
    texts: Sequence[Example],
    source: RewardSource,
    folder: RunFolder,
) -> Shortcuts:
    """Choose the shortcuts on the run's own first rollouts, once, and keep them in its record."""
    record = RunRecord.read(folder)
    if record.tuned_shortcuts is not None:
        return record.tuned_shortcuts
    chosen_texts = random.Random(recipe.seed).sample(texts, min(TUNING_TEXTS, len(texts)))
    tasks = [trainer.task_of(text) for text in chosen_texts]
    tasks = [task for task in tasks for _ in range(recipe.grpo.rollouts_per_text)]
    completions = trainer.generate(tasks, _TUNING_DRAW)
    tuning = tune_shortcuts(
        partial(source.score, group=MAIN_PROCESS_ALONE),
        trainer.sampler.rollouts(tasks, completions),
        candidate_shortcuts(recipe.model, recipe.hub),
    )
    logger.info("%s", tuning.describe())
    replace(record, tuned_shortcuts=tuning.choice).write(folder)
    return tuning.choice


def _take_steps(trainer: PolicyTrainer, keeper: CheckpointKeeper, folder: RunFolder) -> None:
    """Train to the last step. On a signal or a failure, save the steps that are done, and raise."""
    trainer.add_callback(keeper)
    checkpoint = None
    if folder.checkpoint is not None:
        logger.info("Resuming from step %d.", folder.step)
        checkpoint = str(folder.checkpoint)
    # A full disk is told now, before what was half written is deleted.
    with signals_deferred(), naming_a_full_disk(folder.path), ending_trackers(trainer):
        try:
            if checkpoint and folder.step == trainer.args.max_steps:
                # The run was stopped after its last step, so only its results are left to write.
                trainer._load_from_checkpoint(checkpoint)
                keeper.review(folder.step)
            else:
                trainer.train(resume_from_checkpoint=checkpoint)
        except Interrupted:
            keeper.save_last_whole_step()
            raise
        except RewardServerError as error:
            keeper.save_last_whole_step()
            advice = folder.resume_advice()
            if isinstance(error, RewardChangedError) and folder.step > 0:
                advice += " Unless an upgrade changed it, put the earlier reward back first."
            if isinstance(error, TooFewScoredError) and folder.step > 0:
                advice += " If you change the reward or the texts, give --output a new folder."
            raise type(error)(f"{error}\n{advice}") from error
        except CollapseError:
            raise
        except SpeechGrpoError as error:
            # Saving takes every process, and this may have been raised in one alone.
            if trainer.accelerator.num_processes == 1 and trainer.has_sound_weights:
                keeper.save_last_whole_step()
            raise type(error)(f"{error}\n{folder.resume_advice()}") from error
        finally:
            trainer.writer.wait()


def write_results(view: RunView, folder: RunFolder) -> None:
    """Compare the final policy with the start, in the plot, the report and the summary."""
    last_step = folder.step
    with atomic_path(folder.final_scores) as draft:
        shutil.copyfile(folder.score_file(view.chosen_step or last_step), draft)
    write_plot(folder.plot, view)
    write_run_report(folder.report, [view])

    comparison = view.comparison
    assert comparison is not None  # The run stops at a step that cannot be compared.
    summary = {
        **before_and_after(comparison),
        "steps": last_step,
        "sampler": comparison.other.sampler,
        "judge": comparison.other.judge if comparison.other.has_independent_judge else None,
        "only_reward_improved": bool(comparison.judges_dissent),
        "best": view.held_out.best_summary(folder.kept_best_steps(), last_step),
        "harms": comparison.harms,
        "differences": comparison.summary()["differences"],
        **comparison.breakdown_summary(),
        "verdict": f"{comparison.verdict} {view.held_out.caveat}".rstrip(),
    }
    if view.chosen_step:
        checkpoints = [each._asdict() for each in view.heard_checkpoints]
        summary |= {"chosen_step": view.chosen_step, "checkpoints": checkpoints}
        summary["recordings"] = view.screening
    folder.write_summary(summary)  # This comes last, since it marks the run as finished.
