"""TRL's GRPOTrainer, set up from a recipe."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from reward_server.errors import RewardServerError
from training.grpo.recipe import Recipe
from training.grpo.reward_source import Scoring
from training.grpo.run_folder import RunFolder
from training.policy.sampling import to_rollout
from training.policy.tokenizer import first_speech_id, prompt_for

logger = logging.getLogger(__name__)

# Our names for what TRL and `SpeechReward` log.
METRICS = {
    "reward": "reward",
    "error_rate": "error_rate",
    "tokens": "completions/mean_length",
    "truncated_share": "completions/clipped_ratio",
    "no_spread_share": "frac_reward_zero_std",
    "unscored_share": "unscored_share",
    "entropy": "entropy",
    "kl": "kl",
    "grad_norm": "grad_norm",
    "learning_rate": "learning_rate",
    "reward_seconds": "reward_seconds",
}
# transformers 5.23 renamed it.
_CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(GRPOConfig, name)
)


class SpeechReward:
    """A TRL reward function. An unscored row is None, which TRL leaves out of its group."""

    def __init__(self, score: Scoring, first_id: int) -> None:
        self._score, self._first_id = score, first_id
        self.__name__ = "speech"

    def __call__(
        self,
        completion_ids: Sequence[Sequence[int]],
        text: Sequence[str],
        trainer_state: Any,
        log_metric: Callable[[str, float], None],
        **_: Any,
    ) -> list[float | None]:
        started = time.monotonic()
        # The step is part of the group, so that a text meets another voice in the next epoch.
        scores = self._score(
            [
                to_rollout(line, ids, self._first_id, group=f"{trainer_state.global_step} {line}")
                for line, ids in zip(text, completion_ids, strict=True)
            ]
        )
        failures = [score.message for score in scores if score.status == "error"]
        if len(failures) == len(scores):
            raise RewardServerError(f"No rollout of this step could be scored. {failures[0]}")
        if failures:
            logger.warning("%d rollouts are left out of this step. %s", len(failures), failures[0])
        rates = [score.error_rate for score in scores if score.error_rate is not None]
        log_metric("error_rate", statistics.fmean(rates or [float("nan")]))
        log_metric("unscored_share", 1 - len(rates) / len(scores))
        log_metric("reward_seconds", time.monotonic() - started)
        return [score.reward for score in scores]


class _Progress(TrainerCallback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._seconds: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._last = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "reward" not in logs:  # the totals at the end
            return
        now = time.monotonic()
        self._seconds.append(now - self._last)
        self._last = now
        row = {ours: logs[theirs] for ours, theirs in METRICS.items() if theirs in logs}
        self._folder.add_metrics({"step": state.global_step, **row, "seconds": self._seconds[-1]})
        left = (state.max_steps - state.global_step) * statistics.fmean(self._seconds[-20:])
        reward, errors = (
            float("nan") if row[k] is None else row[k] for k in ("reward", "error_rate")
        )
        logger.info(
            "step %d/%d  reward %.3f  error rate %.3f  %.0f tokens  %.1f min left",
            *(state.global_step, state.max_steps, reward, errors, row["tokens"], left / 60),
        )


def build_trainer(
    recipe: Recipe,
    model: Any,
    tokenizer: Any,
    texts: Sequence[str],
    score: Scoring,
    folder: RunFolder,
) -> GRPOTrainer:
    grpo, sampling = recipe.grpo, recipe.sampling
    rollouts = grpo.texts_per_step * grpo.rollouts_per_text
    micro_batch = max(n for n in range(1, grpo.micro_batch + 1) if rollouts % n == 0)
    on_gpu = recipe.device != "cpu" and torch.cuda.is_available()
    config = GRPOConfig(
        output_dir=str(folder.path),
        seed=recipe.seed,
        use_cpu=not on_gpu,
        bf16=on_gpu and torch.cuda.is_bf16_supported(),  # autocast over fp32 master weights
        dataloader_pin_memory=False,
        max_steps=grpo.steps,
        num_generations=grpo.rollouts_per_text,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=rollouts // micro_batch,
        learning_rate=grpo.learning_rate,
        lr_scheduler_type=grpo.schedule.replace("constant", "constant_with_warmup"),
        warmup_steps=grpo.warmup_steps,
        beta=grpo.kl,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        max_completion_length=sampling.max_tokens,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{_CHECKPOINTING: False},
    )
    trainer = GRPOTrainer(
        model=model,
        reward_funcs=SpeechReward(score, first_speech_id(tokenizer)),
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [*map(prompt_for, texts)], "text": [*texts]}),
        processing_class=tokenizer,
        callbacks=[_Progress(folder)],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
