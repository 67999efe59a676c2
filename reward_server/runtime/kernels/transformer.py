"""A transformer block's norm, and all that follows attention as one kernel."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from reward_server.runtime.kernels import activations
from reward_server.runtime.kernels.launch import Tiling, with_first_that_fits
from reward_server.runtime.kernels.tiles import load_tile, store_tile, tiles_of

NORM_ROWS = 8  # in one program
# ROWS are one program's frames. One matrix product takes STEP hidden channels, or PROJECT_STEP
# attended ones. At width 256, an RTX 40xx has room for the second, and an RTX 50xx for the third.
FEED_FORWARD_TILINGS = (
    {"ROWS": 128, "STEP": 32, "PROJECT_STEP": 64, "num_warps": 8, "num_stages": 3},
    {"ROWS": 128, "STEP": 32, "PROJECT_STEP": 32, "num_warps": 8, "num_stages": 3},
    {"ROWS": 64, "STEP": 32, "PROJECT_STEP": 32, "num_warps": 8, "num_stages": 2},
)


@triton.jit(do_not_specialize=["frames"])
def _layer_norm(
    x, gain, bias, out, frames, WIDTH: tl.constexpr, EPSILON: tl.constexpr, ROWS: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    offsets = rows * WIDTH + tl.arange(0, WIDTH)[None, :]
    tile = tl.load(x + offsets, rows < frames, 0.0).to(tl.float32)
    tl.store(out + offsets, activations.layer_norm(tile, gain, bias, EPSILON), rows < frames)


def layer_norm(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    _layer_norm[(triton.cdiv(len(x), NORM_ROWS),)](
        x, norm.weight, norm.bias, out, len(x), x.shape[1], norm.eps, NORM_ROWS
    )
    return out


@triton.jit
def _norm_in_few_registers(x, gain, bias, EPSILON: tl.constexpr):
    """Return the layer norm of an fp32 tile in half precision, with no second fp32 tile on the way.

    The variance comes from the mean square, since a centred copy would not fit beside `x`.
    """
    channels = tl.arange(0, x.shape[1])
    mean = tl.sum(x, 1) * (1.0 / x.shape[1])
    variance = tl.sum(x * x, 1) * (1.0 / x.shape[1]) - mean * mean
    scale = tl.math.rsqrt(tl.maximum(variance, 0.0) + EPSILON)
    normed = (x * scale[:, None] - (mean * scale)[:, None]).to(gain.dtype.element_ty)
    return normed * tl.load(gain + channels)[None, :] + tl.load(bias + channels)[None, :]


@triton.jit(do_not_specialize=["frames"])
def _project_and_feed_forward(
    x,
    attended,
    live,
    project,
    project_bias,
    gain,
    bias,
    expand,
    expand_bias,
    contract,
    contract_bias,
    next_gain,
    next_bias,
    out,
    normed_out,
    frames,
    WIDTH: tl.constexpr,
    ATTENDED: tl.constexpr,
    HIDDEN: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PROJECT_STEP: tl.constexpr,
):
    """One program takes ROWS frames all the way, so the hidden layer never reaches memory.

    The matrices come from `tiles_of`, and the vectors are pointers. The three arguments of the
    next norm may be None. It has the same epsilon as the block's own.
    """
    half: tl.constexpr = gain.dtype.element_ty
    first_row = tl.program_id(0) * ROWS
    rows = first_row + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)

    # Both layers add their products straight to the residual stream, which stays in registers.
    acc = load_tile(x, first_row, 0, frames).to(tl.float32)
    for column in range(0, ATTENDED, PROJECT_STEP):
        inputs = load_tile(attended, first_row, column, frames)
        acc = tl.dot(inputs, tl.trans(load_tile(project, 0, column, WIDTH)), acc)
    acc += tl.load(project_bias + channels).to(tl.float32)[None, :]

    normed = _norm_in_few_registers(acc, gain, bias, EPSILON)
    for column in range(0, HIDDEN, STEP):
        hidden = tl.dot(normed, tl.trans(load_tile(expand, column, 0, HIDDEN))).to(half)
        hidden += tl.load(expand_bias + column + tl.arange(0, STEP))[None, :]
        hidden = activations.gelu(hidden).to(half)
        acc = tl.dot(hidden, tl.trans(load_tile(contract, 0, column, WIDTH)), acc)
    acc += tl.load(contract_bias + channels).to(tl.float32)[None, :]

    acc = tl.where(tl.load(live + rows, rows < frames, 0) != 0, acc, 0.0)
    store_tile(out, first_row, 0, frames, acc)
    if normed_out is not None:
        normed = _norm_in_few_registers(acc, next_gain, next_bias, EPSILON)
        store_tile(normed_out, first_row, 0, frames, normed)


def project_and_feed_forward(
    x: Tensor,
    attended: Tensor,
    live: Tensor,
    project: nn.Linear,
    norm: nn.LayerNorm,
    expand: nn.Linear,
    contract: nn.Linear,
    next_norm: nn.LayerNorm | None,
) -> tuple[Tensor, Tensor | None]:
    x, attended = x.contiguous(), attended.contiguous()
    width = x.shape[1]
    out = torch.empty_like(x)
    normed = None if next_norm is None else torch.empty_like(x)
    sizes = {"WIDTH": width, "ATTENDED": attended.shape[1], "HIDDEN": expand.out_features}

    def run(tiling: Tiling) -> None:
        rows, step, project_step = tiling["ROWS"], tiling["STEP"], tiling["PROJECT_STEP"]
        _project_and_feed_forward[(triton.cdiv(len(x), rows),)](
            tiles_of(x, rows, width),
            tiles_of(attended, rows, project_step),
            live,
            tiles_of(project.weight, width, project_step),
            project.bias,
            norm.weight,
            norm.bias,
            tiles_of(expand.weight, step, width),
            expand.bias,
            tiles_of(contract.weight, width, step),
            contract.bias,
            None if next_norm is None else next_norm.weight,
            None if next_norm is None else next_norm.bias,
            tiles_of(out, rows, width),
            None if normed is None else tiles_of(normed, rows, width),
            len(x),
            EPSILON=norm.eps,
            **sizes,
            **tiling,
        )

    variant = (_project_and_feed_forward.__name__, x.device, *sizes.values())
    with_first_that_fits(FEED_FORWARD_TILINGS, run, variant)
    return out, normed
