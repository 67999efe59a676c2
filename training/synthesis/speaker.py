"""AsyncSpeaker: text to speech, with the methods of async_cosyvoice's AsyncCosyVoice2."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import os
import secrets
import threading
from collections import OrderedDict
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reward_server.audio import Audio
from reward_server.corpora import Example
from reward_server.errors import InputError, SpeechGrpoError
from reward_server.families import Prompt
from reward_server.settings import Settings
from reward_server.voices import Voice
from training.policy.folders import read_policy
from training.policy.front_end import has_front_end
from training.policy.named_voices import NAMED_VOICES, read_named_voices
from training.policy.prompt_format import Conditioning
from training.policy.sampler_choice import SamplerChoice
from training.synthesis.loading import SpeechModel
from training.synthesis.prompt_audio import read_prompt_audio
from training.synthesis.sentences import (
    TextInput,
    check_conditioning_texts,
    each_sentence,
)
from training.synthesis.synthesizer import Chunk, SynthesisRequest
from training.synthesis.thread import PendingSentence, SynthesizerThread

logger = logging.getLogger(__name__)

SENTENCES_AHEAD = 4  # of one text, that may be under way at once
REMEMBERED_PROMPTS = 64
MIN_SPEED = 0.25
MAX_SPEED = 4.0
SEED_BITS = 128

PromptAudio = Tensor | np.ndarray | str | os.PathLike[str]  # [1, samples] at 16 kHz, or a file
SpeechOutputs = AsyncGenerator[dict[str, Tensor], None]


@dataclass(frozen=True)
class SpeechOptions:
    """The arguments that all the `inference_` methods share. It checks itself when it is made."""

    stream: bool = False
    speed: float = 1.0
    text_frontend: bool = True
    seed: int | None = None
    language: str | None = None  # a code; by default it is told from the text

    def __post_init__(self) -> None:
        if not MIN_SPEED <= self.speed <= MAX_SPEED:
            raise InputError(f"speed is {self.speed}; it runs from {MIN_SPEED} to {MAX_SPEED}.")
        if self.stream and self.speed != 1:
            raise InputError("A stream cannot change its speed. Leave out one or the other.")
        if self.seed is not None and not 0 <= self.seed < 2**SEED_BITS:
            raise InputError(f"seed cannot be negative, and must be below 2**{SEED_BITS}.")


class AsyncSpeaker:
    """Speaks texts with a policy. Requests that are under way together share batches.

    Each `inference_` method yields `{"tts_speech": [1, samples]}` at `sample_rate`.

    `model_dir` is a model's name, hub id or folder, or a policy's or a run's folder. `load_jit`
    changes nothing, and `fp16` is on by default wherever there is a GPU. Tokens are drawn as the
    `sampler` draws them, but for any of its settings that are given.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        load_jit: bool = False,
        load_trt: bool = False,
        fp16: bool | None = None,
        *,
        device: str = "auto",
        prompts: str | None = None,
        hub: str = "auto",
        sampler: str = "served",
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
    ) -> None:
        self.sampler = SamplerChoice(sampler, temperature, top_p, top_k)
        if load_trt:
            backend = "tensorrt"
        elif fp16 is False:
            backend = "fp32"
        else:
            backend = "auto"
        settings = Settings(prompts=prompts, device=device, backend=backend, hub=hub)
        policy = read_policy(str(model_dir), hub)
        if settings.device == "auto" and not torch.cuda.is_available():
            if not Settings(policy.base).preset.suits_cpu:
                logger.warning("No usable GPU was found. Speaking on the CPU, which is slow.")
            settings = replace(settings, device="cpu", backend="fp32")
        self.loaded = SpeechModel.of(policy, settings, self.sampler)
        self.sample_rate = self.loaded.synthesizer.decoder.sample_rate
        self._thread = SynthesizerThread(self.loaded.synthesizer)
        self._recent_prompts: OrderedDict[bytes, Prompt] = OrderedDict()
        self._encoder_lock = threading.Lock()
        stored = policy.prompt_format.stored_voices(
            policy.base, hub, self.loaded.synthesizer.decoder
        )
        named = []
        if policy.source and (policy.source / NAMED_VOICES).is_dir():
            named = read_named_voices(policy.source, self.loaded.encoder)
        # The policy's own come first, as the default, and replace any others of their names.
        voices = (*named, *self.loaded.voices, *stored, *named)
        self._voices = {voice.name: voice for voice in voices}

    @classmethod
    def of(cls, settings: Settings, sampler: SamplerChoice) -> AsyncSpeaker:
        """Make the speaker that a command's flags ask for."""
        return cls(
            settings.model,
            device=settings.device,
            prompts=settings.prompts,
            hub=settings.hub,
            sampler=sampler.name,
            temperature=sampler.temperature,
            top_p=sampler.top_p,
            top_k=sampler.top_k,
        )

    def list_available_spks(self) -> list[str]:
        return list(self._voices)

    async def add_spk_info(self, spk_id: str, spk_info: Any) -> None:
        """Add a voice for as long as this object lives. Nothing is saved.

        `spk_info` is an entry as in `spk2info.pt`, or has `prompt_speech_16k` and `prompt_text`.
        """
        entry = spk_info.model_dump() if hasattr(spk_info, "model_dump") else spk_info
        if isinstance(entry, Mapping) and "prompt_speech_16k" in entry:
            prompt = await self.encode(entry["prompt_speech_16k"])
            self._voices[spk_id] = Voice(spk_id, entry.get("prompt_text") or "", prompt)
        else:
            synthesizer = self.loaded.synthesizer
            voice = synthesizer.prompt_format.stored_voice(spk_id, entry, synthesizer.decoder)
            self._voices[spk_id] = voice

    def inference_sft(
        self,
        tts_text: TextInput,
        spk_id: str,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
        *,
        seed: int | None = None,
    ) -> SpeechOutputs:
        """Speak in a stored voice, using only its speaker vector."""
        conditioning = Conditioning(self.voice(spk_id).prompt.speaker_alone())
        options = SpeechOptions(stream, speed, text_frontend, seed)
        return self._speak(tts_text, conditioning, options)

    def inference_zero_shot(
        self,
        tts_text: TextInput,
        prompt_text: str,
        prompt_speech_16k: PromptAudio,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
        *,
        seed: int | None = None,
    ) -> SpeechOutputs:
        """Clone a clip's voice. The policy continues from the clip's transcript and speech."""
        conditioning = Conditioning(transcript=prompt_text)
        options = SpeechOptions(stream, speed, text_frontend, seed)
        return self._speak(tts_text, conditioning, options, prompt_speech_16k)

    def inference_cross_lingual(
        self,
        tts_text: TextInput,
        prompt_speech_16k: PromptAudio,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
        *,
        seed: int | None = None,
    ) -> SpeechOutputs:
        """Clone a clip's voice without its transcript. The policy does not continue its speech."""
        options = SpeechOptions(stream, speed, text_frontend, seed)
        return self._speak(tts_text, Conditioning(), options, prompt_speech_16k)

    def inference_instruct2(
        self,
        tts_text: TextInput,
        instruct_text: str,
        prompt_speech_16k: PromptAudio,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
        *,
        seed: int | None = None,
    ) -> SpeechOutputs:
        """Speak in a clip's voice, following an instruction."""
        conditioning = Conditioning(instruction=instruct_text)
        options = SpeechOptions(stream, speed, text_frontend, seed)
        return self._speak(tts_text, conditioning, options, prompt_speech_16k)

    def inference_zero_shot_by_spk_id(
        self,
        tts_text: TextInput,
        spk_id: str,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
        *,
        seed: int | None = None,
    ) -> SpeechOutputs:
        voice = self.voice(spk_id)
        options = SpeechOptions(stream, speed, text_frontend, seed)
        return self._speak(tts_text, Conditioning(voice.prompt, voice.text), options)

    def inference_instruct2_by_spk_id(
        self,
        tts_text: TextInput,
        instruct_text: str,
        spk_id: str,
        stream: bool = False,
        speed: float = 1.0,
        text_frontend: bool = True,
        *,
        seed: int | None = None,
    ) -> SpeechOutputs:
        conditioning = Conditioning(self.voice(spk_id).prompt, instruction=instruct_text)
        options = SpeechOptions(stream, speed, text_frontend, seed)
        return self._speak(tts_text, conditioning, options)

    def voice(self, name: str) -> Voice:
        if name not in self._voices:
            known = ", ".join(list(self._voices)[:20]) or "none"
            raise InputError(f"There is no speaker {name!r:.100}. The speakers are: {known}.")
        return self._voices[name]

    async def encode(self, speech: PromptAudio | Audio | None) -> Prompt:
        """Encode a clip on another thread. The most recent clips are not encoded again."""
        return await asyncio.to_thread(self._encode, speech)

    async def chunks(
        self, text: TextInput, conditioning: Conditioning, options: SpeechOptions
    ) -> AsyncGenerator[Chunk, None]:
        """Yield a text's audio in order.

        Later sentences are generated while earlier ones are read. Closing this cancels them.
        """
        check_conditioning_texts(conditioning)
        conditioning = replace(conditioning, language=options.language)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        voice = conditioning.voice or self.loaded.placeholder_voice()
        if self.loaded.synthesizer.prompt_format.needs_transcript and not conditioning.transcript:
            stored = (each.text for each in self._voices.values() if each.prompt is voice)
            conditioning = replace(conditioning, transcript=next(stored, ""))
        front_end = self.loaded.front_end if options.text_frontend else None
        if (
            front_end
            and conditioning.transcript
            and has_front_end(Example(conditioning.transcript))
        ):
            transcript = await asyncio.to_thread(front_end.transcript, conditioning.transcript)
            conditioning = replace(conditioning, transcript=transcript)
        submitted: asyncio.Queue[PendingSentence | None] = asyncio.Queue()  # None is the end.
        unfinished: list[PendingSentence] = []
        slots = asyncio.Semaphore(SENTENCES_AHEAD)

        async def submit_sentences() -> None:
            try:
                number = 0
                async for sentence in each_sentence(text, front_end, options.language):
                    await slots.acquire()
                    request = SynthesisRequest(
                        sentence, conditioning, voice, (seed, number), options.stream, options.speed
                    )
                    pending = self._thread.submit(request)
                    unfinished.append(pending)
                    submitted.put_nowait(pending)
                    number += 1
            finally:
                submitted.put_nowait(None)

        submitter = asyncio.create_task(submit_sentences())
        try:
            while pending := await submitted.get():
                async for chunk in pending.chunks():
                    if chunk.fault:
                        raise SpeechGrpoError(f"The policy wrote no usable speech. {chunk.fault}")
                    if chunk.truncated:
                        logger.warning("A sentence was cut off at its token limit.")
                    yield chunk
                unfinished.remove(pending)
                slots.release()
            await submitter  # This raises whatever was wrong with the text.
        finally:
            submitter.cancel()
            for pending in unfinished:
                pending.cancel()

    async def _speak(
        self,
        text: TextInput,
        conditioning: Conditioning,
        options: SpeechOptions,
        clip: PromptAudio | None = None,
    ) -> SpeechOutputs:
        """Speak in the conditioning's voice, or if it has none, in the clip's."""
        if conditioning.voice is None:
            conditioning = replace(conditioning, voice=await self.encode(clip))
        async with aclosing(self.chunks(text, conditioning, options)) as chunks:
            async for chunk in chunks:
                yield {"tts_speech": torch.from_numpy(chunk.audio)[None]}

    def _encode(self, speech: Any) -> Prompt:
        audio = read_prompt_audio(speech)
        key = hashlib.sha256(repr(audio.rate).encode() + audio.samples.tobytes()).digest()
        with self._encoder_lock:
            if key not in self._recent_prompts:
                self._recent_prompts[key] = self.loaded.encoder(audio)
            self._recent_prompts.move_to_end(key)
            if len(self._recent_prompts) > REMEMBERED_PROMPTS:
                self._recent_prompts.popitem(last=False)
            return self._recent_prompts[key]
