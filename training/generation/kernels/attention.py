"""Each token's attention to its sequence's keys and values in the cache."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from reward_server.runtime import launch, multiprocessors
from training.generation.kernels.overlap import await_inputs, let_next_start, overlapping
from training.generation.ops import TokenLayout

SHORT_TILING = {"KEYS": 16, "num_warps": 2, "num_stages": 1}  # for the codes of one frame
ROOMY_TILINGS = (  # for programs that each have a multiprocessor. The second is for wide heads.
    {"KEYS": 256, "num_warps": 4, "num_stages": 3},
    {"KEYS": 128, "num_warps": 4, "num_stages": 3},
)
CROWDED_TILING = {"KEYS": 32, "num_warps": 1, "num_stages": 4}
LOW_MEMORY_TILING = {"KEYS": 64, "num_warps": 4, "num_stages": 2}


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _attend(
    queries,
    slots,
    positions,
    cache,
    out,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program takes the query heads of one token that share a key head.

    It reads the cache from the sequence's first slot up to the token's own.
    """
    let_next_start(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SLOT_WIDTH: tl.constexpr = 2 * KV_HEADS * HEAD_WIDTH
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    position = tl.load(positions + row)
    length = position.to(tl.int32) + 1
    first_key = cache + (tl.load(slots + row) - position) * SLOT_WIDTH + kv_head * HEAD_WIDTH
    await_inputs(OVERLAP)

    keys = tl.arange(0, KEYS)
    group_heads = tl.arange(0, QUERIES)[:, None]
    channels = tl.arange(0, HEAD_WIDTH)[None, :]
    heads = (row * HEADS + kv_head * GROUP + group_heads) * HEAD_WIDTH + channels
    q = tl.load(queries + heads, group_heads < GROUP, 0.0)
    k_pointers = first_key + keys[:, None] * SLOT_WIDTH + channels
    running_max = tl.full([QUERIES], float("-inf"), tl.float32)
    running_sum = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, HEAD_WIDTH], tl.float32)
    for key in range(0, length, KEYS):
        present = key + keys < length
        k = tl.load(k_pointers + key * SLOT_WIDTH, present[:, None], 0.0)
        v = tl.load(k_pointers + key * SLOT_WIDTH + KV_HEADS * HEAD_WIDTH, present[:, None], 0.0)
        scores = tl.where(present[None, :], tl.dot(q, tl.trans(k)) * SCALE, float("-inf"))

        # One step of the online softmax, in base 2.
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.math.exp2(scores - new_max[:, None])
        decay = tl.math.exp2(running_max - new_max)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
        running_max = new_max
        running_sum = running_sum * decay + tl.sum(weights, 1)
    tl.store(out + heads, acc / running_sum[:, None], group_heads < GROUP)


def attend(queries: Tensor, layout: TokenLayout, cache: Tensor) -> Tensor:
    rows, heads, head_width = queries.shape
    kv_heads = cache.shape[2]
    if layout.longest is not None and layout.longest <= SHORT_TILING["KEYS"]:
        tilings = [SHORT_TILING]
    elif rows * kv_heads <= multiprocessors(queries.device):
        tilings = [*ROOMY_TILINGS]
    else:
        tilings = [CROWDED_TILING]
    out = queries.new_empty(rows, heads * head_width)
    launch(
        _attend,
        lambda _: (rows, kv_heads),
        (*tilings, LOW_MEMORY_TILING),
        *(queries, layout.slots, layout.positions, cache, out),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_WIDTH=head_width,
        SCALE=math.log2(math.e) / math.sqrt(head_width),
        QUERIES=max(triton.next_power_of_2(heads // kv_heads), 16),  # `tl.dot` needs 16 rows
        **overlapping(queries.device),
    )
    return out
