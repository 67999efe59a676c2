"""The files of a run."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reward_server.errors import InputError
from reward_server.files.atomic import write_json
from training.grpo.recipe import Recipe

VERSION = 1


class RunFolder:
    """Held by one run at a time. A folder whose run never took a step may be used again."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path, self._recipe = path, recipe
        self.initial_policy, self.policy = path / "initial_policy", path / "policy"
        self.server_log, self.plot = path / "server.log", path / "reward.png"
        self.held_out, self.audio = path / "held_out", path / "audio"
        self._record, self._metrics = path / "run.json", path / "metrics.jsonl"
        self._lock = FileLock(path / ".lock", timeout=0)

    def __enter__(self) -> RunFolder:
        foreign = self.path.is_dir() and not self._record.exists() and any(self.path.glob("[!.]*"))
        if foreign or self._metrics.exists():
            raise InputError(f"{self.path} already holds files. Give --output a new folder.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another run is using {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        write_json(self._record, {"format_version": VERSION, "recipe": self._recipe.model_dump()})
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def add_metrics(self, row: Mapping[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metrics.read_text("utf-8").splitlines()]

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format_version": VERSION, **summary})
