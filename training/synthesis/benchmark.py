"""Timing generation and the first audio, at released size with random weights."""

from __future__ import annotations

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from reward_server.corpora import Corpus
from reward_server.errors import InputError
from reward_server.families import DecoderRunner, Prompt, load_decoder
from reward_server.runtime import Hardware, device_name, timed
from reward_server.settings import Settings
from training.generation.architecture import why_not_fast
from training.generation.frames import generator_class
from training.generation.generator import Generation, TokenGenerator
from training.generation.sampler import PolicySampler
from training.policy.folders import read_policy
from training.policy.frames import writes_frames
from training.policy.prompt_format import Conditioning
from training.policy.random_weights import random_policy
from training.policy.sampling import Sampling
from training.synthesis.synthesizer import SynthesisRequest, Synthesizer
from training.synthesis.thread import SynthesizerThread

TRAINING_SAMPLING = Sampling(temperature=0.8, top_p=0.95, top_k=25)
SERVED_SAMPLING = Sampling(top_p=0.8, top_k=25, repetition_aware=True)  # CosyVoice's
FRAME_SAMPLING = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05)  # Qwen3-TTS's
NO_VOICE = Prompt.of_own_voice(0)
CHECKED_ROLLOUTS = 8  # whose log-probabilities are compared with fp32's
CHECKED_FRAMES = 64  # of each
SENTENCE_TOKENS = 256  # A decoder that cannot stream waits for them all.
# With voices of these lengths in tokens, a stream's first chunk takes from 28 to 52 tokens.
VOICE_LENGTHS = (125, 126, 131, 137, 143, 149)


