"""Flash attention over packed sequences, with chunks and optional relative positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from reward_server.runtime.kernels.launch import Tiling, is_hopper, launch
from reward_server.runtime.packing import QUERY_TILE, Packing

# At 128 registers a thread, four programs share a multiprocessor.
ATTENTION_TILINGS = ({"KEYS": 64, "num_warps": 4, "num_stages": 3, "maxnreg": 128},)
# A tensor descriptor takes no registers for addresses, and five programs fit.
WHOLE_TILING = {"KEYS": 64, "num_warps": 4, "num_stages": 2, "maxnreg": 96}
WIDE_HEAD_TILINGS = (  # for heads of more than 64 channels
    {"KEYS": 64, "num_warps": 4, "num_stages": 2},
    {"KEYS": 32, "num_warps": 4, "num_stages": 1},
)
RELATIVE_TILINGS = ({"KEYS": 64, "num_warps": 4, "num_stages": 1},)


@triton.jit
def _softmax_step(scores, v, acc, running_max, running_sum, SCALE: tl.constexpr):
    """Take one step of the online softmax, in base 2, and return its three running values."""
    new_max = tl.maximum(running_max, tl.max(scores, 1) * SCALE)
    weights = tl.math.exp2(scores * SCALE - new_max[:, None])
    decay = tl.math.exp2(running_max - new_max)
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
    return acc, new_max, running_sum * decay + tl.sum(weights, 1)


@triton.jit
def _whole_attention(
    qkv,
    key_tiles,
    tiles,
    out,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """`_attention` for sequences in which every query sees every key, which needs almost no masks.

    `key_tiles` is a tensor descriptor of `qkv`.
    """
    WIDTH: tl.constexpr = HEADS * HEAD_WIDTH
    tile = tiles + 6 * (tl.program_id(0) // HEADS)
    start = tl.load(tile)
    length = tl.load(tile + 1)
    first_channel = (tl.program_id(0) % HEADS) * HEAD_WIDTH
    channels = first_channel + tl.arange(0, HEAD_WIDTH)[None, :]
    queries = tl.load(tile + 2) + tl.arange(0, QUERIES)[:, None]
    sequence = qkv + start.to(tl.int64) * (3 * WIDTH) + channels
    q = tl.load(sequence + queries * (3 * WIDTH), mask=queries < length, other=0.0)

    running_max = tl.full([QUERIES], float("-inf"), tl.float32)
    running_sum = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, HEAD_WIDTH], tl.float32)
    # A last tile that is not full is loaded under a mask, since the next sequence may hold NaN.
    in_full_tiles = length // KEYS * KEYS
    if in_full_tiles < length:
        keys = in_full_tiles + tl.arange(0, KEYS)
        pointers = sequence + WIDTH + keys[:, None] * (3 * WIDTH)
        last_k = tl.load(pointers, mask=keys[:, None] < length, other=0.0)
        last_v = tl.load(pointers + WIDTH, mask=keys[:, None] < length, other=0.0)
        scores = tl.where(keys[None, :] < length, tl.dot(q, tl.trans(last_k)), float("-inf"))
        acc, running_max, running_sum = _softmax_step(
            scores, last_v, acc, running_max, running_sum, SCALE
        )
    for key in range(start, start + in_full_tiles, KEYS):
        k = key_tiles.load([key, WIDTH + first_channel])
        v = key_tiles.load([key, 2 * WIDTH + first_channel])
        acc, running_max, running_sum = _softmax_step(
            tl.dot(q, tl.trans(k)), v, acc, running_max, running_sum, SCALE
        )

    out_pointers = out + start.to(tl.int64) * WIDTH + queries * WIDTH + channels
    tl.store(out_pointers, acc * (1.0 / running_sum)[:, None], mask=queries < length)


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
    HEAD_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    PREFIXES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One program attends for one head and one tile of queries, which is a row of `tiles`.

    `table` and the two biases are None unless positions are relative. `centre` is the table's
    row for a distance of 0.
    """
    WIDTH: tl.constexpr = HEADS * HEAD_WIDTH
    tile = tiles + 6 * (tl.program_id(0) // HEADS)
    start = tl.load(tile).to(tl.int64)
    length = tl.load(tile + 1)
    first_query = tl.load(tile + 2)
    if length == 0:  # a spare row of a CUDA graph's table
        return
    chunk = tl.load(tile + 3)
    # Every query of the tile sees the keys before the first bound, and none sees past the second.
    seen_by_all = tl.minimum((first_query // chunk + 1) * chunk, length)
    seen_by_any = tl.minimum(((first_query + QUERIES - 1) // chunk + 1) * chunk, length)
    channels = (tl.program_id(0) % HEADS) * HEAD_WIDTH + tl.arange(0, HEAD_WIDTH)
    queries = first_query + tl.arange(0, QUERIES)
    keys = tl.arange(0, KEYS)
    sequence = qkv + start * (3 * WIDTH) + channels[None, :]
    is_query = (queries < length)[:, None]
    q = tl.load(sequence + queries[:, None] * (3 * WIDTH), mask=is_query, other=0.0)
    k_pointers = sequence + WIDTH + keys[:, None] * (3 * WIDTH)

    if PREFIXES:
        prefix_length = tl.load(tile + 4)
        to_prefix = tl.load(tile + 5) - tl.load(tile)  # in frames

    running_max = tl.full([QUERIES], float("-inf"), tl.float32)
    running_sum = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, HEAD_WIDTH], tl.float32)
    if table is not None:
        q_position = q + tl.load(position_bias + channels)[None, :]
        q += tl.load(content_bias + channels)[None, :]

    for key in range(0, seen_by_any, KEYS):
        is_key = key + keys < length
        if PREFIXES:
            moved = tl.where(key + keys < prefix_length, key + to_prefix, key)
            pointers = k_pointers + moved[:, None].to(tl.int64) * (3 * WIDTH)
        else:
            pointers = k_pointers + key * (3 * WIDTH)
        k = tl.load(pointers, mask=is_key[:, None], other=0.0)
        v = tl.load(pointers + WIDTH, mask=is_key[:, None], other=0.0)
        scores = tl.dot(q, tl.trans(k))
        if table is not None:
            # The tile spans QUERIES + KEYS - 1 distances: score them all, then pick.
            table_rows = centre + first_query - key - (KEYS - 1) + tl.arange(0, QUERIES + KEYS)
            in_table = ((table_rows >= 0) & (table_rows <= 2 * centre))[:, None]
            table_tile = tl.load(
                table + table_rows[:, None] * WIDTH + channels[None, :], in_table, 0.0
            )
            picks = tl.arange(0, QUERIES)[:, None] - keys[None, :] + (KEYS - 1)
            scores += tl.gather(tl.dot(q_position, tl.trans(table_tile)), picks, 1)
        if key + KEYS > seen_by_all:
            seen = tl.minimum((queries // chunk + 1) * chunk, length)
            scores = tl.where(key + keys[None, :] < seen[:, None], scores, float("-inf"))
        acc, running_max, running_sum = _softmax_step(
            scores, v, acc, running_max, running_sum, SCALE
        )

    out_pointers = out + start * WIDTH + queries[:, None] * WIDTH + channels[None, :]
    tl.store(out_pointers, acc * (1.0 / running_sum)[:, None], mask=is_query)


def attention(
    qkv: Tensor,
    packing: Packing,
    heads: int,
    relative: tuple[Tensor, Tensor, Tensor] | None,
    dtype: torch.dtype | None,
) -> Tensor:
    head_width = qkv.shape[1] // (3 * heads)
    out = qkv.new_empty(len(qkv), heads * head_width, dtype=dtype)
    qkv, tiles = qkv.contiguous(), packing.tiles
    sizes = {
        "HEADS": heads,
        "HEAD_WIDTH": head_width,
        "SCALE": math.log2(math.e) / math.sqrt(head_width),  # the softmax is in base 2
        "QUERIES": QUERY_TILE,
    }
    # A CUDA graph may be replayed with chunks.
    is_whole = relative is None and not any(packing.chunks) and not packing.graphed
    if is_whole and head_width == 64 and is_hopper(qkv.device):
        key_tiles = TensorDescriptor.from_tensor(qkv, [WHOLE_TILING["KEYS"], head_width])
        _whole_attention[(len(tiles) * heads,)](qkv, key_tiles, tiles, out, **sizes, **WHOLE_TILING)
        return out

    tilings: Sequence[Tiling]
    if relative is None:
        tilings = WIDE_HEAD_TILINGS if head_width > 64 else ATTENTION_TILINGS
        table = content_bias = position_bias = None
        centre = 0
    else:
        tilings = RELATIVE_TILINGS
        table, content_bias, position_bias = relative
        centre = len(table) // 2
    launch(
        _attention,
        lambda _: (len(tiles) * heads,),
        tilings,
        qkv,
        tiles,
        out,
        table,
        content_bias,
        position_bias,
        centre,
        PREFIXES=bool(packing.prefixes),
        **sizes,
    )
    return out
