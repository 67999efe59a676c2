"""Self-attention within each sequence of a packed tensor."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from reward_server.runtime.ops import is_fused
from reward_server.runtime.packing import Packing
from reward_server.runtime.padding import Padding


class RelativePositions(NamedTuple):
    """The terms that Transformer-XL adds to attention scores."""

    table: Tensor  # [2L - 1, width]; row L - 1 + i - j belongs to query i and key j
    content_bias: Tensor  # [heads, head width]
    position_bias: Tensor  # [heads, head width]


def attention(
    qkv: Tensor,
    packing: Packing | Padding,
    heads: int,
    relative: RelativePositions | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Map [frames, 3 x width] to [frames, width], in `dtype` if given. Its gaps are undefined."""
    if isinstance(packing, Packing) and is_fused(qkv, qkv.shape[1] // (3 * heads)):
        from reward_server.runtime.kernels import attention as kernels

        return kernels.attention(qkv, packing, heads, relative, dtype)
    attended = _plain_attention(qkv, packing, heads, relative)
    return attended if dtype is None else attended.to(dtype)


def _plain_attention(
    qkv: Tensor, packing: Packing | Padding, heads: int, relative: RelativePositions | None
) -> Tensor:
    if isinstance(packing, Padding):
        batch = qkv.reshape(*packing.mask.shape, -1)
        return _attend(batch, heads, relative, packing.mask[:, None, None]).flatten(0, 1)

    length, gap = packing.lengths[0], packing.starts[0]
    if packing == Packing.of([length] * len(packing.lengths), gap, packing.device):
        # Evenly spaced sequences of one length, as in training, are a batch already.
        batch = qkv[gap:].unflatten(0, (-1, length + gap))
        attended = F.pad(_attend(batch[:, :length], heads, relative), (0, 0, 0, gap))
        return F.pad(attended.flatten(0, 1), (0, 0, gap, 0))

    rows = packing.unpack(qkv)
    attended_rows = []
    for row, chunk, prefix in zip(rows, packing.chunk_sizes, packing.prefix_numbers, strict=True):
        whole = row if prefix is None else torch.cat([rows[prefix], row])
        visible = _chunk_mask(len(whole), chunk, row.device) if chunk else None
        attended = _attend(whole[None], heads, relative, visible)[0]
        attended_rows.append(attended[len(whole) - len(row) :])
    return packing.pack(attended_rows)


def _chunk_mask(length: int, chunk: int, device: torch.device) -> Tensor:
    """Return [queries, keys], true where the key is in the query's chunk or an earlier one."""
    chunk_index = torch.arange(length, device=device) // chunk
    return chunk_index[:, None] >= chunk_index


def _attend(
    qkv: Tensor, heads: int, relative: RelativePositions | None, visible: Tensor | None = None
) -> Tensor:
    """Map [batch, length, 3 x width] to [batch, length, width].

    `visible` is a mask of shape [..., queries, keys].
    """
    q, k, v = qkv.reshape(*qkv.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
    bias = None
    if relative is not None:
        bias = _position_scores(q, relative)
        q = q + relative.content_bias[:, None]
    if visible is not None:
        mask = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, -torch.inf)
        bias = mask if bias is None else bias + mask
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2).flatten(2)


def _position_scores(q: Tensor, relative: RelativePositions) -> Tensor:
    """Score each query against its distance to each key, as [batch, heads, queries, keys]."""
    batch, heads, length, head_width = q.shape
    centre = len(relative.table) // 2
    table = relative.table[centre - length + 1 : centre + length].unflatten(1, (heads, -1))
    by_distance = (q + relative.position_bias[:, None]) @ table.permute(1, 2, 0) * head_width**-0.5
    index = torch.arange(length, device=q.device)
    table_row = index[:, None] - index + length - 1
    return by_distance.gather(3, table_row.expand(batch, heads, -1, -1))
