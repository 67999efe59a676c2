"""Speech from a policy and its decoder."""

from __future__ import annotations

import fnmatch
import random
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reward_server.audio import SPEECH_RATE, Audio, write_wav
from reward_server.corpora import Example
from reward_server.errors import InputError
from reward_server.families import (
    Prompt,
    PromptEncoder,
    encode_prompts,
    model_family,
    prepared_clip,
)
from reward_server.files import Fingerprint, file_digest
from reward_server.scoring import FILE_PARTS
from reward_server.settings import Settings
from training.evaluation.sets import EvaluationSet
from training.evaluation.sources.speech import Attempt, SpeechSource, SpokenText
from training.policy.folders import policy_base, policy_files, read_policy
from training.policy.front_end import TextFrontEnd, has_front_end, served_sentences
from training.policy.prompt_format import Conditioning
from training.policy.sampler_choice import SamplerChoice
from training.policy.sampling import Sampling
from training.synthesis.loading import SpeechModel
from training.synthesis.synthesizer import Chunk, Delivery, SynthesisRequest

POLICY_BATCH_SIZE = 128
_HOST_THREADS = 4  # More would keep Python's lock from the thread that launches the kernels.


class _ReadPrompt(NamedTuple):
    clip: Audio  # prepared for the encoder
    samples: np.ndarray  # at 16 kHz, for the judge


_Prompts = dict[str, Future[_ReadPrompt | None]]  # by the item's id


@dataclass(frozen=True)
class Speaking:
    """How a policy is asked to speak."""

    sampler: SamplerChoice
    samples: int
    zero_shot: bool  # or the policy is given the text alone, and a prompt only lends its voice
    text_frontend: bool = True


