"""Serve rewards over HTTP and gRPC."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Collection

from reward_server.client.wire import REWARD_MODEL
from reward_server.commands.scorer_flags import DECODING_SETTINGS, refuse_voice_count_of_bank
from reward_server.commands.tune import with_shortcuts_chosen
from reward_server.console.flags import add_scorer_flags, given_settings
from reward_server.console.parser import refuse_flags
from reward_server.serving.options import MODEL_NETWORKS, ServerOptions
from reward_server.settings import Settings

EXTRA = "server"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scorer_flags(parser)
    ServerOptions.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    settings = Settings(**given_settings(args))
    options = ServerOptions.from_flags(args)
    refuse_voice_count_of_bank(args)
    from reward_server.scoring.inputs import check_scorer_inputs
    from reward_server.serving.server import names_to_serve, serve

    if not options.ray_address:  # A cluster's nodes have files of their own.
        check_scorer_inputs(settings)
    _refuse_flags_of_other_models(args, names_to_serve(settings, options.model_name))
    with contextlib.suppress(KeyboardInterrupt):  # This is how a server is asked to stop.
        serve(with_shortcuts_chosen(settings), options, verbose=args.verbose)


def _refuse_flags_of_other_models(args: argparse.Namespace, served: Collection[str]) -> None:
    """Refuse the flags that only the models left out by --model-name would use."""
    if REWARD_MODEL in served:
        return
    networks = {network for name in served for network in MODEL_NETWORKS[name]}
    unused = list(DECODING_SETTINGS)
    if "token2wav" in served:
        unused = [name for name in unused if name not in ("flow_steps", "no_guidance", "fp8")]
    if args.score_port:
        networks.add("recogniser")
    else:
        unused.append("reward")
    if "recogniser" not in networks:
        unused.append("asr")
    if networks == {"encoder"}:  # It always runs in fp32.
        unused.append("backend")
    refuse_flags(args, unused, f"on a server of {', '.join(served)} alone")
