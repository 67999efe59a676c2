"""Loading a released checkpoint strictly into a model whose tensors have other names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from reward_server.files.checkpoints import check_tensors

# (our name, the released name), applied in order. `{}` stands for q, k and v, which we fuse.
Renames = tuple[tuple[str, str], ...]
Names = Mapping[str, list[str]]  # for each of our tensors, the keys that are joined to make it


def renamed(name: str, renames: Renames) -> list[str]:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return [name.format(part) for part in "qkv"] if "{}" in name else [name]


def under_names(model: nn.Module, names: Names) -> dict[str, Tensor]:
    state = model.state_dict()
    return {
        name: part
        for ours, theirs in names.items()
        for name, part in zip(
            theirs, state[ours].chunk(3) if len(theirs) > 1 else [state[ours]], strict=True
        )
    }


def load_renamed(
    model: nn.Module, names: Names, state: Mapping[str, Tensor], source: str | Path
) -> None:
    folded = _fold_weight_norm(dict(state))
    check_tensors(folded, under_names(model, names), source)
    model.load_state_dict(
        {
            ours: torch.cat([folded[key] for key in keys]) if len(keys) > 1 else folded[keys[0]]
            for ours, keys in names.items()
        }
    )


def _fold_weight_norm(state: dict[str, Tensor]) -> dict[str, Tensor]:
    for gain_suffix, direction_suffix in (
        ("weight_g", "weight_v"),
        ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ):
        for layer in [key.removesuffix(gain_suffix) for key in state if key.endswith(gain_suffix)]:
            if layer + direction_suffix in state:
                gain = state.pop(layer + gain_suffix).float()
                direction = state.pop(layer + direction_suffix).float()
                state[layer + "weight"] = (
                    gain * direction / direction.norm(dim=(1, 2), keepdim=True)
                )
    return state
