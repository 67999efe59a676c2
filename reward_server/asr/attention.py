"""funasr's self-attention, in memory that grows with a clip's length and not with its square."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

QUERY_FRAMES = 512  # 30 s. At once, 300 s would need several score matrices of 400 MB.


def attend_in_blocks(encoder: nn.Module) -> None:
    """A clip of one block goes through the very same operations as in funasr."""
    for module in encoder.modules():
        if type(module).__name__ == "MultiHeadedAttentionSANM":  # each model defines its own
            module.forward = partial(_forward, module)


def _forward(layer: Any, x: Tensor, mask: Tensor, *_chunk_masks: None, **_named: None) -> Tensor:
    """[batch, frames, width], and a mask of [batch, 1, frames]. Only streaming has chunk masks."""
    queries, keys, values, joined_values = layer.forward_qkv(x)
    blocks = [
        layer.forward_attention(values, block @ keys.mT, mask)
        for block in (queries * layer.d_k**-0.5).split(QUERY_FRAMES, dim=2)
    ]
    attended = blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)
    return attended + layer.forward_fsmn(joined_values, mask)
