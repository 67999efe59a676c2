"""Channels-last convolution as one matrix product over shifted rows, with its activation."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from reward_server.runtime.kernels import activations
from reward_server.runtime.kernels.launch import Tiling, launch
from reward_server.runtime.packing import Packing

# By the number of output channels in a tile.
CONV_TILINGS: dict[int, Tiling] = {
    32: {"ROWS": 128, "num_warps": 4, "num_stages": 3},
    64: {"ROWS": 128, "num_warps": 4, "num_stages": 3},
    128: {"ROWS": 128, "num_warps": 8, "num_stages": 3},
    256: {"ROWS": 128, "num_warps": 8, "num_stages": 3},
}
LOW_MEMORY_TILING = {"ROWS": 64, "num_warps": 4, "num_stages": 2}  # for little shared memory
# A CUDA graph has few frames, where only many small programs keep the GPU busy.
GRAPH_TILING = {"ROWS": 64, "num_warps": 4, "num_stages": 4}
GRAPH_NORM_TILING = {"ROWS": 16, "num_warps": 4, "num_stages": 4}
GRAPH_COLUMNS = 64
SNAKE_VALUES = 4096  # in one program


@triton.jit(do_not_specialize=["frames", "left", "dilation", "kernel"])
def _conv(
    x,
    live,
    taps,
    bias,
    norm_gain,
    norm_bias,
    alpha,
    shift,
    residual,
    out,
    frames,
    left,
    dilation,
    kernel,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EPSILON: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TO_BETA: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One program computes ROWS frames by COLUMNS outputs, STEP input channels at a time.

    INPUTS counts one group's channels. An option that is not wanted is None, and compiles away.
    """
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    first_row = tl.program_id(0) * ROWS
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_output = columns < OUTPUTS
    x += first_row.to(tl.int64) * (GROUPS * INPUTS)
    if GROUPS > 1:  # a program's columns are one group's
        x += tl.program_id(1) * INPUTS

    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for i in range(kernel * STEPS):
        tap = i // STEPS
        channels = (i % STEPS) * STEP + tl.arange(0, STEP)[None, :]
        sources = rows + (tap * dilation - left)
        readable = (first_row + sources >= 0) & (first_row + sources < frames) & (channels < INPUTS)
        x_tile = tl.load(x + sources * (GROUPS * INPUTS) + channels, readable, 0.0)
        tap_pointers = taps + (columns[:, None] * kernel + tap) * INPUTS + channels
        tap_tile = tl.load(tap_pointers, is_output[:, None] & (channels < INPUTS), 0.0)
        acc = tl.dot(x_tile, tl.trans(tap_tile), acc)

    acc += tl.load(bias + columns, is_output, 0.0).to(tl.float32)[None, :]
    if norm_gain is not None:
        acc = activations.layer_norm(acc, norm_gain, norm_bias, EPSILON)
    if ACTIVATION == "mish":
        acc = activations.mish(acc)
    if ACTIVATION == "gelu":
        acc = activations.gelu(acc)
    if alpha is not None:
        acc = activations.snake(acc, alpha + columns[None, :], is_output[None, :], TO_BETA)
    if shift is not None:
        acc += tl.load(shift + columns, is_output, 0.0).to(tl.float32)[None, :]
    inside = first_row + rows < frames
    offsets = first_row.to(tl.int64) * OUTPUTS + (rows * OUTPUTS + columns[None, :])
    if residual is not None:
        acc += tl.load(residual + offsets, inside & is_output[None, :], 0.0).to(tl.float32)
    acc = tl.where(tl.load(live + first_row + rows, inside, 0) != 0, acc, 0.0)
    tl.store(out + offsets, acc, inside & is_output[None, :])


def conv(
    x: Tensor,
    packing: Packing,
    taps: Tensor,
    bias: Tensor,
    left: int,
    dilation: int,
    norm: nn.LayerNorm | None,
    activation: str | None,
    alpha: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    outputs, kernel, inputs = taps.shape
    groups = x.shape[1] // inputs
    if norm is not None or groups > 1:
        columns = outputs // groups  # one program takes all of a frame's outputs, or of a group's
    elif packing.graphed:
        columns = GRAPH_COLUMNS
    else:
        columns = _tile_columns(outputs)
    if packing.graphed:
        preferred_tiling = GRAPH_NORM_TILING if norm else GRAPH_TILING
    else:
        preferred_tiling = CONV_TILINGS[columns]

    out = x.new_empty(len(x), outputs)
    launch(
        _conv,
        lambda tiling: (triton.cdiv(len(x), tiling["ROWS"]), triton.cdiv(outputs, columns)),
        (preferred_tiling, LOW_MEMORY_TILING),
        x.contiguous(),
        packing.live,
        taps,
        bias,
        norm.weight if norm else None,
        norm.bias if norm else None,
        alpha,
        shift,
        residual,
        out,
        len(x),
        left,
        dilation,
        kernel,
        INPUTS=inputs,
        OUTPUTS=outputs,
        EPSILON=norm.eps if norm else 0.0,
        ACTIVATION=activation,
        TO_BETA=0 if alpha is None else alpha.numel() - outputs,
        GROUPS=groups,
        COLUMNS=columns,
        STEP=_input_step(inputs),
    )
    return out


def _tile_columns(outputs: int) -> int:
    """Choose the tile width that computes the fewest spare columns, and of those the widest."""
    widths = (256, 128) if outputs > 64 else (64, 32)
    return min(widths, key=lambda width: -outputs % width)


def _input_step(inputs: int) -> int:
    """Choose how many input channels one matrix product takes. `tl.dot` needs at least 16."""
    if inputs % 64 == 32:  # a last step of 64 would be half empty
        return 32
    return min(max(triton.next_power_of_2(inputs), 16), 64)


@triton.jit(do_not_specialize=["frames"])
def _snake(
    x,
    alpha,
    out,
    frames,
    WIDTH: tl.constexpr,
    TO_BETA: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < frames) & (columns < WIDTH)
    tile = tl.load(x + rows * WIDTH + columns, inside).to(tl.float32)
    tile = activations.snake(tile, alpha + columns, columns < WIDTH, TO_BETA)
    tl.store(out + rows * WIDTH + columns, tile, inside)


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    columns = triton.next_power_of_2(x.shape[1])
    rows = max(SNAKE_VALUES // columns, 1)
    sizes = x.shape[1], alpha.numel() - x.shape[1], columns, rows
    _snake[(triton.cdiv(len(x), rows),)](x, alpha, out, len(x), *sizes)
    return out
