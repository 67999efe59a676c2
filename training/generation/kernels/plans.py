"""How each of a step's matrix products is shared among the GPU's multiprocessors.

The plans were timed on an H100 or H200, with policies of CosyVoice's and Qwen3-TTS's sizes. A
program that starts early takes up shared memory that those before it may need, so more stages or
more programs are often slower.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import triton
from torch import Tensor

from reward_server.runtime import Tiling, multiprocessors

_MOST_AT_ONCE = 1024  # input channels in one step
_LEAST_STEP = 64
_STAGED_VALUES = 100_000  # that a Hopper's shared memory has room for, besides the result


class Plan(NamedTuple):
    """The tile of one program, and how it goes through its input channels."""

    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    part: int | None = None  # the input channels that one program should take, if not all
    at_once: bool = False  # in one step if they fit, whose weights it can read before its inputs
    transposed: bool = False  # with the weights first, since Hopper's tensor cores take 64 rows
    prefetches: bool = False  # the weights that it cannot read before its inputs

    def programs(self, rows: int, weight: Tensor) -> tuple[int, int]:
        """Return the number of tiles, and of the parts that it would split each one into."""
        width, depth = weight.shape
        tiles = triton.cdiv(rows, self.rows) * triton.cdiv(width, self.columns)
        return tiles, triton.cdiv(depth, self.part or depth)

    def parts(self, rows: int, weight: Tensor) -> int:
        """Split the input channels only as far as there are multiprocessors to spare."""
        tiles, wanted = self.programs(rows, weight)
        return max(min(wanted, multiprocessors(weight.device) // tiles), 1)

    def tilings(self, channels: int) -> tuple[Tiling, ...]:
        """Return those for a program that takes so many channels, the one that needs least last."""
        tile = {"ROWS": self.rows, "COLUMNS": self.columns, "TRANSPOSED": self.transposed}
        most_channels = _STAGED_VALUES // (self.rows + self.columns)
        steps = [(self.step, min(self.stages, most_channels // self.step)), (_LEAST_STEP, 2)]
        whole = max(triton.next_power_of_2(channels), _LEAST_STEP)
        if self.at_once and whole <= min(_MOST_AT_ONCE, most_channels):
            steps.insert(0, (whole, 1))
        return tuple(
            tile | {"STEP": step, "num_stages": stages, "num_warps": self.warps}
            for step, stages in steps
        )


def in_one_wave(plans: Sequence[Plan], rows: int, weight: Tensor) -> Plan:
    """Choose the first plan whose programs each have a multiprocessor, or else the last."""
    for plan in plans:
        tiles, parts = plan.programs(rows, weight)
        if tiles * parts <= multiprocessors(weight.device):
            break
    return plan


class Plans(NamedTuple):
    """For the steps of one size. The columns of `qkv` are always one head."""

    qkv: Plan
    project: Sequence[Plan]
    expand: Sequence[Plan]  # and the head, which is about as wide
    contract: Sequence[Plan]


_UP_TO_16 = Plans(
    qkv=Plan(16, 0, 128, 4, 5, at_once=True, transposed=True, prefetches=True),
    project=[Plan(16, 32, 128, 4, 4, part=512, at_once=True)],
    expand=[
        Plan(16, 64, 128, 4, 8, at_once=True, transposed=True),
        Plan(16, 64, 64, 4, 5, transposed=True, prefetches=True),
    ],
    contract=[
        Plan(16, 64, 128, 4, 5, part=512, at_once=True, transposed=True),
        Plan(16, 64, 128, 4, 5, part=1024, at_once=True, transposed=True),
    ],
)
_UP_TO_64 = Plans(
    qkv=_UP_TO_16.qkv._replace(prefetches=False),
    project=[
        Plan(16, 64, 128, 4, 4, part=512, at_once=True, transposed=True),
        Plan(32, 64, 128, 4, 4, part=512, at_once=True, transposed=True),
        Plan(64, 64, 128, 4, 6, part=1024),
    ],
    expand=[Plan(64, 64, 128, 4, 6, prefetches=True), Plan(64, 64, 64, 4, 6, prefetches=True)],
    contract=[Plan(64, 64, 64, 4, 8, part=512, prefetches=True)],
)
_UP_TO_32 = _UP_TO_64._replace(
    expand=[Plan(32, 64, 64, 4, 6, transposed=True)],
    contract=[Plan(32, 128, 128, 8, 5, part=512, at_once=True, transposed=True)],
)
_UP_TO_128 = Plans(
    qkv=Plan(64, 0, 128, 4, 6),
    project=[Plan(32, 128, 128, 8, 4, part=512, at_once=True, transposed=True)],
    expand=[Plan(128, 64, 128, 4, 4), Plan(128, 128, 64, 8, 5, prefetches=True)],
    contract=[Plan(64, 64, 64, 4, 8, part=768, prefetches=True)],
)
_LARGE = Plan(128, 128, 64, 8, 3)
_UP_TO_256 = _UP_TO_128._replace(expand=[_LARGE])
_BY_MOST_ROWS = {16: _UP_TO_16, 32: _UP_TO_32, 64: _UP_TO_64, 128: _UP_TO_128, 256: _UP_TO_256}
_FOR_PROMPTS = Plans(_LARGE, [_LARGE], [_LARGE], [_LARGE])


def plans_for(rows: int) -> Plans:
    return next((plans for most, plans in _BY_MOST_ROWS.items() if rows <= most), _FOR_PROMPTS)
