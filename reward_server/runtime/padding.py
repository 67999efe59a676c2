"""Packed rows as padded batches, for engines that cannot take packed ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from reward_server.runtime.packing import Packing, upload

SHORTEST_SHARE = 0.8  # of its batch's longest row, which bounds the work spent on padding


@dataclass(frozen=True)
class Padding:
    """Stands in for a `Packing` over a flattened padded batch, whose lengths are a tensor.

    So a model traced with it serves any batch and any length.
    """

    mask: Tensor  # [rows, frames] bool: false in the padding
    fine: ClassVar[bool] = False

    def clear_gaps(self, x: Tensor) -> Tensor:
        return x.masked_fill(~self.mask.reshape(-1, 1), 0)

    @property
    def position(self) -> Tensor:
        return (self.mask.int().cumsum(1) - 1).flatten()


@dataclass(frozen=True)
class Limit:
    rows: int
    frames: int


@dataclass(frozen=True)
class _Batch:
    index: Tensor  # [rows, frames] into the packed frames; padding points at frame 0, a gap
    mask: Tensor


# (x [rows, frames, in], mask [rows, frames]) for each batch, and constants, to [rows, frames, out].
Engine = Callable[[Sequence[tuple[Tensor, Tensor]], Tensor], list[Tensor]]


class OnPaddedBatches:
    """`function(x, constants, packing)` computed by `engine`, which takes batches within `limits`.

    Rows longer than every limit, and batches with streaming rows, go to the function itself.
    """

    def __init__(
        self,
        engine: Engine,
        limits: Sequence[Limit],
        function: Callable[[Tensor, Tensor, Packing], Tensor],
        outputs: int,
    ) -> None:
        self._engine, self._limits, self._function, self._outputs = (
            engine,
            limits,
            function,
            outputs,
        )
        self._planned: Packing | None = None

    def __call__(self, x: Tensor, constants: Tensor, packing: Packing) -> Tensor:
        if packing.chunks:
            return self._function(x, constants, packing)
        if packing is not self._planned:  # every Euler step brings the same one
            self._plan(packing)
        out = x.new_zeros(len(x), self._outputs)
        results = self._engine([(x[batch.index], batch.mask) for batch in self._batches], constants)
        for batch, result in zip(self._batches, results, strict=True):
            out[batch.index] = result
        for start, length in self._too_long:
            alone = Packing.of([length], packing.starts[0], packing.device)
            result = self._function(alone.pack([x[start : start + length]]), constants, alone)
            out[start : start + length] = alone.unpack(result)[0]
        return packing.clear_gaps(out)

    def _plan(self, packing: Packing) -> None:
        groups: list[list[tuple[int, int]]] = []
        self._too_long = []
        for length, start in sorted(
            zip(packing.lengths, packing.starts, strict=True), reverse=True
        ):
            if not self._fits(1, length):
                self._too_long.append((start, length))
                continue
            longest = groups[-1][0][0] if groups else None
            similar = longest is not None and length >= SHORTEST_SHARE * longest
            if not (similar and self._fits(len(groups[-1]) + 1, groups[-1][0][0])):
                groups.append([])
            groups[-1].append((length, start))
        self._batches = [_batch(group, packing.device) for group in groups]
        self._planned = packing

    def _fits(self, rows: int, frames: int) -> bool:
        return any(rows <= limit.rows and frames <= limit.frames for limit in self._limits)


def _batch(rows: Sequence[tuple[int, int]], device: torch.device) -> _Batch:
    lengths, starts = np.array(rows).T[:, :, None]
    frames = np.arange(lengths.max())
    mask = frames < lengths
    return _Batch(upload((starts + frames) * mask, device), upload(mask, device))
