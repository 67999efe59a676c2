"""A matrix product in fp8, with the scaling and the activation that follow it."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from reward_server.runtime.kernels import activations
from reward_server.runtime.kernels.launch import Tiling, multiprocessors, with_first_that_fits

TILE = tl.constexpr(128)  # rows, outputs and inputs in one step
# With three stages two programs share a multiprocessor, and one writes while the other multiplies.
WRITING_TILING = {"PIECES": 2, "num_warps": 4, "num_stages": 3}
ADDING_TILING = {"PIECES": 1, "num_warps": 4, "num_stages": 5}
LOW_MEMORY_TILING = {"PIECES": 2, "num_warps": 8, "num_stages": 2}


@triton.jit
def _finish(acc, out, scales, bias, gain, row, column, OUTPUTS: tl.constexpr, ADD: tl.constexpr):
    columns = column + tl.arange(0, acc.shape[1])[None, :]
    acc *= tl.load(scales + columns, columns < OUTPUTS)
    acc += tl.load(bias + columns, columns < OUTPUTS)
    if gain is not None:
        acc = activations.gelu(acc) * tl.load(gain)
    if ADD:  # No other program adds to these, so the order is fixed.
        out.atomic_add([row, column], acc.to(out.dtype))
    else:
        out.store([row, column], acc.to(out.dtype))


@triton.jit(do_not_specialize=["tiles"], do_not_specialize_on_alignment=["gain"])
def _fp8_product(
    x,
    weight,
    out,
    scales,
    bias,
    gain,
    tiles,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ADD: tl.constexpr,
    PIECES: tl.constexpr,
):
    """A program takes tile after tile. To save shared memory, it may write each in two PIECES."""
    ACROSS: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile // ACROSS * TILE, tile % ACROSS * TILE
        acc = tl.zeros([TILE, TILE], tl.float32)
        for step in range((INPUTS + TILE - 1) // TILE):
            acc = tl.dot(x.load([row, step * TILE]), weight.load([column, step * TILE]).T, acc)
        if PIECES == 2:
            acc, right = tl.split(tl.permute(tl.reshape(acc, [TILE, 2, TILE // 2]), (0, 2, 1)))
            _finish(right, out, scales, bias, gain, row, column + TILE // 2, OUTPUTS, ADD)
        _finish(acc, out, scales, bias, gain, row, column, OUTPUTS, ADD)


def product(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    out: Tensor,
    add: bool,
) -> None:
    side = TILE.value
    tiles = triton.cdiv(len(x), side) * triton.cdiv(len(weight), side)

    def run(tiling: Tiling) -> None:
        _fp8_product[(min(tiles, 2 * multiprocessors(x.device)),)](
            TensorDescriptor.from_tensor(x, [side, side]),
            TensorDescriptor.from_tensor(weight, [side, side]),
            TensorDescriptor.from_tensor(out, [side, side // tiling["PIECES"]]),
            *(scales, bias, gain, tiles, x.shape[1], len(weight), add),
            **tiling,
        )

    tilings = ADDING_TILING if add else WRITING_TILING, LOW_MEMORY_TILING
    with_first_that_fits(tilings, run, ("fp8", x.device, add, out.dtype))
