"""How a Scorer is set up.

Each setting is declared once, as a field of `Settings`. Its check, its command-line flag and its
recipe key all come from that field. This module is light to import, so mistakes are found at once.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Any

from reward_server.errors import InputError

MINI = Path(__file__).parent / "mini"
MINI_VOICES = str(MINI / "voices/voices.tsv")
CHECK_DEFAULTS: dict[str, Any] = {"prompts": MINI_VOICES, "voices": 16}  # of both `check` commands
AUTO = "auto"
OWN_VOICES = "model:voices"  # as prompts: those that a model has without any clip
KEPT_FAMILY_FILE = "family.toml"  # in a policy's folder
PACKAGED_FAMILIES = {
    name: Path(__file__).parent / f"families/from_file/{name}.toml" for name in ("llasa", "orpheus")
}
LONGEST_ROLLOUT = 6750  # tokens: the flow's 15,000 frames of noise, less a 30 s prompt


@dataclass(frozen=True)
class SettingSpec:
    """What a setting means, and which values it takes."""

    kind: type
    help: str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None
    least: float | None = None
    most: float | None = None

    def check(self, name: str, value: Any) -> None:
        if value is None and self.choices is None:
            return
        if self.kind is bool and not isinstance(value, bool):
            raise InputError(f"{name} is {value!r}, but must be True or False.")
        if self.choices is not None and value not in self.choices:
            raise InputError(f"{name} is {value!r}. Choose one of: {', '.join(self.choices)}.")
        if self.least is None:
            return
        is_number = isinstance(value, Real)
        if not is_number or (self.kind is int and value % 1):
            wanted = "a whole number" if self.kind is int else "a number"
            raise InputError(f"{name} is {value!r}, but must be {wanted}.")
        if self.most is None:
            if value < self.least:
                raise InputError(f"{name} is {value}, but must be at least {self.least}.")
        elif not self.least <= value <= self.most:
            raise InputError(f"{name} is {value}; it runs from {self.least} to {self.most}.")


def setting(default: Any, kind: type, help: str, **details: Any) -> Any:
    """Declare a dataclass field that is a setting. `details` are the rest of its `SettingSpec`."""
    return field(default=default, metadata={"spec": SettingSpec(kind, help, **details)})


def setting_specs(settings_class: Any) -> dict[str, SettingSpec]:
    """Return the specification of each field of a dataclass of settings, by name."""
    return {entry.name: entry.metadata["spec"] for entry in fields(settings_class)}


@dataclass(frozen=True)
class ModelPreset:
    """What a model's name implies for the settings that were not given."""

    asr: str = "sensevoice"
    prompts: str | None = None
    suits_cpu: bool = False
    judge: str = "paraformer"  # the recogniser for evaluation
    # The Chinese characters that the policy can say at one go, if fewer than its family can.
    sentence_length: int | None = None
    # Real speech takes 5.5 to 7.5 of CosyVoice's tokens a character.
    slowest_seconds_a_character: float = 0.3


_PRESETS = {
    "mini": ModelPreset(
        asr="mini",
        prompts=MINI_VOICES,
        suits_cpu=True,
        judge="mini",
        sentence_length=16,
        slowest_seconds_a_character=0.25,
    ),
    "qwen3-tts": ModelPreset(prompts=OWN_VOICES),  # Its decoder takes no voice.
}


def _is_qwen3_tts(model: str) -> bool:
    """Tell it from a folder's codec, or else from a hub id, since nothing may be downloaded."""
    path = Path(model).expanduser()
    if os.path.isdir(path):
        return os.path.isfile(path / "speech_tokenizer/config.json")
    return bool(re.search(r"qwen3-?tts", path.name, re.IGNORECASE))


def family_file(model: str) -> Path | None:
    """Return the family file that a model's name stands for, is, or holds, if there is one."""
    if model in PACKAGED_FAMILIES or model in _PRESETS:
        return PACKAGED_FAMILIES.get(model)
    path = Path(model).expanduser()
    if os.path.isfile(path / KEPT_FAMILY_FILE):
        return path / KEPT_FAMILY_FILE
    return path if path.suffix == ".toml" and not os.path.isdir(path) else None


@dataclass(frozen=True)
class Shortcuts:
    """Ways to decode faster that change the audio. Each is a setting of the same name."""

    shared_prompts: bool = False
    flow_steps: int | None = None
    no_guidance: bool = False
    prompt_seconds: float | None = None
    fp8: bool = False

    def __post_init__(self) -> None:
        specs = setting_specs(Settings)
        for name, value in asdict(self).items():
            specs[name].check(name, value)

    def taken(self) -> dict[str, Any]:
        """Return the shortcuts that are switched on, by name."""
        return {name: value for name, value in asdict(self).items() if value}


SHORTCUT_NAMES = tuple(entry.name for entry in fields(Shortcuts))
SHORTCUT_SETTINGS = (*SHORTCUT_NAMES, "shortcuts")


