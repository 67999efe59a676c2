"""Scorer: the one path from rollouts to rewards, for the server, commands and trainer alike."""

from __future__ import annotations

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from reward_server.asr.custom import GivenObject
from reward_server.asr.lineup import Lineup
from reward_server.asr.recogniser import UNTOLD
from reward_server.asr.transcription import Transcription
from reward_server.audio.io import SPEECH_RATE, prompt_content, read_speech, rollout_audio
from reward_server.errors import InputError, MissingExtraError, RewardChangedError, explain_missing
from reward_server.families.catalog import check_model, model_family
from reward_server.families.family import Family
from reward_server.files.fingerprint import Fingerprint
from reward_server.limits import check_rollout
from reward_server.records import Rollout, RowError, Score, language_code
from reward_server.rewards.config import RewardConfig, load_reward
from reward_server.rewards.lowest import lowest_score
from reward_server.rewards.reward import Reward
from reward_server.rewards.terms.term import HeardRow
from reward_server.runtime.heartbeat import beat, loading
from reward_server.runtime.meter import Meter
from reward_server.runtime.recovery import PendingResults, start_in_parts
from reward_server.runtime.spare_time import Job, in_spare_time
from reward_server.scoring.fingerprints import FILE_PARTS, settings_fingerprint
from reward_server.scoring.panel import OWN_TRANSCRIPT, Heard, Listening, Panel
from reward_server.scoring.shortcut_files import with_shortcuts_read
from reward_server.scoring.term_networks import LoadedNetworks
from reward_server.settings import Settings, family_file
from reward_server.text.language import UNDETERMINED

if TYPE_CHECKING:
    from reward_server.families.prompt import PromptEncoder
    from reward_server.runtime.devices import Hardware
    from reward_server.scoring.token2wav import Token2Wav, Utterance
    from reward_server.scoring.transcriber import Transcriber
    from reward_server.voices.bank import Voice, VoiceBank
    from reward_server.voices.own_prompts import OwnPrompts

logger = logging.getLogger(__name__)

_Result = tuple[int, Heard | RowError, str | None]  # a row, what was heard, and its voice


@dataclass(frozen=True)
class ScorerSnapshot:
    """All that a Scorer has read from files, but for weights and custom terms. It can be pickled.

    Those are loaded again and checked by the fingerprint.
    """

    config: RewardConfig
    loaded_at: float  # when the custom terms were loaded
    bank: VoiceBank | None  # None until the decoder has loaded
    fingerprint: Fingerprint


