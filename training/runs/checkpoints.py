"""What happens at a checkpoint: it is kept, scored, and perhaps found to be the best or the end."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from training.policy.policy import save_with_weights
from training.runs.collapse import CollapseError, CollapseWatch
from training.runs.folder import RunFolder
from training.runs.held_out import HeldOutEvaluator
from training.runs.processes import ALL_PROCESSES
from training.runs.signals import interruptible, raise_if_signalled
from training.update.policy_trainer import PolicyTrainer

REPORT_SECONDS = 60  # between reports at least, but for those of checkpoints
REPORT_SHARE = 0.01  # of the run's time at most


class CheckpointReviewer:
    """Scores checkpoints on the held-out texts, keeps the best policy, and stops a collapse.

    Only the main process has one. It goes by what is on disk, so reviewing a step again finishes
    whatever a kill cut short.
    """

    def __init__(
        self,
        trainer: PolicyTrainer,
        folder: RunFolder,
        evaluator: HeldOutEvaluator,
        watch: CollapseWatch | None,
        refresh_report: Callable[[], None],
        fork_step: int | None,
    ) -> None:
        self._trainer = trainer
        self._folder = folder
        self._evaluator = evaluator
        self._results = evaluator.results
        self._watch = watch
        self._write_report = refresh_report
        self._report_is_due = time.monotonic() + REPORT_SECONDS
        self._fork_step = fork_step
        self._kept_steps = folder.kept_best_steps()  # The disk may lag behind this.

    def wants_extra_checkpoint(self, step: int) -> bool:
        """Look at a step that has just been logged."""
        if self._watch:
            self._watch.warn_if_falling(step)
        if time.monotonic() > self._report_is_due:
            with self._trainer.own_random_numbers():
                self._refresh_report()
        return self._is_suspect(step)

    def review(self, step: int) -> None:
        """Review the step whose weights the trainer has. Raise `CollapseError` if it is ruined."""
        with interruptible(), self._trainer.own_random_numbers():
            self._evaluator.evaluate_outdated_steps([0, *self._kept_steps] if step else ())
            if step not in self._results.steps and self._is_due(step):
                self._evaluator.evaluate(step)
            if 0 < step < self._trainer.args.max_steps:  # The last step's is written with the rest.
                self._refresh_report()
        self._keep_best_policy(step)
        if fall := self._watch and self._watch.collapse_at(step):
            raise self._collapse_error(step, *fall)

    def _refresh_report(self) -> None:
        started = time.monotonic()
        self._write_report()
        seconds = time.monotonic() - started
        self._report_is_due = started + max(REPORT_SECONDS, seconds / REPORT_SHARE)

    def _is_due(self, step: int) -> bool:
        """A checkpoint made only for a stop is not scored, or stopping could change the best."""
        args = self._trainer.args
        is_scheduled = step % args.save_steps == 0 or step in (args.max_steps, self._fork_step)
        return is_scheduled or self._is_suspect(step)

    def _is_suspect(self, step: int) -> bool:
        return self._watch is not None and self._watch.wants_held_out_scores(step)

    def _keep_best_policy(self, step: int) -> None:
        folder, writer = self._folder, self._trainer.writer
        best = self._results.best_step({*self._kept_steps, step})
        if best and best not in self._kept_steps:
            weights = self._trainer.policy_weights()
            writer.submit(
                save_with_weights, folder.initial_policy, weights, folder.best_policy(best)
            )
        writer.submit(folder.keep_only_best_policy, best)
        self._kept_steps = [best]

    def _collapse_error(self, step: int, level: float, reward: float) -> CollapseError:
        best = self._folder.best_policy(self._results.best_step(self._kept_steps))
        return CollapseError(
            f"The reward has collapsed: on the held-out texts it fell from {level:.3f} to "
            f"{reward:.3f}. The run is saved and stopped at step {step}, and this policy is not "
            "exported.\n"
            f"Its best policy is {best}. Start again with another --output and a lower "
            f"grpo.learning_rate, or a higher grpo.kl. --set policy={best} starts from that policy."
        )


class EarlierShuffles(TrainerCallback):
    """Gives a resumed run the order of texts that it would have had in this epoch.

    TRL's sampler draws each epoch's order from one generator, which no checkpoint stores.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        batches = others["train_dataloader"].batch_sampler
        for _ in range(state.global_step // len(batches)):
            next(iter(batches))


class CheckpointKeeper(TrainerCallback):
    """Moves each checkpoint into the run folder and has it reviewed, with every process in step.

    Every process has one. It keeps the last `kept` checkpoints. `reviewer` is None in all but the
    main process.
    """

    def __init__(
        self,
        trainer: PolicyTrainer,
        folder: RunFolder,
        kept: int,
        reviewer: CheckpointReviewer | None,
    ) -> None:
        self._trainer = trainer
        self._folder = folder
        self._kept = kept
        self._reviewer = reviewer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.save_steps = args.save_steps  # On resuming, transformers restores the old one.
        self.review(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ALL_PROCESSES.in_each(self._raise_if_it_should_stop)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" not in logs:  # These are the totals at the end of training.
            return
        if self._ask_reviewer(CheckpointReviewer.wants_extra_checkpoint, state.global_step):
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keep_checkpoint(state.global_step)
        self.review(state.global_step)

    def review(self, step: int) -> None:
        self._ask_reviewer(CheckpointReviewer.review, step)

    def save_last_whole_step(self) -> None:
        """Save a run that has stopped between checkpoints."""
        step = self._trainer.state.global_step
        ALL_PROCESSES.in_main(self._trainer.writer.wait)
        if step > self._folder.step:
            self._trainer.save_now()
            self._keep_checkpoint(step)
            ALL_PROCESSES.in_main(self._trainer.writer.wait)

    def _raise_if_it_should_stop(self) -> None:
        raise_if_signalled()
        self._trainer.writer.check()

    def _ask_reviewer(self, method: Callable[..., Any], step: int) -> Any:
        """Call a method of the main process's reviewer, and give every process its answer."""
        return ALL_PROCESSES.in_main(lambda: method(self._reviewer, step))

    def _keep_checkpoint(self, step: int) -> None:
        """Make the step's checkpoint the one to resume from, once every process has written it."""
        self._trainer.accelerator.wait_for_everyone()
        if self._folder.is_main:
            self._trainer.writer.submit(self._folder.keep_checkpoint, step, self._kept)
