"""Where a policy comes from, as far as its folder tells. This imports no model code."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from reward_server.errors import InputError
from reward_server.families import FAMILIES, Family
from reward_server.settings import KEPT_FAMILY_FILE, Settings, family_file

DEEPSPEED_FILE = "mp_rank_00_model_states.pt"  # in the folder of one of its checkpoints


@dataclass(frozen=True)
class Origin:
    """The form in which a policy is stored, and the base model whose decoder speaks for it.

    `form` says what `path` is:
    - run: a run's folder, which stands for its latest policy once it has first finished.
    - hugging_face: a folder that `Policy.save` or upstream's converter wrote.
    - checkpoint: a .pt file, such as CosyVoice3's llm.rl.pt, a fine-tuned one or DeepSpeed's.
    - released: a released folder. For a model's name or hub id, the path need not exist.
    """

    form: Literal["run", "hugging_face", "checkpoint", "released"]
    path: Path
    base: str
    base_is_guessed: bool = False  # the folder names none, and only its tokenizer could tell

    @classmethod
    def of(cls, source: str) -> Origin:
        """Look at `source` without downloading. What is wrong with it shows when it is loaded."""
        path = Path(source).expanduser()
        if (path / "run.json").is_file():
            base = _saved_base(path / "policy")
            return cls("run", path, base or source, base_is_guessed=not base)
        is_released = any((path / _sign_of(family)).exists() for family in FAMILIES.values())
        if any(path.glob("model*.safetensors")) and not is_released:
            base = _saved_base(path)
            return cls("hugging_face", path, base or Settings.model, base_is_guessed=not base)
        if (path / DEEPSPEED_FILE).is_file():
            path /= DEEPSPEED_FILE
        if path.suffix == ".pt" and path.is_file():
            return cls("checkpoint", path, os.path.abspath(path.parent))
        return cls("released", path, source)

    @property
    def run(self) -> Path | None:
        """The absolute path of the run, if the source is a whole one."""
        return _absolute(self.path) if self.form == "run" else None

    @property
    def checkpoint(self) -> Path | None:
        """The .pt file, if the source is one."""
        return self.path if self.form == "checkpoint" else None

    @property
    def step(self) -> int | None:
        """The step of a run's latest policy, or of the one that its fine-tuning chose."""
        checkpoint = self.later_checkpoint
        chosen = _read_json_object(self.path / "summary.json").get("chosen_step")
        return _step_of(checkpoint) if checkpoint else chosen or self._finished_step

    @property
    def later_checkpoint(self) -> Path | None:
        """The latest checkpoint of a run that was extended, and has not finished again."""
        if self.form != "run":
            return None
        whole = [path.parent for path in self.path.glob("checkpoints/step-*/trainer_state.json")]
        latest = max(whole, key=_step_of, default=None)
        return latest if latest and _step_of(latest) > (self._finished_step or 0) else None

    @property
    def _finished_step(self) -> int | None:
        return _read_json_object(self.path / "summary.json").get("steps")

    @property
    def lacks_base(self) -> bool:
        """Whether it is a .pt file that lies outside any model's folder."""
        markers = (Path(self.base, family.marker) for family in FAMILIES.values())
        return self.form == "checkpoint" and not any(marker.is_file() for marker in markers)

    def check_stands_alone(self) -> None:
        """Raise unless the source is a whole policy whose base model can be found."""
        self.check_finished()
        if self.lacks_base:
            raise InputError(
                f"{self.path} is outside a model's folder, so its base model is unknown. Run "
                f"`speech-grpo import {self.path} --model BASE --output DIR`, and use that folder."
            )

    def check_finished(self) -> None:
        """Raise if the source is a run that has no trained policy yet."""
        if self.form != "run" or (self.path / "policy/config.json").is_file():
            return
        if best := sorted(self.path.glob("checkpoints/best-*")):
            advice = f"Resume it, or give its best checkpoint so far, {best[-1]}."
        elif self.later_checkpoint:
            advice = f"It is saved at step {self.step}. Resume it, or wait if it is still running."
        else:
            advice = "It has no checkpoint yet either. Resume it, or wait if it is still running."
        raise InputError(f"{self.path} has not finished, and so has no policy. {advice}")

    def reward_recogniser(self) -> str:
        """Return the recogniser of the run that the policy is in, or else its model's default."""
        recipe = self._run_record().get("recipe", {})
        model = recipe.get("model", self.base)
        return recipe.get("reward", {}).get("asr") or Settings(model).recogniser

    def _run_record(self) -> dict[str, Any]:
        path = _absolute(self.path)
        if path.exists():
            # The deepest policy of a run is RUN/checkpoints/best-N.
            for folder in (path, *path.parents[:2]):
                if record := _read_json_object(folder / "run.json"):
                    return record
        return {}


def _sign_of(family: Family) -> str:
    """Name a file of its released folders that no Hugging Face folder has."""
    return family.marker if family.policy_weights == "model.safetensors" else family.policy_weights


def _saved_base(folder: Path) -> str | None:
    """Return the base model that `Policy.save` recorded in the folder, if it wrote it."""
    if (folder / KEPT_FAMILY_FILE).is_file():
        return str(_absolute(folder))
    base = _read_json_object(folder / "config.json").get("speech_grpo", {}).get("base")
    if base and family_file(base):  # Only the user may name a family file, since it runs code.
        return None
    # A run that has been moved away from its base model still has that model in its export.
    export = _absolute(folder).parent / "export"
    if base and os.path.isabs(base) and not os.path.isdir(base) and export.is_dir():
        return str(export)
    return base


def _step_of(checkpoint: Path) -> int:
    """A user's copy under another name counts as 0."""
    match = re.fullmatch(r"step-(\d+)", checkpoint.name)
    return int(match[1]) if match else 0


def _absolute(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not follow links."""
    return Path(os.path.abspath(path))


def _read_json_object(path: Path) -> dict[str, Any]:
    """A file that is missing or damaged counts as empty."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
