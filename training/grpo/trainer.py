"""TRL's GRPOTrainer, set up from a recipe."""

from __future__ import annotations

import logging
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import PrinterCallback, set_seed
from trl import GRPOConfig

from reward_server.corpora import Example
from reward_server.errors import InputError
from reward_server.records import Scoring
from training.data.mixture import Mixture, WeightedSet
from training.grpo.credit import HeardRollout, token_advantages
from training.grpo.rollouts import (
    Completion,
    ScoredRollout,
    SpeechReward,
    batch_metrics,
    flat_groups_of,
    gathered_measures,
    refill,
    rollout_row,
    speech,
    term_function,
)
from training.policy.frames import writes_frames
from training.policy.tasks import Task, TaskMaker
from training.recipe.schema import Recipe, process_count
from training.update.policy_trainer import (
    OneGpuArguments,
    PolicyTrainer,
    lora_config,
    read_model,
    shared_arguments,
)
from training.update.trainer import PackedUpdateTrainer

DAPO_CLIP_HIGH = 0.28
DAPO_REFILLS = 2  # further batches that a step may draw, to replace its flat groups

# TRL would print the whole row of a rollout that has no reward, which we have reported already.
logging.getLogger("trl.trainer.grpo_trainer").addFilter(
    lambda record: "All reward functions returned None" not in record.getMessage()
)


class _OneGpuConfig(GRPOConfig, OneGpuArguments):
    pass


def trainer_config(recipe: Recipe, output_dir: Path, run_name: str | None = None) -> GRPOConfig:
    """Translate a recipe for TRL. Making the config also joins the other processes, if any."""
    grpo, sampling = recipe.grpo, recipe.sampling
    settings: dict[str, Any] = {
        **shared_arguments(recipe, output_dir, run_name),
        **recipe.trl.given(),
        "epsilon_high": _epsilon_high(recipe),
    }
    return _OneGpuConfig(
        ddp_timeout=int(recipe.reward.patience + recipe.reward.timeout) + 1800,
        num_generations=grpo.rollouts_per_text,
        # `PackedUpdateTrainer` splits the batch itself.
        per_device_train_batch_size=grpo.rollouts_in_each(process_count()),
        beta=grpo.kl,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        use_vllm=sampling.vllm,
        vllm_mode="server" if sampling.vllm_url else "colocate",
        vllm_server_base_url=sampling.vllm_url,
        router_aux_loss_coef=0.0,  # A mixture of experts learns from the reward alone, too.
        **_no_activation_checkpointing(),
        **settings,
    )


def _epsilon_high(recipe: Recipe) -> float | None:
    """This is a distance from 1, except for CISPO, where it is the highest ratio itself."""
    given = recipe.trl.epsilon_high
    if recipe.trl.loss_type == "cispo":
        return given if given is not None and given > 1 else None
    return DAPO_CLIP_HIGH if given is None and recipe.grpo.algorithm == "dapo" else given


def _no_activation_checkpointing() -> dict[str, Any]:
    if hasattr(GRPOConfig, "activation_checkpointing"):  # its name from transformers 5.23 on
        return {"activation_checkpointing": False}
    return {"gradient_checkpointing": False}


