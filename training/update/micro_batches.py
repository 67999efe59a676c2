"""A step's gradient, added up over micro-batches as large as the memory allows."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from reward_server.errors import SpeechGrpoError
from reward_server.runtime import memory_limit
from training.update.passes import Batch, RowSizes

logger = logging.getLogger(__name__)

CPU_ROLLOUTS = 16
MAX_TOKENS = 18_000  # More in one pass take memory, and save no time.
# These are left free, since a reward server may share the GPU, and the allocator wastes some.
SPARE_BYTES = 3 << 29
# For each weight that is trained: its fp32 gradient, and one more for the largest matrices.
GRADIENT_BYTES = 5


class PassMemory(NamedTuple):
    """An estimate of the bytes that are held from the forward pass to the backward one."""

    each_token: int
    weights: int  # the working copies


class _SomeProcessRanOut(SpeechGrpoError):
    """Raised in every process, when any of them has run out of GPU memory."""


class MicroBatches:
    """Runs the forward and backward passes of a step, and averages the processes' gradients.

    With `rollouts` None, a pass takes as many tokens as the free memory holds at that step. Either
    way its size is halved for the rest of the run when memory runs out. All the processes run as
    many passes, since TRL's loss gathers its metrics from them in each. `is_packed` says that the
    forward pass is ours, which spends nothing on padding.
    """

    def __init__(
        self,
        model: nn.Module,
        accelerator: Accelerator,
        rollouts: int | None,
        memory: PassMemory,
        is_packed: bool = True,
        advice: str = "grpo.lora_rank=16, a lower sampling.max_tokens, or rewards on another GPU",
    ) -> None:
        self._model = model
        self._accelerator = accelerator
        self._given_rollouts = rollouts
        self._memory = memory
        self._is_packed = is_packed
        self._advice = advice  # for when not even one row fits
        self._max_tokens: float = math.inf  # lowered by running out of memory

    def rollouts_per_pass(self, tokens_each: int) -> int:
        """Return how many rollouts of this length one pass takes."""
        rollouts, tokens = self._limits()
        return max(int(min(rollouts, tokens / tokens_each)), 1)

    def backward(self, batch: Batch, loss_of: Callable[[Batch], Tensor], needed: int) -> Tensor:
        """Set the gradients to those of the micro-batches' total loss, and return that loss.

        Only the first `needed` rollouts have a gradient, and the others run only to make up the
        number of passes. `loss_of` must run its forward pass inside `watching_memory`.
        """
        sizes = RowSizes.of(batch, self._is_packed)
        while True:
            passes = sizes.fill(max(needed, 1), *self._limits())
            passes = sizes.spread(passes, self._most_of_all_processes(len(passes)))
            try:
                loss = sum(self._run_pass(sizes.part(batch, rows), loss_of) for rows in passes)
            except _SomeProcessRanOut:
                self._halve(max(map(len, passes)), max(map(sizes.tokens, passes)))
            else:
                self._average_gradients()
                return torch.as_tensor(loss)
            # The failed pass's tensors are free only here, once its traceback is gone.
            self._model.zero_grad()
            torch.cuda.empty_cache()

    @contextmanager
    def watching_memory(self) -> Iterator[None]:
        """Leave the block in the same way in every process. It must not wait for another."""
        failure = None
        try:
            yield
        except torch.OutOfMemoryError as error:
            failure = str(error)
        if self._most_of_all_processes(int(failure is not None)):
            raise _SomeProcessRanOut(failure or "Another process ran out of GPU memory.")

    def _run_pass(self, micro_batch: Batch, loss_of: Callable[[Batch], Tensor]) -> Tensor:
        loss = loss_of(micro_batch)
        with self.watching_memory():
            self._accelerator.backward(loss)
        return loss.detach()

    def _limits(self) -> tuple[float, float]:
        """Return the most rollouts, and the most tokens, in one pass."""
        if self._given_rollouts is not None:
            return self._given_rollouts, self._max_tokens
        if self._accelerator.device.type != "cuda":
            return CPU_ROLLOUTS, self._max_tokens
        fitting = self._free_bytes() // self._memory.each_token
        return math.inf, min(fitting, MAX_TOKENS, self._max_tokens)

    def _halve(self, rollouts: int, tokens: int) -> None:
        if self._most_of_all_processes(rollouts) == 1:
            raise SpeechGrpoError(
                f"The GPU has no room to train on even one rollout of {tokens} tokens. Try "
                f"{self._advice}."
            )
        self._max_tokens = min(self._max_tokens, tokens) // 2
        logger.warning("Out of memory at %d tokens in a pass. Going on with half as many.", tokens)

    def _free_bytes(self) -> int:
        """Return the memory that a pass's activations may take."""
        device = torch.cuda.current_device()  # Without a launcher, accelerate's has no index.
        unclaimed, _ = torch.cuda.mem_get_info(device)
        allowed = memory_limit(self._accelerator.device)
        ours = min(torch.cuda.memory_reserved(device) + unclaimed, allowed)
        for_weights = self._memory.weights
        for weight in self._model.parameters():
            if weight.requires_grad and weight.grad is None:
                for_weights += GRADIENT_BYTES * weight.numel()
        return int(ours - torch.cuda.memory_allocated(device) - for_weights - SPARE_BYTES)

    def _most_of_all_processes(self, value: int) -> int:
        if self._accelerator.num_processes == 1:
            return value
        values = self._accelerator.gather(torch.tensor([value], device=self._accelerator.device))
        return int(values.max())

    def _average_gradients(self) -> None:
        """Do this once, after the last pass. DDP would wait for a process that has run out."""
        processes = self._accelerator.num_processes
        if processes == 1:
            return
        for weight in self._model.parameters():
            if weight.grad is not None:
                torch.distributed.all_reduce(weight.grad.div_(processes))
