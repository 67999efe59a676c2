"""A transformer block's matrix products, fused so that activations stay on the chip."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from reward_server.runtime.kernels.activations import gelu, layer_norm
from reward_server.runtime.kernels.launch import launch

NORM_LINEAR_TILINGS = (
    {"ROWS": 128, "COLUMNS": 64, "num_warps": 8, "num_stages": 3},
    {"ROWS": 64, "COLUMNS": 32, "num_warps": 4, "num_stages": 2},
)
FEED_FORWARD_TILINGS = (
    {"ROWS": 128, "STEP": 64, "num_warps": 8, "num_stages": 2},
    {"ROWS": 64, "STEP": 32, "num_warps": 4, "num_stages": 2},
)


@triton.jit(do_not_specialize=["frames"])
def _norm_linear(
    x,
    gain,
    bias,
    weight,
    out,
    frames,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    tile = tl.load(x + rows * WIDTH + channels, mask=rows < frames, other=0.0)
    normed = layer_norm(tile.to(tl.float32), gain, bias, EPSILON).to(tile.dtype)
    for column in range(0, OUTPUTS, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        w = tl.load(weight + columns[:, None] * WIDTH + channels)
        tl.store(out + rows * OUTPUTS + columns[None, :], tl.dot(normed, tl.trans(w)), rows < frames)


def norm_linear(x: Tensor, norm: nn.LayerNorm, weight: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    launch(
        _norm_linear,
        lambda tiling: (triton.cdiv(len(x), tiling["ROWS"]),),
        NORM_LINEAR_TILINGS,
        *(x.contiguous(), norm.weight, norm.bias, weight, out, len(x)),
        WIDTH=x.shape[1],
        OUTPUTS=len(weight),
        EPSILON=norm.eps,
    )
    return out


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
    out,
    frames,
    WIDTH: tl.constexpr,
    ATTENDED: tl.constexpr,
    HIDDEN: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = rows < frames
    channels = tl.arange(0, WIDTH)
    step = tl.arange(0, STEP)

    acc = tl.load(x + rows * WIDTH + channels[None, :], inside, 0.0).to(tl.float32)
    acc += tl.load(project_bias + channels).to(tl.float32)[None, :]
    for at in range(0, ATTENDED, STEP):
        a = tl.load(attended + rows * ATTENDED + (at + step)[None, :], inside, 0.0)
        w = tl.load(project + channels[:, None] * ATTENDED + (at + step)[None, :])
        acc = tl.dot(a, tl.trans(w), acc)

    normed = layer_norm(acc, gain, bias, EPSILON).to(x.dtype.element_ty)
    acc += tl.load(contract_bias + channels).to(tl.float32)[None, :]
    for at in range(0, HIDDEN, STEP):
        w_in = tl.load(expand + (at + step)[:, None] * WIDTH + channels[None, :])
        hidden = tl.dot(normed, tl.trans(w_in))
        hidden = gelu(hidden + tl.load(expand_bias + at + step).to(tl.float32)[None, :])
        w_out = tl.load(contract + channels[:, None] * HIDDEN + (at + step)[None, :])
        acc = tl.dot(hidden.to(x.dtype.element_ty), tl.trans(w_out), acc)

    acc = tl.where(tl.load(live + rows, inside, 0) != 0, acc, 0.0)
    tl.store(out + rows * WIDTH + channels[None, :], acc, inside)


def project_and_feed_forward(
    x: Tensor,
    attended: Tensor,
    live: Tensor,
    project: nn.Linear,
    norm: nn.LayerNorm,
    expand: nn.Linear,
    contract: nn.Linear,
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    launch(
        _project_and_feed_forward,
        lambda tiling: (triton.cdiv(len(x), tiling["ROWS"]),),
        FEED_FORWARD_TILINGS,
        *(x, attended.contiguous(), live, project.weight, project.bias, norm.weight, norm.bias),
        *(expand.weight, expand.bias, contract.weight, contract.bias, out, len(x)),
        WIDTH=x.shape[1],
        ATTENDED=attended.shape[1],
        HIDDEN=expand.out_features,
        EPSILON=norm.eps,
    )
    return out
