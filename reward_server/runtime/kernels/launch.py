"""Launching with fixed tile sizes. Nothing is tuned at run time, so no length causes a pause."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

Tiling = dict[str, int]  # a kernel's tile sizes, and Triton's launch options

# Launches that ran out of shared memory, and are not tried again.
_too_large: set[tuple[Any, ...]] = set()


def is_hopper(device: torch.device) -> bool:
    """Say whether this is an H100 or its like, the only cards on which tilings were timed."""
    return _properties(device).major == 9


def has_descriptors(device: torch.device) -> bool:
    return _properties(device).major >= 9


def multiprocessors(device: torch.device) -> int:
    return _properties(device).multi_processor_count


@cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def launch(
    kernel: Any,
    grid: Callable[[Tiling], tuple[int, ...]],
    tilings: Sequence[Tiling],
    *args: Any,
    **constants: Any,
) -> None:
    """Run `kernel` with the first tiling that fits this GPU's shared memory."""
    with_first_that_fits(
        tilings,
        lambda tiling: kernel[grid(tiling)](*args, **constants, **tiling),
        (kernel.__name__, args[0].device, *constants.values()),
    )


def with_first_that_fits(
    tilings: Sequence[Tiling], run: Callable[[Tiling], object], variant: tuple[Any, ...]
) -> None:
    """Like `launch`, for a kernel whose arguments depend on its tiling.

    `variant` tells this kernel, device and set of constants from any other.
    """
    for tiling in tilings[:-1]:
        key = (*variant, *tiling.values())
        if key in _too_large:
            continue
        try:
            run(tiling)
        except OutOfResources:
            _too_large.add(key)
        else:
            return
    run(tilings[-1])
