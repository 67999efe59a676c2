"""Reading PyTorch checkpoints without running code, and checking them against a model."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reward_server.errors import InputError

_TRAINER_FIELDS = ("epoch", "step")
_WRAPPERS = ("state_dict", "module")  # The second is DeepSpeed's.
_KEYS_SHOWN = 3
_DRAWS = (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_, Tensor.uniform_)


class UndrawnWeights(TorchFunctionMode):
    """Within it, layers draw no first weights, so a model must then be loaded strictly.

    Unlike on the meta device, a model still computes the tensors that no checkpoint has.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and kwargs.get("generator") is None:  # A seeded draw is no first weight.
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def required(path: Path) -> Path:
    """Return the path of one of a model's files, or raise if the file is missing."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Download the model's whole folder.")
    return path


def read_safetensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Read the tensors whose names have the prefix, under the rest of their names."""
    try:
        with safe_open(required(path), "pt") as file:
            keys = [key for key in file.offset_keys() if key.startswith(prefix)]
            return {key.removeprefix(prefix): file.get_tensor(key) for key in keys}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is truncated, a Git LFS pointer, or not safetensors ({error}). "
            "Download it again."
        ) from error


def read_checkpoint(path: Path, *, mapped: bool = False) -> dict[str, Tensor]:
    """Read a state dict, without the wrapper or the counters that a trainer saves with it.

    With `mapped`, the tensors may be views of the file, so copy them before it can change.
    """
    required(path)
    try:
        mapped = mapped and _can_be_mapped(path)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise InputError(
            f"{path} is not a checkpoint of plain tensors. It may be truncated, a Git LFS pointer, "
            f"or hold Python objects, which are never run. Download it again. "
            f"({type(error).__name__})"
        ) from error
    for wrapper in _WRAPPERS:
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state dict.")
    return {
        str(key).removeprefix("module."): value  # as a model has it inside DDP
        for key, value in state.items()
        if key not in _TRAINER_FIELDS
    }


def _can_be_mapped(path: Path) -> bool:
    """torch cannot map its older format, and would take a compressed file's bytes for numbers."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(each.compress_type == zipfile.ZIP_STORED for each in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def check_tensors(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], source: str | Path
) -> None:
    """Raise unless `found` has exactly the keys and shapes of `expected`."""
    problems = {
        "missing": [key for key in expected if key not in found],
        "unexpected": [key for key in found if key not in expected],
        "of another shape": [
            f"{key} is {list(getattr(found[key], 'shape', ()))}, not {list(tensor.shape)}"
            for key, tensor in expected.items()
            if key in found and getattr(found[key], "shape", None) != tensor.shape
        ],
    }
    listed = [
        f"{len(keys)} {problem} ({_abridge(keys)})" for problem, keys in problems.items() if keys
    ]
    if listed:
        raise InputError(
            f"The tensors of {source} do not fit its configuration: {', '.join(listed)}. "
            "Take the checkpoint and the configuration from the same release."
        )


def _abridge(keys: list[str]) -> str:
    shown = "; ".join(keys[:_KEYS_SHOWN])
    return f"{shown}; ..." if len(keys) > _KEYS_SHOWN else shown
