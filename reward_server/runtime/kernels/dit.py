"""What a diffusion transformer does between its matrix products."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

NORM_VALUES = 4096  # in one program
ROTARY_ROWS = 32  # in one program


@triton.jit(do_not_specialize=["frames"])
def _modulate(
    x,
    offset,
    shift,
    scale,
    out,
    frames,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    places = rows * WIDTH + channels
    inside = rows < frames
    tile = tl.load(x + places, inside, 0.0).to(tl.float32) + tl.load(offset + channels)
    centred = tile - tl.sum(tile, 1)[:, None] * (1.0 / WIDTH)
    variance = tl.sum(centred * centred, 1) * (1.0 / WIDTH)
    normed = centred * tl.math.rsqrt(variance + EPSILON)[:, None]
    scaled = normed * (1.0 + tl.load(scale + channels).to(tl.float32))
    tl.store(out + places, scaled + tl.load(shift + channels).to(tl.float32), inside)


def modulate(
    x: Tensor,
    offset: Tensor,
    shift: Tensor,
    scale: Tensor,
    epsilon: float,
    dtype: torch.dtype | None,
) -> Tensor:
    out = torch.empty_like(x, dtype=dtype)
    rows = max(NORM_VALUES // x.shape[1], 1)
    _modulate[(triton.cdiv(len(x), rows),)](
        x, offset, shift, scale, out, len(x), x.shape[1], epsilon, rows
    )
    return out


@triton.jit(do_not_specialize=["frames"])
def _rotate(qkv, cos, sin, frames, WIDTH: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr):
    """The grid's second axis is 0 for q and 1 for k."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = rows < frames
    head = qkv + rows * (3 * WIDTH) + tl.program_id(1) * WIDTH + tl.arange(0, 2 * PAIRS)[None, :]
    a, b = tl.split(tl.reshape(tl.load(head, inside).to(tl.float32), [ROWS, PAIRS, 2]))
    angle_offsets = rows * PAIRS + tl.arange(0, PAIRS)[None, :]
    c, s = tl.load(cos + angle_offsets, inside), tl.load(sin + angle_offsets, inside)
    tl.store(head, tl.reshape(tl.join(a * c - b * s, b * c + a * s), [ROWS, 2 * PAIRS]), inside)


def rotate_first_head(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate in place, and return `qkv`."""
    _rotate[(triton.cdiv(len(qkv), ROTARY_ROWS), 2)](
        qkv, cos, sin, len(qkv), qkv.shape[1] // 3, cos.shape[1], ROTARY_ROWS
    )
    return qkv
