"""What the recognisers of transformers share: cutting clips into windows, and batching those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor
from torch.nn import functional as F

from reward_server.asr.pretrained.description import Description
from reward_server.asr.recogniser import Recogniser
from reward_server.asr.transcription import Transcription
from reward_server.asr.windows import Window, speech_windows
from reward_server.audio.io import SPEECH_RATE
from reward_server.console.logs import quiet_transformers
from reward_server.runtime.batching import padded_batches
from reward_server.runtime.heartbeat import beat
from reward_server.runtime.shape_caches import unplanned_attention
from reward_server.text.unit_times import TimedPiece

_WINDOW_SAMPLES = 30 * SPEECH_RATE  # Few were trained on more, and attention grows with its square.
_LEAST_SAMPLES = SPEECH_RATE // 4  # Their convolutions cannot take much less.
_BATCH_SECONDS = {"cuda": 600, "cpu": 15}  # of padded audio
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")


class PretrainedRecogniser(Recogniser):
    """Each window's features are made alone, and are batched only if the network masks padding."""

    _network: Any
    _masks_padding: bool

    def __init__(self, description: Description) -> None:
        self._description = description
        self.languages = description.languages

    @torch.inference_mode()
    def __call__(
        self,
        clips: Sequence[Tensor],
        languages: Sequence[str],
        *,
        exact: bool = False,
        drafts: Sequence[str] | None = None,
    ) -> list[Transcription | None]:
        by_language: defaultdict[str, list[Window]] = defaultdict(list)
        for window in speech_windows(clips, _WINDOW_SAMPLES):
            by_language[languages[window.clip]].append(window)
        budget = _BATCH_SECONDS[self._network.device.type] * SPEECH_RATE * self._masks_padding
        parts: list[dict[int, Transcription | None]] = [{} for _ in clips]
        # Their layer drop draws random numbers even now, and a trainer may share the generator.
        with torch.random.fork_rng(devices=[]), quiet_transformers(), unplanned_attention():
            for language, windows in by_language.items():
                for rows in padded_batches([len(window.audio) for window in windows], budget):
                    beat()
                    audio = [_on_host(windows[row].audio) for row in rows]
                    for row, heard in zip(rows, self._hear(audio, language, exact), strict=True):
                        parts[windows[row].clip][windows[row].start] = heard
        return [self._join(each) for each in parts]

    def _hear(
        self, audio: Sequence[np.ndarray], language: str, exact: bool
    ) -> list[Transcription | None]:
        """Transcribe one batch of windows, with times from the start of each."""
        raise NotImplementedError

    def _inputs(self, audio: Sequence[np.ndarray], language: str) -> dict[str, Any]:
        """Pad the clips' own inputs into one batch. A prompt is padded on its left."""
        rows = [self._description.inputs(each, language) for each in audio]
        inputs = dict(rows[0])
        for name, first in rows[0].items():
            if isinstance(first, Tensor):
                is_prompt = "input_ids" in inputs and name in ("input_ids", "attention_mask")
                fill = self._description.tokenizer.pad_token_id if name == "input_ids" else 0
                batch = _padded([row[name] for row in rows], is_prompt, fill or 0)
                dtype = self._network.dtype if batch.is_floating_point() else batch.dtype
                inputs[name] = batch.to(self._network.device, dtype)
        return inputs

    @staticmethod
    def _join(parts: Mapping[int, Transcription | None]) -> Transcription | None:
        """Join a clip's windows, which are given by the sample at which each starts."""
        texts, words, has_times = [], [], False
        for start, part in sorted(parts.items(), key=lambda entry: entry[0]):
            if part is None:
                return None
            texts.append(part.transcript)
            has_times |= part.times is not None
            offset = start / SPEECH_RATE
            words += [TimedPiece(text, offset + a, offset + b) for text, a, b in part.times or ()]
        return Transcription(" ".join(filter(None, texts)), times=words if has_times else None)


def timed_transcription(pieces: Iterable[TimedPiece]) -> Transcription:
    """Join tokens into words. In a script without spaces, each token keeps its own times."""
    text = ""
    words: list[TimedPiece] = []
    for piece in pieces:
        continues = text[-1:].strip() and piece.text[:1].strip()
        if continues and not _UNSPACED.search(text[-1] + piece.text[0]):
            end = piece.end if any(map(str.isalnum, piece.text)) else words[-1].end
            words[-1] = TimedPiece(words[-1].text + piece.text, words[-1].start, end)
        elif piece.text.strip():
            words.append(piece._replace(text=piece.text.strip()))
        text += piece.text
    return Transcription(" ".join(text.split()), times=words)


def _on_host(audio: Tensor) -> np.ndarray:
    return F.pad(audio, (0, max(_LEAST_SAMPLES - len(audio), 0))).cpu().numpy()


def _padded(rows: Sequence[Tensor], on_left: bool, fill: int) -> Tensor:
    """Join tensors along their first axis, and pad each other axis to the longest."""
    shape = np.max([row.shape for row in rows], axis=0)
    padded = []
    for row in rows:
        lacking = (shape - row.shape)[:0:-1].tolist()
        edges = [edge for count in lacking for edge in ((count, 0) if on_left else (0, count))]
        padded.append(F.pad(row, edges, value=fill))
    return torch.cat(padded)
