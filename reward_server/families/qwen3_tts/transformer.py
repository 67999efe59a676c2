"""The decoder's transformer, whose frames attend to a window of earlier ones."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.families.qwen3_tts.config import CodecSizes
from reward_server.runtime.packing import Packing
from reward_server.runtime.shape_caches import unplanned_attention


class _Windows:
    """Attention over a packed tensor, in blocks of one window that also see the block before."""

    def __init__(self, packing: Packing, sizes: CodecSizes) -> None:
        self._window = window = sizes.sliding_window
        self._spare = -packing.size % window
        steps = torch.arange(0, sizes.head_dim, 2, device=packing.device) / sizes.head_dim
        angles = packing.position[:, None, None, None] * sizes.rope_theta**-steps
        self._cos, self._sin = angles.cos(), angles.sin()
        keys = torch.arange(2 * window, device=packing.device)
        back = keys[window:, None] - keys
        reach = F.pad(packing.position, (0, self._spare)).clamp(max=window - 1)
        self._visible = (back >= 0) & (back <= reach.view(-1, 1, window, 1))

    def attend(self, qkv: Tensor) -> Tensor:
        """Map [frames, 3, heads, head width] to [frames, heads x head width]."""
        a, b = qkv[:, :2].chunk(2, dim=3)
        rotated = torch.cat([a * self._cos - b * self._sin, b * self._cos + a * self._sin], dim=3)
        heads = torch.cat([rotated.to(qkv.dtype), qkv[:, 2:]], dim=1)
        padded = F.pad(heads, (0, 0, 0, 0, 0, 0, self._window, self._spare))
        q, k, v = padded.unflatten(0, (-1, self._window)).permute(2, 0, 3, 1, 4)
        k, v = (torch.cat([blocks[:-1], blocks[1:]], dim=2) for blocks in (k, v))
        attended = F.scaled_dot_product_attention(q[1:], k, v, self._visible)
        return attended.transpose(1, 2).flatten(0, 1).flatten(1)[: len(qkv)]


class _Layer(nn.Module):
    def __init__(self, sizes: CodecSizes) -> None:
        super().__init__()
        width, attended = sizes.hidden_size, sizes.num_attention_heads * sizes.head_dim
        self._heads = sizes.num_attention_heads
        self.input_layernorm = nn.RMSNorm(width, sizes.rms_norm_eps)
        self.qkv = nn.Linear(width, 3 * attended, bias=False)
        self.o_proj = nn.Linear(attended, width, bias=False)
        self.self_attn_layer_scale = nn.Parameter(torch.full((width,), 0.01))
        self.post_attention_layernorm = nn.RMSNorm(width, sizes.rms_norm_eps)
        self.gate_proj = nn.Linear(width, sizes.intermediate_size, bias=False)
        self.up_proj = nn.Linear(width, sizes.intermediate_size, bias=False)
        self.down_proj = nn.Linear(sizes.intermediate_size, width, bias=False)
        self.mlp_layer_scale = nn.Parameter(torch.full((width,), 0.01))

    def forward(self, x: Tensor, windows: _Windows) -> Tensor:
        qkv = self.qkv(self.input_layernorm(x)).unflatten(1, (3, self._heads, -1))
        x = torch.addcmul(x, self.self_attn_layer_scale, self.o_proj(windows.attend(qkv)))
        normed = self.post_attention_layernorm(x)
        hidden = F.silu(self.gate_proj(normed)) * self.up_proj(normed)
        return torch.addcmul(x, self.mlp_layer_scale, self.down_proj(hidden))


class WindowedTransformer(nn.Module):
    """Maps packed latents to others of the same width. The gaps of the result are undefined."""

    def __init__(self, sizes: CodecSizes) -> None:
        super().__init__()
        self._sizes = sizes
        self.input_proj = nn.Linear(sizes.latent_dim, sizes.hidden_size)
        self.layers = nn.ModuleList(_Layer(sizes) for _ in range(sizes.num_hidden_layers))
        self.norm = nn.RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.output_proj = nn.Linear(sizes.hidden_size, sizes.latent_dim)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        windows = _Windows(packing, self._sizes)
        x = self.input_proj(x)
        with unplanned_attention():
            for layer in self.layers:
                x = layer(x, windows)
        return self.output_proj(self.norm(x))
