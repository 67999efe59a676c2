"""What the trainers of GRPO and of fine-tuning share: the model, its arguments, and its sampler."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TrainingArguments
from transformers.pytorch_utils import Conv1D

import training.policy.model  # noqa: F401 (registers the class)
from reward_server.files import read_pretrained
from reward_server.runtime import half_type
from training.generation.architecture import why_not_fast
from training.generation.frames import generator_class
from training.generation.sampler import PolicySampler, token_limit
from training.policy.frames import trains_predictor, writes_frames
from training.policy.prompt_format import PromptFormat
from training.policy.tasks import Task, TaskMaker
from training.recipe.schema import Recipe
from training.update.saving import SavingTrainer

# The generator's cache has room for a usual prompt beside each rollout, and for one long prompt.
USUAL_PROMPT_TOKENS = 256
LONGEST_PROMPT_TOKENS = 8192
PARTIAL_COLLECTIONS = 1000  # of garbage, for each full one. Python's own number is 10.


class OneGpuArguments(TrainingArguments):
    """A process trains on one GPU. Seeing several, transformers would try `nn.DataParallel`."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


def shared_arguments(recipe: Recipe, output_dir: Path, run_name: str | None) -> dict[str, Any]:
    """Translate what a recipe says to any trainer of transformers."""
    stepping = recipe.stepping
    on_gpu = recipe.device != "cpu" and torch.cuda.is_available()
    autocast_type = half_type(torch.device("cuda")) if on_gpu else None  # over fp32 weights
    is_constant = stepping.schedule == "constant"
    return {
        "output_dir": str(output_dir),
        "report_to": "none",
        "run_name": run_name,
        "seed": recipe.seed,
        "use_cpu": not on_gpu,
        "bf16": autocast_type == torch.bfloat16,
        "fp16": autocast_type == torch.float16,  # with a scaled loss
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": False,
        "max_steps": stepping.steps,
        "learning_rate": stepping.learning_rate,
        "lr_scheduler_type": "constant_with_warmup" if is_constant else stepping.schedule,
        "warmup_steps": stepping.warmup_steps,
        "logging_steps": 1,
        "save_steps": stepping.checkpoint_every,
        "disable_tqdm": True,
    }


def lora_config(model: Any, rank: int) -> Any:
    """Return None for rank 0, which trains all the weights.

    The layers are listed, since peft's "all-linear" has fused experts, which we cannot merge.
    """
    if rank == 0:
        return None
    from peft import LoraConfig

    left_out = [model.get_output_embeddings()]
    for mixer in (module for module in model.modules() if hasattr(module, "conv1d")):
        # Mamba reads these layers' weights directly, and so would pass an adapter by.
        left_out += [getattr(mixer, name, None) for name in ("x_proj", "dt_proj", "out_proj")]
    layers = [
        name
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and module not in left_out
    ]
    if writes_frames(model):  # The generator merges no adapter but those of a transformer's layers.
        trained = ("model", "predictor") if trains_predictor(model) else ("model",)
        layers = [name for name in layers if name.partition(".layers.")[0] in trained]
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers, task_type="CAUSAL_LM")


def read_model(folder: Path, *, may_be_half: bool) -> Any:
    """What is trained is in fp32. Beneath LoRA, our own forward pass takes weights as stored."""
    model = read_pretrained(AutoModelForCausalLM, folder, "auto" if may_be_half else torch.float32)
    return model.float() if why_not_fast(model.config) else model


class PolicyTrainer(SavingTrainer):
    """A trainer whose policy can speak between its steps."""

    model: Any
    task_of: TaskMaker
    prompt_format: PromptFormat
    step_rollouts: list[dict[str, Any]]  # a score file's rows, of the last whole step
    _recipe: Recipe
    _rollouts_at_once: int  # that the generator's cache has room for
    _usual_limit: int  # of their tokens

    def train(self, *args: Any, **options: Any) -> Any:
        """Collect all garbage only seldom. It takes 0.2 s, and would come every few steps."""
        thresholds = gc.get_threshold()
        gc.set_threshold(*thresholds[:2], PARTIAL_COLLECTIONS)
        try:
            return super().train(*args, **options)
        finally:
            gc.set_threshold(*thresholds)

    def generate(
        self,
        tasks: Sequence[Task],
        draw: tuple[int, ...] = (),
        sampler: PolicySampler | None = None,
    ) -> list[list[int]]:
        """Complete each task, by default with the current weights and the steps' own sampler.

        A row's random numbers depend only on the recipe's seed, the row's number and `draw`.
        """
        self.sampler.generator.backbone.refresh(self.model)
        seeds = [(self._recipe.seed, row, *draw) for row in range(len(tasks))]
        return (sampler or self.sampler).complete(tasks, seeds, self._token_limit)

    @cached_property
    def sampler(self) -> PolicySampler:
        """That of the steps. `generate` gives it, and any made from it, the current weights."""
        sampling = self._recipe.sampling.for_generator()
        tokens_per_rollout = USUAL_PROMPT_TOKENS + self._usual_limit
        generator = generator_class(self.model)(
            self.model,
            self.prompt_format,
            replace(sampling, whole_frames=trains_predictor(self.model)),
            self.args.device,
            half=self.args.bf16 or self.args.fp16,
            cache_tokens=LONGEST_PROMPT_TOKENS + self._rollouts_at_once * tokens_per_rollout,
        )
        return PolicySampler(generator, self.prompt_format, as_served=False)

    def _token_limit(self, text: str) -> int:
        rate = self.prompt_format.family.tokens_a_second
        return self._recipe.sampling.max_tokens or token_limit(text, rate)
