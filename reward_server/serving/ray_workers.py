"""Workers as Ray actors, spread over a cluster."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reward_server.errors import InputError, SpeechGrpoError
from reward_server.extras import explain_missing
from reward_server.pipeline import Scorer
from reward_server.serving.worker import Job, WorkerDiedError, warm_up
from reward_server.settings import Settings

logger = logging.getLogger(__name__)

MOST_DEATHS = 3  # over one share of work, which may itself be what kills them
WAIT_SECONDS = 900  # for any actor to be ready
_LOST = (RayActorError, ActorUnschedulableError)


class _Actor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scorer: Scorer | None = None

    def run(self, job: Job, argument: Any) -> Any:
        try:
            with explain_missing("scorer"):
                self._scorer = self._scorer or Scorer(**asdict(self._settings))
                return job(self._scorer, argument)
        except SpeechGrpoError as error:
            return SpeechGrpoError(f"On {ray.util.get_node_ip_address()}: {error}")


class RayWorker:
    """If its actor is lost, another of `peers` does the work while a new one starts."""

    def __init__(
        self,
        settings: Settings,
        node: str | None,
        gpus: float,
        decoder: bool | None,
        peers: Sequence[RayWorker],
    ) -> None:
        self._settings, self._node, self._gpus = settings, node, gpus
        self._decoder, self._peers = decoder, peers
        self._replacing = threading.Lock()

    def start(self) -> None:
        options: dict[str, Any] = {"num_cpus": 0, "num_gpus": self._gpus}
        if self._node in _live_nodes():  # actors that reserve nothing would all land on one node
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(self._node, soft=False)
        actor: Any = ray.remote(_Actor).options(**options).remote(self._settings)
        self._actor, self._warm = actor, actor.run.remote(warm_up, self._decoder)

    def wait(self) -> None:
        if not ray.wait([self._warm], timeout=WAIT_SECONDS)[0]:
            raise SpeechGrpoError(f"No Ray actor was ready within {WAIT_SECONDS} s. Are GPUs free?")
        try:
            _result(self._warm)
        except _LOST as death:
            raise WorkerDiedError(f"A Ray actor died while it loaded: {death}") from None

    def run(self, job: Job, items: Sequence[Any]) -> list[Any]:
        for _ in range(MOST_DEATHS):
            worker = self._ready_worker()
            actor = worker._actor
            try:
                return _result(actor.run.remote(job, items))
            except _LOST:
                logger.warning("A Ray actor was lost. Redoing its %d rows.", len(items))
                with worker._replacing:
                    if worker._actor is actor:
                        ray.kill(actor)
                        worker.start()
        raise WorkerDiedError(f"{MOST_DEATHS} Ray actors died on the same rows.")

    def stop(self) -> None:
        ray.kill(self._actor)

    def _ready_worker(self) -> RayWorker:
        deadline = time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline:
            for worker in (self, *self._peers):
                if ray.wait([worker._warm], timeout=0.05)[0]:
                    return worker
        raise WorkerDiedError(f"The Ray cluster has had no working actor for {WAIT_SECONDS} s.")


def ray_workers(
    address: str, settings: Settings, devices: int | None, instances: int, decoder: bool | None
) -> list[RayWorker]:
    """`instances` for each GPU of the cluster, or for each node where CPUs are to do the work."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, logging_level=logging.WARNING, ignore_reinit_error=True)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error
    gpus = 0 if settings.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    places: Sequence[str | None] = _live_nodes()
    if gpus:
        places, settings = [None] * gpus, replace(settings, device="cuda")
    workers: list[RayWorker] = []
    for node in [*places[:devices]] * instances:
        workers.append(RayWorker(settings, node, bool(gpus) / instances, decoder, workers))
    return workers


def _live_nodes() -> list[str]:
    return [node["NodeID"] for node in ray.nodes() if node["Alive"]]


def _result(reference: Any) -> Any:
    try:
        result = ray.get(reference)
    except RayTaskError as error:
        raise SpeechGrpoError(f"A Ray actor failed: {error}") from None
    if isinstance(result, SpeechGrpoError):
        raise result
    return result
