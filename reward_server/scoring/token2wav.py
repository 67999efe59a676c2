"""Token2Wav: speech tokens to audio, in a voice drawn from the bank."""

from __future__ import annotations

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from reward_server.audio.io import SPEECH_RATE
from reward_server.audio.resample import resample
from reward_server.families.catalog import load_decoder
from reward_server.families.decoder import Decoder
from reward_server.families.prompt import Prompt
from reward_server.families.runner import DecoderRunner
from reward_server.families.tokens import SpeechTokens
from reward_server.records import Rollout, RowError
from reward_server.runtime.batching import packed_batches
from reward_server.runtime.devices import Hardware, check_shortcuts, on_device
from reward_server.settings import Settings, Shortcuts
from reward_server.voices.bank import Voice, VoiceBank

logger = logging.getLogger(__name__)

BUNDLE_TOKENS = 4000  # Rows that share a prompt are kept in one batch, up to this many tokens.
KEPT_VARIANTS = 16


@dataclass(frozen=True)
class Utterance:
    """Everything that decides a rollout's audio and transcript. Equal ones are decoded once."""

    codes: tuple[int, ...]
    voice: str
    noise_seed: int
    language: str  # for the recogniser to listen for
    speaker: tuple[int, ...] = ()  # tokens of a speaker that the policy made up, if it did
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    # If the row brought its own, which `voice` then names by its content.
    own_prompt: Prompt | None = field(default=None, compare=False)
    text: str = field(default="", compare=False)  # a recogniser's draft, which decides nothing
    recognisers: tuple[str, ...] = ()  # the names of those that are to hear it

    @property
    def bank_voice(self) -> str | None:
        """The voice that it imitates, unless it has a speaker or a prompt of its own."""
        return None if self.speaker or self.own_prompt else self.voice


class _Variant(NamedTuple):
    """The decoder and the prompts for one set of shortcuts. All variants share their weights."""

    runner: DecoderRunner
    prompts: dict[str, Prompt]

    def prompt_of(self, utterance: Utterance) -> Prompt:
        return utterance.own_prompt or self.prompts[utterance.voice]


