"""SenseVoiceSmall: funasr's weights, run on packed features that are made on the device."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor
from torch.nn import functional as F

from reward_server.asr.funasr_folder import FrontEnd, FunasrFolder
from reward_server.asr.funasr_patches import importing_part_of_funasr
from reward_server.asr.recogniser import Recogniser
from reward_server.asr.sensevoice.likelihood import KEPT_PIECES, SoundLikelihood
from reward_server.asr.sensevoice.sanm import SanmEncoder
from reward_server.asr.transcription import HeardTags, Transcription
from reward_server.errors import InputError
from reward_server.files.checkpoints import UndrawnWeights
from reward_server.runtime.devices import half_type
from reward_server.runtime.packing import Packing, upload
from reward_server.text.unit_times import TimedPiece

with importing_part_of_funasr():
    from funasr.models.sense_voice.model import SenseVoiceSmall

TAG_FRAMES = 4  # language, emotion, event and normalisation come before the speech
_EMOTION_FRAME, _EVENT_FRAME = 1, 2
FRAME_SECONDS = 0.06
_TAG = re.compile(r"<\|[^|]*\|>")
_EMOTION_AND_EVENT_QUERIES = (1, 2)  # rows of the model's embedding
_HEAD_ROW_MULTIPLE = 64  # Matrix products are several times slower at sizes that are not round.
_NOT_FINITE = -1  # in place of a frame's piece


def tag_queries(model: SenseVoiceSmall, languages: Sequence[str]) -> Tensor:
    """Return the frames [languages, 4, 560] that go before a clip's, and ask for its tags."""
    as_spoken = model.textnorm_dict["woitn"]  # numbers in words, and no punctuation
    query_ids = [
        [model.lid_dict[language], *_EMOTION_AND_EVENT_QUERIES, as_spoken] for language in languages
    ]
    return model.embed(upload(np.array(query_ids), model.embed.weight.device))


class CtcNetwork:
    """Maps features to SenseVoice's logits, with the matrix products in `dtype`."""

    def __init__(self, model: SenseVoiceSmall, dtype: torch.dtype) -> None:
        self._model = model
        self._encoder = SanmEncoder(model.encoder, dtype)
        head = model.ctc.ctc_lo
        self._pieces = head.out_features
        spare = -self._pieces % _HEAD_ROW_MULTIPLE
        self._head = F.pad(head.weight.to(dtype), (0, 0, 0, spare))
        self._head_bias = F.pad(head.bias.to(dtype), (0, spare))

    def __call__(
        self, features: Tensor, counts: Sequence[int], languages: Sequence[str]
    ) -> tuple[Tensor, Packing]:
        """Map padded features [rows, frames, 560] to packed logits [frames, pieces].

        `counts` holds each row's frame count. A row's logits begin with its 4 tags.
        """
        lengths = [TAG_FRAMES + count for count in counts]
        packing = Packing.of(lengths, self._encoder.gap, features.device)
        padded = torch.cat([tag_queries(self._model, languages), features], dim=1)
        hidden = self._encoder(padded[packing.sequence_index, packing.position], packing)
        return F.linear(hidden, self._head, self._head_bias)[:, : self._pieces], packing


