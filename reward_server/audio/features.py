"""Spectral features. Each equals that of the library with which a released model was trained."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from reward_server.audio.io import SPEECH_RATE

KALDI_WINDOW = 400  # samples
KALDI_HOP = 160
KALDI_FFT = 512
KALDI_PREEMPHASIS = 0.97


def _triangular_filters(points: Tensor, edges: Tensor) -> Tensor:
    """Return [points, filters]. Filter i rises from edge i to edge i + 1, and falls to i + 2."""
    rising = (points[:, None] - edges[:-2]) / edges.diff()[:-1]
    falling = (edges[2:] - points[:, None]) / edges.diff()[1:]
    return torch.minimum(rising, falling).clamp(min=0)


@cache
def slaney_filters(
    rate: int, fft: int, bins: int, max_hz: float, device: torch.device, min_hz: float = 0
) -> Tensor:
    """Return mel filters [fft / 2 + 1, bins] of equal area, as librosa makes them."""
    # Slaney's scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
    log_step = math.log(6.4) / 27
    highest = 15 + math.log(max_hz / 1000) / log_step
    mels = torch.linspace(min_hz * 3 / 200, highest, bins + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * torch.exp((mels - 15) * log_step))
    hertz = torch.linspace(0, rate / 2, fft // 2 + 1, dtype=torch.float64)
    widths = edges[2:] - edges[:-2]
    return (_triangular_filters(hertz, edges) * 2 / widths).float().to(device)


@cache
def _kaldi_filters(bins: int, device: torch.device) -> Tensor:
    hertz = torch.linspace(0, SPEECH_RATE / 2, KALDI_FFT // 2 + 1, dtype=torch.float64)
    mels = 1127 * torch.log1p(hertz / 700)
    lowest = 1127 * math.log1p(20 / 700)  # Kaldi's filters start at 20 Hz.
    edges = torch.linspace(lowest, mels[-1], bins + 2, dtype=torch.float64)
    return _triangular_filters(mels, edges).float().to(device)


def _power_spectrum(audio: Tensor, fft: int, hop: int, reflect: int) -> Tensor:
    """Map [..., samples] to [..., frames, fft / 2 + 1] under a periodic Hann window."""
    padded = F.pad(audio[..., None, :], (reflect, reflect), mode="reflect")[..., 0, :]
    frames = padded.unfold(-1, fft, hop) * torch.hann_window(fft, device=audio.device)
    return torch.view_as_real(torch.fft.rfft(frames)).square().sum(-1)


def prompt_mel(audio: Tensor, max_hz: float | None, fft: int = 1920, bins: int = 80) -> Tensor:
    """Map [..., samples] at 24 kHz to a log mel [..., frames, bins], as Matcha-TTS does."""
    magnitude = (_power_spectrum(audio, fft, hop=fft // 4, reflect=3 * fft // 8) + 1e-9).sqrt()
    filters = slaney_filters(24000, fft, bins, max_hz=max_hz or 12000, device=audio.device)
    return (magnitude @ filters).clamp(min=1e-5).log()


def whisper_log_mel(audio: Tensor, bins: int) -> Tensor:
    """Map [..., samples] at 16 kHz to [..., bins, frames], with no padding to 30 s."""
    power = _power_spectrum(audio, fft=400, hop=160, reflect=200)[..., :-1, :]
    filters = slaney_filters(SPEECH_RATE, fft=400, bins=bins, max_hz=8000, device=audio.device)
    mel = (power @ filters).clamp(min=1e-10).log10()
    floor = mel.amax(dim=(-2, -1), keepdim=True) - 8  # 80 dB under the peak
    return (torch.maximum(mel, floor).mT + 4) / 4


def kaldi_frame_count(samples: int) -> int:
    return 1 + (samples - KALDI_WINDOW) // KALDI_HOP


def kaldi_fbank(audio: Tensor, bins: int = 80, window: str = "povey") -> Tensor:
    """Map [..., samples] at 16 kHz to Kaldi's log filter banks [..., frames, bins], undithered."""
    frames = audio.unfold(-1, KALDI_WINDOW, KALDI_HOP)
    frames = frames - frames.mean(-1, keepdim=True)
    frames = frames - KALDI_PREEMPHASIS * torch.cat([frames[..., :1], frames[..., :-1]], dim=-1)
    if window == "hamming":
        taper = torch.hamming_window(KALDI_WINDOW, periodic=False, device=audio.device)
    else:
        taper = torch.hann_window(KALDI_WINDOW, periodic=False, device=audio.device) ** 0.85
    power = torch.view_as_real(torch.fft.rfft(frames * taper, KALDI_FFT)).square().sum(-1)
    return (power @ _kaldi_filters(bins, audio.device)).clamp(min=torch.finfo().eps).log()


def stack_frames(features: Tensor, counts: Tensor, stack: int, stride: int) -> Tensor:
    """Lower the frame rate as funasr does, by joining the frames around every `stride`th one.

    `features` is [batch, frames, bins], and the result [batch, frames / stride, stack x bins].
    `counts` [batch] holds each row's frame count. Its first and last frames repeat at the edges.
    """
    device = features.device
    centres = torch.arange(0, features.shape[1], stride, device=device)
    offsets = torch.arange(stack, device=device) - (stack - 1) // 2
    frames = (centres[:, None] + offsets).clamp(min=0)
    frames = torch.minimum(frames, counts[:, None, None] - 1)  # [batch, frames / stride, stack]
    rows = torch.arange(len(features), device=device)[:, None, None]
    return features[rows, frames].flatten(2)