class Token2Wav:
    """Chooses each rollout's voice and noise, and decodes rollouts in batches."""

    def __init__(self, settings: Settings, decoder: Decoder, bank: VoiceBank, backend: str) -> None:
        self._settings = settings
        self.sample_rate = decoder.sample_rate
        self.device = decoder.device
        self._shortcuts = shortcuts = settings.given_shortcuts
        self._whole_prompts = {voice.name: voice.prompt.to(self.device) for voice in bank.voices}
        self._voice_names = list(self._whole_prompts)
        self.prompts = self._prompts_for(shortcuts, decoder)
        probe = self.prompts[self._voice_names[0]]
        self.runner = DecoderRunner(decoder.with_shortcuts(shortcuts), backend, probe)
        check_shortcuts(self.runner.backend, shortcuts, self.device)  # `auto` may have chosen fp32.
        self._other_variant = lru_cache(KEPT_VARIANTS)(self._make_variant)
        # Rows share a prompt's work only if they have the very same object.
        self._own_prompts: WeakValueDictionary[tuple, Prompt] = WeakValueDictionary()

    @classmethod
    def load(cls, settings: Settings, hardware: Hardware, bank: VoiceBank) -> Token2Wav:
        """Load the decoder that the settings name."""
        device = hardware.device
        with on_device(device):
            token2wav = cls(settings, load_decoder(settings, device), bank, hardware.backend)
        logger.info(
            "Decoding with %s on %s in %s; %s.",
            settings.model,
            device,
            token2wav.runner.backend,
            bank.summary(),
        )
        return token2wav

    def utterance(
        self, rollout: Rollout, speech: SpeechTokens, language: str, own_voice: Voice | None = None
    ) -> Utterance:
        """Draw the voice and the noise from a hash, so that neither depends on order or batch."""
        seed = self._settings.seed if rollout.seed is None else int(rollout.seed)
        group = rollout.text if rollout.group in (None, "") else str(rollout.group)
        own_codes = speech.codes if self._settings.voice_per == "rollout" else ()
        digest = hashlib.sha256(ascii((seed, group, own_codes)).encode()).digest()

        noise_seed = int.from_bytes(digest[8:12], "big")
        shortcuts = rollout.shortcuts or self._shortcuts
        variant = self._variant(shortcuts)  # This raises if the decoder has no such shortcut.
        own_prompt = None
        if own_voice is None:
            drawn = self._voice_names[int.from_bytes(digest[:8], "big") % len(self._voice_names)]
            voice = rollout.voice or drawn
            self._check_voice(voice)
        else:
            voice = own_voice.name
            own_prompt = self._own_prompts.get((voice, shortcuts))
            if own_prompt is None:
                own_prompt = _cut(own_voice.prompt.to(self.device), shortcuts, variant.runner.exact)
                self._own_prompts[voice, shortcuts] = own_prompt
        return Utterance(
            speech.codes,
            voice,
            noise_seed,
            language,
            speech.speaker,
            shortcuts,
            own_prompt,
            rollout.text,
        )

    def prompt(self, voice: str) -> Prompt:
        self._check_voice(voice)
        return self._whole_prompts[voice]

    def voice_audio(self, prompt: Prompt) -> Tensor:
        """Return a prompt as 16 kHz audio: its mel vocoded or, if it has none, its own tokens."""
        decoder, prompt = self.runner.exact, prompt.to(self.device)
        with on_device(self.device), torch.inference_mode():
            frames = (
                [prompt.mel]
                if len(prompt.mel)
                else decoder.frames([prompt.tokens.tolist()], [prompt])
            )
            (audio,) = decoder.vocode(frames, [0])
            return resample(audio, self.sample_rate, SPEECH_RATE)

    def batches(
        self, utterances: Sequence[Utterance], *, small_last: bool = False
    ) -> list[list[Utterance]]:
        """Split utterances into batches that fill the device, each with one set of shortcuts."""
        by_shortcuts = defaultdict(list)
        for utterance in utterances:
            by_shortcuts[utterance.shortcuts].append(utterance)
        batches = []
        for shortcuts, alike in by_shortcuts.items():
            variant = self._variant(shortcuts)
            bundles = _bundles(alike, variant)
            costs = [_cost(bundle, variant) for bundle in bundles]
            # No CUDA graph shares prompts, so a small batch that does would only be slow.
            is_last_small = small_last and not shortcuts.shared_prompts
            for numbers in variant.runner.batches(costs, small_last=is_last_small):
                batches.append([utterance for number in numbers for utterance in bundles[number]])
        return batches

    def inputs(
        self, batch: Sequence[Utterance]
    ) -> tuple[list[tuple[int, ...]], list[Prompt], list[int]]:
        """Return a decoder's arguments for the batch: tokens, prompts and noise seeds."""
        tokens = [utterance.codes for utterance in batch]
        variant = self._variant(batch[0].shortcuts)
        prompts = [variant.prompt_of(each).with_speaker(each.speaker) for each in batch]
        return tokens, prompts, [utterance.noise_seed for utterance in batch]

    def decode(self, batch: Sequence[Utterance], *, exact: bool = False) -> list[Tensor]:
        """Queue one batch on the device, in fp32 if `exact`, and return its waveforms there."""
        logger.debug("Decoding a batch of %d rollouts", len(batch))
        with on_device(self.device):
            return self._variant(batch[0].shortcuts).runner(*self.inputs(batch), exact=exact)

    def decode_to_host(self, utterances: Sequence[Utterance]) -> dict[Utterance, np.ndarray]:
        """Decode any number of utterances, and copy their waveforms to the host."""
        waveforms = {}
        for batch in self.batches(utterances):
            for utterance, waveform in zip(batch, self.decode(batch), strict=True):
                waveforms[utterance] = waveform.cpu().numpy()
        return waveforms

    def _variant(self, shortcuts: Shortcuts) -> _Variant:
        if shortcuts == self._shortcuts:
            return _Variant(self.runner, self.prompts)
        return self._other_variant(shortcuts)

    def _make_variant(self, shortcuts: Shortcuts) -> _Variant:
        runner = self.runner.with_shortcuts(shortcuts)
        return _Variant(runner, self._prompts_for(shortcuts, runner.exact))

    def _prompts_for(self, shortcuts: Shortcuts, decoder: Decoder) -> dict[str, Prompt]:
        whole = self._whole_prompts
        return {name: _cut(prompt, shortcuts, decoder) for name, prompt in whole.items()}

    def _check_voice(self, voice: str) -> None:
        if voice not in self.prompts:
            message = f"There is no voice {voice!r}. `reward-server voices` lists the names."
            raise RowError("error", message, cause="input")


def _cut(prompt: Prompt, shortcuts: Shortcuts, decoder: Decoder) -> Prompt:
    if shortcuts.prompt_seconds is None:
        return prompt
    return prompt.ending(round(shortcuts.prompt_seconds * decoder.tokens_a_second))


def _bundles(utterances: Sequence[Utterance], variant: _Variant) -> list[list[Utterance]]:
    """Bundle the utterances that can share work in a batch. Each of the others stands alone."""
    bundles = []
    by_voice = defaultdict(list)
    for utterance in utterances:
        if variant.runner.exact.shared_cost(variant.prompt_of(utterance)):
            by_voice[utterance.voice].append(utterance)
        else:
            bundles.append([utterance])
    for sharing in by_voice.values():
        lengths = [len(utterance.codes) for utterance in sharing]
        for rows in packed_batches(lengths, BUNDLE_TOKENS):
            bundles.append([sharing[row] for row in rows])
    return bundles


def _cost(bundle: Sequence[Utterance], variant: _Variant) -> int:
    decoder, prompt = variant.runner.exact, variant.prompt_of(bundle[0])
    apart = sum(decoder.cost(utterance.codes, prompt) for utterance in bundle)
    return apart - (len(bundle) - 1) * decoder.shared_cost(prompt)
