"""`training.evaluate`: from its options to a source of speech, a judge and a report."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from reward_server.asr import check_recogniser, judges_only_mandarin, same_recogniser
from reward_server.errors import InputError, SpeechGrpoError
from reward_server.families import check_model, has_speaker_network, local_model
from reward_server.files import EVALUATION_FOLDER, check_output
from reward_server.rewards import load_reward
from reward_server.scoring import scorer_inputs
from reward_server.settings import Settings
from training.api.options import EvaluationOptions
from training.evaluation import folder as folders
from training.evaluation.error_files import write_error_files
from training.evaluation.judge import LocalJudge, reward_judge_warning
from training.evaluation.sets import EVERY_PART, EvaluationSet
from training.evaluation.sources.speech import Attempt, SpeechSource
from training.evaluation.sources.stored import OwnSpeech, StoredSpeech
from training.evaluation.statistics.figures import Evaluation
from training.policy.origin import Origin
from training.recipe.judge import OTHER_LANGUAGES_JUDGE, OTHER_LANGUAGES_SHARE
from training.report.summary import EvaluationResult, write_outputs

_BASELINE_FOLDER = "baseline"  # within the output
_PARAFORMER_WARNING = "Paraformer is for Chinese. The benchmarks judge English by Whisper."


class _Baseline(NamedTuple):
    model: str
    name: str  # for people


def evaluate(
    source: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any
) -> EvaluationResult:
    """Speak the texts of the corpus `source`, judge the speech, and write the folder `output`.

    The keywords are the flags of `speech-grpo evaluate`, as in `model="mini", top_k=5`. `reward`
    may also be a dictionary. The same call resumes one that was stopped.
    """
    folder = Path(output).expanduser()
    return _Evaluator(os.fspath(source), folder, EvaluationOptions.of(options)).run()


class _Evaluator:
    """One call of `evaluate`. Making it checks the names and reads the set, and loads no model."""

    def __init__(self, corpus: str, output: Path, options: EvaluationOptions) -> None:
        self._output = output
        self._options = options
        given = options.settings
        # With --url, --model names one of the server's, and has no bearing on the judge.
        self._origin = origin = Origin.of(Settings.model if options.url else given.model)
        asr = options.asr or Settings(origin.base).preset.judge
        self._settings = replace(given, model=origin.base, asr=asr)
        self._baseline = self._chosen_baseline()
        self._check_names()
        check_output(output, EVALUATION_FOLDER, itertools.chain([corpus], self._named_inputs()))
        if self._baseline:
            check_output(output / _BASELINE_FOLDER, EVALUATION_FOLDER)

        self._defaults = folders.stored_defaults(output)
        self._items = EvaluationSet(corpus, options.limit, options.reading, self._used_columns())
        if not options.asr:
            self._settings = replace(self._settings, asr=self._default_recogniser())

    def run(self) -> EvaluationResult:
        if source := self._source_without_policy():
            evaluations = [self._evaluate(source, self._checked_judge(source), self._output)]
        else:
            evaluations = self._evaluate_policies()
        curves = None
        if self._origin.run and (self._origin.run / "reward.png").is_file():
            curves = self._origin.run / "reward.png"
        title = f"Evaluation on {self._items.source}"
        return write_outputs(self._output, title, evaluations, self._options.verdict_on, curves)

    def _chosen_baseline(self) -> _Baseline | None:
        named = self._options.baseline
        if self._options.audio or named == "none":
            return None
        if named:
            return _Baseline(named, f"baseline {_policy_name(named)}")
        if self._origin.run:
            return _Baseline(str(self._origin.run / "initial_policy"), "the initial policy")
        return None

    def _check_names(self) -> None:
        """Raise for a model or reward that is mistyped or unfinished. This downloads nothing."""
        baselines = [Origin.of(self._baseline.model)] if self._baseline else []
        for policy in (self._origin, *baselines):
            policy.check_stands_alone()
            check_model(policy.base)
        if self._options.speaker_model and self._speaker_model:
            check_model(self._speaker_model)
        check_recogniser(self._settings.recogniser)
        load_reward(self._settings.reward)

    def _named_inputs(self) -> Iterator[str | Path | None]:
        """Yield the files and folders that the options name, and the clips of --prompts."""
        yield self._options.audio
        yield from scorer_inputs(self._settings)
        if self._origin.form != "released":  # That is its own base, which the settings name.
            yield self._origin.path
        if self._baseline:
            yield local_model(self._baseline.model)
        if self._speaker_model:
            yield local_model(self._speaker_model)

    @property
    def _speaker_model(self) -> str | None:
        model, hub = self._options.speaker_model, self._settings.hub
        if model and not has_speaker_network(model, hub):
            raise InputError(f"{model} has no speaker network. Try --speaker-model cosyvoice2.")
        if not model and has_speaker_network(self._settings.model, hub):
            model = self._settings.model
        return None if model == "none" else model

    def _used_columns(self) -> set[str]:
        used = set(EVERY_PART)
        if not load_reward(self._settings.reward).reads_fields:
            used.remove("fields")
        if self._options.audio:
            used -= {"instruction", "voice"}
        return used

    def _default_recogniser(self) -> str:
        recogniser, items = self._settings.recogniser, self._items
        is_mandarin = items.non_mandarin_texts <= OTHER_LANGUAGES_SHARE * items.size
        if judges_only_mandarin(recogniser) and not is_mandarin:
            return self._defaults.get("asr", OTHER_LANGUAGES_JUDGE)
        return recogniser

    def _source_without_policy(self) -> SpeechSource | None:
        options, items = self._options, self._items
        if options.url:
            from training.evaluation.sources.route import Route, RouteSpeech

            route = Route(
                options.url,
                fields={"model": options.model, "voice": options.voice, **(options.fields or {})},
                stream=options.stream,
                sample_rate=options.sample_rate,
                clone=not (options.voice or options.text_only),
                concurrency=options.concurrency,
                timeout=options.timeout,
            )
            first = Attempt(next(iter(items)), 0)
            return RouteSpeech(route, options.samples, options.seed, first)
        if options.audio:
            return StoredSpeech(Path(options.audio).expanduser(), items)
        if options.model or not items.has_own_speech:
            return None
        # A corpus's recordings are judged too, unless there are voices to speak its texts in.
        has_voices = self._settings.prompts or items.has_prompts
        if has_voices and not (items.has_speech_columns or options.reading.audio_column):
            return None
        options.refuse_speaking("without --model, since the set brings its own speech")
        return OwnSpeech(items)

    def _evaluate_policies(self) -> list[Evaluation]:
        """Return the baseline's evaluation, if there is a baseline, and then the model's."""
        options, settings, items = self._options, self._settings, self._items
        if items.needs_voices:
            settings.prompt_source()  # This raises if there are no voices to speak in.
        from training.evaluation.sources.policy import PolicySpeech, Speaking

        speaking = Speaking(
            options.sampler(self._defaults.get("sampler", "served")),
            options.samples,
            zero_shot=not options.text_only,
            text_frontend=not options.no_text_frontend,
        )
        model = options.model or Settings.model
        source = PolicySpeech(model, _policy_name(model), settings, speaking, items)
        judge = self._checked_judge(source)
        warnings = []
        if same_recogniser(settings.recogniser, self._origin.reward_recogniser()):
            warnings.append(reward_judge_warning(settings.recogniser))
        if self._baseline is None:
            return [self._evaluate(source, judge, self._output, *warnings)]

        # The baseline's folder is inside the model's, so it is filled second. It is checked first.
        baseline = PolicySpeech(*self._baseline, settings, speaking, items)
        baseline_folder = self._output / _BASELINE_FOLDER
        folders.checked_fingerprint(items, source, judge, self._output)
        folders.checked_fingerprint(items, baseline, judge, baseline_folder)
        evaluation = self._evaluate(source, judge, self._output, *warnings)
        del source  # This frees the device's memory for the baseline.
        return [self._evaluate(baseline, judge, baseline_folder, *warnings), evaluation]

    def _checked_judge(self, source: SpeechSource) -> LocalJudge:
        """Set up the judge, and make the checks that need the set. Nothing is downloaded."""
        files = itertools.chain(self._items.prompt_files(), source.input_files())
        check_output(self._output, EVALUATION_FOLDER, files)

        judge = LocalJudge(self._settings, self._speaker_model, self._items, source)
        if self._options.verdict_on == "similarity" and not judge.measures_similarity:
            raise InputError(
                "--verdict-on is similarity, which is not measured here. It needs audio in the "
                "voices of the set's prompts or of a policy's --prompts, and a --speaker-model "
                "for them."
            )
        if source.gives_audio and not folders.is_finished(self._output):
            from reward_server.runtime import Hardware

            # This raises if there is none.
            Hardware.choose(self._settings, needs_decoder=source.needs_decoder)
        self._options.check_against(
            self._items,
            transcribes=source.gives_audio,
            measures_similarity=judge.measures_similarity,
        )
        return judge

    def _evaluate(
        self, source: SpeechSource, judge: LocalJudge, folder: Path, *warnings: str
    ) -> Evaluation:
        if judges_only_mandarin(judge.recogniser) and self._items.non_mandarin_texts:
            warnings += (_PARAFORMER_WARNING,)
        evaluation = folders.evaluate(self._items, source, judge, list(warnings), folder)
        if reason := folders.why_no_figures(evaluation):
            raise SpeechGrpoError(
                f"{reason} {folder / folders.UTTERANCES_FILE} gives each one's cause. The same "
                "command tries them again. If you change an input, give --output a new folder."
            )
        write_error_files(evaluation, folder)
        return evaluation


def _policy_name(model: str) -> str:
    name, origin = Path(model).name or model, Origin.of(model)
    return f"{name} at step {origin.step}" if origin.later_checkpoint else name
