"""CosyVoice3's network for the flow's velocity: a diffusion transformer."""

from __future__ import annotations

from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.families.cosyvoice.config import MEL_BINS, DitFlowConfig
from reward_server.families.cosyvoice.estimator import INPUT_WIDTH, time_sinusoids
from reward_server.runtime import ops
from reward_server.runtime.attention import attention
from reward_server.runtime.layers import Conv
from reward_server.runtime.packing import Packing

TIME_WIDTH = 256
POSITION_KERNEL = 31
POSITION_GROUPS = 16
EPSILON = 1e-6


class DitModulation(nn.Module):
    """Maps flow times [n] to [n, 6 x depth + 2, width], in fp32 whatever the estimator's type.

    Each block has a shift, a scale and a gate for attention, and again for its feed-forward
    layer. The last two rows are the final norm's scale and shift.
    """

    def __init__(self, config: DitFlowConfig) -> None:
        super().__init__()
        width = config.width
        self.first = nn.Linear(TIME_WIDTH, width)
        self.second = nn.Linear(width, width)
        self.blocks = nn.ModuleList(nn.Linear(width, 6 * width) for _ in range(config.depth))
        self.final = nn.Linear(width, 2 * width)

    def forward(self, times: Tensor) -> Tensor:
        hidden = F.silu(self.second(F.silu(self.first(time_sinusoids(times, TIME_WIDTH)))))
        rows = torch.cat([layer(hidden) for layer in (*self.blocks, self.final)], dim=1)
        return rows.view(len(times), -1, hidden.shape[1])


class DitBlock(nn.Module):
    """A transformer block's two layers. The estimator runs them, with their norms and gates."""

    def __init__(self, config: DitFlowConfig) -> None:
        super().__init__()
        self.heads = config.heads
        attention_width = config.heads * config.head_width
        self.qkv = nn.Linear(config.width, 3 * attention_width)
        self.project = nn.Linear(attention_width, config.width)
        self.expand = nn.Linear(config.width, config.hidden)
        self.contract = nn.Linear(config.hidden, config.width)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor, packing: Packing) -> Tensor:
        # CosyVoice3 rotates before it splits the heads, so only the first is told positions.
        qkv = ops.rotate_first_head(self.qkv(x), cos, sin)
        return attention(qkv, packing, self.heads)


class DitEstimator(nn.Module):
    """A convolutional position embedding, then transformer blocks that the time modulates."""

    reach = POSITION_KERNEL - 1  # frames that a convolution looks back

    def __init__(self, config: DitFlowConfig) -> None:
        super().__init__()
        width = config.width
        # Kernels must hold each of these whole.
        self.tile_widths = (width // POSITION_GROUPS, config.head_width)
        self.rotary_pairs = config.head_width // 2
        self.embed = nn.Linear(INPUT_WIDTH, width)
        self.position1 = Conv(
            width, width, POSITION_KERNEL, left=self.reach, groups=POSITION_GROUPS
        )
        self.position2 = Conv(
            width, width, POSITION_KERNEL, left=self.reach, groups=POSITION_GROUPS
        )
        self.blocks = nn.ModuleList(DitBlock(config) for _ in range(config.depth))
        self.out = nn.Linear(width, MEL_BINS)

    def forward(self, x: Tensor, time: Tensor, packing: Packing) -> Tensor:
        """Map [frames, 320] to a velocity [frames, 80]. `time` is one time's modulation."""
        noisy, content, speaker, prompt = x.chunk(4, dim=1)  # CosyVoice3 has another order
        x = ops.linear(torch.cat([noisy, prompt, content, speaker], dim=1), self.embed, packing)
        update = self.position1(x, packing, activation="mish")
        x = x + self.position2(update, packing, activation="mish")
        if packing.graphed or not isinstance(packing, Packing):
            # A CUDA graph or a TensorRT engine cannot change its shapes with the lengths.
            return self._transform(x, time, packing)
        # The gaps are a twentieth of the frames, and no convolution is left to need them.
        tight, index = packing.without_gaps
        velocity = self._transform(x[index], time, tight)
        return velocity.new_zeros(len(x), MEL_BINS).index_copy_(0, index, velocity)

    def _transform(self, x: Tensor, time: Tensor, packing: Packing) -> Tensor:
        rates = 10000 ** -(torch.arange(self.rotary_pairs, device=x.device) / self.rotary_pairs)
        angles = packing.position[:, None] * rates
        x, offset = self.run_blocks(x, time[:-2], angles.cos(), angles.sin(), packing)
        scale, shift = time[-2:]  # The final norm has them the other way round.
        return ops.linear(ops.modulate(x, offset, shift, scale, EPSILON), self.out, packing)

    def run_blocks(
        self, x: Tensor, time: Tensor, cos: Tensor, sin: Tensor, packing: Packing
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream as the two terms of `x + offset`. This may overwrite `x`.

        The gated biases are the same for every frame, so they are summed in `offset`, and each
        matrix product can add straight to `x`.
        """
        modulation = iter(time.unbind())
        offset = x.new_zeros(time.shape[1], dtype=torch.float32)
        block: Any
        for block in self.blocks:
            shift, scale, gate = islice(modulation, 3)
            attended = block.attend(
                ops.modulate(x, offset, shift, scale, EPSILON), cos, sin, packing
            )
            x = ops.add_gated_product(x, attended, block.project.weight, gate)
            offset = offset + gate * block.project.bias

            shift, scale, gate = islice(modulation, 3)
            normed = ops.modulate(x, offset, shift, scale, EPSILON)
            hidden = ops.linear_gelu(normed, block.expand, approximate="tanh")
            x = ops.add_gated_product(x, hidden, block.contract.weight, gate)
            offset = offset + gate * block.contract.bias
        return x, offset
