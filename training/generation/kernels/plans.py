"""How each of a step's matrix products is shared among the GPU's multiprocessors.

The plans were timed on an H100 or H200, with a policy of CosyVoice's size. Large tiles do better
than one would expect, since small programs that start early crowd together wherever there is room.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton

from reward_server.runtime import Tiling, multiprocessors

_MOST_AT_ONCE = 1024  # input channels in one step
_LEAST_STEP = 64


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

    def parts(self, rows: int, weight: torch.Tensor) -> int:
        """Split the input channels only as far as there are multiprocessors to spare."""
        width, depth = weight.shape
        tiles = triton.cdiv(rows, self.rows) * triton.cdiv(width, self.columns)
        wanted = triton.cdiv(depth, self.part or depth)
        return max(min(wanted, multiprocessors(weight.device) // tiles), 1)

    def tilings(self, channels: int) -> tuple[Tiling, ...]:
        """Return those for a program that takes so many channels, the one that needs least last."""
        tile = {"ROWS": self.rows, "COLUMNS": self.columns, "TRANSPOSED": self.transposed}
        steps = [(self.step, self.stages), (_LEAST_STEP, 2)]
        if self.at_once and channels <= _MOST_AT_ONCE:
            steps.insert(0, (max(triton.next_power_of_2(channels), _LEAST_STEP), 1))
        return tuple(
            tile | {"STEP": step, "num_stages": stages, "num_warps": self.warps}
            for step, stages in steps
        )


class Plans(NamedTuple):
    """For the steps of one size. The columns of `qkv` are always one head."""

    qkv: Plan
    attend: Tiling
    project: Plan
    expand: Plan
    contract: Plan
    head: Plan


_FEW_ROWS_ATTEND = {"KEYS": 256, "num_warps": 4, "num_stages": 3}
_MANY_ROWS_ATTEND = {"KEYS": 64, "num_warps": 2, "num_stages": 3}
_BY_MOST_ROWS = {
    16: Plans(
        qkv=Plan(16, 0, 128, 4, 4, at_once=True, transposed=True),
        attend=_FEW_ROWS_ATTEND,
        project=Plan(16, 32, 128, 4, 4, part=512, at_once=True),
        expand=Plan(16, 128, 128, 4, 5, transposed=True),
        contract=Plan(16, 128, 128, 8, 5, part=512, at_once=True),
        head=Plan(16, 128, 128, 4, 5),
    ),
    64: Plans(
        qkv=Plan(16, 0, 128, 4, 4, at_once=True, transposed=True),
        attend=_FEW_ROWS_ATTEND,
        project=Plan(16, 64, 128, 4, 4, part=512, at_once=True, transposed=True),
        expand=Plan(64, 128, 64, 4, 6),
        contract=Plan(64, 64, 64, 4, 8, part=576),
        head=Plan(64, 128, 64, 4, 6),
    ),
    128: Plans(
        qkv=Plan(32, 0, 128, 8, 4, at_once=True, transposed=True),
        attend=_MANY_ROWS_ATTEND,
        project=Plan(32, 64, 128, 4, 4, at_once=True, transposed=True),
        expand=Plan(128, 128, 64, 8, 5),
        contract=Plan(128, 64, 64, 8, 5, part=704),
        head=Plan(128, 128, 64, 8, 5),
    ),
}
_BY_MOST_ROWS[256] = _BY_MOST_ROWS[128]._replace(
    qkv=Plan(64, 0, 128, 4, 4, transposed=True), expand=Plan(128, 128, 64, 8, 3)
)
_LARGE = Plan(128, 128, 64, 8, 3)
_FOR_PROMPTS = Plans(_LARGE, _MANY_ROWS_ATTEND, _LARGE, _LARGE, _LARGE, _LARGE)


def plans_for(rows: int) -> Plans:
    return next((plans for most, plans in _BY_MOST_ROWS.items() if rows <= most), _FOR_PROMPTS)
