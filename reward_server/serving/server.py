"""Starting PyTriton so that rollouts of different lengths share a batch."""

from __future__ import annotations

import logging
import os
import signal
import socket
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from pytriton.model_config import DynamicBatcher, ModelConfig
from pytriton.model_config.generator import ModelConfigGenerator
from pytriton.triton import Triton, TritonConfig

from reward_server.catalog import codec_identity
from reward_server.devices import usable_devices
from reward_server.errors import InputError
from reward_server.extras import explain_missing
from reward_server.serving.models import Models
from reward_server.serving.pool import WorkerPool, Working
from reward_server.serving.worker import local_workers
from reward_server.settings import Settings
from reward_server.wire import REWARD_MODEL

logger = logging.getLogger(__name__)

QUEUE_DELAY_MICROSECONDS = 10_000
# Batches in flight for each model. A second lets other workers start while a small first batch
# runs; each costs seconds of start-up.
MOST_INSTANCES = 2
SERVED = {
    None: ("token2wav_asr", "sensevoice", REWARD_MODEL),
    "token2wav_asr": ("token2wav_asr", REWARD_MODEL),
    "sensevoice": ("sensevoice",),
    REWARD_MODEL: (REWARD_MODEL,),
}


@dataclass(frozen=True)
class ServerOptions:
    host: str
    http_port: int
    grpc_port: int
    metrics_port: int
    max_batch_size: int
    number_of_devices: int | None
    number_of_instances_per_device: int
    model_name: str | None
    ray_address: str | None
    verbose: bool


def serve(settings: Settings, options: ServerOptions) -> None:
    """Serve until SIGINT or SIGTERM. Nothing listens before the models are warm."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    decoder = options.model_name != "sensevoice"
    if decoder:
        settings.prompt_source()
    _check_ports(options)
    workers = _workers(settings, options, decoder)
    with WorkerPool(workers) as pool:
        models = Models(pool)
        codec = codec_identity(settings.model, settings.hub) if decoder else ""
        with _our_model_config(codec), _triton(options) as triton:
            for name in SERVED[options.model_name]:
                model = models.by_name[name]
                triton.bind(
                    model_name=name,
                    infer_func=[model.infer] * min(len(workers), MOST_INSTANCES),
                    inputs=model.inputs,
                    outputs=model.outputs,
                    config=ModelConfig(
                        max_batch_size=options.max_batch_size,
                        batcher=DynamicBatcher(
                            max_queue_delay_microseconds=QUEUE_DELAY_MICROSECONDS
                        ),
                    ),
                )
            triton.run()
            logger.info(
                "Ready: %s on http://%s:%d (gRPC on %d), with %d worker(s).",
                ", ".join(SERVED[options.model_name]),
                *(options.host, options.http_port, options.grpc_port, len(workers)),
            )
            triton.serve(monitoring_period_s=1)


def _workers(settings: Settings, options: ServerOptions, decoder: bool) -> Sequence[Working]:
    instances = options.number_of_instances_per_device
    if options.ray_address:
        with explain_missing("ray"):
            from reward_server.serving.ray_workers import ray_workers
        return ray_workers(
            options.ray_address, settings, options.number_of_devices, instances, decoder
        )
    devices = usable_devices(settings, decoding=decoder)
    if (options.number_of_devices or 0) > len(devices):
        logger.warning(
            "--number-of-devices is %d, but there is only %s.",
            *(options.number_of_devices, ", ".join(devices)),
        )
    return local_workers(
        settings, devices[: options.number_of_devices] * instances, decoder, options.verbose
    )


def _check_ports(options: ServerOptions) -> None:
    """Now, and not after minutes of loading."""
    ports = {"http": options.http_port, "grpc": options.grpc_port, "metrics": options.metrics_port}
    if len(set(ports.values())) < len(ports):
        raise InputError("--http-port, --grpc-port and --metrics-port must all differ.")
    for name, port in ports.items():
        try:
            socket.create_server((options.host, port)).close()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            raise InputError(
                f"Cannot listen on {options.host}:{port}: {reason}. "
                f"Choose another --{name}-port or --host."
            ) from error


def _triton(options: ServerOptions) -> Triton:
    # Triton's Python backend would otherwise load the system's libpython, not this one's.
    libraries = (sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH"))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    os.environ["PYTRITON_NO_TENSORSTORE"] = "1"  # with it, one empty rollout fails its batch
    triton = Triton(
        config=TritonConfig(
            http_address=options.host,
            http_port=options.http_port,
            grpc_address=options.host,
            grpc_port=options.grpc_port,
            metrics_address=options.host,
            metrics_port=options.metrics_port,
        )
    )
    triton._triton_server_config["log_info"] = options.verbose  # TritonConfig has no such field
    return triton


@contextmanager
def _our_model_config(codec: str) -> Iterator[None]:
    """Triton merges only requests of one shape unless told, and PyTriton has no way to tell it."""
    plain = ModelConfigGenerator.get_config

    def ragged(generator: ModelConfigGenerator) -> dict[str, Any]:
        config = plain(generator)
        for tensor in config["input"]:
            tensor["allow_ragged_batch"] = True
        config.setdefault("parameters", {})["codec"] = {"string_value": codec}
        return config

    with mock.patch.object(ModelConfigGenerator, "get_config", ragged):
        yield
