"""Serve rewards over HTTP and gRPC."""

from __future__ import annotations

import argparse
import contextlib
from dataclasses import fields
from typing import Any

from reward_server.commands.flags import add_scorer_flags, given_settings, positive
from reward_server.settings import Settings

EXTRA = "server"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scorer_flags(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 lets any machine in (default: %(default)s)")
    for name, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        add(f"--{name}-port", type=_port, default=port, metavar="PORT", help=f"(default: {port})")
    counted: dict[str, Any] = {"type": positive, "metavar": "N"}
    add("--max-batch-size", default=256, help="rows a batch (default: %(default)s)", **counted)
    add("--number-of-devices", help="use at most N GPUs (default: all)", **counted)
    add(
        "--number-of-instances-per-device",
        default=1,
        help="worker processes on each device (default: %(default)s)",
        **counted,
    )
    add("--ray-address", metavar="ADDRESS", help="run the workers on this Ray cluster")
    add(
        "--model-name",
        choices=("token2wav_asr", "sensevoice", "reward"),
        help="serve only this one; token2wav_asr brings reward too (default: all three)",
    )


def run(args: argparse.Namespace) -> None:
    settings = Settings(**given_settings(args))
    from reward_server.serving.server import ServerOptions, serve

    options = ServerOptions(**{f.name: getattr(args, f.name) for f in fields(ServerOptions)})
    with contextlib.suppress(KeyboardInterrupt):  # how a server is asked to stop
        serve(settings, options)


def _port(text: str) -> int:
    if positive(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is above 65535, the highest port")
    return int(text)
