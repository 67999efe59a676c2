"""CUDA graphs for packed batches so small that launching kernels would take the most time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from reward_server.runtime.packing import QUERY_TILE, Packing

BUCKETS = (1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288)  # frames
SPARE_TILES = 64  # each sequence ends in a partly filled tile


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    x: Tensor
    constants: Tensor
    packing: Packing
    out: Tensor


class Graphed:
    """Wraps `function(x, constants, packing)`, which must use fused operations only.

    Those read the layout from the packing's `live`, `position` and `tiles`, so one graph serves
    every batch that fits its bucket. Larger batches call the function itself.
    """

    def __init__(
        self,
        function: Callable[[Tensor, Tensor, Packing], Tensor],
        frame: Tensor,
        constants: Tensor,
    ) -> None:
        """`frame` is an example row of `x`."""
        self._function = function
        self._captures: list[_Capture] = []
        self._laid_out: Packing | None = None
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(BUCKETS):  # largest first, so that the others reuse its memory
            packing = Packing((0,), (size,), size, frame.device, fine=True)
            spare = packing.tiles.new_zeros(SPARE_TILES, packing.tiles.shape[1])
            vars(packing)["tiles"] = torch.cat([packing.tiles, spare])
            vars(packing)["position"] = torch.arange(size, device=frame.device)
            x, fixed = frame.repeat(size, 1), constants.clone()
            function(x, fixed, packing)  # compiles what has not run yet
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                out = function(x, fixed, packing)
            self._captures.insert(0, _Capture(graph, x, fixed, packing, out))

    def __call__(self, x: Tensor, constants: Tensor, packing: Packing) -> Tensor:
        tiles = len(packing.tiles)
        for capture in self._captures:
            size = capture.packing.size
            if packing.size <= size and tiles <= size // QUERY_TILE + SPARE_TILES:
                _fill(capture.x, x)
                if packing is not self._laid_out:  # every Euler step brings the same one
                    for table in ("live", "position", "tiles"):
                        _fill(getattr(capture.packing, table), getattr(packing, table))
                    self._laid_out = packing
                capture.constants.copy_(constants)
                capture.graph.replay()
                return capture.out[: len(x)].clone()
        return self._function(x, constants, packing)


def _fill(target: Tensor, values: Tensor) -> None:
    target[: len(values)] = values
    target[len(values) :] = 0
