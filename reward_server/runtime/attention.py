"""Self-attention within each sequence of a packed tensor."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from reward_server.runtime.ops import is_fused
from reward_server.runtime.packing import Packing
from reward_server.runtime.padding import Padding


def attention(
    qkv: Tensor,
    packing: Packing | Padding,
    heads: int,
    relative: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    """[frames, 3 x width] to [frames, width]. The gaps of the result are undefined.

    `relative` is Transformer-XL's (table, content bias, position bias). The table is
    [2L - 1, width] and its row L - 1 + i - j belongs to query i and key j. The biases are
    [heads, head width].
    """
    if isinstance(packing, Padding):
        rows = qkv.reshape(*packing.mask.shape, -1)
        return _attend(rows, heads, relative, packing.mask[:, None, None]).flatten(0, 1)
    if is_fused(qkv, qkv.shape[1] // (3 * heads)):
        from reward_server.runtime.kernels import attention as kernels

        return kernels.attention(qkv, packing.tiles, heads, relative)
    length, gap = packing.lengths[0], packing.starts[0]
    if packing == Packing.of([length] * len(packing.lengths), gap, packing.device):
        # Evenly spaced sequences of one length, as in training, are a batch already.
        slots = qkv[gap:].unflatten(0, (-1, length + gap))
        attended = F.pad(_attend(slots[:, :length], heads, relative), (0, 0, 0, gap))
        return F.pad(attended.flatten(0, 1), (0, 0, gap, 0))
    chunks = packing.chunks or [0] * len(packing.lengths)
    return packing.pack(
        [
            _attend(row[None], heads, relative, _by_chunk(row, chunk) if chunk else None)[0]
            for row, chunk in zip(packing.unpack(qkv), chunks, strict=True)
        ]
    )


def _by_chunk(row: Tensor, chunk: int) -> Tensor:
    number = torch.arange(len(row), device=row.device) // chunk
    return number[:, None] >= number


def _attend(
    qkv: Tensor,
    heads: int,
    relative: tuple[Tensor, Tensor, Tensor] | None,
    visible: Tensor | None = None,
) -> Tensor:
    """[batch, length, 3 x width] to [batch, length, width]. `visible` is [..., queries, keys]."""
    q, k, v = qkv.reshape(*qkv.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
    bias = None
    if relative is not None:
        table, content_bias, position_bias = relative
        length, centre = q.shape[2], len(table) // 2
        table = table[centre - length + 1 : centre + length].unflatten(1, (heads, -1))
        by_distance = (q + position_bias[:, None]) @ table.permute(1, 2, 0) * q.shape[3] ** -0.5
        index = torch.arange(length, device=q.device)
        distance = index[:, None] - index + length - 1
        bias = by_distance.gather(3, distance.expand(*q.shape[:2], -1, -1))
        q = q + content_bias[:, None]
    if visible is not None:
        hidden = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, -torch.inf)
        bias = hidden if bias is None else bias + hidden
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2).flatten(2)
