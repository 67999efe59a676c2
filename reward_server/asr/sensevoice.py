"""SenseVoiceSmall: funasr's network, with batched features made on the device."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from reward_server.asr.likelihood import KEPT_PIECES, SoundLikelihood
from reward_server.audio.features import KALDI_WINDOW, kaldi_fbank, kaldi_frame_count, stack_frames
from reward_server.errors import InputError
from reward_server.files.checkpoints import check_tensors, read_checkpoint
from reward_server.files.tagged_yaml import read_tagged_yaml
from reward_server.files.text import read_text
from reward_server.rewards.heard import Heard
from reward_server.runtime.packing import upload

# On import funasr prints advice on ffmpeg, which we never use, and configures the root logger.
with contextlib.redirect_stdout(None), mock.patch("logging.basicConfig"):
    from funasr.frontends.wav_frontend import load_cmvn
    from funasr.models.sense_voice.model import SenseVoiceSmall

TAG_FRAMES = 4  # language, emotion, event and normalisation come before the speech
_TAG = re.compile(r"<\|[^|]*\|>")
_FRONTEND = {"fs": 16000, "window": "hamming", "frame_length": 25, "frame_shift": 10}


def ctc_logits(
    model: SenseVoiceSmall, features: Tensor, counts: Tensor, languages: Sequence[str] = ("zh",)
) -> Tensor:
    """[batch, frames, 560] to [batch, 4 + frames, pieces], asking for words as they are spoken."""
    query = [[model.lid_dict[name], 1, 2, model.textnorm_dict["woitn"]] for name in languages]
    queries = model.embed(upload(np.array(query), features.device)).expand(len(features), -1, -1)
    hidden, _ = model.encoder(torch.cat([queries, features], dim=1), counts + TAG_FRAMES)
    return model.ctc.ctc_lo(hidden)


@dataclass(frozen=True)
class FrontEnd:
    """funasr's `WavFrontend` without dither, for a whole batch on the device."""

    shift: Tensor  # [bins x stack]
    scale: Tensor
    bins: int = 80
    stack: int = 7
    stride: int = 6

    def __call__(self, clips: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """Padded [batch, frames, 560], and each row's frame count."""
        audio = pad_sequence(list(clips), batch_first=True)
        audio = F.pad(audio, (0, max(KALDI_WINDOW - audio.shape[1], 0)))
        counts = [kaldi_frame_count(max(len(clip), KALDI_WINDOW)) for clip in clips]
        fbank = kaldi_fbank(audio * 32768, self.bins, "hamming")
        on_device = upload(np.array(counts), audio.device)
        stacked = stack_frames(fbank, on_device, self.stack, self.stride)
        return (stacked + self.shift) * self.scale, [-(-n // self.stride) for n in counts]


class SenseVoice:
    def __init__(
        self,
        model: SenseVoiceSmall,
        front_end: FrontEnd,
        spell: Callable[[list[int]], str],
        half: bool,
        likelihood: SoundLikelihood | None = None,
    ) -> None:
        self.front_end, self._spell, self._likelihood = front_end, spell, likelihood
        self._exact = self._fast = model.eval().requires_grad_(False).to(front_end.shift.device)
        if half:  # bf16, because this encoder overflows fp16
            self._fast = copy.deepcopy(model)
            for module in self._fast.modules():
                if isinstance(module, nn.Linear | nn.Conv1d):
                    module.bfloat16()

    @classmethod
    def load(
        cls, folder: Path, device: torch.device, half: bool, likelihood: bool = False
    ) -> SenseVoice:
        """From funasr's classes and not by `AutoModel`, which reseeds torch, changes its thread
        count, tolerates missing weights and runs code that a folder names.
        """
        files = _files(folder)
        config = read_tagged_yaml(files["config"])
        options = config.get("frontend_conf") or {}
        if config.get("model") != "SenseVoiceSmall" or any(
            options.get(key, value) != value for key, value in _FRONTEND.items()
        ):
            raise InputError(
                f"{files['config']} is not SenseVoiceSmall with its usual front end. "
                "--asr takes a SenseVoiceSmall or a Whisper model."
            )
        shift, scale = load_cmvn(str(files["cmvn"])).to(device)
        front_end = FrontEnd(
            shift,
            scale,
            options.get("n_mels", 80),
            options.get("lfr_m", 1),
            options.get("lfr_n", 1),
        )
        pieces = SentencePieceProcessor(model_file=str(files["pieces"]))
        model = SenseVoiceSmall(
            encoder=config["encoder"],
            encoder_conf=config["encoder_conf"],
            input_size=front_end.bins * front_end.stack,
            vocab_size=pieces.get_piece_size(),
        )
        state = read_checkpoint(files["weights"])
        check_tensors(state, model.state_dict(), files["weights"])
        model.load_state_dict(state)
        by_sound = None
        if likelihood:
            spellings = pieces.id_to_piece(list(range(pieces.get_piece_size())))
            by_sound = SoundLikelihood(spellings, pieces.encode, model.blank_id)
        return cls(model, front_end, pieces.decode, half, by_sound)

    @torch.inference_mode()
    def transcribe(
        self, clips: Sequence[Tensor], languages: Sequence[str], *, exact: bool = False
    ) -> list[Heard | None]:
        features, counts = self.front_end(clips)
        model, device = self._exact if exact else self._fast, features.device
        with torch.autocast(device.type, torch.bfloat16, enabled=model is not self._exact):
            logits = ctc_logits(model, features, upload(np.array(counts), device), languages)
        best, ids = logits.max(dim=2)
        rows = torch.where(best.isfinite(), ids, -1).tolist()  # an argmax alone would hide NaN
        return [
            self._heard(row[: TAG_FRAMES + n], logits[at, TAG_FRAMES : TAG_FRAMES + n])
            for at, (row, n) in enumerate(zip(rows, counts, strict=True))
        ]

    def _heard(self, frames: list[int], logits: Tensor) -> Heard | None:
        if -1 in frames:
            return None
        ids = [piece for piece, _ in itertools.groupby(frames) if piece != self._exact.blank_id]
        transcript = _TAG.sub("", self._spell(ids)).strip()
        if self._likelihood is None:
            return Heard(transcript)
        log_probs, kept = logits.float().log_softmax(1).topk(KEPT_PIECES)
        evidence = kept.cpu().numpy(), log_probs.cpu().numpy()
        return Heard(transcript, likelihood=partial(self._likelihood, *evidence))


def _files(folder: Path) -> dict[str, Path]:
    """The folder's files: as `configuration.json` names them, else by funasr's default names."""
    named: dict[str, Any] = {}
    if (index := folder / "configuration.json").is_file():
        try:
            named = json.loads(read_text(index)).get("file_path_metas", {})
        except (ValueError, AttributeError) as error:
            raise InputError(f"{index} is not a JSON object. Download it again.") from error
    pieces = next((path.name for path in sorted(folder.glob("*bpe.model"))), "bpe.model")
    files = {
        "config": folder / named.get("config", "config.yaml"),
        "weights": folder / named.get("init_param", "model.pt"),
        "cmvn": folder / named.get("frontend_conf", {}).get("cmvn_file", "am.mvn"),
        "pieces": folder / named.get("tokenizer_conf", {}).get("bpemodel", pieces),
    }
    for path in files.values():
        if not path.is_file():
            raise InputError(f"{path} is missing. Download the recogniser's whole folder.")
    return files
