"""The trainer of transformers, with our packed update and the loss of a family's own trainer."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, TrainingArguments, set_seed

from reward_server.errors import SpeechGrpoError
from training.data.mixture import Mixture, WeightedSet
from training.data.splits import MAIN_HELD_OUT
from training.generation.architecture import product_type
from training.policy.prompt_format import NO_TARGET, TrainingRow
from training.policy.tasks import TaskMaker
from training.recipe.schema import Recipe, process_count
from training.supervised.rows import RowTable, batch_of
from training.update.forward import PolicyForward
from training.update.micro_batches import MicroBatches
from training.update.passes import Batch
from training.update.policy_trainer import (
    OneGpuArguments,
    PolicyTrainer,
    lora_config,
    read_model,
    shared_arguments,
)

PREPARING_SECONDS = 7 * 24 * 3600  # for which the other processes wait for the main one's rows
SPOKEN_AT_ONCE = 64  # held-out texts, of this many seconds, that the generator has room for
USUAL_SECONDS = 15


def supervised_arguments(
    recipe: Recipe, output_dir: Path, run_name: str | None = None
) -> TrainingArguments:
    """Making them also joins the other processes, if any."""
    own = {name: value for name, value in recipe.trl.given().items() if recipe.uses(f"trl.{name}")}
    return OneGpuArguments(
        **shared_arguments(recipe, output_dir, run_name) | own,
        ddp_timeout=PREPARING_SECONDS,
        per_device_train_batch_size=1,
        ignore_data_skip=True,
        remove_unused_columns=False,
        logging_nan_inf_filter=False,
    )


class SupervisedTrainer(PolicyTrainer):
    """The loss is the mean over a step's targets, in all processes.

    A step's rows depend only on the seed and its number, so transformers' loader is left idle.
    """

    _step_metrics: dict[str, float]
    _step_started: float

    def __init__(
        self,
        recipe: Recipe,
        arguments: TrainingArguments,
        initial_policy: Path,
        task_of: TaskMaker,
        table: RowTable,
    ) -> None:
        self._recipe, self._table = recipe, table
        self.task_of, self.prompt_format = task_of, task_of.prompt_format
        self.step_rollouts = []
        self._rollouts_at_once = SPOKEN_AT_ONCE
        self._usual_limit = round(USUAL_SECONDS * self.prompt_format.family.tokens_a_second)
        weights = {name: mixed.weight for name, mixed in recipe.data.mix.items()}
        sets = [
            WeightedSet(name, rows, weights.get(name, recipe.data.weight))
            for name, rows in table.sets.items()
            if name != MAIN_HELD_OUT
        ]
        self._mixture = Mixture(sets, recipe.seed)
        self._clips = sum(len(each.rows) for each in sets)

        set_seed(recipe.seed)
        model = read_model(initial_policy, may_be_half=bool(recipe.sft.lora_rank))
        if lora := lora_config(model, recipe.sft.lora_rank):
            from peft import get_peft_model

            model = get_peft_model(model, lora)
        tokenizer = self.prompt_format.tokenizer
        tokenizer.eos_token = self.prompt_format.vocabulary.stops[0]  # It becomes the model's.
        super().__init__(
            model=model,
            args=arguments,
            train_dataset=range(recipe.sft.steps * process_count()),
            data_collator=lambda numbers: {"numbers": torch.tensor(numbers)},
            processing_class=tokenizer,
        )
        self.remove_callback(PrinterCallback)
        dtype = product_type(model.config, arguments.device, arguments.bf16 or arguments.fp16)
        self._forward = forward = PolicyForward.of(self.model, self.prompt_format.legal, 1, dtype)
        self._micro_batches = MicroBatches(
            self.model,
            self.accelerator,
            recipe.sft.micro_batch,
            forward.memory(),
            forward.is_packed,
            advice="sft.lora_rank=16, or shorter clips",
        )

    def rows_of_step(self, step: int) -> list[TrainingRow]:
        """Return those of every process. `step` counts from 0."""
        sft, rng = self._recipe.sft, random.Random(f"{self._recipe.seed} {step}")
        numbers = self._mixture.rows(step * sft.clips_per_step, sft.clips_per_step)
        return [
            self.prompt_format.interleaved(row) if rng.random() < sft.interleave else row
            for row in map(self._table.__getitem__, numbers)
        ]

    def backward(self, rows: Sequence[TrainingRow]) -> Tensor:
        """Set the gradients to those of the rows' loss, of which this process takes its share."""
        targets = sum(len(row.targets) - row.targets.count(NO_TARGET) for row in rows)
        processes = self.args.world_size  # whose gradients and losses are averaged
        longest_first = sorted(rows, key=lambda row: -len(row.completion))
        own = longest_first[self.args.process_index :: processes]

        def share_of_loss(part: Batch) -> Tensor:
            with self._micro_batches.watching_memory():
                return self._losses(part).sum() * processes / targets

        batch = self._batch(own)
        return self._micro_batches.backward(batch, share_of_loss, len(own))

    @torch.no_grad()
    def held_out_losses(self) -> list[float]:
        """Return each held-out recording's mean loss. No other process takes part."""
        rows = [self._table[number] for number in self._table.sets[MAIN_HELD_OUT]]
        size = self._micro_batches.rollouts_per_pass(max(len(a) + len(b) for a, b, _ in rows))
        losses = []
        for start in range(0, len(rows), size):
            batch = self._batch(rows[start : start + size])
            losses += (self._losses(batch) / batch["completion_mask"].sum(dim=1)).tolist()
        return losses

    def _batch(self, rows: Sequence[TrainingRow]) -> Batch:
        prompts, completions, targets = zip(*rows, strict=True)
        numbered = self._forward.numbered(prompts, completions, stop=0)
        return batch_of(list(map(TrainingRow, *numbered, targets)), self.args.device)

    def _losses(self, batch: Batch) -> Tensor:
        ids, mask = (
            torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], dim=1)
            for name in ("ids", "mask")
        )
        # `self.model` has no DDP around it, since `MicroBatches` averages the gradients.
        return self._forward.cross_entropy(self.model, ids, mask, batch["targets"])

    # The methods below override those of transformers.

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self._step_started = time.monotonic()
        self.forget_copied_weights()
        model.train()
        rows = self.rows_of_step(self.state.global_step)
        self._step_metrics = {
            "step_tokens": sum(len(row.prompt) + len(row.completion) - 1 for row in rows),
            "epochs": (self.state.global_step + 1) * len(rows) / self._clips,
        }
        return self.backward(rows)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise SpeechGrpoError(
                    "The loss is no longer a number. Start again in a new folder, with a lower "
                    "sft.learning_rate."
                )
            logs |= self._step_metrics | {"seconds": time.monotonic() - self._step_started}
            if self.args.device.type == "cuda":
                logs["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        super().log(logs, start_time)
