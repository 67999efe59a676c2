"""DAPO's dynamic sampling: groups that teach nothing give way to fresh ones that do."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional as F


def flat_groups(batch: dict[str, Any], size: int) -> Tensor:
    """[groups] bool: all of its advantages are 0."""
    return (batch["advantages"].view(-1, size).abs() < 1e-6).all(dim=1)


def refill(batch: dict[str, Any], fresh: dict[str, Any], size: int, pad_id: int) -> dict[str, Any]:
    """Both are as TRL's trainer makes them: prompts padded on the left, all else on the right."""
    holes, good = (
        flat_groups(batch, size).nonzero()[:, 0],
        (~flat_groups(fresh, size)).nonzero()[:, 0],
    )
    holes, good = holes[: len(good)], good[: len(holes)]
    merged = dict(batch)
    for key, ours in batch.items():
        if not isinstance(ours, Tensor) or ours.ndim == 0:
            continue
        pair = [ours.clone(), fresh[key]]
        if ours.ndim == 2:
            width, value = max(t.shape[1] for t in pair), pad_id if key.endswith("_ids") else 0
            sides = [
                (width - t.shape[1], 0)[:: 1 if key.startswith("prompt") else -1] for t in pair
            ]
            pair = [F.pad(t, side, value=value) for t, side in zip(pair, sides, strict=True)]
        pair[0].unflatten(0, (-1, size))[holes] = pair[1].unflatten(0, (-1, size))[good]
        merged[key] = pair[0]
    return merged
