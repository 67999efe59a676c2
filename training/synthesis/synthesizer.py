"""Texts to audio in shared batches. One thread drives it, a step at a time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from reward_server.errors import InputError, SpeechGrpoError
from reward_server.families import DecoderRunner, Prompt, Stream
from reward_server.records import RowError
from reward_server.runtime import on_device, start_isolated
from reward_server.settings import LONGEST_ROLLOUT
from training.generation.generator import NOT_NUMBERS, Generation
from training.generation.sampler import PolicySampler
from training.policy.prompt_format import Conditioning

# A finished sentence waits so many steps at most for others to share its decoder batch.
PATIENCE_STEPS = 4
TOKENS_A_STEP = 16  # at most. A new request waits for the step that is under way.


@dataclass(frozen=True)
class SynthesisRequest:
    """One sentence to speak."""

    text: str
    conditioning: Conditioning
    voice: Prompt  # for the decoder, on any device
    seed: Sequence[int]
    stream: bool = False
    speed: float = 1.0
    max_tokens: int = LONGEST_ROLLOUT


@dataclass(frozen=True)
class Chunk:
    """The next piece of a request's audio. A request that is not streamed has just one."""

    audio: np.ndarray
    final: bool
    # These describe the whole request so far.
    codes: tuple[int, ...]
    truncated: bool
    generate_seconds: float
    decode_seconds: float
    fault: str | None = None  # what the policy did wrong, if that left no audio


Delivery = Callable[[Chunk | Exception], None]


@dataclass(eq=False)
class SynthesisJob:
    """A request's progress through the generator and the decoder."""

    generation: Generation
    stream: Stream  # the decoder's state
    chunked: bool  # whether audio is decoded while tokens are still being generated
    deliver: Delivery
    cancelled: bool = False  # Any thread may set it.
    codes: Sequence[int] = ()  # for the decoder's next call
    is_final: bool = False  # whether those are all of its codes
    steps_waited: int = 0  # since its codes became final
    generate_seconds: float = 0.0
    decode_seconds: float = 0.0


class _Decoded(NamedTuple):
    audio: np.ndarray
    stream: Stream  # the decoder's state after that audio


