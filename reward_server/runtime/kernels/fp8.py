"""A matrix product in fp8, with the scaling and the activation that follow it."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from reward_server.runtime.kernels import activations
from reward_server.runtime.kernels.launch import Tiling, multiprocessors, with_first_that_fits
from reward_server.runtime.kernels.tiles import load_tile, store_tile, tiles_of

TILE = tl.constexpr(128)  # rows, outputs and inputs in one step
# With three stages two programs share a multiprocessor, and one writes while the other multiplies.
WRITING_TILING = {"PIECES": 2, "num_warps": 4, "num_stages": 3}
ADDING_TILING = {"PIECES": 1, "num_warps": 4, "num_stages": 5}
LOW_MEMORY_TILING = {"PIECES": 2, "num_warps": 8, "num_stages": 2}


@triton.jit
def _finish(acc, scales, bias, gain, column, OUTPUTS: tl.constexpr):
    columns = column + tl.arange(0, acc.shape[1])[None, :]
    acc *= tl.load(scales + columns, columns < OUTPUTS)
    acc += tl.load(bias + columns, columns < OUTPUTS)
    if gain is not None:
        acc = activations.gelu(acc) * tl.load(gain)
    return acc


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["gain"])
def _fp8_product(
    x,
    weight,
    out,
    scales,
    bias,
    gain,
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ADD: tl.constexpr,
    PIECES: tl.constexpr,
):
    """A program takes tile after tile. To save shared memory, it may write each in two PIECES."""
    ACROSS: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    tiles = tl.cdiv(rows, TILE) * ACROSS
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile // ACROSS * TILE, tile % ACROSS * TILE
        acc = tl.zeros([TILE, TILE], tl.float32)
        for step in range((INPUTS + TILE - 1) // TILE):
            inputs = load_tile(x, row, step * TILE, rows)
            acc = tl.dot(inputs, load_tile(weight, column, step * TILE, OUTPUTS).T, acc)
        if PIECES == 2:
            acc, right = tl.split(tl.permute(tl.reshape(acc, [TILE, 2, TILE // 2]), (0, 2, 1)))
            right = _finish(right, scales, bias, gain, column + TILE // 2, OUTPUTS)
            store_tile(out, row, column + TILE // 2, rows, right, ADD)
        store_tile(out, row, column, rows, _finish(acc, scales, bias, gain, column, OUTPUTS), ADD)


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
            tiles_of(x, side, side),
            tiles_of(weight, side, side),
            tiles_of(out, side, side // tiling["PIECES"]),
            *(scales, bias, gain, len(x), x.shape[1], len(weight), add),
            **tiling,
        )

    tilings = ADDING_TILING if add else WRITING_TILING, LOW_MEMORY_TILING
    with_first_that_fits(tilings, run, ("fp8", x.device, add, out.dtype))
