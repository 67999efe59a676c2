"""Reading and writing a matrix tile by tile, with a tensor descriptor where the card has them.

Before Hopper, Triton would turn a descriptor into loads of single values, which it cannot pipeline.
In a kernel, `row` and `column` are a tile's first, and `rows` is the height of the whole matrix.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from reward_server.runtime.kernels.launch import has_descriptors


def tiles_of(matrix: Tensor, rows: int, columns: int) -> Any:
    """Return a kernel's argument for a matrix, in tiles of this shape."""
    if has_descriptors(matrix.device):
        return TensorDescriptor.from_tensor(matrix, [rows, columns])
    return matrix, *map(tl.constexpr, (matrix.stride(0), matrix.shape[1], rows, columns))


@triton.jit
def _pointers_and_mask(tiles, row, column, rows):
    STRIDE: tl.constexpr = tiles[1]
    WIDTH: tl.constexpr = tiles[2]
    own_rows = row + tl.arange(0, tiles[3])[:, None]
    own_columns = column + tl.arange(0, tiles[4])[None, :]
    pointers = tiles[0] + own_rows.to(tl.int64) * STRIDE + own_columns
    return pointers, (own_rows < rows) & (own_columns < WIDTH)


@triton.jit
def load_tile(tiles, row, column, rows):
    """Whatever lies outside the matrix reads as zeros."""
    if isinstance(tiles, tl.tensor_descriptor):
        return tiles.load([row, column])
    else:
        pointers, inside = _pointers_and_mask(tiles, row, column, rows)
        return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tile(tiles, row, column, rows, values, ADD: tl.constexpr = False):
    """Write the values in the matrix's type, or ADD them where no other program does."""
    if isinstance(tiles, tl.tensor_descriptor):
        if ADD:
            tiles.atomic_add([row, column], values.to(tiles.dtype))
        else:
            tiles.store([row, column], values.to(tiles.dtype))
    else:
        pointers, inside = _pointers_and_mask(tiles, row, column, rows)
        if ADD:
            values += tl.load(pointers, inside, 0.0)
        tl.store(pointers, values, inside)