class Synthesizer:
    """Generates the tokens of many requests together, and decodes them in batches."""

    def __init__(self, sampler: PolicySampler, runner: DecoderRunner) -> None:
        self.prompt_format = sampler.prompt_format
        self.decoder = runner.exact
        self._sampler = sampler
        self._generator = sampler.generator
        self._runner = runner
        self._ends = set(self.prompt_format.ends)
        self._jobs: list[SynthesisJob] = []

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def new_job(self, request: SynthesisRequest, deliver: Delivery) -> SynthesisJob:
        """Prepare a job for `start`. This changes nothing here, so any thread may call it."""
        if request.speed != 1 and not self.decoder.changes_speed:
            raise InputError("This model's codec cannot change its speed.")
        prompt = self.prompt_format.prompt_ids(request.text, request.conditioning)
        generation = self._sampler.generation(
            prompt, request.text, request.seed, request.max_tokens
        )

        noise_seed = int(np.random.default_rng(request.seed).integers(2**31))
        voice = self.prompt_format.decoder_voice(request.voice, request.conditioning)
        stream = Stream(voice, noise_seed, request.speed)
        return SynthesisJob(generation, stream, request.stream, deliver)

    def start(self, job: SynthesisJob) -> None:
        self._generator.add(job.generation)
        job.stream = replace(job.stream, prompt=job.stream.prompt.to(self.decoder.device))
        self._jobs.append(job)

    def speak(self, requests: Sequence[SynthesisRequest]) -> list[list[Chunk | Exception]]:
        """Run the requests to their end, and return each one's chunks, followed by any error."""
        results: list[list[Chunk | Exception]] = [[] for _ in requests]
        self.deliver_all(zip(requests, (result.append for result in results), strict=True))
        return results

    def deliver_all(self, requests: Iterable[tuple[SynthesisRequest, Delivery]]) -> None:
        """Run the requests to their end, in full batches, and deliver as each one is decoded."""
        for request, deliver in requests:
            try:
                self.start(self.new_job(request, deliver))
            except SpeechGrpoError as error:
                deliver(error)
        while self.busy:
            self.step(patience=math.inf)

    def step(self, patience: float = PATIENCE_STEPS) -> None:
        """Generate a few more tokens for each job, and decode those that should wait no longer."""
        cancelled = [job for job in self._jobs if job.cancelled]
        for job in cancelled:
            self._end(job)
        self._generate()

        ready = [job for job in list(self._jobs) if self._prepare_codes(job)]
        is_urgent = any(job.chunked or job.steps_waited > patience for job in ready)
        if is_urgent or not self._generator.busy:
            costs = [self.decoder.cost(job.codes, job.stream.prompt) for job in ready]
            for rows in self._runner.batches(costs):
                self._decode([ready[row] for row in rows])

    def fail_all(self, error: Exception) -> None:
        for job in list(self._jobs):
            self._end(job, error)

    def _generate(self) -> None:
        """Stop where a stream could give its first audio. Its later chunks have time to spare."""
        generating = [job for job in self._jobs if not job.generation.done]
        most = TOKENS_A_STEP
        for job in generating:
            if job.chunked and not job.stream.chunks_done:
                needed = self.decoder.next_chunk(job.stream) or math.inf
                most = int(min(most, needed - len(job.generation.ids)))
        started = time.perf_counter()
        self._generator.step(most)
        seconds = time.perf_counter() - started
        for job in generating:
            job.generate_seconds += seconds

    def _prepare_codes(self, job: SynthesisJob) -> bool:
        """Bring `job.codes` up to date, and tell whether they are ready to be decoded."""
        if not job.is_final:
            if job.chunked and self._prepare_next_chunk(job):
                return True
            if not (job.generation.done and self._prepare_last_chunk(job)):
                return False
            job.is_final = True
        job.steps_waited += 1
        return True

    def _prepare_next_chunk(self, job: SynthesisJob) -> bool:
        """The chunks are the same however many tokens have been drawn beyond them."""
        generation = job.generation
        ids = generation.ids[:-1] if generation.done else generation.ids
        needed = self.decoder.next_chunk(job.stream)
        if needed is None or len(ids) < needed or generation.failed:
            return False
        codes = self.prompt_format.vocabulary.audible(self.prompt_format.speech_ids(ids))
        job.codes = codes[:needed]
        return len(codes) >= needed

    def _prepare_last_chunk(self, job: SynthesisJob) -> bool:
        """Check a finished generation. If it has no usable speech, this ends the job."""
        generation = job.generation
        if generation.failed:
            self._end(job, SpeechGrpoError(NOT_NUMBERS))
            return False
        ids = self.prompt_format.speech_ids(id_ for id_ in generation.ids if id_ not in self._ends)
        try:
            speech = self.prompt_format.vocabulary.speech(ids, LONGEST_ROLLOUT)
        except RowError as fault:
            no_audio = np.zeros(0, np.float32)
            self._end(job, self._chunk(job, no_audio, fault.score.message))
            return False
        job.codes = speech.codes
        job.stream = replace(job.stream, prompt=job.stream.prompt.with_speaker(speech.speaker))
        return True

    def _decode(self, jobs: Sequence[SynthesisJob]) -> None:
        """Decode one batch and deliver its chunks. A job that fails takes no other with it."""
        started = time.perf_counter()
        results = start_isolated(self._start_decoding, jobs)()
        for job, result in zip(jobs, results, strict=True):
            job.decode_seconds += time.perf_counter() - started
            if isinstance(result, RowError):
                self._end(job, SpeechGrpoError(result.score.message))
            elif job.is_final:
                self._end(job, self._chunk(job, result.audio))
            else:
                job.stream = result.stream
                job.deliver(self._chunk(job, result.audio))

    def _start_decoding(
        self, jobs: Sequence[SynthesisJob], exact: bool
    ) -> Callable[[], list[_Decoded | None]]:
        decoder = self._runner.exact if exact else self._runner.fast
        streams = [job.stream for job in jobs]
        codes = [job.codes for job in jobs]
        final = [job.is_final for job in jobs]
        with on_device(decoder.device):
            results = decoder.advance(streams, codes, final)
        return lambda: [_copy_to_host(audio, stream) for audio, stream in results]

    def _chunk(self, job: SynthesisJob, audio: np.ndarray, fault: str | None = None) -> Chunk:
        final = job.is_final or fault is not None
        return Chunk(
            audio,
            final=final,
            codes=tuple(job.codes),
            truncated=final and job.generation.ids[-1] not in self._ends,
            generate_seconds=job.generate_seconds,
            decode_seconds=job.decode_seconds,
            fault=fault,
        )

    def _end(self, job: SynthesisJob, last_delivery: Chunk | Exception | None = None) -> None:
        self._generator.drop(job.generation)
        self._jobs.remove(job)
        if last_delivery is not None:
            job.deliver(last_delivery)


def _copy_to_host(audio: Tensor, stream: Stream) -> _Decoded | None:
    """Return None if the audio is not finite."""
    samples = audio.cpu().numpy()
    return _Decoded(samples, stream) if np.isfinite(samples).all() else None