class SpeechTrainer(PolicyTrainer, PackedUpdateTrainer):
    """TRL's trainer, with `TokenGenerator` for rollouts, DAPO's dynamic sampling, and timings.

    A step first draws, scores and chooses its rollouts. TRL then makes one batch of those.
    """

    _step_started: float
    _sampling_ended: float
    _drawn_rollouts: list[dict[str, Any]]  # in this step so far, of which DAPO may discard some
    _chosen: list[ScoredRollout]  # those that the step trains on
    _completion_ids: Sequence[list[int]]  # theirs, as the update takes them
    _batch_metrics: dict[str, float | None]

    def __init__(
        self,
        recipe: Recipe,
        config: GRPOConfig,
        initial_policy: Path,
        task_of: TaskMaker,
        examples: Sequence[Example],
        score: Scoring,
        training_sets: Sequence[WeightedSet] = (),
        term_weights: Mapping[str, float] | None = None,
    ) -> None:
        """`term_weights` are those of the reward. Without them it is taken for accuracy alone."""
        self._recipe = recipe
        weights = term_weights or {"accuracy": 1.0}
        self._accuracy_share = weights.get("accuracy", 0) / sum(weights.values())
        self.step_rollouts = []
        self._examples = examples
        self._mixture = Mixture(training_sets, recipe.seed) if training_sets else None
        self.task_of = task_of
        self.prompt_format = prompt_format = task_of.prompt_format
        self.reward = SpeechReward(score, prompt_format)
        limits = [self._token_limit(example.text) for example in examples]
        self._usual_limit = round(statistics.fmean(limits))
        self._rollouts_at_once = recipe.grpo.rollouts_in_each(process_count())
        config.max_completion_length = max(limits)
        reward_functions: Any = speech
        if recipe.grpo.combine == "normalised":
            reward_functions = list(map(term_function, weights))
            config.reward_weights = list(weights.values())
            config.multi_objective_aggregation = "normalize_then_sum"
        tokenizer = prompt_format.tokenizer
        tokenizer.padding_side = "left"
        # The trainer makes the tokenizer's end token the model's, so it has to be the stop token.
        tokenizer.eos_token = prompt_format.vocabulary.stops[0]
        # TRL spells out each completion, and searches it for secrets, for a log that we never
        # write. That would take a thirtieth of a step, and the reward reads only the ids.
        tokenizer.batch_decode = lambda completions, **_: [""] * len(completions)
        set_seed(recipe.seed)  # TRL draws LoRA's first weights before it seeds anything.
        other_engine = recipe.sampling.vllm or recipe.sampling.transformers
        may_be_half = bool(recipe.grpo.lora_rank) and not other_engine
        model = read_model(initial_policy, may_be_half=may_be_half)
        if writes_frames(model):
            model.predictor.requires_grad_(recipe.grpo.codebooks == "all")
        super().__init__(
            by_token=recipe.grpo.credit == "syllable",
            legal=None if other_engine else prompt_format.legal,
            micro_batch=recipe.grpo.micro_batch,
            updates=recipe.grpo.updates_per_batch,
            model=model,
            reward_funcs=reward_functions,
            args=config,
            # TRL draws row numbers. A row becomes a task only then, since that takes its time.
            train_dataset=Dataset.from_dict({"prompt": range(len(examples))}),
            processing_class=tokenizer,
            peft_config=lora_config(model, recipe.grpo.lora_rank),
        )
        self.remove_callback(PrinterCallback)

    def _rows_of_step(self, inputs: Any) -> list[int]:
        """Return the row of each of this process's rollouts. A mixture overrules TRL's draw."""
        if self._mixture is None:
            return [row["prompt"] for row in inputs]
        grpo = self._recipe.grpo
        count = len(inputs) // grpo.rollouts_per_text
        start = self.state.global_step * grpo.texts_per_step + self.args.process_index * count
        rows = self._mixture.rows(start, count)
        return [row for row in rows for _ in range(grpo.rollouts_per_text)]

    def _draw(self, rows: Sequence[int], number: int) -> list[ScoredRollout]:
        """Generate and score a rollout of each row. `number` counts the step's draws from 1."""
        task_by_row = {row: self.task_of(self._examples[row]) for row in set(rows)}
        tasks = [task_by_row[row] for row in rows]
        step = self.state.global_step
        if self._recipe.sampling.vllm or self._recipe.sampling.transformers:
            completions = self._generate_with_trl(tasks)
        else:
            draw = (number, step, self.args.process_index)
            completions = list(map(Completion, self.generate(tasks, draw)))
        scored = self.reward(tasks, completions, step)
        self._drawn_rollouts += [
            rollout_row(each.rollout, each.score, each.task["prompt_cell"]) for each in scored
        ]
        return scored

    def _generate_with_trl(self, tasks: Sequence[Task]) -> list[Completion]:
        """TRL's engines have one limit for all, so each completion is then cut to its own."""
        prompts = [task["prompt"] for task in tasks]
        columns = super()._generate_single_turn(prompts, None, {}, self.num_generations)
        limits = [self._token_limit(task["text"]) for task in tasks]
        return [
            Completion(*(column and column[row][:limit] for column in columns))
            for row, limit in enumerate(limits)
        ]

    def _replace_flat_groups(self, scored: list[ScoredRollout]) -> list[ScoredRollout]:
        """Draw as many groups again while any process still has a flat one."""
        group_size = self._recipe.grpo.rollouts_per_text
        texts = len(scored) // group_size
        for attempt in range(DAPO_REFILLS):
            if not any(gather_object(flat_groups_of(scored, group_size).tolist())):
                break
            rng = random.Random(
                repr((self.args.seed, self.state.global_step, attempt, self.args.process_index))
            )
            if self._mixture is None:
                drawn = rng.sample(range(len(self._examples)), texts)
            else:
                drawn = self._mixture.sample(rng, texts)
            fresh = self._draw([row for row in drawn for _ in range(group_size)], attempt + 2)
            scored = refill(scored, fresh, group_size)
        return scored

    def _check_times(self) -> None:
        rows = self._drawn_rollouts
        if any(row["transcript"] for row in rows) and not any(row["timed_units"] for row in rows):
            raise InputError(
                "grpo.credit needs times, but the reward's recogniser does not say when it heard "
                "each part of a text. Use one that does, or add --set grpo.credit=rollout."
            )

    def _advantages_by_token(self, batch: Any) -> torch.Tensor:
        """Return [rollouts, tokens], for TRL's batch of the chosen rollouts."""
        family = self.prompt_format.family
        heard = [HeardRollout.of(each.rollout, each.score, family) for each in self._chosen]
        advantages, size = batch["advantages"].tolist(), self._recipe.grpo.rollouts_per_text
        by_token = np.zeros(batch["completion_mask"].shape, np.float32)
        for start in range(0, len(heard), size):
            group = slice(start, start + size)
            rows = token_advantages(heard[group], advantages[group], self._accuracy_share)
            for padded, row in zip(by_token[group], rows, strict=True):
                padded[: len(row)] = row
        return torch.from_numpy(by_token).to(self.args.device)

    # The methods below override TRL's.

    def _send_telemetry(self) -> None:
        """Send none. A program may have imported the hub's library before we could turn it off."""

    def _tokenize_prompts(self, prompts: Any) -> Any:
        """A task's prompt is ids already, and has no images."""
        return prompts, None, {}

    def _generate_single_turn(self, *_: Any) -> Any:
        """Hand over what has been drawn already, by columns."""
        _, *columns = zip(*(each.completion for each in self._chosen), strict=True)
        others = [None if column[0] is None else list(column) for column in columns]
        return [list(self._completion_ids), *others]

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        grpo = self._recipe.grpo
        self._step_started = time.monotonic()
        self.reward.seconds = 0.0
        self._drawn_rollouts = []
        self._chosen = self._draw(self._rows_of_step(inputs), 1)
        if grpo.algorithm == "dapo":
            self._chosen = self._replace_flat_groups(self._chosen)
        self._drawn_rollouts = gather_object(self._drawn_rollouts)

        prompts: Sequence[list[int]] = [each.task["prompt"] for each in self._chosen]
        self._completion_ids = [each.completion.ids for each in self._chosen]
        if self._forward is not None:
            stop = self.prompt_format.tokenizer.eos_token_id
            numbered = self._forward.numbered(prompts, self._completion_ids, stop)
            prompts, self._completion_ids = numbered
        pairs = zip(prompts, self._chosen, strict=True)
        rows: Any = [{"prompt": prompt, "score": each.score} for prompt, each in pairs]
        batch: Any = super()._generate_and_score_completions(rows)
        # Adam would make a whole step out of the rounding errors in a flat group's advantages.
        is_flat = flat_groups_of(self._chosen, grpo.rollouts_per_text).to(self.args.device)
        batch["advantages"][is_flat.repeat_interleave(grpo.rollouts_per_text)] = 0
        if grpo.credit == "syllable":
            if self.state.global_step == 0:
                self._check_times()
            batch["advantages"] = self._advantages_by_token(batch)

        self._batch_metrics = batch_metrics(gathered_measures(self._chosen), grpo.rollouts_per_text)
        self._sampling_ended = time.monotonic()
        return batch

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._metrics["train"].pop("reward")  # TRL's is the terms' sum, if they are apart.
            logs |= self._batch_metrics
            self.step_rollouts = self._drawn_rollouts
            now = time.monotonic()
            sampling_seconds = self._sampling_ended - self._step_started
            logs["seconds"] = now - self._step_started
            logs["update_seconds"] = now - self._sampling_ended
            logs["reward_seconds"] = self.reward.seconds
            logs["generate_seconds"] = sampling_seconds - self.reward.seconds
            if self.args.device.type == "cuda":
                logs["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        super().log(logs, start_time)
