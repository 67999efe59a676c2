"""The files of a run.

The names in this module are the run's own. Anything else in its folder is the user's, and is
never deleted or replaced.
"""

from __future__ import annotations

import gzip
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reward_server.errors import InputError
from reward_server.files import (
    atomic_folder,
    atomic_path,
    json_line,
    remove_drafts,
    remove_own_files,
    write_json,
    write_json_lines,
)
from reward_server.settings import KEPT_FAMILY_FILE

RUN_FOLDER_VERSION = 1
FINETUNING_VERSION = 2  # A run of `train` has nothing that version 1 lacks.
SAVED_CLIPS = 12

# What `Policy.save` and the trainer write, as regular expressions.
_POLICY_FILES = (
    r"(generation_|tokenizer_)?config\.json",
    r"tokenizer\.json",
    r"(chat_template|additional_chat_templates/.+)\.jinja",
    r"family\.toml|codec/.+\.py",
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    r"named_voices/.+\.(wav|txt)",
    r"native_leftovers\.tensors",
)
_CHECKPOINT_FILES = (
    *_POLICY_FILES,
    r"trainer_state\.json",
    r"training_args\.bin",
    r"(optimizer|scheduler|scaler)\.pt",
    r"rng_state(_\d+)?\.pth",
)
_LORA_FILES = (r"adapter_config\.json", r"adapter_model\.safetensors", r"README\.md")
_NEEDED_TO_RESUME = ("trainer_state.json", "optimizer.pt", "scheduler.pt")
_EXPORTED_WEIGHTS = ("llm.pt", "LLM/model.safetensors", KEPT_FAMILY_FILE)


