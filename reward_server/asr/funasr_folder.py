"""What funasr's models share: their folder, and their features.

The models are built from funasr's classes and not by `AutoModel`, which reseeds torch,
changes its thread count, tolerates missing weights and runs code that a folder names.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from reward_server.asr.funasr_patches import importing_part_of_funasr
from reward_server.audio.features import KALDI_WINDOW, kaldi_fbank, kaldi_frame_count, stack_frames
from reward_server.errors import InputError
from reward_server.files.bounded_json import read_json
from reward_server.files.checkpoints import check_tensors, read_checkpoint, required
from reward_server.files.tagged_yaml import read_tagged_yaml
from reward_server.files.text import check_line_lengths
from reward_server.runtime.packing import upload

with importing_part_of_funasr():
    from funasr.frontends.wav_frontend import load_cmvn

_USUAL_FRONT_END = {"fs": 16000, "window": "hamming", "frame_length": 25, "frame_shift": 10}
_INT16_SCALE = 32768  # Kaldi's features are of 16-bit samples.


@dataclass(frozen=True)
class FrontEnd:
    """funasr's `WavFrontend` without dither, for a whole batch on the device."""

    shift: Tensor  # [bins x stack], added to the features
    scale: Tensor  # [bins x stack], applied after the shift
    bins: int = 80
    stack: int = 7  # filter-bank frames in each output frame
    stride: int = 6

    @property
    def width(self) -> int:
        return self.bins * self.stack

    def __call__(self, clips: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """Return padded features [batch, frames, width], and each row's frame count."""
        audio = pad_sequence(list(clips), batch_first=True)
        # A clip shorter than a window is padded to give one frame.
        audio = F.pad(audio, (0, max(KALDI_WINDOW - audio.shape[1], 0)))
        fbank_counts = [kaldi_frame_count(max(len(clip), KALDI_WINDOW)) for clip in clips]
        fbank = kaldi_fbank(audio * _INT16_SCALE, self.bins, "hamming")
        counts_on_device = upload(np.array(fbank_counts), audio.device)
        stacked = stack_frames(fbank, counts_on_device, self.stack, self.stride)
        stacked_counts = [math.ceil(count / self.stride) for count in fbank_counts]
        return (stacked + self.shift) * self.scale, stacked_counts


class FunasrFolder:
    """The files of a funasr model. `configuration.json` may give them other names than usual."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file_names = _read_file_names(path / "configuration.json")
        self.config = read_tagged_yaml(self.file("config", default="config.yaml"))

    def file(self, *keys: str, default: str) -> Path:
        """Return the file named under these nested keys, or else `default`. It must exist."""
        entry: Any = self._file_names
        for key in keys:
            entry = entry.get(key) or {}
        return required(self.path / (entry or default))

    def front_end(self, device: torch.device) -> FrontEnd:
        options = self.config.get("frontend_conf") or {}
        if any(options.get(key, usual) != usual for key, usual in _USUAL_FRONT_END.items()):
            raise InputError(f"{self.path} has an unusual front end, which is not supported.")
        cmvn_file = self.file("frontend_conf", "cmvn_file", default="am.mvn")
        check_line_lengths(cmvn_file)
        shift, scale = load_cmvn(str(cmvn_file)).to(device)
        return FrontEnd(
            shift,
            scale,
            bins=options.get("n_mels", 80),
            stack=options.get("lfr_m", 1),
            stride=options.get("lfr_n", 1),
        )

    def load_weights(self, model: nn.Module, *, allow_unused: bool = False) -> None:
        """Load the checkpoint strictly. With `allow_unused`, it may hold other tensors too."""
        path = self.file("init_param", default="model.pt")
        expected = model.state_dict()
        state = read_checkpoint(path, mapped=True)
        if allow_unused:
            state = {name: tensor for name, tensor in state.items() if name in expected}
        check_tensors(state, expected, path)
        model.load_state_dict(state)


def _read_file_names(index: Path) -> dict[str, Any]:
    if not index.is_file():
        return {}
    document = read_json(index)
    if not isinstance(document, dict):
        raise InputError(f"{index} is not a JSON object. Download it again.")
    return document.get("file_path_metas", {})
