"""How a Scorer is set up. Light to import, so that flags and recipes are checked at once."""

from __future__ import annotations

import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from reward_server.errors import InputError

MINI = Path(__file__).parent / "mini"
MINI_VOICES = str(MINI / "voices/voices.tsv")
BACKENDS = ("auto", "fp16", "bf16", "fp32", "tensorrt")
HUBS = ("auto", "huggingface", "modelscope")
VOICE_DRAWS = ("group", "rollout")
LONGEST_ROLLOUT = 6750  # tokens: the flow's 15,000 frames of noise, less a 30 s prompt


@dataclass(frozen=True)
class Preset:
    """What a model's name implies for the settings that were not given."""

    asr: str = "sensevoice"
    prompts: str | None = None
    suits_cpu: bool = False
    judge: str = "paraformer"  # for evaluation
    spells: bool = True  # its recogniser writes the right characters, and not just their sounds
    sentence_length: int = 80  # Chinese characters that the policy speaks at one go


_PRESETS = {
    "mini": Preset(
        asr="mini",
        prompts=MINI_VOICES,
        suits_cpu=True,
        judge="mini",
        spells=False,
        sentence_length=16,
    )
}


@dataclass(frozen=True)
class Settings:
    model: str = "cosyvoice2"
    _: KW_ONLY
    prompts: str | None = None
    voices: int = 256
    voice_per: str = "group"
    asr: str | None = None
    reward: str = "default"
    seed: int = 0
    max_tokens: int = 2048
    device: str = "auto"
    backend: str = "auto"
    hub: str = "auto"
    flow_steps: int | None = None  # the model's own by default
    prompt_seconds: float | None = None  # whole prompts by default

    def __post_init__(self) -> None:
        for name in (
            "model",
            "prompts",
            "asr",
            "reward",
            "device",
        ):  # paths and torch devices are welcome
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        for name, choices in (
            ("voice_per", VOICE_DRAWS),
            ("backend", BACKENDS),
            ("hub", HUBS),
        ):
            if getattr(self, name) not in choices:
                raise InputError(
                    f"{name} is {getattr(self, name)!r}. Choose one of: {', '.join(choices)}."
                )
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise InputError(f"device is {self.device!r}. Choose auto, cpu, cuda or cuda:N.")
        if self.voices < 1:
            raise InputError(f"voices is {self.voices}, but at least one is needed.")
        if self.flow_steps is not None and not 1 <= self.flow_steps <= 100:
            raise InputError(f"flow_steps is {self.flow_steps}; it runs from 1 to 100.")
        if self.prompt_seconds is not None and not 0.5 <= self.prompt_seconds <= 30:
            raise InputError(f"prompt_seconds is {self.prompt_seconds}; it runs from 0.5 to 30.")
        if not 1 <= self.max_tokens <= LONGEST_ROLLOUT:
            raise InputError(
                f"max_tokens is {self.max_tokens}; it runs from 1 to {LONGEST_ROLLOUT}."
            )

    @property
    def preset(self) -> Preset:
        return _PRESETS.get(self.model, Preset())

    @property
    def recogniser(self) -> str:
        return self.asr or self.preset.asr

    def prompt_source(self, setting: str = "--prompts ") -> str:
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
