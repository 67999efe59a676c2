"""Where a 16 kHz clip has speech, judged by its level over time."""

from __future__ import annotations

import torch
from torch import Tensor

FRAME = 640  # 40 ms, long enough to smooth the level of noise
SILENT_DB = -60.0
BELOW_PEAK_DB = 40.0
MIN_SWING_DB = 6.0  # syllables swing by tens of decibels; hiss and hum by two or three
MIN_FRAMES = 3
MARGIN_FRAMES = 5


def speech_segments(clip: Tensor, longest: int) -> list[Tensor]:
    """The clip without silent ends, cut at quiet points into pieces of at most `longest`.

    Pieces that are silent or steady are left out.
    """
    frames = clip[: len(clip) // FRAME * FRAME].view(-1, FRAME)
    if len(frames) < MIN_FRAMES:
        return []
    levels = (10 * (frames.var(dim=1) + 1e-12).log10()).cpu()
    sounding = levels > max(SILENT_DB, float(levels.max()) - BELOW_PEAK_DB)
    if sounding.sum() < MIN_FRAMES:
        return []
    first, last = sounding.nonzero()[[0, -1], 0].tolist()
    start, stop = max(first - MARGIN_FRAMES, 0), min(last + 1 + MARGIN_FRAMES, len(frames))

    segments, most = [], longest // FRAME - 1
    while start < stop:
        end = stop
        if end - start > most:
            end = start + most // 2 + int(levels[start + most // 2 : start + most].argmin())
        if _swings(levels[start:end][sounding[start:end]]):
            segments.append(clip[start * FRAME : end * FRAME if end < len(frames) else None])
        start = end
    return segments


def _swings(levels: Tensor) -> bool:
    if len(levels) < MIN_FRAMES:
        return False
    low, high = torch.quantile(levels, torch.tensor([0.1, 0.9]))
    return bool(high - low >= MIN_SWING_DB)