@dataclass(frozen=True)
class Settings:
    """The models, voices, reward and hardware of a Scorer. It checks itself when it is made."""

    model: str = setting(
        "cosyvoice2",
        str,
        "mini, cosyvoice2, cosyvoice3, spark, llasa, orpheus, a family file, a hub id, or a folder",
    )
    _: KW_ONLY
    prompts: str | None = setting(
        None,
        str,
        "voices: a folder of audio, wav.scp, JSON Lines, CSV, Parquet, a voice bank, or a "
        "Hugging Face data set as OWNER/NAME[:CONFIG[:SPLIT]]",
        metavar="SOURCE",
    )
    voices: int = setting(256, int, "how many voices to draw from --prompts", metavar="N", least=1)
    voice_per: str = setting(
        "group", str, "draw one voice for each group or rollout", choices=("group", "rollout")
    )
    asr: str | None = setting(
        None,
        str,
        "sensevoice, paraformer, mini, a recogniser's hub id or folder, or your own FILE.py:NAME; "
        "A,B gives the lower of their rewards",
    )
    reward: str = setting(
        "default",
        str,
        "a TOML file, or default, balanced, likelihood, upstream, mair-hub, glm-tts or "
        "glm-tts-full",
    )
    seed: int = setting(0, int, "for the voices and all else that is drawn", metavar="N")
    max_tokens: int = setting(
        2048, int, "a longer rollout scores 0", metavar="N", least=1, most=LONGEST_ROLLOUT
    )
    device: str = setting("auto", str, "auto, cpu, cuda or cuda:N")
    backend: str = setting(
        "auto",
        str,
        "auto is fp16 on a GPU and fp32 on a CPU",
        choices=("auto", "fp16", "bf16", "fp32", "tensorrt", "tensorrt-bf16", "tensorrt-fp32"),
    )
    hub: str = setting(
        "auto", str, "where to download from", choices=("auto", "huggingface", "modelscope")
    )
    flow_steps: int | None = setting(
        None, int, "a shortcut: take only N Euler steps", metavar="N", least=1, most=100
    )
    prompt_seconds: float | None = setting(
        None,
        float,
        "a shortcut: keep only the last S seconds of each prompt",
        metavar="S",
        least=0.5,
        most=30,
    )
    shared_prompts: bool = setting(
        False, bool, "a shortcut: attend in chunks, as in streaming, and decode each prompt once"
    )
    no_guidance: bool = setting(False, bool, "a shortcut: leave out classifier-free guidance")
    fp8: bool = setting(False, bool, "a shortcut: run CosyVoice3's flow in fp8, on a GPU that can")
    shortcuts: str | None = setting(
        None,
        str,
        "take the shortcuts in a file that `reward-server tune` wrote, or tune at the start",
        metavar="FILE|auto",
    )

    def __post_init__(self) -> None:
        if isinstance(self.reward, Mapping):  # As text, it can go in a flag or in a run's record.
            object.__setattr__(self, "reward", _as_json(self.reward))
        if not isinstance(self.asr, str | os.PathLike | None):
            raise InputError(
                f"asr is a {type(self.asr).__name__}, but only a Scorer takes an object or a list. "
                'Name your class by its file, as in "mine.py:Mine", and join several with commas.'
            )
        for name, spec in setting_specs(Settings).items():
            value = getattr(self, name)
            if spec.kind is str and value is not None:
                # Callers may pass paths, runs and torch devices.
                value = str(os.fspath(value) if isinstance(value, os.PathLike) else value)
                object.__setattr__(self, name, value)
            spec.check(name, value)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise InputError(f"device is {self.device!r}. Choose auto, cpu, cuda or cuda:N.")
        if self.shortcuts is not None and (taken := self.given_shortcuts.taken()):
            raise InputError(f"shortcuts sets {', '.join(taken)} too. Give only one of them.")

    @property
    def preset(self) -> ModelPreset:
        if family_file(self.model):  # A user's own model may be of any size.
            return ModelPreset(prompts=OWN_VOICES, suits_cpu=self.model not in PACKAGED_FAMILIES)
        if self.model not in _PRESETS and _is_qwen3_tts(self.model):
            return _PRESETS["qwen3-tts"]
        return _PRESETS.get(self.model, ModelPreset())

    @property
    def given_shortcuts(self) -> Shortcuts:
        return Shortcuts(**{name: getattr(self, name) for name in SHORTCUT_NAMES})

    @property
    def recogniser(self) -> str:
        return self.asr or self.preset.asr

    def prompt_source(self, setting: str = "--prompts ") -> str:
        """Return where the voices come from, or raise. `setting` is how the user would give it."""
        if source := self.prompts or self.preset.prompts:
            return source
        raise InputError(
            f"{self.model} needs voices to speak with. Give it one of:\n"
            f"  a folder of audio files    {setting}clips/\n"
            f"  AISHELL-1 or AISHELL-3     {setting}data_aishell/\n"
            f"  a list                     {setting}wav.scp (or .jsonl, .csv, .parquet)\n"
            f"  a Hugging Face data set    {setting}OWNER/NAME[:CONFIG[:SPLIT]]\n"
            "The model mini has voices of its own, for trying things out."
        )


def _as_json(reward: Mapping[str, Any]) -> str:
    try:
        return json.dumps(dict(reward), ensure_ascii=False, default=os.fspath)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A reward's dict can hold only what a reward file can: {error}. Name a function or a "
            'class by its file, as in "term.py:name".'
        ) from error
