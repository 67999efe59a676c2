"""Flash attention over packed sequences, with chunks and optional relative positions."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from reward_server.runtime.kernels.launch import launch
from reward_server.runtime.packing import QUERY_TILE

# At 128 registers a thread, four programs share a multiprocessor.
TILINGS = ({"KEYS": 64, "num_warps": 4, "num_stages": 3, "maxnreg": 128},)
RELATIVE_TILINGS = ({"KEYS": 64, "num_warps": 4, "num_stages": 1},)


@triton.jit(do_not_specialize=["centre"])
def _attention(
    qkv,
    tiles,
    out,
    table,
    content_bias,
    position_bias,
    centre,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * HEAD
    tile = tiles + 4 * (tl.program_id(0) // HEADS)
    start, length, first = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    if length == 0:  # a spare row of a CUDA graph's table
        return
    chunk = tl.load(tile + 3)
    seen_by_all = tl.minimum((first // chunk + 1) * chunk, length)
    seen_by_any = tl.minimum(((first + QUERIES - 1) // chunk + 1) * chunk, length)
    channels = (tl.program_id(0) % HEADS) * HEAD + tl.arange(0, HEAD)
    queries = first + tl.arange(0, QUERIES)
    keys = tl.arange(0, KEYS)
    sequence = qkv + start * (3 * WIDTH) + channels[None, :]
    asked = (queries < length)[:, None]
    q = tl.load(sequence + queries[:, None] * (3 * WIDTH), mask=asked, other=0.0)
    k_tile = sequence + WIDTH + keys[:, None] * (3 * WIDTH)

    peak = tl.full([QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, HEAD], tl.float32)
    if table is not None:
        q_position = q + tl.load(position_bias + channels)[None, :]
        q += tl.load(content_bias + channels)[None, :]

    for key in range(0, seen_by_any, KEYS):
        present = key + keys < length
        k = tl.load(k_tile + key * (3 * WIDTH), mask=present[:, None], other=0.0)
        v = tl.load(k_tile + key * (3 * WIDTH) + WIDTH, mask=present[:, None], other=0.0)
        scores = tl.dot(q, tl.trans(k))
        if table is not None:
            # The tile spans QUERIES + KEYS - 1 distances: score them all, then pick.
            rows = centre + first - key - (KEYS - 1) + tl.arange(0, QUERIES + KEYS)
            known = ((rows >= 0) & (rows <= 2 * centre))[:, None]
            spanned = tl.load(table + rows[:, None] * WIDTH + channels[None, :], known, 0.0)
            picks = tl.arange(0, QUERIES)[:, None] - keys[None, :] + (KEYS - 1)
            scores += tl.gather(tl.dot(q_position, tl.trans(spanned)), picks, 1)
        if key + KEYS > seen_by_all:
            seen = tl.minimum((queries // chunk + 1) * chunk, length)
            scores = tl.where(key + keys[None, :] < seen[:, None], scores, float("-inf"))

        # One step of the online softmax, in base 2.
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.math.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.math.exp2(peak - new_peak)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    targets = out + start * WIDTH + queries[:, None] * WIDTH + channels[None, :]
    tl.store(targets, acc * (1.0 / total)[:, None], mask=asked)


def attention(
    qkv: Tensor, tiles: Tensor, heads: int, relative: tuple[Tensor, Tensor, Tensor] | None
) -> Tensor:
    head = qkv.shape[1] // (3 * heads)
    out = qkv.new_empty(len(qkv), heads * head)
    launch(
        _attention,
        lambda _: (len(tiles) * heads,),
        RELATIVE_TILINGS if relative else TILINGS,
        qkv.contiguous(),
        tiles,
        out,
        *(relative or (None, None, None)),
        len(relative[0]) // 2 if relative else 0,
        HEADS=heads,
        HEAD=head,
        SCALE=math.log2(math.e) / math.sqrt(head),
        QUERIES=QUERY_TILE,
    )
    return out