class PolicySpeech(SpeechSource):
    """Speaks with a model, or a policy's or a run's folder. It loads when first asked to."""

    needs_decoder = True

    def __init__(
        self, model: str, name: str, settings: Settings, speaking: Speaking, items: EvaluationSet
    ) -> None:
        self.name = name
        self.samples = speaking.samples
        self.batch_size = POLICY_BATCH_SIZE
        self.draws_voices = items.needs_voices
        self._has_prompts = items.has_prompts
        self._model = model
        self._settings = settings
        self._speaking = speaking
        self._expected: Sequence[Attempt] = ()
        self._read_ahead: _Prompts = {}

    def expect(self, attempts: Sequence[Attempt]) -> None:
        self._expected = attempts

    def speak(self, attempts: Sequence[Attempt], folder: Path) -> list[SpokenText]:
        """Other threads read the next prompts and write the audio, while this drives the device."""
        # A text's prompt is encoded once for all of its samples.
        items = {attempt.item.id: attempt.item for attempt in attempts}
        with ThreadPoolExecutor(_HOST_THREADS) as threads:
            prompts = self._start_reading(attempts, threads)
            conditionings = self._conditionings(items.values(), prompts)
            self._read_ahead = self._start_reading(self._expected, threads)

            results: dict[int, SpokenText] = {}
            saved: dict[int, Future[SpokenText]] = {}

            def save(index: int, voice: Prompt, spoken: Sequence[Chunk | Exception]) -> None:
                attempt = attempts[index]
                prompt = prompts[attempt.item.id].result()
                saved[index] = threads.submit(self._save, attempt, voice, prompt, spoken, folder)

            requests: list[tuple[SynthesisRequest, Delivery]] = []
            for index, attempt in enumerate(attempts):
                conditioning = conditionings[attempt.item.id]
                if isinstance(conditioning, SpokenText):
                    results[index] = conditioning
                else:
                    sentences = self._requests(attempt, conditioning)
                    requests += _gathering(sentences, partial(save, index, sentences[0].voice))
            self._loaded.synthesizer.deliver_all(requests)
        results |= {index: each.result() for index, each in saved.items()}
        return [results[index] for index in range(len(attempts))]

    def settings_fingerprint(self) -> Fingerprint:
        sampling = self._sampling
        settings = {
            "--samples": self.samples,
            "--seed": self._settings.seed,
            "--temperature": sampling.temperature,
            "--top-p": sampling.top_p,
            "--top-k": sampling.top_k,
            "--max-tokens": self._settings.max_tokens,
            "--text-only": self._has_prompts and not self._speaking.zero_shot,
        }
        repetition_rule = None
        if sampling.repetition_aware:
            repetition_rule = f"{sampling.repetition_limit} in {sampling.repetition_window} tokens"
        elif sampling.repetition_penalty != 1:
            repetition_rule = f"a penalty of {sampling.repetition_penalty:g}"
        return Fingerprint(
            {
                "speech": "a policy's",
                "sampling": settings,
                "the sampler's repetition rule": repetition_rule,
                "--no-text-frontend": not self._speaking.text_frontend,
            }
        )

    def files_fingerprint(self) -> Fingerprint:
        settings = replace(self._settings, model=policy_base(self._model), seed=0)
        # The voices are at hand, and so a mistake in them is found before a download.
        voices = FILE_PARTS["voices"](settings) if self.draws_voices else {}
        files = policy_files(self._model, settings.hub)
        policy = {name: file_digest(path) for name, path in files.items()}
        decoder = FILE_PARTS["decoder"](settings)
        family = model_family(settings.model, settings.hub)
        policy |= family.prompting()
        for pattern in family.decoder_files:
            if not fnmatch.filter(decoder, pattern):  # Say so before the judge is downloaded.
                raise InputError(f"{settings.model} has no {pattern}. Download its whole folder.")
        return Fingerprint({"policy": policy, "decoder": decoder, "voices": voices})

    @property
    def sampler(self) -> str:
        return self._speaking.sampler.describe(policy_base(self._model), self._settings.hub)

    @cached_property
    def _sampling(self) -> Sampling:
        return self._speaking.sampler.sampling(policy_base(self._model), self._settings.hub)

    @cached_property
    def _front_end(self) -> TextFrontEnd | None:
        """Only CosyVoice has one where it is served."""
        front_end = self._loaded.front_end
        return front_end if self._speaking.text_frontend and front_end.is_served else None

    @cached_property
    def _loaded(self) -> SpeechModel:
        policy = read_policy(self._model, self._settings.hub)
        # The seed is for sampling. The voices stay the same, so evaluations can be paired.
        return SpeechModel.of(policy, replace(self._settings, seed=0), self._speaking.sampler)

    @property
    def _shares_base_with_judge(self) -> bool:
        """The judge's speaker network cannot compare the speaker vectors of another model."""
        own_base = Path(self._loaded.settings.model).expanduser().resolve()
        return own_base == Path(self._settings.model).expanduser().resolve()

    def _start_reading(self, attempts: Sequence[Attempt], threads: Executor) -> _Prompts:
        items = {attempt.item.id: attempt.item for attempt in attempts}
        has_prompts = any(item.prompt_audio for item in items.values())
        encoder = self._loaded.encoder if has_prompts else None
        return {
            key: self._read_ahead.get(key) or threads.submit(_read_prompt, item, encoder)
            for key, item in items.items()
        }

    def _conditionings(
        self, items: Iterable[Example], prompts: _Prompts
    ) -> dict[str, Conditioning | SpokenText]:
        """Use each item's prompt, or else a voice of the bank. Or give a failure."""
        results: dict[str, Conditioning | SpokenText] = {}
        prompted: dict[str, Conditioning] = {}
        clips = []
        for item in items:
            try:
                prompt = prompts[item.id].result()
                asked = Conditioning(instruction=item.instruction, language=item.language)
                self._loaded.synthesizer.prompt_format.check_conditioning(asked)
            except InputError as error:
                results[item.id] = SpokenText.unscored(error)
                continue
            if not prompt:
                results[item.id] = self._in_a_voice(item, asked)
                continue
            prompt_text = item.prompt_text if self._speaking.zero_shot else ""
            if self._front_end and has_front_end(item):
                prompt_text = self._front_end.transcript(prompt_text)
            prompted[item.id] = replace(asked, transcript=prompt_text)
            clips.append(prompt.clip)
        voices = encode_prompts(self._loaded.encoder, clips) if clips else []
        for (key, asked), voice in zip(prompted.items(), voices, strict=True):
            results[key] = replace(asked, voice=voice)
        return results

    def _in_a_voice(self, item: Example, asked: Conditioning) -> Conditioning | SpokenText:
        """Use the item's voice, or else draw one by its id."""
        self._loaded.settings.prompt_source()  # This raises if there are no voices to draw from.
        if not self._loaded.voices:
            raise InputError("The model has no voices of its own. Give it clips, with --prompts.")
        voices = [voice for voice in self._loaded.voices if item.voice in (None, voice.name)]
        if not voices:
            return SpokenText.unscored(f"There is no voice {item.voice!r} among --prompts.")
        voice = random.Random(ascii(item.id)).choice(voices)
        needs_transcript = self._loaded.synthesizer.prompt_format.needs_transcript
        return replace(asked, voice=voice.prompt, transcript=voice.text if needs_transcript else "")

    def _requests(self, attempt: Attempt, conditioning: Conditioning) -> list[SynthesisRequest]:
        assert conditioning.voice is not None
        text = attempt.item.text
        sentences = []
        if self._front_end:
            sentences = served_sentences(self._front_end, text, attempt.item.language)
        seeds = attempt.seeds(self._settings.seed)
        return [
            SynthesisRequest(
                sentence,
                conditioning,
                conditioning.voice,
                [*seeds, number] if number else seeds,
                max_tokens=self._settings.max_tokens,
            )
            for number, sentence in enumerate(sentences or [text])
        ]

    def _save(
        self,
        attempt: Attempt,
        voice: Prompt,
        prompt: _ReadPrompt | None,
        spoken: Sequence[Chunk | Exception],
        folder: Path,
    ) -> SpokenText:
        if errors := [output for output in spoken if isinstance(output, Exception)]:
            return SpokenText.unscored(errors[0])
        chunks = [output for output in spoken if isinstance(output, Chunk)]
        truncated = any(chunk.truncated for chunk in chunks)
        if faults := [chunk.fault for chunk in chunks if chunk.fault]:
            return SpokenText.no_audio(faults[0], truncated)
        file = attempt.file_in(folder)
        audio = np.concatenate([chunk.audio for chunk in chunks])
        write_wav(file, audio, self._loaded.synthesizer.decoder.sample_rate)
        speaker = None
        if not prompt and self._shares_base_with_judge:
            speaker = voice.speaker
        speech = SpokenText.in_file(
            file, truncated=truncated, speaker=speaker, prompt_samples=prompt and prompt.samples
        )
        with suppress(InputError):  # The judge meets the same fault, and reports it.
            speech = replace(speech, samples=speech.read())
        return speech


def _read_prompt(item: Example, encoder: PromptEncoder | None) -> _ReadPrompt | None:
    audio = item.read_prompt()
    if audio is None or encoder is None:
        return None
    return _ReadPrompt(prepared_clip(encoder, audio), audio.at(SPEECH_RATE))


def _gathering(
    sentences: Sequence[SynthesisRequest], finish: Callable[[list[Chunk | Exception]], None]
) -> list[tuple[SynthesisRequest, Delivery]]:
    """Pair a text's sentences with deliveries, of which the last passes all on in their order."""
    outputs: dict[int, Chunk | Exception] = {}

    def deliver(number: int, output: Chunk | Exception) -> None:
        outputs[number] = output
        if len(outputs) == len(sentences):
            finish([outputs[each] for each in sorted(outputs)])

    return [(each, partial(deliver, number)) for number, each in enumerate(sentences)]
