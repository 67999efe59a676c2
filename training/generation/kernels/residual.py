"""`ops.Residual` on the kernels."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from training.generation.kernels import attention, products
from training.generation.kernels.overlap import await_inputs, let_next_start, overlapping
from training.generation.kernels.plans import in_one_wave, plans_for
from training.generation.ops import Residual, TokenLayout
from training.generation.weights import LayerWeights


@triton.jit
def _add_and_normalise(
    x,
    parts,
    gain,
    out,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    let_next_start(OVERLAP)
    channels = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * WIDTH + channels
    inside = channels < WIDTH
    gains = tl.load(gain + channels, inside, 0.0)
    await_inputs(OVERLAP)
    row = tl.load(x + offsets, inside, 0.0)
    if PARTS:
        for part in tl.static_range(PARTS):
            row += tl.load(parts + part * tl.num_programs(0) * WIDTH + offsets, inside, 0.0)
        tl.store(x + offsets, row, inside)
    scale = tl.math.rsqrt(tl.sum(row * row) / WIDTH + EPSILON)
    tl.store(out + offsets, row * scale * gains, inside)


class FusedResidual(Residual):
    """A deep product is computed in parts, to keep the whole GPU busy.

    The next norm adds those up, in a fixed order, so that the same step gives the same result.
    """

    _parts: Tensor | None = None  # [parts, rows, width], which are still to be added
    _is_first = True  # until a kernel has been launched

    def normalised(self, gain: Tensor) -> Tensor:
        x, parts, self._parts = self._x, self._parts, None
        out = torch.empty_like(x, dtype=self._dtype)
        _add_and_normalise[(len(x),)](
            *(x, parts, gain, out, 0 if parts is None else len(parts)),
            *(x.shape[1], triton.next_power_of_2(x.shape[1]), self._epsilon),
            **overlapping(x.device, self._is_first),
            num_warps=8,
        )
        self._is_first = False
        return out

    def attend(self, layer: LayerWeights, layout: TokenLayout, cache: Tensor) -> Tensor:
        normed = self.normalised(layer.attention_gain)
        queries = products.queries(normed, layer, layout, cache, self._epsilon)
        return attention.attend(queries, layout, cache)

    def expand(self, gain: Tensor, weight: Tensor) -> Tensor:
        return products.expand(self.normalised(gain), weight)

    def add_product(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        (rows, depth), width = inputs.shape, weight.shape[0]
        plans = plans_for(rows)
        plan = in_one_wave(plans.contract if depth > 2 * width else plans.project, rows, weight)
        if (parts := plan.parts(rows, weight)) > 1:
            self._parts = self._x.new_empty(parts, rows, width)
            products.product(plan, inputs, weight, bias, self._parts)
        else:
            products.product(plan, inputs, weight, bias, self._x[None], add=True)

    @staticmethod
    def logits(hidden: Tensor, head: Tensor, bias: Tensor) -> Tensor:
        out = bias.new_empty(1, len(hidden), len(head))
        plan = in_one_wave(plans_for(len(hidden)).expand, len(hidden), head)
        products.product(plan, hidden, head, bias, out)
        return out[0]