class SpeechBenchmark:
    """The measurements of `speech-grpo bench`.

    With `real_weights` it loads the settings' model. Without, that must name a family,
    whose networks are built at their released size.
    """

    def __init__(self, settings: Settings, real_weights: bool) -> None:
        hardware = Hardware.choose(settings, needs_decoder=True)
        self._device = hardware.device
        self._backend = hardware.backend
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        torch.manual_seed(0)
        if real_weights:
            policy = read_policy(settings.model, settings.hub)
            self._decoder = load_decoder(Settings(policy.base, hub=settings.hub), self._device)
        else:
            policy = random_policy(settings.model, self._device)
            self._decoder = policy.prompt_format.family.random_decoder(self._device)
        if reason := why_not_fast(policy.model.config):
            raise InputError(
                f"The policy runs through transformers itself, since {reason}. Try --step."
            )
        self._prompt_format = policy.prompt_format
        self._model = policy.model.to(self._device, torch.float32)
        self._sentences = [example.text for example in Corpus("mini:train")]
        self._text_rng = random.Random(0)
        self._voice_rng = torch.Generator().manual_seed(0)

    def run(self, rollouts: int, tokens: int) -> dict[str, Any]:
        """Return every figure by name. Times are in seconds."""
        measure = self._time_frames if writes_frames(self._model) else self._time_generation
        return {
            "device": device_name(self._device),
            "torch": torch.__version__,
            "rollouts": rollouts,
            "tokens": tokens,
            **measure(rollouts, tokens),
            "first_audio": self._time_first_audio(),
        }

    def _new_generator(self, sampling: Sampling) -> TokenGenerator:
        half = self._backend != "fp32"
        return generator_class(self._model)(
            self._model, self._prompt_format, sampling, self._device, half=half
        )

    def _random_text(self) -> str:
        return "".join(self._text_rng.sample(self._sentences, 3))

    @torch.no_grad()
    def _time_generation(self, rollouts: int, tokens: int) -> dict[str, float]:
        """Time `TokenGenerator` and transformers. Both write exactly `tokens` for each rollout."""
        generator = self._new_generator(TRAINING_SAMPLING)
        tokenizer = self._prompt_format.tokenizer
        conditioning = Conditioning(self._decoder.random_prompt(0, self._voice_rng))
        texts = [self._random_text() for _ in range(rollouts)]
        prompt_ids = [self._prompt_format.prompt_ids(text, conditioning) for text in texts]
        padded = tokenizer.pad({"input_ids": prompt_ids}, padding_side="left", return_tensors="pt")
        completions: list[list[int]] = []

        def with_generator() -> None:
            nonlocal completions
            generator.backbone.refresh(self._model)  # as the trainer does at every step
            completions = generator.run(
                [Generation(ids, row, tokens, tokens) for row, ids in enumerate(prompt_ids)]
            )

        def with_transformers() -> None:
            with self._trainer_autocast(generator):
                self._model.generate(
                    **padded.to(self._device),
                    do_sample=True,
                    temperature=TRAINING_SAMPLING.temperature,
                    top_p=TRAINING_SAMPLING.top_p,
                    top_k=TRAINING_SAMPLING.top_k,
                    min_new_tokens=tokens,
                    max_new_tokens=tokens,
                    eos_token_id=self._prompt_format.ends,
                    pad_token_id=tokenizer.pad_token_id,
                )

        seconds = {
            "generate": self._time_second_call(with_generator),
            "transformers_generate": self._time_second_call(with_transformers),
        }
        return seconds | self._log_prob_errors(
            generator, prompt_ids[:CHECKED_ROLLOUTS], completions[:CHECKED_ROLLOUTS]
        )

    @torch.no_grad()
    def _time_frames(self, rollouts: int, tokens: int) -> dict[str, float]:
        """Time the frames alone, and then as requests for audio. transformers cannot write them."""
        generator: Any = self._new_generator(self._served_sampling)
        conditioning = self._conditioning(self._decoder.random_prompt(0, self._voice_rng))
        texts = [self._random_text() for _ in range(rollouts)]
        prompts: Any = [self._prompt_format.prompt_ids(text, conditioning) for text in texts]
        sampler = PolicySampler(generator, self._prompt_format, as_served=False)
        synthesizer = Synthesizer(sampler, self._runner)
        requests = [
            SynthesisRequest(text, conditioning, NO_VOICE, [row], max_tokens=tokens)
            for row, text in enumerate(texts)
        ]
        completions: list[list[int]] = []
        spoken: list[Any] = []

        def generate() -> None:
            rows = [Generation(ids, row, tokens, tokens) for row, ids in enumerate(prompts)]
            completions[:] = generator.run(rows)

        def speak() -> None:
            spoken[:] = [outputs[-1] for outputs in synthesizer.speak(requests)]

        seconds = {
            "generate": self._time_second_call(generate),
            "speak": self._time_second_call(speak),
        }
        if failures := [each for each in spoken if isinstance(each, Exception)]:
            raise failures[0]
        audio = sum(len(chunk.audio) for chunk in spoken) / self._decoder.sample_rate
        checked = zip(prompts, (ids[:CHECKED_FRAMES] for ids in completions), strict=True)
        gaps = [
            generator.backbone.log_probs(*row) - self._model.log_probs(*row)
            for row in itertools.islice(checked, CHECKED_ROLLOUTS)
        ]
        errors = torch.cat(gaps).abs()
        return seconds | {
            "audio_a_second": audio / seconds["speak"],
            "log_prob_error": float(errors.mean()),
            "largest_log_prob_error": float(errors.max()),
        }

    @property
    def _served_sampling(self) -> Sampling:
        return FRAME_SAMPLING if writes_frames(self._model) else SERVED_SAMPLING

    @cached_property
    def _runner(self) -> DecoderRunner:
        probe = self._decoder.random_prompt(VOICE_LENGTHS[0], self._voice_rng).to(self._device)
        return DecoderRunner(self._decoder, self._backend, probe)

    def _conditioning(self, voice: Prompt) -> Conditioning:
        """A random voice cannot stand in for one that the model is told by name."""
        if self._prompt_format.family.has_own_voices and writes_frames(self._model):
            return Conditioning(NO_VOICE)
        return Conditioning(voice, transcript=self._random_text() if len(voice.tokens) else "")

    def _time_second_call(self, function: Callable[[], None]) -> float:
        function()
        return timed(self._device, function)

    def _log_prob_errors(
        self, generator: TokenGenerator, prompts: list[list[int]], completions: list[list[int]]
    ) -> dict[str, float]:
        """Compare the drawn tokens' log-probabilities in the generator, the trainer and fp32."""
        # The generator's logits have a column only for each id that the policy may write.
        writable = self._prompt_format.writable
        column_of = {id_: column for column, id_ in enumerate(writable)}
        generator_rows, trainer_rows, fp32_rows = [], [], []
        for prompt, completion in zip(prompts, completions, strict=True):
            inputs = torch.tensor(prompt + completion[:-1], device=self._device)
            positions = torch.arange(len(inputs), device=self._device)
            predicting = slice(-len(completion), None)  # the positions that drew the completion

            logits = generator.backbone(
                inputs, positions, positions + 1, [len(inputs)], positions[predicting]
            )
            columns = [column_of[id_] for id_ in completion]
            generator_rows.append(_log_probs(logits, columns))
            logits = self._model(inputs[None]).logits[0, predicting]
            fp32_rows.append(_log_probs(logits[:, writable], columns))
            with self._trainer_autocast(generator):
                logits = self._model(inputs[None]).logits[0, predicting]
            trainer_rows.append(_log_probs(logits[:, writable].float(), columns))

        in_generator = torch.cat(generator_rows)
        in_trainer = torch.cat(trainer_rows)
        in_fp32 = torch.cat(fp32_rows)
        return {
            "log_prob_error": float((in_generator - in_fp32).abs().mean()),
            "largest_log_prob_error": float((in_generator - in_fp32).abs().max()),
            "trainer_log_prob_error": float((in_trainer - in_fp32).abs().mean()),
            "log_prob_gap_to_trainer": float((in_generator - in_trainer).abs().mean()),
        }

    def _trainer_autocast(self, generator: TokenGenerator) -> torch.autocast:
        """Run the Hugging Face model in the generator's precision, as training does."""
        dtype = generator.backbone.dtype
        is_half = dtype != torch.float32
        return torch.autocast(self._device.type, dtype if is_half else None, enabled=is_half)

    def _time_first_audio(self) -> dict[int, float]:
        """Time a zero-shot stream's first chunk, for an encoded voice of each length."""
        voices = {
            length: self._decoder.random_prompt(length, self._voice_rng) for length in VOICE_LENGTHS
        }
        generator = self._new_generator(self._served_sampling)
        sampler = PolicySampler(generator, self._prompt_format)
        thread = SynthesizerThread(Synthesizer(sampler, self._runner))

        async def time_one_request(length: int) -> float:
            voice = voices[length]
            conditioning = self._conditioning(voice)
            text = self._random_text()
            request = SynthesisRequest(
                text, conditioning, voice, seed=[length], stream=True, max_tokens=SENTENCE_TOKENS
            )
            await asyncio.sleep(0.05)  # for the cancelling of the last request to take effect
            started = time.perf_counter()
            sentence = thread.submit(request)
            async with aclosing(sentence.chunks()) as chunks:
                await anext(chunks)
            sentence.cancel()
            return time.perf_counter() - started

        asyncio.run(time_one_request(VOICE_LENGTHS[0]))  # to warm up
        return {
            length: statistics.median(asyncio.run(time_one_request(length)) for _ in range(3))
            for length in VOICE_LENGTHS
        }


def _log_probs(logits: Tensor, chosen: list[int]) -> Tensor:
    """Return the log-probability of each step's chosen column. `logits` is [steps, columns]."""
    return logits.log_softmax(1)[torch.arange(len(chosen)), chosen]
