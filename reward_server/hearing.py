"""The device's share of scoring: tokens or audio to transcripts. Models load on first use."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reward_server.asr.recogniser import Recogniser, load_recogniser
from reward_server.audio.features import RECOGNISER_RATE
from reward_server.audio.resample import resample, resampled_length
from reward_server.batching import padded_batches
from reward_server.catalog import codec_folder, recogniser_folder
from reward_server.codecs.cosyvoice.decoder import DECODER_FILES, Decoder
from reward_server.devices import choose_backend, usable_devices
from reward_server.records import RowError
from reward_server.recovery import start_isolated
from reward_server.runtime.packing import upload
from reward_server.settings import Settings
from reward_server.voices.build import settings_bank
from reward_server.voicing import Utterance, Voicing

logger = logging.getLogger(__name__)

RECOGNISER_SECONDS = {"cuda": 600, "cpu": 60}  # of padded audio a batch


@dataclass(frozen=True)
class Heard:
    transcript: str
    seconds: float


class Hearing:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.device = torch.device(usable_devices(settings, decoding=False)[0])
        self.backend = choose_backend(settings, self.device)

    @cached_property
    def voicing(self) -> Voicing:
        settings = self._settings
        settings.prompt_source()  # mistakes are found before gigabytes are downloaded
        usable_devices(settings, decoding=True)
        bank = settings_bank(settings)
        folder = codec_folder(settings.model, DECODER_FILES, settings.hub)
        with self._on_device(), torch.random.fork_rng(devices=[]):  # a trainer may share the RNG
            decoder = Decoder.load(folder, settings.flow_steps).to(self.device)
            voicing = Voicing(settings, decoder, bank, self.backend)
        logger.info(
            "Decoding with %s on %s in %s; %s.",
            *(settings.model, self.device, voicing.decoding.backend, bank.summary()),
        )
        return voicing

    @cached_property
    def recogniser(self) -> Recogniser:
        folder = recogniser_folder(self._settings.recogniser, self._settings.hub)
        with self._on_device(), torch.random.fork_rng(devices=[]):
            recogniser = load_recogniser(folder, self.device, half=self.backend != "fp32")
        logger.info("Recognising with %s on %s.", self._settings.recogniser, self.device)
        return recogniser

    def warm_up(self, *, decoder: bool) -> None:
        rate = self.voicing.sample_rate if decoder else RECOGNISER_RATE
        self.transcribe([torch.zeros(rate, device=self.device)], rate)

    def hear_tokens(
        self, utterances: Sequence[Utterance]
    ) -> Iterator[dict[Utterance, Heard | RowError]]:
        """Yield each batch's results while the device is already decoding the next."""
        voicing, _ = self.voicing, self.recogniser  # a failure to load is not a row's

        def start(batch: Sequence[Utterance], exact: bool) -> Callable[[], list[Heard | None]]:
            with self._on_device():
                audio = voicing.decode(batch, exact=exact)
            return lambda: self.transcribe(audio, voicing.sample_rate, exact)

        heard: dict[Utterance, Heard | RowError] = {}
        for batch in voicing.batches(utterances):
            finish = start_isolated(start, batch)
            yield heard
            heard = dict(zip(batch, finish(), strict=True))
        yield heard

    def hear_audio(self, clips: Sequence[np.ndarray]) -> list[Heard | RowError]:
        """Clips are mono float32 at 16 kHz."""
        _ = self.recogniser

        def start(batch: Sequence[np.ndarray], exact: bool) -> Callable[[], list[Heard | None]]:
            audio = [upload(clip, self.device) for clip in batch]
            return lambda: self.transcribe(audio, RECOGNISER_RATE, exact)

        return start_isolated(start, clips)()

    def speak(self, utterances: Sequence[Utterance]) -> dict[Utterance, np.ndarray]:
        with self._on_device():
            return {
                utterance: waveform.cpu().numpy()
                for batch in self.voicing.batches(utterances)
                for utterance, waveform in zip(batch, self.voicing.decode(batch), strict=True)
            }

    @torch.inference_mode()
    def transcribe(
        self, audio: Sequence[Tensor], rate: int, exact: bool = False
    ) -> list[Heard | None]:
        """None marks a row whose numbers were not finite."""
        heard: list[Heard | None] = [None] * len(audio)
        budget = RECOGNISER_SECONDS[self.device.type] * rate
        for rows in padded_batches([len(clip) for clip in audio], budget):
            padded = pad_sequence([audio[row] for row in rows], batch_first=True)
            finite = padded.isfinite().all(dim=1)
            clips = [
                clip[: resampled_length(len(audio[row]), rate, RECOGNISER_RATE)]
                for row, clip in zip(rows, resample(padded, rate, RECOGNISER_RATE), strict=True)
            ]
            with self._on_device():
                texts = self.recogniser.transcribe(clips, exact=exact)
            for row, text, sound in zip(rows, texts, finite.tolist(), strict=True):
                if sound and text is not None:
                    heard[row] = Heard(text, len(audio[row]) / rate)
        return heard

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current GPU, whichever holds the tensors."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
