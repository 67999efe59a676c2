"""A strongly typed TensorRT engine over padded batches. For TensorRT 10 and 11."""

from __future__ import annotations

import hashlib
import itertools
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorrt as trt
import torch
from torch import Tensor

from reward_server.errors import SpeechGrpoError
from reward_server.files.atomic import atomic_path
from reward_server.files.cache import cache_entry
from reward_server.runtime.padding import Limit

logger = logging.getLogger(__name__)

# One optimisation profile each. A context reserves memory for its profile's largest shape.
LIMITS = (Limit(rows=32, frames=1000), Limit(rows=4, frames=3000))
CONTEXTS_A_PROFILE = 2  # one is given its next shapes while the other runs
WORKSPACE_BYTES = 4 << 30
_LOG = trt.Logger(trt.Logger.WARNING)


class TensorRtEngine:
    """Runs the ONNX file that `export` writes. `identity` changes whenever that file would.

    The file's inputs are `x`, `mask` and `constants`, and its output is `out`.
    """

    def __init__(self, export: Callable[[Path], None], identity: str) -> None:
        self._runtime = trt.Runtime(_LOG)  # it must outlive the engine, and that its contexts
        self._engine = self._load(export, identity)
        self._pools = [
            itertools.cycle([self._context(profile) for _ in range(CONTEXTS_A_PROFILE)])
            for profile in range(len(LIMITS))
        ]

    def __call__(self, batches: Sequence[tuple[Tensor, Tensor]], constants: Tensor) -> list[Tensor]:
        current, constants = torch.cuda.current_stream(), constants.contiguous()
        outputs, used = [], set()
        try:
            for x, mask in batches:
                rows, frames = mask.shape
                fits = (rows <= limit.rows and frames <= limit.frames for limit in LIMITS)
                context, stream = next(next(itertools.compress(self._pools, fits)))
                stream.synchronize()  # a context may not be changed while it runs
                accepted = [
                    context.set_input_shape(n, tuple(t.shape))
                    for n, t in (("x", x), ("mask", mask))
                ]
                _require(all(accepted), f"take a batch of {rows} by {frames}")
                outputs.append(x.new_empty(tuple(context.get_tensor_shape("out"))))
                tensors = {"x": x, "mask": mask, "constants": constants, "out": outputs[-1]}
                for name, tensor in tensors.items():
                    _require(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
                stream.wait_stream(current)
                used.add(stream)
                _require(context.execute_async_v3(stream.cuda_stream), "run")
        finally:
            for stream in used:  # also keeps torch from reusing the tensors too soon
                current.wait_stream(stream)
        return outputs

    def _load(self, export: Callable[[Path], None], identity: str) -> Any:
        gpu = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        key = hashlib.sha256(repr((gpu, trt.__version__, LIMITS, identity)).encode()).hexdigest()
        with cache_entry(f"tensorrt/{key[:32]}.plan") as path:
            if path.exists() and (
                engine := self._runtime.deserialize_cuda_engine(path.read_bytes())
            ):
                return engine
            logger.info("Building a TensorRT engine. It takes minutes, and is kept as %s.", path)
            with tempfile.TemporaryDirectory() as folder:
                export(Path(folder, "model.onnx"))
                plan = _build(Path(folder, "model.onnx"))
            with atomic_path(path) as draft:
                draft.write_bytes(plan)
        return _require(
            self._runtime.deserialize_cuda_engine(plan), "load the engine that it built"
        )

    def _context(self, profile: int) -> tuple[Any, torch.cuda.Stream]:
        context = _require(self._engine.create_execution_context(), "create a context")
        stream = torch.cuda.Stream()
        _require(
            context.set_optimization_profile_async(profile, stream.cuda_stream), "set a profile"
        )
        return context, stream


def _build(onnx: Path) -> bytes:
    builder = trt.Builder(_LOG)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _LOG)
    if not parser.parse_from_file(str(onnx)):
        problems = "; ".join(str(parser.get_error(i)) for i in range(parser.num_errors))
        raise SpeechGrpoError(f"TensorRT cannot read the ONNX export: {problems}")
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
    width = network.get_input(0).shape[2]
    for limit in LIMITS:
        shapes = [(1, 1), (limit.rows, limit.frames * 3 // 5), (limit.rows, limit.frames)]
        profile = builder.create_optimization_profile()
        profile.set_shape("x", *((*shape, width) for shape in shapes))
        profile.set_shape("mask", *shapes)
        config.add_optimization_profile(profile)
    return bytes(_require(builder.build_serialized_network(network, config), "build the engine"))


def _require(result: Any, action: str) -> Any:
    """TensorRT logs a failure and returns None or False."""
    if result is None or result is False:
        raise SpeechGrpoError(f"TensorRT could not {action}. Its log above says why.")
    return result
