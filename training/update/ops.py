"""A policy's steps with gradients, over sequences that lie end to end in `[tokens, channels]`.

Each is defined here in plain PyTorch. From Ampere on, half precision goes to fused kernels that
compute the same function and the same gradients.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from training.generation.architecture import Architecture
from training.generation.ops import is_fused, normalise_heads, rotate


@dataclass(frozen=True)
class PackedSequences:
    """Where each token lies in its sequence, and the angles that it is rotated by."""

    owners: Tensor  # [tokens]: the sequence that each belongs to
    positions: Tensor  # [tokens]
    boundaries: Tensor  # [sequences + 1] int32
    longest: int
    cos: Tensor  # [tokens, head width / 2]
    sin: Tensor

    @classmethod
    def from_mask(cls, mask: Tensor, architecture: Architecture) -> PackedSequences:
        """Lay out the true entries of a padded batch's `mask`, row after row."""
        lengths = mask.sum(dim=1)
        owners = mask.nonzero()[:, 0]
        boundaries = F.pad(lengths.cumsum(0), (1, 0))
        positions = torch.arange(len(owners), device=mask.device) - boundaries[owners]
        longest = int(lengths.max())
        return cls(owners, positions, boundaries.int(), longest, *architecture.rotation(positions))


def add_and_normalise(
    x: Tensor, update: Tensor | None, gain: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the fp32 residual stream `x + update`, and its RMS norm in `dtype`."""
    if is_fused(x.device, dtype):
        from training.update import kernels

        return kernels.AddAndNormalise.apply(x, update, gain, epsilon, dtype)
    if update is not None:
        x = x + update
    return x, F.rms_norm(x, gain.shape, gain, epsilon).to(dtype)


def attend(
    qkv: Tensor, head_gains: Tensor | None, sequences: PackedSequences, architecture: Architecture
) -> Tensor:
    """Give q and k any norm, rotate them, and attend causally within each sequence.

    A row of `qkv` holds the query heads, then the key heads, then the value heads.
    """
    if is_fused(qkv.device, qkv.dtype):
        from training.update import kernels

        rotation = sequences.cos, sequences.sin
        q, k, v = kernels.SplitAndRotate.apply(qkv, head_gains, *rotation, architecture)
        return kernels.causal_attention(q, k, v, sequences.boundaries, sequences.longest)
    qkv, kv_heads = normalise_heads(qkv, head_gains, architecture.epsilon), architecture.kv_heads
    heads = qkv.unflatten(1, (-1, architecture.head_width))
    rotated = rotate(heads[:, :-kv_heads], sequences.cos[:, None], sequences.sin[:, None])
    heads = torch.cat([rotated, heads[:, -kv_heads:]], dim=1)

    # Padding on the right needs no mask, since no real token attends to a later one.
    places = sequences.owners, sequences.positions
    padded = heads.new_zeros(len(sequences.boundaries) - 1, sequences.longest, *heads.shape[1:])
    padded = padded.index_put(places, heads).transpose(1, 2)
    q, k, v = padded.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return attended.transpose(1, 2)[places].flatten(1)


def swiglu_and_contract(hidden: Tensor, contract: Tensor) -> Tensor:
    """Gate the second half of the channels by the SiLU of the first, and apply `contract`."""
    if is_fused(hidden.device, hidden.dtype):
        from training.update import kernels

        return kernels.SwigluAndContract.apply(hidden, contract)
    gates, values = hidden.chunk(2, dim=1)
    return F.linear(F.silu(gates) * values, contract)