class Scorer:
    """Scores rollouts in this process.

    It owns three stages and hands each one's output to the next: `Token2Wav` turns tokens into
    audio, `Panel` turns audio into text, and `Reward` turns that into a score. A model
    loads when a row first needs it, so scoring transcripts does not even import torch.

    `options` are the scoring flags of `reward-server`, with underscores. `asr` may also be a
    recogniser of your own, or a list of those and of names. Calls from several threads take turns.
    """

    def __init__(self, model: str = Settings.model, **options: Any) -> None:
        if "voices" in options and str(options.get("prompts")).endswith(".safetensors"):
            raise InputError("voices has no effect on a voice bank, which is read whole.")
        options["asr"], given = _name_objects(options.get("asr"))
        self._set_up(Settings(model, **options), None, given)

    def _set_up(
        self, settings: Settings, snapshot: ScorerSnapshot | None, given: Mapping[str, GivenObject]
    ) -> None:
        self.settings = settings = with_shortcuts_read(settings)
        self._usual_recogniser = settings.recogniser  # which may take reading the model's folder
        self.meter = Meter()
        self._lock = threading.Lock()
        self._reward_config = snapshot.config if snapshot else load_reward(settings.reward)
        loaded_at = snapshot.loaded_at if snapshot else None
        self._reward = Reward(self._reward_config, loaded_at, lambda: self._family.tags)
        self._bank = snapshot.bank if snapshot else None
        self._fingerprint = snapshot.fingerprint if snapshot else Fingerprint()
        self.panel = Panel(
            Lineup(settings, given, self._reward.code.loaded_at),
            self._reward_config,
            lambda: self.hardware,
            partial(self._loading, "recogniser"),
            self.meter,
        )
        # A family file's codec takes no voice, and has no network that tells one from another.
        self._has_speaker_network = not family_file(settings.model)
        self._tells_voices = self._has_speaker_network or self._reward_config.terms.speaker.model
        if "speaker" in self._reward_config.measured_terms() and not self._tells_voices:
            raise InputError(
                f"{settings.model} has no speaker network for the speaker term. Name one in the "
                "reward file, as terms.speaker.model."
            )
        self.term_networks = LoadedNetworks(
            lambda: self.hardware,
            lambda: self._speaker_encoder,
            self._reward_config.terms.speaker.model,
            settings.hub,
        )
        self._fix(self._reward.fingerprint(settings.hub) | settings_fingerprint(settings))

    @classmethod
    def from_settings(cls, settings: Settings) -> Scorer:
        return cls.from_snapshot(settings, None)

    @classmethod
    def from_snapshot(cls, settings: Settings, snapshot: ScorerSnapshot | None) -> Scorer:
        """Make a Scorer that gives the rewards of the one that took the snapshot, or else raises.

        Only the hardware may differ between their settings.
        """
        scorer = cls.__new__(cls)
        scorer._set_up(settings, snapshot, {})
        return scorer

    def snapshot(self) -> ScorerSnapshot:
        return ScorerSnapshot(
            self._reward_config, self._reward.code.loaded_at, self._bank, self._fingerprint
        )

    def fingerprint(self, parts: Collection[str] = FILE_PARTS) -> Fingerprint:
        """Describe everything that decides this Scorer's rewards.

        Three parts take reading files, and perhaps a download: `voices`, `decoder` and
        `recogniser`. Each is included if it is among `parts`, or has been read already. A part
        never changes afterwards: loading from files that have changed raises `RewardChangedError`.
        """
        for name in FILE_PARTS:
            if name in parts and name not in self._fingerprint.parts:
                with loading():
                    self._fix(self._read_parts([name]))
        return self._fingerprint

    def _read_parts(self, names: Iterable[str]) -> Fingerprint:
        # Our own lineup has the user's objects, and has run the user's code only once.
        describe = FILE_PARTS | {"recogniser": lambda _: self.panel.lineup.digests()}
        return Fingerprint({name: describe[name](self.settings) for name in names})

    @cached_property
    def hardware(self) -> Hardware:
        with explain_missing("scorer"):
            from reward_server.runtime.devices import Hardware
        return Hardware.choose(self.settings, needs_decoder=False)

    @cached_property
    def token2wav(self) -> Token2Wav:
        with explain_missing("scorer"):
            from reward_server.runtime.devices import on_device, usable_devices
            from reward_server.scoring.token2wav import Token2Wav
            from reward_server.voices.build import load_voice_bank
        # These raise on a mistake, which is better found before a large download.
        check_model(self.settings.model)
        self.settings.prompt_source()
        usable_devices(self.settings, needs_decoder=True)
        hardware = self.hardware

        if self._bank is None:
            with self._loading("voices", "decoder"), on_device(hardware.device):
                bank = load_voice_bank(self.settings, hardware.device)
            self._bank = bank
        with self._loading("decoder"):
            return Token2Wav.load(self.settings, hardware, self._bank)

    @property
    def transcriber(self) -> Transcriber:
        """That of the first recogniser. A benchmark may put its own in its place."""
        return self.panel.transcriber(self.panel.lineup.named[0])

    @transcriber.setter
    def transcriber(self, transcriber: Transcriber) -> None:
        self.panel.transcribers[self.panel.lineup.named[0].name] = transcriber

    @cached_property
    def prompt_encoder(self) -> PromptEncoder:
        """The networks that turn a recording into speech tokens and a speaker vector."""
        with explain_missing("scorer"):
            from reward_server.families.catalog import load_encoder
        return load_encoder(self.settings, self.hardware.device)

    @cached_property
    def _speaker_encoder(self) -> PromptEncoder:
        """The prompt encoder, once the networks that the speaker term needs have loaded."""
        import torch

        with self._loading("decoder"):
            encoder = self.prompt_encoder
            if self._has_speaker_network and not self._family.has_own_voices:
                tone = torch.arange(SPEECH_RATE, device=self.hardware.device).sin()
                encoder.speaker_vectors([tone])
        return encoder

    @cached_property
    def _own_prompts(self) -> OwnPrompts:
        from reward_server.voices.own_prompts import OwnPrompts

        return OwnPrompts(self._speaker_encoder, stores=False)

    @contextmanager
    def _loading(self, *parts: str) -> Iterator[None]:
        """Make sure that what the block loads is what these parts of the fingerprint describe."""
        with loading():
            before = self._read_parts(parts)
            self._refuse_changes(self._fingerprint, before)
            yield
            self._refuse_changes(before, self._read_parts(parts))
        self._fix(before)

    def _fix(self, parts: Fingerprint) -> None:
        self._refuse_changes(self._fingerprint, parts)
        self._fingerprint |= parts

    @staticmethod
    def _refuse_changes(earlier: Fingerprint, later: Fingerprint) -> None:
        if changes := earlier.changes(later):
            raise RewardChangedError(
                f"The reward's files have changed since scoring began ({changes}). "
                "Put them back, or start again to use the new ones."
            )

    def warm_up(self, *, decoder: bool = True) -> None:
        """Load the models and compile their kernels now, rather than in the first call."""
        with self._lock:
            rate = self.token2wav.sample_rate if decoder else SPEECH_RATE
            self.panel.warm_up(rate)
            measured = self._reward_config.measured_terms()
            if decoder and "speaker" in measured:
                _ = self.term_networks.speaker
            if self._reward_config.weights.quality:
                _ = self.term_networks.dnsmos
            self._reward.measure([], self.term_networks)  # This makes the users' classes.

    def score(self, rollouts: Iterable[Rollout]) -> list[Score]:
        """Return one score for each rollout, in order.

        A row that cannot be scored says so in its status, and does not affect the others.
        """
        with self._lock:
            return self._score(list(rollouts))

    def transcribe(
        self,
        clips: Iterable[np.ndarray],
        language: str | None = None,
        *,
        sample_rate: int | None = None,
    ) -> list[str | None]:
        """Transcribe mono clips, which are taken to be at 16 kHz unless `sample_rate` is given.

        With no language, the recogniser detects each clip's. A clip on which it fails gives None.
        Of several recognisers, the first that knows the language is used.
        """
        language = language_code(language or UNTOLD) or UNTOLD
        with self._lock:
            name = self._recognisers_of(language, language)[0]
            listening = Listening(language, (name,))
            recordings = [(read_speech(clip, sample_rate), listening) for clip in clips]
            results = self.panel.hear_recordings(recordings)
        return [None if isinstance(each, RowError) else each[name].transcript for each in results]

    def check_language(self, code: str) -> None:
        """Load what hears texts in this language, or raise `InputError` if nothing can."""
        with self._lock:
            self._recognisers_of(UNTOLD if code == UNDETERMINED else code, code)

    def _recognisers_of(self, told: str, written: str) -> tuple[str, ...]:
        try:
            return self.panel.choose(told, written)
        except RowError as failure:
            raise InputError(failure.score.message) from failure

    def speak(self, rollouts: Iterable[Rollout]) -> tuple[list[np.ndarray | None], int]:
        """Return the audio on which each rollout is scored, and the sample rate.

        A rollout whose tokens cannot be decoded gives None.
        """
        with self._lock:
            utterances: list[Utterance | None] = []
            for rollout in rollouts:
                try:
                    utterances.append(self._utterance(rollout, "zh"))
                except RowError:
                    utterances.append(None)
            distinct = list(dict.fromkeys(filter(None, utterances)))
            audio = self.token2wav.decode_to_host(distinct)
            waveforms = [audio[utterance] if utterance else None for utterance in utterances]
            return waveforms, self.token2wav.sample_rate

    def _score(self, rollouts: Sequence[Rollout]) -> list[Score]:
        # A row enters at the stage that its form calls for: a transcript at the reward, audio at
        # the panel, and tokens at the decoder.
        scores: dict[int, Score] = {}
        transcripts: dict[int, Heard | RowError] = {}
        recordings: dict[int, tuple[np.ndarray, Listening]] = {}
        rows_by_utterance: defaultdict[Utterance, list[int]] = defaultdict(list)
        unheard: dict[tuple[str, str], Score] = {}  # so that a call tries a failed download once
        jobs: list[Job] = []  # for the host, which can wait until the device is decoding

        def read_text(row: int) -> None:
            """A fault of the text replaces any of the tokens, which would be the policy's."""
            try:
                with self.meter.timing("text"), _failing_alone("Reading the row"):
                    self._reward.read_text(rollouts[row])
            except RowError as failure:
                scores[row] = failure.score

        def choose(languages: tuple[str, str]) -> tuple[str, ...]:
            if failed := unheard.get(languages):
                raise RowError(failed.status, str(failed.message), failed.cause)
            try:
                return self.panel.choose(*languages)
            except RowError as failure:
                unheard[languages] = failure.score
                raise

        for row, rollout in enumerate(rollouts):
            try:
                with _failing_alone("Reading the row"):
                    check_rollout(rollout)
                    languages = self._reward.languages(rollout)
                    if rollout.audio is not None or rollout.transcript is not None:
                        self._reward.read_text(rollout)
                if rollout.audio is not None:
                    with _failing_alone("Reading the audio"):
                        samples = rollout_audio(rollout.audio, rollout.sample_rate)
                    if rollout.transcript is None:
                        listening = Listening(languages[0], choose(languages), rollout.text)
                    else:
                        listening = Listening(languages[0], (OWN_TRANSCRIPT,), rollout.transcript)
                    recordings[row] = samples, listening
                elif rollout.transcript is not None:
                    transcripts[row] = {OWN_TRANSCRIPT: Transcription(rollout.transcript)}
                else:
                    jobs.append(partial(read_text, row))
                    utterance = self._utterance(rollout, languages[0])
                    rows_by_utterance[replace(utterance, recognisers=choose(languages))].append(row)
            except RowError as failure:
                scores[row] = failure.score

        def finish(row: int, heard: Mapping[str, HeardRow]) -> None:
            scores[row] = self._score_row(heard)

        def measure(results: Iterable[_Result]) -> list[Job]:
            """Run a batch's terms on the device, and return the work that is left for the host."""
            heard = {}
            for row, result, voice in results:
                try:
                    if row not in scores:
                        heard[row] = self._heard_rows(rollouts[row], result, voice)
                except RowError as failure:
                    scores[row] = failure.score
            self._measure([each for by_name in heard.values() for each in by_name.values()])
            return [partial(finish, *pair) for pair in heard.items()]

        heard_recordings = {}
        if recordings:
            results = self.panel.hear_recordings(list(recordings.values()))
            heard_recordings = dict(zip(recordings, results, strict=True))
        for given in (transcripts, heard_recordings):
            for job in measure((row, each, rollouts[row].voice) for row, each in given.items()):
                job()
        if rows_by_utterance:
            jobs = self._decode_and_transcribe(rows_by_utterance, measure, jobs)
        for job in jobs:
            job()
        return [scores[row] for row in range(len(rollouts))]

    def _utterance(self, rollout: Rollout, language: str) -> Utterance:
        vocabulary = self._family.vocabulary
        with _failing_alone("Reading the tokens"):
            speech = vocabulary.speech(vocabulary.ids(rollout), self.settings.max_tokens)
        token2wav = self.token2wav
        own_voice = self._own_voice(rollout)
        with _failing_alone("Choosing the voice"):
            return token2wav.utterance(rollout, speech, language, own_voice)

    def _own_voice(self, rollout: Rollout) -> Voice | None:
        if rollout.prompt_audio is None:
            return None
        own_prompts = self._own_prompts
        beat()
        with _failing_alone("Encoding the prompt"):
            try:
                return own_prompts.voice(prompt_content(rollout.prompt_audio))
            except InputError as reason:
                message = f"Cannot use the row's prompt: {reason}."
                raise RowError("error", message, cause="input") from reason

    @property
    def _decoder_takes_voices(self) -> bool:
        return self._has_speaker_network and self._family.decoder_takes_voices

    @cached_property
    def _family(self) -> Family:
        return model_family(self.settings.model, self.settings.hub)

    def _decode_and_transcribe(
        self,
        rows_by_utterance: Mapping[Utterance, Sequence[int]],
        measure: Callable[[Iterable[_Result]], list[Job]],
        jobs: list[Job],
    ) -> list[Job]:
        """Run `jobs` while the device decodes a batch, and the jobs that it leaves during the next.

        Return those of the last batch.
        """
        token2wav = self.token2wav

        def start(batch: Sequence[Utterance], exact: bool) -> PendingResults[Heard | RowError]:
            self.meter.usage.batches[len(batch)] += 1
            with self.meter.timing("decode", token2wav.device):
                audio = token2wav.decode(batch, exact=exact)
            listenings = [Listening(each.language, each.recognisers, each.text) for each in batch]
            return partial(self.panel.hear, audio, token2wav.sample_rate, listenings, exact)

        for batch in token2wav.batches(list(rows_by_utterance), small_last=True):
            with in_spare_time(jobs):
                parts = start_in_parts(start, batch)
            jobs = []
            for part in parts:
                for job in jobs:  # These hold the audio of the part before.
                    job()
                jobs = measure(
                    (row, result, utterance.bank_voice)
                    for utterance, result in part
                    for row in rows_by_utterance[utterance]
                )
        return jobs

    def _heard_rows(
        self, rollout: Rollout, result: Heard | RowError, voice: str | None
    ) -> dict[str, HeardRow]:
        """Each recogniser's transcript is scored as if it were the only one."""
        if isinstance(result, RowError):
            raise result
        return {name: self._heard_row(rollout, each, voice) for name, each in result.items()}

    def _heard_row(self, rollout: Rollout, result: Transcription, voice: str | None) -> HeardRow:
        row = self._reward.row(rollout, result, voice)
        if result.speech is None or not (
            self._tells_voices and self._reward.needs_speaker(rollout)
        ):
            return row
        if own_voice := self._own_voice(rollout):
            name, prompt = own_voice.name, own_voice.prompt
        elif voice is not None and (self._decoder_takes_voices or rollout.voice):
            name, prompt = voice, self.token2wav.prompt(voice)
        else:
            return row
        if not len(prompt.tokens) and not self._decoder_takes_voices:  # It is only a name.
            return row
        row.speaker = self.term_networks.voice_vector(
            name, prompt, lambda prompt: self.token2wav.voice_audio(prompt)
        )
        return row

    def _measure(self, rows: Sequence[HeardRow]) -> None:
        if not rows:
            return
        speech = rows[0].transcription.speech
        if speech is None:
            self._reward.measure(rows, self.term_networks)
            return
        from reward_server.runtime.devices import on_device

        with on_device(speech.device), self.meter.timing("terms", speech.device):
            self._reward.measure(rows, self.term_networks)

    def _score_row(self, heard: Mapping[str, HeardRow]) -> Score:
        try:
            with self.meter.timing("text"), _failing_alone("Computing the reward"):
                scores = {name: self._reward.score(row) for name, row in heard.items()}
        except RowError as failure:
            return failure.score
        # A score names its recognisers unless they go without saying.
        if only := scores.get(OWN_TRANSCRIPT) or scores.get(self._usual_recogniser):
            return only
        return lowest_score(scores)


def _name_objects(asr: Any) -> tuple[str | None, dict[str, GivenObject]]:
    """Return `asr` as a setting, and the user's objects by the names that they have in it."""
    if asr is None:
        return None, {}
    names, given = [], {}
    for entry in asr if isinstance(asr, list | tuple) else [asr]:
        if isinstance(entry, str | os.PathLike):
            names.append(os.fspath(entry))
            continue
        source = GivenObject(entry)
        if source.name in given:
            source.name += f" {len(names) + 1}"
        given[source.name] = source
        names.append(source.name)
    return ",".join(names), given


@contextmanager
def _failing_alone(work: str) -> Iterator[None]:
    """Turn any exception in one row's work into that row's `error`, which has no reward.

    Models are loaded outside the block, since a failure to load is no row's doing.
    """
    try:
        yield
    except (RowError, MissingExtraError, RewardChangedError):
        raise
    except InputError as error:
        raise RowError("error", str(error), cause="input") from error
    except Exception as error:
        logger.debug("The traceback of a row that failed", exc_info=True)
        raise RowError("error", f"{work} failed: {type(error).__name__}: {error}") from error