class RunFolder:
    """The paths and files of a run, which its main process alone writes."""

    def __init__(self, path: Path) -> None:
        self.is_main = os.environ.get("RANK", "0") == "0"
        self.path = path
        self.record = path / "run.json"
        self.initial_policy = path / "initial_policy"
        self.policy = path / "policy"
        self.export = path / "export"
        self.staging = path / ".staging"  # where the trainer writes a checkpoint
        self.tensorboard = path / "tensorboard"
        self.server_log = path / "server.log"
        self.plot = path / "reward.png"
        self.report = path / "report.html"
        self.rows = path / "rows.sqlite"  # This and the next two are a fine-tuning's.
        self.screening = path / "screening.json"
        self.set_aside = path / "set_aside.jsonl"
        self._held_out = path / "held_out"
        self._rollouts = path / "rollouts"
        self._audio = path / "audio"
        self._checkpoints = path / "checkpoints"
        self._metrics = path / "metrics.jsonl"
        self._summary = path / "summary.json"
        self._own_paths = [
            *(self.record, self.initial_policy, self.policy, self.export, self.staging),
            *(self.server_log, self.plot, self.report, self._held_out, self._audio),
            *(self._checkpoints, self._metrics, self._summary, self._rollouts),
            *(self.rows, self.screening, self.set_aside),
        ]
        self.final_scores = self._held_out / "after.jsonl"
        self.held_out_list = self._held_out / "recordings/list.jsonl"  # beside their audio

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it."""
        if not self.is_main:
            yield
            return
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is using {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            shutil.rmtree(self.staging, ignore_errors=True)
            lock.release()

    @property
    def is_in_use(self) -> bool:
        """Whether a run holds the folder. Looking does not keep one from starting."""
        with suppress(OSError):
            lock = (self.path / ".lock").stat()
            # Linux lists each lock with its file's device and inode.
            return f":{lock.st_ino} " in Path("/proc/locks").read_text()
        return False

    def is_beside_own_files(self, path: Path) -> bool:
        """Tell whether `path` is inside the folder, at a place where the run never writes."""
        real = Path(os.path.realpath(path))
        if Path(os.path.realpath(self.path)) not in real.parents:
            return False
        return not any(real.is_relative_to(os.path.realpath(own)) for own in self._own_paths)

    def roll_back(self, last_step: int, kept_checkpoints: int) -> None:
        """Bring the folder back to its last checkpoint, for a run that is to end at `last_step`.

        It deletes what a stopped run wrote after that checkpoint, or had no time to delete.
        """
        for folder in (self.path, self._checkpoints):  # The second may be a link to another disk.
            remove_drafts(folder)
        shutil.rmtree(self.staging, ignore_errors=True)
        self._remove_old_checkpoints(kept_checkpoints)
        if self.step == 0:
            for number in range(SAVED_CLIPS):
                self.clip(number, step=0).unlink(missing_ok=True)
            self.remove_scores(0)
        for later_step in self.scored_steps():
            if later_step > self.step:
                self.remove_scores(later_step)
        for later_step in self.rollout_steps():
            if later_step > self.step:
                self.rollout_file(later_step).unlink()
        if self.step < last_step:
            for result in (self._summary, self.report, self.plot, self.final_scores):
                result.unlink(missing_ok=True)
        kept_rows = [row for row in self.read_metrics() if row["step"] <= self.step]
        write_json_lines(self._metrics, kept_rows)

    # Checkpoints and policies

    @property
    def step(self) -> int:
        """The step of the last checkpoint, or 0 if there is none."""
        return max(self.checkpoint_steps(), default=0)

    def checkpoint_steps(self) -> list[int]:
        return [
            step
            for step in _numbers_in(self._checkpoints, r"step-([1-9]\d*)")
            if any((self._checkpoint(step) / name).exists() for name in _NEEDED_TO_RESUME)
        ]

    @property
    def checkpoint(self) -> Path | None:
        return self._checkpoint(self.step) if self.step else None

    def check_checkpoint_is_whole(self, step: int) -> None:
        """Raise if a file is missing, since transformers would go on without it."""
        checkpoint = self._checkpoint(step)
        needed = [checkpoint / name for name in _NEEDED_TO_RESUME]
        for path in (*needed, self.initial_policy / "config.json"):
            if not path.exists():
                raise InputError(
                    f"{path} is missing, so the run cannot be resumed. Put it back, or give "
                    "--output a new folder."
                )

    def keep_checkpoint(self, step: int, kept_checkpoints: int) -> None:
        """Move a finished checkpoint out of `staging`, and only then delete the oldest."""
        with atomic_folder(self._checkpoint(step), key_file="trainer_state.json") as draft:
            for path in (self.staging / f"checkpoint-{step}").iterdir():
                shutil.move(path, draft)
        self._remove_old_checkpoints(kept_checkpoints)

    def copy_checkpoint(self, step: int, fork: RunFolder) -> None:
        """Give an empty folder all that a run needs in order to go on from this step."""
        shutil.copytree(self._checkpoint(step), fork._checkpoint(step))
        shutil.copytree(self.initial_policy, fork.initial_policy)
        write_json_lines(fork._metrics, (row for row in self.read_metrics() if row["step"] <= step))

    def copy_scores(self, last_step: int, fork: RunFolder) -> None:
        """Copy the held-out results up to this step, with any best policy among them."""
        folders = [self.best_policy(step) for step in self.kept_best_steps() if step <= last_step]
        files = [self.clip(number, step=0) for number in range(SAVED_CLIPS)]
        for step in self.scored_steps():
            if step <= last_step:
                folders.append(self.evaluation(step))
                files.append(self.score_file(step))
        files += [path for folder in folders for path in folder.rglob("*")]
        for path in filter(Path.is_file, files):
            copy = fork.path / path.relative_to(self.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)

    def best_policy(self, step: int) -> Path:
        """Return where the policy of this step is kept while it is the best."""
        return self._checkpoints / f"best-{step}" if step else self.initial_policy

    def kept_best_steps(self) -> list[int]:
        """Return the steps whose policies are kept as the best. Only a kill leaves two."""
        steps = self._best_steps()
        return [step for step in steps if (self.best_policy(step) / "config.json").exists()]

    def keep_only_best_policy(self, best_step: int) -> None:
        """Delete the policies that were the best at earlier steps."""
        for step in self._best_steps():
            if step != best_step and step <= self.step:
                self.remove_policy(self.best_policy(step))

    def remove_policy(self, folder: Path) -> None:
        _remove(folder, *_POLICY_FILES)

    @property
    def has_results(self) -> bool:
        """Whether it holds a trained policy or a summary, which starting again would replace."""
        has_policy = self.kept_best_steps() or (self.policy / "config.json").exists()
        return bool(has_policy) or self._summary.exists()

    @property
    def has_export(self) -> bool:
        return any((self.export / name).exists() for name in _EXPORTED_WEIGHTS)

    def resume_advice(self) -> str:
        if self.step == 0:
            return "The run has finished no step yet. The same command starts it again."
        advice = f"The run is saved at step {self.step}. The same command resumes it."
        if (self.policy / "config.json").exists() and not self._summary.exists():
            advice += " Until it finishes, policy/ and export/ stay as they are."
        return advice

    # Scores and audio

    def score_file(self, step: int) -> Path:
        return self._held_out / (f"step-{step}.jsonl" if step else "before.jsonl")

    def evaluation(self, step: int) -> Path:
        """Return the folder of the step's evaluation, whose speech is in its score file."""
        return self._held_out / f"step-{step}"

    def remove_scores(self, step: int) -> None:
        _remove(self.evaluation(step), r"evaluation\.json", r"utterances\.jsonl")
        self.score_file(step).unlink(missing_ok=True)

    def remove_recordings(self) -> None:
        _remove(self.held_out_list.parent, r"\d+\.wav", r"list\.jsonl")

    def scored_steps(self) -> list[int]:
        steps = _numbers_in(self._held_out, r"step-([1-9]\d*)\.jsonl")
        return [0, *steps] if self.score_file(0).exists() else steps

    def rollout_file(self, step: int) -> Path:
        return self._rollouts / f"step-{step}.jsonl.gz"

    def rollout_steps(self) -> list[int]:
        return _numbers_in(self._rollouts, r"step-([1-9]\d*)\.jsonl\.gz")

    def keep_rollouts(self, step: int, rows: Sequence[dict[str, Any]], max_mib: float) -> None:
        """Write a step's rollouts, and thin out the earlier steps until all fit in `max_mib`.

        Odd steps go first, then every other even one, and so on, so that those left span the run.
        """
        with atomic_path(self.rollout_file(step)) as draft:
            draft.write_bytes(gzip.compress(b"".join(map(json_line, rows)), 6, mtime=0))
        sizes = {kept: self.rollout_file(kept).stat().st_size for kept in self.rollout_steps()}
        excess = sum(sizes.values()) - max_mib * 2**20
        for kept in sorted(sizes, key=lambda kept: (kept == step, kept & -kept, kept)):
            if excess <= 0:
                return
            self.rollout_file(kept).unlink()
            excess -= sizes[kept]

    def read_rollouts(self, step: int) -> list[dict[str, Any]]:
        lines = gzip.decompress(self.rollout_file(step).read_bytes()).splitlines()
        return [json.loads(line) for line in lines]

    def clip(self, number: int, step: int) -> Path:
        """Return where a held-out text's audio goes. Each step after 0 replaces the one before."""
        return self._audio / f"{number:03}_{'after' if step else 'before'}.wav"

    # Metrics and the summary

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return a row for each step. A last line that a killed run left unfinished is skipped."""
        if not self._metrics.exists():
            return []
        *lines, _unfinished = self._metrics.read_text("utf-8").split("\n")
        return [json.loads(line) for line in lines]

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_json(self._summary, {"format_version": RUN_FOLDER_VERSION, **summary})

    def read_summary(self) -> dict[str, Any]:
        """Return an empty dict until the run has finished."""
        try:
            return json.loads(self._summary.read_text("utf-8"))
        except FileNotFoundError:
            return {}

    def is_finished(self, last_step: int) -> bool:
        """Tell whether the run has ended at this step, with at most its export left to write."""
        has_policy = (self.policy / "config.json").exists()
        return has_policy and self.read_summary().get("steps") == last_step

    def _checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step}"

    def _best_steps(self) -> list[int]:
        return _numbers_in(self._checkpoints, r"best-([1-9]\d*)")

    def _remove_old_checkpoints(self, kept: int) -> None:
        last_step, oldest_kept = self.step, min(self.checkpoint_steps()[-kept:], default=0)
        names: tuple[str, ...] = _CHECKPOINT_FILES
        if (self._checkpoint(last_step) / "adapter_config.json").exists():
            names += _LORA_FILES
        for step in _numbers_in(self._checkpoints, r"step-([1-9]\d*)"):
            if step < oldest_kept:
                _remove(self._checkpoint(step), *names)


def _numbers_in(folder: Path, pattern: str) -> list[int]:
    """Return the number in each of the folder's names that match, in order."""
    matches = (re.fullmatch(pattern, path.name) for path in folder.glob("*"))
    return sorted(int(match[1]) for match in matches if match)


def _remove(folder: Path, *patterns: str) -> None:
    remove_own_files(folder, *patterns)
    with suppress(OSError):  # A kill may have left it empty. If it is not, the rest is the user's.
        folder.rmdir()
