"""What the pipeline asks of every family's decoder: tokens to frames, and frames to audio."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.console.flags import flag
from reward_server.errors import InputError
from reward_server.families.prompt import Prompt
from reward_server.records import Token
from reward_server.runtime.batching import packed_batches
from reward_server.runtime.devices import is_large_gpu
from reward_server.runtime.packing import upload
from reward_server.runtime.spare_time import between_steps
from reward_server.settings import Shortcuts

# The frames in one vocoder call. They bound its memory on a GPU and keep it in the cache on a CPU.
VOCODER_FRAMES = {"cuda": 6000, "cpu": 600}

AnyDecoder = TypeVar("AnyDecoder", bound="Decoder")
TokenRows = Sequence[Sequence[Token]]  # no row is empty, and every code is in range


@dataclass(frozen=True)
class Stream:
    """One utterance on its way to audio. A decoder returns the next state and keeps none."""

    prompt: Prompt
    seed: int  # of the vocoder's noise
    speed: float = 1.0
    tokens_done: int = 0  # that have been turned into audio
    chunks_done: int = 0
    carried: tuple[Tensor, ...] = ()  # what the vocoder keeps from one chunk for the next


class Decoder(nn.Module):
    """Turns speech tokens into audio in two stages: `frames`, then `vocode`.

    Each family has a subclass. Rows may differ in length, and do not affect one another.
    """

    sample_rate: int
    tokens_a_second: float
    larger_vocoder_batches = 1  # how many times the usual frames a call takes on a large GPU
    has_half_precision = True
    changes_speed = True
    steps: int | None = None  # the Euler steps of its flow, if it has one
    flow: Any  # only if it has `steps`, which its method `solve` takes

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def accelerated(self: AnyDecoder, dtype: torch.dtype) -> AnyDecoder:
        """Return a half-precision copy, which runs on fused kernels where the GPU has them."""
        fast = copy.deepcopy(self)
        fast.accelerate(dtype)
        return fast

    def with_shortcuts(self, shortcuts: Shortcuts) -> Decoder:
        """Return a decoder with the same weights that takes these shortcuts, and no others."""
        if flags := ", ".join(map(flag, shortcuts.taken())):
            raise InputError(f"This model has no flow to cut short, so leave out {flags}.")
        return self

    def accelerate(self, dtype: torch.dtype) -> None:
        """Cast to `dtype`, in place, the parts that can bear half precision."""
        raise NotImplementedError

    def use_tensorrt(self) -> None:
        """Move the flow of a decoder that is already accelerated to TensorRT."""
        raise InputError("This model has no flow for TensorRT to run. Use --backend fp16.")

    def cost(self, codes: Sequence[int], prompt: Prompt) -> int:
        """Count the tokens that decoding this row works through."""
        return len(codes)

    def shared_cost(self, prompt: Prompt) -> int:
        """Count the part of `cost` that a batch pays once for all its rows with this prompt."""
        return 0

    def random_prompt(self, tokens: int, generator: torch.Generator) -> Prompt:
        """Make a valid prompt of random values, on the CPU."""
        raise NotImplementedError

    def check_prompt(self, prompt: Prompt) -> None:
        """Raise `InputError` unless a prompt that was encoded elsewhere is valid.

        An index out of range would break the GPU for every row.
        """
        raise NotImplementedError

    def frames(self, tokens: TokenRows, prompts: Sequence[Prompt]) -> list[Tensor]:
        """Return the vocoder's input for each row, [frames, channels] at 50 Hz."""
        raise NotImplementedError

    def vocode_batch(self, frames: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]:
        """Run the vocoder once, on all of these rows."""
        raise NotImplementedError

    @torch.inference_mode()
    def vocode(self, frames: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]:
        """Turn each row's frames into a waveform, in as many batches as the device needs."""
        waveforms: dict[int, Tensor] = {}
        for rows in vocoder_batches(frames, self.device, self.larger_vocoder_batches):
            batch = self.vocode_batch([frames[row] for row in rows], [seeds[row] for row in rows])
            waveforms.update(zip(rows, batch, strict=True))
            between_steps(self.device)
        return [waveforms[row] for row in range(len(frames))]

    def forward(
        self, tokens: TokenRows, prompts: Sequence[Prompt], seeds: Sequence[int]
    ) -> list[Tensor]:
        """Return one waveform for each row, on the device."""
        return self.vocode(self.frames(tokens, prompts), seeds)

    def next_chunk(self, stream: Stream) -> int | None:
        """Say how many tokens in all the stream needs for its next chunk of audio.

        None means that this decoder cannot stream, and needs the whole utterance.
        """
        return None

    def advance(
        self, streams: Sequence[Stream], tokens: TokenRows, final: Sequence[bool]
    ) -> list[tuple[Tensor, Stream]]:
        """Return each stream's next audio and state, given all of its tokens so far.

        `final` says for each stream whether those are all the tokens that it will have.
        """
        frames = self.frames(tokens, [stream.prompt for stream in streams])
        frames = [at_speed(row, stream.speed) for row, stream in zip(frames, streams, strict=True)]
        waveforms = self.vocode(frames, [stream.seed for stream in streams])
        return list(zip(waveforms, streams, strict=True))

    def _upload_tokens(self, tokens: TokenRows) -> Sequence[Tensor]:
        """Move all the rows to the device in one copy."""
        joined = upload(np.concatenate(tokens, dtype=np.int64), self.device)
        return joined.split([len(row) for row in tokens])


def vocoder_batches(
    frames: Sequence[Tensor], device: torch.device, on_large_gpus: int = 1
) -> list[list[int]]:
    """Group row numbers into batches that each suit one vocoder call."""
    budget = VOCODER_FRAMES[device.type] * (on_large_gpus if is_large_gpu(device) else 1)
    return packed_batches([len(row) for row in frames], budget)


def at_speed(frames: Tensor, speed: float) -> Tensor:
    """Stretch [frames, channels] in time, so that the speech is `speed` times as fast."""
    if speed == 1:
        return frames
    length = max(int(len(frames) / speed), 1)
    return F.interpolate(frames.T[None], length, mode="linear")[0].T


def check_codes(codes: Tensor, count: int, name: str) -> None:
    """Raise `InputError` unless `codes` is one row of integers from 0 to `count - 1`."""
    if codes.ndim != 1 or codes.is_floating_point():
        raise InputError(f"{name} must be one row of integers.")
    stray = codes[(codes < 0) | (codes >= count)]
    if len(stray):
        raise InputError(f"{name} holds {int(stray[0])}, but codes run from 0 to {count - 1}.")
