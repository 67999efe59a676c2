"""The rows that a run trains on, which stay on disk, and the batch that some of them make."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from reward_server.errors import InputError
from reward_server.files import atomic_path
from training.policy.frames import FramePrompt, row_as_bytes, row_from_bytes
from training.policy.prompt_format import NO_TARGET, TrainingRow
from training.update.passes import Batch


class RowTable:
    """Prompts and completions by number. The rows of each set follow one another."""

    def __init__(self, path: Path) -> None:
        try:
            self._database = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)
            query = "SELECT name, MIN(rowid), MAX(rowid) FROM rows GROUP BY name ORDER BY 2"
            spans = self._database.execute(query).fetchall()
        except sqlite3.Error as error:
            raise InputError(
                f"Cannot read {path}: {error}. Put it back, or give --output a new folder."
            ) from error
        self.sets = {name: range(first, last + 1) for name, first, last in spans}

    @staticmethod
    def write(path: Path, rows: Iterable[tuple[str, Sequence[int], Sequence[int]]]) -> None:
        """Each row is the name of its set, its prompt and its completion."""
        packed = ((name, *_cells(*row)) for name, *row in rows)
        try:
            with atomic_path(path) as draft, closing(sqlite3.connect(draft)) as database, database:
                database.execute("PRAGMA journal_mode = OFF")
                database.execute("CREATE TABLE rows (name TEXT, prompt BLOB, completion BLOB)")
                database.executemany("INSERT INTO rows VALUES (?, ?, ?)", packed)
        except sqlite3.Error as error:
            raise InputError(f"Cannot write {path}: {error}.") from error

    def __getitem__(self, number: int) -> TrainingRow:
        query = "SELECT prompt, completion FROM rows WHERE rowid = ?"
        cells = self._database.execute(query, [number]).fetchone()
        if cells[1] is None:
            frames_prompt, frames = row_from_bytes(cells[0])
            return TrainingRow(frames_prompt, frames, frames)
        prompt, completion = (np.frombuffer(cell, "<i4").tolist() for cell in cells)
        return TrainingRow(prompt, completion, completion)

    def close(self) -> None:
        self._database.close()


def _cells(prompt: Sequence[int], completion: Sequence[int]) -> tuple[bytes, bytes | None]:
    """A row of frames is all in its first cell."""
    if isinstance(prompt, FramePrompt):
        return row_as_bytes(prompt, completion), None
    return np.array(prompt, "<i4").tobytes(), np.array(completion, "<i4").tobytes()


def batch_of(rows: Sequence[TrainingRow], device: torch.device) -> Batch:
    """Pad prompts on the left and completions on the right, as the update takes them."""
    prompts = np.full((len(rows), max(len(row.prompt) for row in rows)), NO_TARGET)
    completions = np.full((len(rows), max(len(row.completion) for row in rows)), NO_TARGET)
    targets = completions.copy()
    for number, row in enumerate(rows):
        prompts[number, -len(row.prompt) :] = row.prompt
        completions[number, : len(row.completion)] = row.completion
        targets[number, : len(row.targets)] = row.targets
    batch = {"targets": torch.from_numpy(targets).to(device)}
    for name, padded in (("prompt", prompts), ("completion", completions)):
        ids = torch.from_numpy(padded).to(device)
        batch |= {f"{name}_ids": ids.clamp(min=0), f"{name}_mask": (ids >= 0).long()}
    return batch
