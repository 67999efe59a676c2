"""Choosing a device, and the backend to run on it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from reward_server.errors import InputError, explain_missing
from reward_server.runtime.shape_caches import bound_shape_caches
from reward_server.settings import AUTO, Settings, Shortcuts

# On a GPU, transformers would download kernels and run them in its models' layers, at any change
# between training and inference. Whatever puts a network on a device imports this module first.
os.environ.setdefault("USE_HUB_KERNELS", "0")

AMPERE = 8  # the major compute capability of the first GPUs that have bf16, and run our kernels
ADA = (8, 9)  # the first compute capability with fp8
LARGE_GPU_BYTES = 64 << 30
BACKEND_TYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "tensorrt": torch.float16,
    "tensorrt-bf16": torch.bfloat16,
    "tensorrt-fp32": torch.float32,
}


@dataclass(frozen=True)
class Hardware:
    """The device on which a process runs its networks, and the backend that it uses there."""

    device: torch.device
    backend: str  # a key of BACKEND_TYPES, or AUTO for the first of `backends_to_try` that works

    @classmethod
    def choose(cls, settings: Settings, *, needs_decoder: bool) -> Hardware:
        """Take the first usable device, and bound the libraries' caches for it."""
        device = torch.device(usable_devices(settings, needs_decoder=needs_decoder)[0])
        backend = _choose_backend(settings, device)
        bound_shape_caches(device)
        return cls(device, backend)

    @property
    def half(self) -> bool:
        """Whether the networks run in half precision."""
        return self.backend != "fp32"


def usable_devices(settings: Settings, *, needs_decoder: bool) -> list[str]:
    """List the devices that the settings allow.

    A released decoder runs on a CPU only when told to. Otherwise a broken GPU installation would
    look like a working one that is very slow.
    """
    if settings.device == "cpu":
        return ["cpu"]
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if gpus and torch.cuda.is_available():
        if settings.device in ("auto", "cuda"):
            return gpus
        if settings.device not in gpus:
            raise InputError(f"There is no {settings.device}. The GPUs are: {', '.join(gpus)}.")
        return [settings.device]
    if settings.device == "auto" and (settings.preset.suits_cpu or not needs_decoder):
        return ["cpu"]
    build = f"was built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
    raise InputError(
        f"No usable GPU was found, and torch {torch.__version__} {build}. Check nvidia-smi and "
        "torch's build, or pass --device cpu (slow for a released model), or use --model mini."
    )


def memory_limit(device: torch.device) -> int:
    """Return the bytes that the device has, or as many of them as this process is capped at."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    index = torch.cuda.current_device() if device.index is None else device.index
    total = torch.cuda.get_device_properties(index).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(index))


def half_type(device: torch.device) -> torch.dtype:
    """Return the half-precision type with the widest range that this GPU computes in hardware.

    That is bf16 from Ampere on, and fp16 on older cards such as the T4 and V100.
    `torch.cuda.is_bf16_supported` says yes for those too, because it counts slow emulation.
    A CPU stays in fp32.
    """
    if device.type != "cuda":
        return torch.float32
    major, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major >= AMPERE else torch.float16


@cache
def runs_kernels(device: torch.device) -> bool:
    """Say whether half precision on this device goes to our Triton kernels, or to plain PyTorch.

    Before Ampere, Triton uses no tensor cores and the tiles outgrow the shared memory.
    """
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= AMPERE


def uses_tensorrt(backend: str) -> bool:
    return backend.startswith("tensorrt")


def is_large_gpu(device: torch.device) -> bool:
    """Say whether batches may take several GiB more, to be a little faster."""
    return device.type == "cuda" and memory_limit(device) >= LARGE_GPU_BYTES


def check_shortcuts(backend: str, shortcuts: Shortcuts, device: torch.device) -> None:
    """Refuse a shortcut that the hardware lacks, or that would leave the backend unused."""
    if shortcuts.fp8 and (device.type != "cuda" or torch.cuda.get_device_capability(device) < ADA):
        raise InputError(
            f"--fp8 needs a GPU that has it, such as an H100, an L40 or an RTX 4090, and this is "
            f"a {device_name(device)}. Leave it out."
        )
    if shortcuts.fp8 and backend not in (AUTO, "fp16", "bf16"):
        raise InputError(f"--fp8 needs the fp16 or the bf16 backend, and not {backend}.")
    if shortcuts.shared_prompts and uses_tensorrt(backend):
        raise InputError(
            f"--backend {backend} cannot take --shared-prompts, since its engine does not attend "
            "in chunks. Leave out one of them."
        )


def import_tensorrt() -> Any:
    """Import TensorRT, or TensorRT-RTX if only that is installed. They have the same interface."""
    if importlib.util.find_spec("tensorrt_rtx") and not importlib.util.find_spec("tensorrt"):
        return importlib.import_module("tensorrt_rtx")
    return importlib.import_module("tensorrt")


def backends_to_try(device: torch.device) -> list[str]:
    """List the fast backends among which `auto` chooses, in order."""
    return ["fp16"] if half_type(device) == torch.float16 else ["fp16", "bf16"]


def _choose_backend(settings: Settings, device: torch.device) -> str:
    check_shortcuts(settings.backend, settings.given_shortcuts, device)
    if device.type != "cuda":
        if settings.backend not in (AUTO, "fp32"):
            raise InputError(f"--backend {settings.backend} needs a GPU. A CPU runs fp32.")
        return "fp32"
    if settings.backend == AUTO:
        return AUTO
    if BACKEND_TYPES[settings.backend] == torch.bfloat16 and half_type(device) != torch.bfloat16:
        raise InputError(
            f"--backend {settings.backend} needs an Ampere GPU or a later one, and {device} is a "
            f"{torch.cuda.get_device_name(device)}. Use --backend fp16."
        )
    if uses_tensorrt(settings.backend):
        with explain_missing("tensorrt"):
            importlib.import_module("onnx")
            import_tensorrt()
    return settings.backend


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current GPU. Triton launches there, whichever GPU holds the tensors."""
    if device.type == "cuda":
        return torch.cuda.device(device)
    return nullcontext()


def timed(device: torch.device, work: Callable[[], object]) -> float:
    """Return the seconds that `work` takes, including whatever it queues on the device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    started = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - started


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU"
