"""The trainer's checkpoints, which have transformers' files and are written in the background."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from reward_server.files import naming_a_full_disk
from training.generation.architecture import plain_model
from training.generation.weights import merged_weight
from training.policy.policy import stored_tensors

logger = logging.getLogger(__name__)

_LORA_BASE = ".base_layer"


class BackgroundWriter:
    """Runs jobs on one thread, in the order given, so that a kill leaves what it would without it.

    Once a job has failed no later one runs, and `wait` and `check` raise its error.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "writer")
        self._last_job: Future[None] | None = None

    def submit(self, job: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        def run(earlier_job: Future[None] | None) -> None:
            if earlier_job is not None:
                earlier_job.result()
            with naming_a_full_disk(self._folder):
                job(*arguments, **keywords)

        self._last_job = self._thread.submit(run, self._last_job)

    def wait(self) -> None:
        if self._last_job is not None:
            self._last_job.result()

    def check(self) -> None:
        if self._last_job is not None and self._last_job.done():
            self.wait()


class SavingTrainer(Trainer):
    """Stops for a checkpoint only to copy it to the host. Its `writer` then does the rest."""

    model: Any
    processing_class: Any
    _random_state: list[Tensor]  # at the end of the last whole step

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.writer = BackgroundWriter(Path(str(self.args.output_dir)))
        self._copied_weights: dict[str, Tensor] | None = None
        self._is_within_update = False  # The optimiser has stepped, and the step has not ended.
        # It warns of the settings that differ from a checkpoint's, all of which do take effect.
        logging.getLogger("transformers.trainer_utils").setLevel(logging.ERROR)

    def policy_weights(self) -> dict[str, Tensor]:
        """Return a copy of the weights on the host, with any LoRA merged in. Do not change it."""
        if self._copied_weights is None:
            self._copied_weights = _merged_weights(self.model)
        return self._copied_weights

    def forget_copied_weights(self) -> None:
        self._copied_weights = None

    @property
    def has_sound_weights(self) -> bool:
        """Whether they are still those of the last whole step, and all numbers."""
        weights = self.model.parameters()
        return not self._is_within_update and all(each.isfinite().all() for each in weights)

    def save_now(self) -> None:
        """Start a checkpoint of the last finished step, even from within the next one."""
        torch.set_rng_state(self._random_state[0])
        for gpu, state in zip(self._gpus, self._random_state[1:], strict=True):
            torch.cuda.set_rng_state(state, gpu)
        self._save_checkpoint(self.model_wrapped, trial=None)

    def own_random_numbers(self) -> AbstractContextManager[None]:
        """Keep work between steps from changing the random numbers of the steps that follow."""
        return torch.random.fork_rng(devices=self._gpus)

    @property
    def _plain_optimiser(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)  # within accelerate's

    @property
    def _gpus(self) -> list[torch.device]:
        """This process's GPU, if it has one."""
        return [self.args.device] if self.args.device.type == "cuda" else []

    def _note_update(self, *_: Any) -> None:
        self._is_within_update = True

    # The methods below override the trainer's.

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self.forget_copied_weights()
        with self._plain_optimiser.register_step_pre_hook(self._note_update):
            loss = super().training_step(model, inputs, num_items_in_batch)
        self._is_within_update = False
        return loss

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._random_state = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]
        super().log(logs, start_time)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self.args.should_save:
            return
        self.writer.wait()  # so that the host never holds two checkpoints
        self.processing_class.save_pretrained(output_dir)
        if hasattr(self.model, "peft_config"):
            weights = _adapter_weights(self.model)
        else:
            weights = dict(self.policy_weights())  # Saving empties it.
        # A checkpoint is loaded by the names that the weights have in memory. transformers would
        # give some of them the older names of a released folder.
        options = {"state_dict": weights, "save_original_format": False}
        self.writer.submit(self.model.save_pretrained, output_dir, **options)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.args.should_save:
            return
        scheduler: Any = self.lr_scheduler
        torch.save(scheduler.state_dict(), Path(output_dir, "scheduler.pt"))
        state = optimiser_state(self.optimizer, self.args.device)
        self.writer.submit(torch.save, state, Path(output_dir, "optimizer.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Take only their state. The rate and the other settings are the recipe's of today."""
        with self._plain_optimiser.register_load_state_dict_pre_hook(_with_own_settings):
            super()._load_optimizer_and_scheduler(checkpoint)
        scheduler: Any = self.lr_scheduler
        stored_rate = scheduler.get_last_lr()[0]
        scheduler.base_lrs = [group["initial_lr"] for group in self._plain_optimiser.param_groups]
        scheduler.last_epoch -= 1
        scheduler.step()
        if (rate := scheduler.get_last_lr()[0]) != stored_rate:
            logger.info(
                "The learning rate goes on from %.3g, as at this step of a run of %d steps.",
                rate,
                self.args.max_steps,
            )

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Do nothing. TRL would write a card with every checkpoint."""


@torch.no_grad()
def _merged_weights(model: Any) -> dict[str, Tensor]:
    """Copy the weights in fp32 under the plain model's names, with any LoRA merged in."""
    network = plain_model(model)
    weights = {}
    for name, weight in stored_tensors(network).items():
        if "lora_" in name:
            continue
        if name.endswith(f"{_LORA_BASE}.weight"):
            layer = network.get_submodule(name.removesuffix(f"{_LORA_BASE}.weight"))
            weight = merged_weight(layer, torch.float32)
        weights[name.replace(_LORA_BASE, "")] = _start_copy(
            weight.float() if weight.is_floating_point() else weight
        )
    _finish_copies(model.device)
    return weights


def _adapter_weights(model: Any) -> dict[str, Tensor]:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: weight.detach().to("cpu", copy=True) for name, weight in trained.items()}


def optimiser_state(optimiser: Any, device: torch.device) -> dict[str, Any]:
    """Copy its state dict. A matrix of mostly empty rows keeps only the others, as a sparse one.

    The head and the embedding are such: most of their ids are never written or read.
    """
    stored = optimiser.state_dict()
    state = {
        number: {name: _compact_copy(value) for name, value in values.items()}
        for number, values in stored["state"].items()
    }
    _finish_copies(device)
    return {"state": state, "param_groups": [dict(group) for group in stored["param_groups"]]}


def _with_own_settings(optimiser: Any, stored: dict[str, Any]) -> dict[str, Any]:
    pairs = zip(optimiser.param_groups, stored["param_groups"], strict=True)
    groups = [own | {"params": group["params"]} for own, group in pairs]
    return with_dense_state(stored) | {"param_groups": groups}


def with_dense_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Undo what `optimiser_state` made sparse."""
    state = {
        number: {name: value.to_dense() for name, value in values.items()}
        for number, values in stored["state"].items()
    }
    return {**stored, "state": state}


def _compact_copy(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        rows = tensor.any(dim=1).nonzero()[:, 0]
        if 2 * len(rows) < len(tensor):
            indices, values = rows[None].cpu(), tensor[rows].cpu()
            return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)
    return _start_copy(tensor)


def _start_copy(tensor: Tensor) -> Tensor:
    """From a GPU this goes to pinned memory, which is many times faster and is used again."""
    return tensor.detach().to("cpu", non_blocking=True, copy=True)


def _finish_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
