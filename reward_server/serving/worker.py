"""One worker process, with a Scorer on one device."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from tqdm import tqdm

from reward_server.errors import InputError, SpeechGrpoError
from reward_server.extras import explain_missing
from reward_server.files.audio import read_speech
from reward_server.logs import configure_logging
from reward_server.pipeline import Scorer
from reward_server.records import Rollout, Score
from reward_server.settings import Settings

logger = logging.getLogger(__name__)

Job = Callable[[Scorer, Any], Any]


class WorkerDiedError(SpeechGrpoError):
    pass


class Worker:
    def __init__(self, settings: Settings, *, threads: int, decoder: bool, verbose: bool) -> None:
        self._settings, self._threads, self._verbose = settings, threads, verbose
        self._decoder = decoder
        self._turn = threading.Lock()

    def start(self) -> None:
        """Begin loading. `wait` then returns when the models are warm."""
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, self._settings, self._threads, self._verbose)
        self._process = context.Process(target=_work, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.send((warm_up, self._decoder))

    def wait(self) -> Any:
        try:
            result = self._pipe.recv()
        except (EOFError, OSError):
            self.stop()
            raise WorkerDiedError(
                f"The worker on {self._settings.device} died, with exit code "
                f"{self._process.exitcode}. The usual cause of -9 is lack of memory."
            ) from None
        if isinstance(result, SpeechGrpoError):
            raise result
        return result

    def run(self, job: Job, items: Sequence[Any]) -> list[Any]:
        """If the process dies, a new one does the work. A second death is raised."""
        with self._turn:
            try:
                return self._call(job, items)
            except WorkerDiedError as death:
                logger.warning("%s Replacing it.", death)
            self.start()
            self.wait()
            return self._call(job, items)

    def stop(self) -> None:
        self._process.kill()  # it holds nothing to save, and may be minutes into loading
        self._process.join()

    def _call(self, job: Job, items: Sequence[Any]) -> list[Any]:
        with contextlib.suppress(OSError):  # `wait` tells of a death
            self._pipe.send((job, items))
        return self.wait()


def local_workers(
    settings: Settings, devices: Sequence[str], decoder: bool, verbose: bool
) -> list[Worker]:
    threads = max(len(os.sched_getaffinity(0)) // len(devices), 1)
    return [
        Worker(replace(settings, device=device), threads=threads, decoder=decoder, verbose=verbose)
        for device in devices
    ]


def _work(pipe: Connection, settings: Settings, threads: int, verbose: bool) -> None:
    """Ends with the server, whose death closes the pipe."""
    for stop in (signal.SIGINT, signal.SIGTERM):  # sent to a whole group, they leave it to drain
        signal.signal(stop, signal.SIG_IGN)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    configure_logging(verbose)
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed process leaks
    scorer = None
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        while True:
            job, argument = pipe.recv()
            try:
                with explain_missing("server"):
                    scorer = scorer or Scorer(**asdict(settings))
                    pipe.send(job(scorer, argument))
            except SpeechGrpoError as error:
                pipe.send(SpeechGrpoError(str(error)))


def warm_up(scorer: Scorer, decoder: bool | None) -> None:
    """None leaves every model to load when a row needs it."""
    if decoder is not None:
        scorer.warm_up(decoder=decoder)


def score(scorer: Scorer, rollouts: Sequence[Rollout]) -> list[Score]:
    logger.debug("Worker %d takes %d rollouts", os.getpid(), len(rollouts))
    return scorer.score(rollouts)


def transcribe(scorer: Scorer, clips: Sequence[np.ndarray]) -> list[str | Score]:
    """A transcript for each clip, or a failed score that says why it has none."""
    results: list[str | Score] = [Score.failed("error", "The recogniser failed.")] * len(clips)
    usable = {}
    for row, clip in enumerate(clips):
        try:
            usable[row] = read_speech(clip)
        except InputError as error:
            results[row] = Score.failed("error", str(error))
    for row, text in zip(usable, scorer.transcribe(usable.values()), strict=True):
        if text is not None:
            results[row] = text
    return results
