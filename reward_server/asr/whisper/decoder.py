"""Whisper's decoder, which takes several tokens of each row at once, from each row's own place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.asr.whisper.layers import joined_projection, linear, linear_gelu, linear_of
from reward_server.runtime.packing import upload
from reward_server.runtime.shape_caches import unplanned_attention

_ROUND = 32  # A GPU's matrix products are several times slower at sizes that are not round.


class DecoderState:
    """The encoded audio of the rows that are being decoded, and their tokens' keys and values."""

    def __init__(self, encoded: Tensor, layers: int) -> None:
        rows, self.frames, width = encoded.shape
        self.encoded = F.pad(encoded, (0, 0, 0, -self.frames % _ROUND))
        self.cache = encoded.new_zeros(layers, rows, 0, 2 * width)

    def keep(self, rows: Sequence[int]) -> None:
        index = upload(np.array(rows), self.encoded.device)
        self.encoded, self.cache = self.encoded[index], self.cache[:, index]

    def reserve(self, positions: int) -> None:
        missing = positions + -positions % _ROUND - self.cache.shape[2]
        if missing > 0:
            self.cache = F.pad(self.cache, (0, 0, 0, missing))


class _Layout(NamedTuple):
    """Where the tokens of one pass lie."""

    rows: Tensor  # [rows, 1], counting from 0
    positions: Tensor  # [rows, tokens]
    mask: Tensor  # [rows, 1, tokens, cached positions], added to the scores


class WhisperDecoder(nn.Module):
    """It shares most of its weights with transformers' decoder, which it is made from.

    `alignment_heads` are the pairs of a layer and a head whose attention follows the speech.
    """

    def __init__(self, stock: Any, head: Tensor, alignment_heads: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.vocabulary = len(head)
        tied = head is stock.embed_tokens.weight
        head = F.pad(head, (0, 0, 0, -len(head) % _ROUND))
        self.head = linear_of(head, head.new_zeros(len(head)))
        self.embeddings = self.head.weight if tied else stock.embed_tokens.weight
        self.positions = stock.embed_positions.weight
        self.blocks = nn.ModuleList(_Block(layer) for layer in stock.layers)
        self.norm = stock.layer_norm
        shares = torch.zeros(len(stock.layers), stock.config.decoder_attention_heads)
        for layer, number in alignment_heads:
            shares[layer, number] = 1 / len(alignment_heads)
        self.head_shares = nn.Parameter(shares.to(head), requires_grad=False)
        self._aligning_layers = {layer for layer, _ in alignment_heads}

    def forward(
        self, tokens: np.ndarray, positions: np.ndarray, state: DecoderState
    ) -> tuple[Tensor, Tensor]:
        """Run tokens [rows, count] at their positions, which they take over in the cache.

        Return the logits [rows, count, vocabulary], and the alignment heads' mean attention
        [rows, count, frames].
        """
        state.reserve(int(positions.max()) + 1)
        device = self.positions.device
        ids, places = upload(np.stack([tokens, positions]), device)
        x = (self.embeddings[ids] + self.positions[places]).flatten(0, 1)
        unseen = torch.arange(state.cache.shape[2], device=device) > places[:, None, :, None]
        mask = x.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
        layout = _Layout(torch.arange(len(ids), device=device)[:, None], places, mask)

        aligned = x.new_zeros(len(x), state.encoded.shape[1])
        with unplanned_attention():
            for number, (block, cache) in enumerate(zip(self.blocks, state.cache, strict=True)):
                weights = block(x, cache, layout, state)
                if number in self._aligning_layers:
                    aligned += (weights * self.head_shares[number, :, None]).sum(1)
        logits = linear(self.norm(x), self.head)[:, : self.vocabulary]
        return logits.unflatten(0, tokens.shape), aligned.unflatten(0, tokens.shape)


class _Block(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.heads = stock.self_attn.num_heads
        self.attention_norm = stock.self_attn_layer_norm
        self.qkv = joined_projection(stock.self_attn)
        self.project = stock.self_attn.out_proj
        self.cross_norm = stock.encoder_attn_layer_norm
        self.cross_attention = _CrossAttention(stock.encoder_attn)
        self.feed_forward_norm = stock.final_layer_norm
        self.expand, self.contract = stock.fc1, stock.fc2

    def forward(self, x: Tensor, cache: Tensor, layout: _Layout, state: DecoderState) -> Tensor:
        """Update `x` [tokens, width] in place, and return the weights of its cross-attention."""
        width = x.shape[1]
        qkv = linear(self.attention_norm(x), self.qkv).view(*layout.positions.shape, -1)
        cache[layout.rows, layout.positions] = qkv[..., width:]
        q = qkv[..., :width].unflatten(2, (self.heads, -1)).transpose(1, 2)
        k, v = cache.unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, layout.mask)
        x += linear(attended.transpose(1, 2).reshape(x.shape), self.project)
        update, weights = self.cross_attention(self.cross_norm(x), state)
        x += update
        x += linear(linear_gelu(self.feed_forward_norm(x), self.expand), self.contract)
        return weights


class _CrossAttention(nn.Module):
    """Attention to the audio that never computes the audio's keys and values.

    Those take 246 MB a window in large-v3, against 4 MB for the encoded audio. So the keys' matrix
    is applied to the queries instead, and the values' matrix to the weighted sums of the frames.
    Up to 64 tokens a window, that also takes fewer operations.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        by_head = stock.num_heads, stock.head_dim
        self.query = stock.q_proj
        self.key = nn.Parameter(stock.k_proj.weight.unflatten(0, by_head) * stock.scaling, False)
        self.value = nn.Parameter(stock.v_proj.weight.unflatten(0, by_head), False)
        # The weights of the frames add up to 1, so the values' bias can go into the next layer's.
        self.project = linear_of(stock.out_proj.weight, stock.out_proj(stock.v_proj.bias))

    def forward(self, x: Tensor, state: DecoderState) -> tuple[Tensor, Tensor]:
        """Return the update [tokens, width], and the weights [tokens, heads, frames]."""
        rows, frames, width = state.encoded.shape
        q = linear(x, self.query).view(len(x), len(self.key), -1)
        scores = _by_head(q, self.key).view(rows, -1, width).bmm(state.encoded.mT)
        scores[..., state.frames :].fill_(-torch.inf)
        weights = scores.softmax(2)
        sums = weights.bmm(state.encoded).view(len(x), -1, width)
        attended = _by_head(sums, self.value.mT).view(x.shape)
        return linear(attended, self.project), weights.view(len(x), -1, frames)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply [tokens, heads, a] by [heads, a, b], with no copy to transpose the result."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
