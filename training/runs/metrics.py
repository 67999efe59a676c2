"""Each step's metrics and rollouts: to the run's files and the log, with a watch for drift."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from transformers import TrainerCallback
from transformers.integrations import MLflowCallback, WandbCallback

from training.evaluation.rows import TERM_PREFIX
from training.runs.board import Board
from training.runs.folder import RunFolder
from training.update.policy_trainer import PolicyTrainer

logger = logging.getLogger(__name__)

METRICS = (
    "reward",
    "error_rate",
    "tokens",
    "truncated_share",
    "trailing_silence",
    "no_spread_share",
    "unscored_share",
    "entropy",
    "kl",
    "grad_norm",
    "learning_rate",
    "seconds",
    "generate_seconds",
    "reward_seconds",
    "update_seconds",
    "peak_gib",
)
SUPERVISED_METRICS = ("loss", "epochs", "step_tokens")
AVERAGED_STEPS = 20


class _DriftLimit(NamedTuple):
    """A metric has drifted when its latest mean exceeds its first mean by both of these."""

    factor: float
    margin: float


_DRIFT_LIMITS = {
    "tokens": _DriftLimit(factor=1.25, margin=5),
    "trailing_silence": _DriftLimit(factor=1.5, margin=0.3),
    "truncated_share": _DriftLimit(factor=1.5, margin=0.05),
}


def drift_warnings(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Describe each metric whose rise suggests that the policy is learning not to stop."""
    warnings = []
    for name, limit in _DRIFT_LIMITS.items():
        values = [row[name] for row in rows if row.get(name) is not None]
        if len(values) < 2 * AVERAGED_STEPS:
            continue
        first = statistics.fmean(values[:AVERAGED_STEPS])
        latest = statistics.fmean(values[-AVERAGED_STEPS:])
        if latest > max(first * limit.factor, first + limit.margin):
            warnings.append(f"{name} has risen from {first:.2f} to {latest:.2f}")
    return warnings


class MetricsLogger(TrainerCallback):
    """Records the `METRICS` that the trainer logs after each step. `rows` has them all so far."""

    def __init__(
        self, trainer: PolicyTrainer, folder: RunFolder, tensorboard: Board, rollouts_mib: float
    ) -> None:
        self._trainer = trainer
        self._rollouts_mib = rollouts_mib
        self._folder = folder
        self._tensorboard = tensorboard
        self.rows = folder.read_metrics()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" not in logs:  # These are the totals at the end of training.
            return
        step = state.global_step
        is_supervised = "reward" not in logs
        if self._rollouts_mib and not is_supervised:
            rollouts = self._trainer.step_rollouts
            self._trainer.writer.submit(
                self._folder.keep_rollouts, step, rollouts, self._rollouts_mib
            )
        names = (*SUPERVISED_METRICS, *METRICS) if is_supervised else METRICS
        metrics = {name: logs[name] for name in names if name in logs}
        metrics |= {name: value for name, value in logs.items() if name.startswith(TERM_PREFIX)}
        row = {"step": step, **metrics}
        self.rows.append(row)
        self._folder.append_metrics(row)
        for name, value in metrics.items():
            if value is not None:
                self._tensorboard.add_scalar(f"train/{name}", value, step)

        self._log_progress(metrics, step, state.max_steps)
        if step % AVERAGED_STEPS == 0 and (warnings := drift_warnings(self.rows)):
            logger.warning("The policy may be learning to run on: %s.", "; ".join(warnings))

    def _log_progress(self, metrics: Mapping[str, Any], step: int, steps: int) -> None:
        step_seconds = statistics.fmean(row["seconds"] for row in self.rows[-AVERAGED_STEPS:])
        shown = {name: math.nan if value is None else value for name, value in metrics.items()}
        figures = "loss {loss:.3f}  {epochs:.1f} epochs"
        if "reward" in shown:
            figures = "reward {reward:.3f}  error rate {error_rate:.3f}  {tokens:.0f} tokens"
        minutes = (steps - step) * step_seconds / 60
        logger.info(
            "step %d/%d  %s  %.1f min left", step, steps, figures.format_map(shown), minutes
        )


@contextmanager
def ending_trackers(trainer: PolicyTrainer) -> Iterator[None]:
    """End the runs that MLflow and W&B begin in the block, or the next run would log into them.

    transformers leaves that to the end of the process. One that the user began stays open.
    """
    callbacks = trainer.callback_handler.callbacks
    mlflow = [each for each in callbacks if isinstance(each, MLflowCallback)]
    wandb = [each._wandb for each in callbacks if isinstance(each, WandbCallback)]
    idle_wandb = [each for each in wandb if each.run is None]
    try:
        yield
    finally:
        for callback in mlflow:
            callback.on_train_end(trainer.args, trainer.state, trainer.control)
            callback._auto_end_run = False  # Or it ends whichever run is open when it is collected.
        for library in idle_wandb:
            library.finish()