class SenseVoice(Recogniser):
    """The default recogniser, which decodes a whole batch by greedy CTC.

    `spell` turns piece ids into text. With `half`, an fp32 copy is kept for `exact` calls.
    Given `tag_ids`, by the tags' names, each transcription has their probabilities.
    """

    def __init__(
        self,
        model: SenseVoiceSmall,
        front_end: FrontEnd,
        spell: Callable[[list[int]], str],
        half: bool,
        likelihood: SoundLikelihood | None = None,
        tag_ids: dict[str, int] | None = None,
    ) -> None:
        self.front_end = front_end
        self.languages: Collection[str] = set(model.lid_dict) - {"auto", "nospeech"}
        self._spell = spell
        self._spell_piece = cache(lambda piece_id: _TAG.sub("", spell([piece_id])))
        self._tag_ids = tag_ids
        self._likelihood = likelihood
        self._blank_id = model.blank_id
        device = front_end.shift.device
        model.eval().requires_grad_(False).to(device)
        self._exact = CtcNetwork(model, torch.float32)
        # This encoder overflows fp16, so it stays in fp32 on a GPU that has no bf16.
        if half and device.type == "cuda":
            half = half_type(device) == torch.bfloat16
        self._fast = CtcNetwork(model, torch.bfloat16) if half else self._exact

    @classmethod
    def load(
        cls,
        folder: Path,
        device: torch.device,
        half: bool,
        likelihood: bool = False,
        tags: bool = False,
    ) -> SenseVoice:
        files = FunasrFolder(folder)
        front_end = files.front_end(device)
        tokenizer = _load_tokenizer(files)
        with UndrawnWeights():
            model = SenseVoiceSmall(
                encoder=files.config["encoder"],
                encoder_conf=files.config["encoder_conf"],
                input_size=front_end.width,
                vocab_size=tokenizer.get_piece_size(),
            )
        files.load_weights(model)
        pieces = tokenizer.id_to_piece(list(range(tokenizer.get_piece_size())))
        sound_likelihood = SoundLikelihood(pieces, model.blank_id) if likelihood else None
        tag_ids = None
        if tags:
            tag_ids = {
                piece[2:-2]: id_ for id_, piece in enumerate(pieces) if _TAG.fullmatch(piece)
            }
        return cls(model, front_end, tokenizer.decode, half, sound_likelihood, tag_ids)

    @torch.inference_mode()
    def __call__(
        self,
        clips: Sequence[Tensor],
        languages: Sequence[str],
        *,
        exact: bool = False,
        drafts: Sequence[str] | None = None,
    ) -> list[Transcription | None]:
        features, counts = self.front_end(clips)
        network = self._exact if exact else self._fast
        logits, packing = network(features, counts, languages)
        best_logits, best_ids = logits.max(dim=1)
        # An argmax alone would hide NaN.
        frame_ids = torch.where(best_logits.isfinite(), best_ids, _NOT_FINITE).cpu()
        return [
            self._decode(row_ids.tolist(), row_logits)
            for row_ids, row_logits in zip(
                packing.unpack(frame_ids), packing.unpack(logits), strict=True
            )
        ]

    def _decode(self, frame_ids: list[int], logits: Tensor) -> Transcription | None:
        if _NOT_FINITE in frame_ids:
            return None
        ids, times = [], []
        end = -TAG_FRAMES
        for piece_id, run in itertools.groupby(frame_ids):
            start, end = end, end + len(list(run))
            if piece_id != self._blank_id:
                ids.append(piece_id)
                times.append(TimedPiece(self._spell_piece(piece_id), _edge(start), _edge(end)))
        transcript = _TAG.sub("", self._spell(ids)).strip()

        likelihood = None
        if self._likelihood is not None:
            log_probs, kept_ids = logits[TAG_FRAMES:].float().log_softmax(1).topk(KEPT_PIECES)
            likelihood = partial(self._likelihood, kept_ids.cpu().numpy(), log_probs.cpu().numpy())
        tags = self._tags(frame_ids, logits, self._tag_ids) if self._tag_ids else None
        return Transcription(transcript, likelihood=likelihood, times=times, tags=tags)

    @staticmethod
    def _tags(frame_ids: list[int], logits: Tensor, tag_ids: dict[str, int]) -> HeardTags:
        names = {id_: name for name, id_ in tag_ids.items()}
        frames = slice(_EMOTION_FRAME, _EVENT_FRAME + 1)
        probabilities = logits[frames].float().softmax(1).cpu()[:, list(names)].tolist()
        emotions, events = (dict(zip(tag_ids, each, strict=True)) for each in probabilities)
        emotion, event = map(names.get, frame_ids[frames])
        return HeardTags(emotion, event, emotions, events)


def _edge(frame: int) -> float:
    """Return the time at which a frame starts. The first is centred on the start of the clip."""
    return (frame - 0.5) * FRAME_SECONDS if frame > 0 else 0.0


def _load_tokenizer(files: FunasrFolder) -> SentencePieceProcessor:
    default_name = min((path.name for path in files.path.glob("*bpe.model")), default="bpe.model")
    path = files.file("tokenizer_conf", "bpemodel", default=default_name)
    try:
        return SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path} is damaged. Download it again.") from error
