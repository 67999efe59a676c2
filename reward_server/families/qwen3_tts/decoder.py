"""Frames of 16 codes to a 24 kHz waveform, whole or as a stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.errors import InputError
from reward_server.families.decoder import VOCODER_FRAMES, Decoder, Stream, TokenRows, check_codes
from reward_server.families.prompt import Prompt
from reward_server.families.qwen3_tts.config import (
    CODEBOOKS,
    CODEC_SAMPLE_RATE,
    CODEC_WEIGHTS,
    CODES,
    FRAMES_A_SECOND,
    CodecSizes,
)
from reward_server.families.qwen3_tts.transformer import WindowedTransformer
from reward_server.families.qwen3_tts.vocoder import (
    GAP_FRAMES,
    REACH_FRAMES,
    CausalVocoder,
    causal_conv,
)
from reward_server.families.renaming import ReleasedKeys, Renames, apply_renames, load_renamed
from reward_server.files.checkpoints import read_safetensors
from reward_server.runtime.batching import packed_batches
from reward_server.runtime.devices import is_large_gpu
from reward_server.runtime.packing import Packing
from reward_server.runtime.spare_time import between_steps

# The makers decode so many frames at a time, after so many of the frames before them.
SEGMENT_FRAMES = 300
CONTEXT_FRAMES = 25
# A stream's chunks double in length, from the first to the longest.
FIRST_CHUNK_FRAMES = 4
LONGEST_CHUNK_FRAMES = 64
_FRAME_COST = 4  # in the frames of 20 ms that batches are measured in

_RENAMES: Renames = (
    (r"^(pre_conv|vocoder\..*(up|dwconv|\.conv\d|first|last))\.", r"\1.conv."),
    (r"\.qkv\.", ".self_attn.{}_proj."),
    (r"\.o_proj\.", ".self_attn.o_proj."),
    (r"\.(gate|up|down)_proj\.", r".mlp.\1_proj."),
    (r"_layer_scale$", "_layer_scale.scale"),
    (r"^vocoder\.doublings\.(\d)\.up\.", r"upsample.\1.0."),
    (r"^vocoder\.doublings\.(\d)\.", r"upsample.\1.1."),
    (r"^vocoder\.first\.", "decoder.0."),
    *((rf"^vocoder\.stages\.{n}\.", f"decoder.{n + 1}.block.") for n in range(4)),
    (r"^vocoder\.act\.", "decoder.5."),
    (r"^vocoder\.last\.", "decoder.6."),
    (r"\.block\.act\.", ".block.0."),
    (r"\.block\.up\.", ".block.1."),
    *((rf"\.units\.{n}\.", f".{n + 2}.") for n in range(3)),
    (r"\.codebooks\.(\d+)\.", r".vq.layers.\1._codebook."),
    (r"^rvq_", "quantizer.rvq_"),
    (r"^", "decoder."),
)


class _Codebook(nn.Module):
    """A code's vector is the mean of what it stood for in training."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding_sum = nn.Parameter(torch.randn(CODES, width))
        self.cluster_usage = nn.Parameter(torch.ones(CODES))

    def forward(self, codes: Tensor) -> Tensor:
        return self.embedding_sum[codes] / self.cluster_usage[codes, None].clamp(min=1e-5)


class _Quantiser(nn.Module):
    """Adds up the vectors of a frame's codes, and widens the sum."""

    def __init__(self, codebooks: int, width: int) -> None:
        super().__init__()
        self.codebooks = nn.ModuleList(_Codebook(width // 2) for _ in range(codebooks))
        self.output_proj = nn.Conv1d(width // 2, width, 1, bias=False)

    def forward(self, codes: Tensor) -> Tensor:
        vectors = [book(column) for book, column in zip(self.codebooks, codes.T, strict=True)]
        return F.linear(torch.stack(vectors).sum(0), self.output_proj.weight[:, :, 0])


class _Segment(NamedTuple):
    """Frames of a row that are decoded together, of which only the last ones are kept."""

    row: int
    frames: Tensor
    kept: int


class FrameDecoder(Decoder):
    """The decoder of Qwen3-TTS. It takes no voice and draws no noise.

    A stream goes on from its prompt's frames, and its chunks add up to the audio of the whole.
    """

    sample_rate = CODEC_SAMPLE_RATE
    tokens_a_second = FRAMES_A_SECOND
    changes_speed = False

    def __init__(self, sizes: CodecSizes) -> None:
        super().__init__()
        self.rvq_first = _Quantiser(1, sizes.codebook_dim)
        self.rvq_rest = _Quantiser(CODEBOOKS - 1, sizes.codebook_dim)
        self.pre_conv = causal_conv(sizes.codebook_dim, sizes.latent_dim, 3)
        self.pre_transformer = WindowedTransformer(sizes)
        self.vocoder = CausalVocoder(sizes)
        self.requires_grad_(False)

    @classmethod
    def load(cls, folder: Path) -> FrameDecoder:
        decoder = cls(CodecSizes.read(folder))
        decoder.load_released(read_safetensors(folder / CODEC_WEIGHTS), folder / CODEC_WEIGHTS)
        return decoder

    @property
    def released_keys(self) -> ReleasedKeys:
        return {name: apply_renames(name, _RENAMES) for name in self.state_dict()}

    def load_released(self, state: Mapping[str, Tensor], source: str | Path) -> None:
        """`state` is the whole codec's, with what only encoding uses."""
        own = {
            key: tensor
            for key, tensor in state.items()
            if not key.startswith("encoder.")
            and not (key.startswith("decoder.quantizer.") and ".input_proj." in key)
        }
        load_renamed(self, self.released_keys, own, source)

    def accelerate(self, dtype: torch.dtype) -> None:
        for part in (self.pre_conv, self.pre_transformer, self.vocoder):
            part.to(dtype)

    def cost(self, codes: Sequence[int], prompt: Prompt) -> int:
        return _FRAME_COST * len(codes)

    def random_prompt(self, tokens: int, generator: torch.Generator) -> Prompt:
        frames = torch.randint(CODES, (tokens, CODEBOOKS), generator=generator)
        return Prompt(frames, torch.zeros(0), torch.ones(1))  # Any talker can add one value.

    def check_prompt(self, prompt: Prompt) -> None:
        if len(prompt.tokens) and prompt.tokens.shape[1:] != (CODEBOOKS,):
            raise InputError(f"The prompt's tokens must be frames of {CODEBOOKS} codes.")
        check_codes(prompt.tokens.flatten(), CODES, "The prompt's frames")

    @torch.inference_mode()
    def frames(self, tokens: TokenRows, prompts: Sequence[Prompt]) -> list[Tensor]:
        """Return each frame's vector, at 12.5 Hz."""
        return self._vectors(self._upload_tokens(tokens))

    def vocode(self, frames: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]:
        return self._audio(frames, [0] * len(frames))

    def next_chunk(self, stream: Stream) -> int | None:
        doubled = FIRST_CHUNK_FRAMES << stream.chunks_done
        return stream.tokens_done + min(doubled, LONGEST_CHUNK_FRAMES)

    @torch.inference_mode()
    def advance(
        self, streams: Sequence[Stream], tokens: TokenRows, final: Sequence[bool]
    ) -> list[tuple[Tensor, Stream]]:
        rows = [
            torch.cat([stream.prompt.tokens.view(-1, CODEBOOKS), own])
            for stream, own in zip(streams, self._upload_tokens(tokens), strict=True)
        ]
        starts = [len(stream.prompt.tokens) + stream.tokens_done for stream in streams]
        waveforms = self._audio(self._vectors(rows), starts)
        return [
            (audio, replace(stream, tokens_done=len(own), chunks_done=stream.chunks_done + 1))
            for audio, stream, own in zip(waveforms, streams, tokens, strict=True)
        ]

    def _vectors(self, rows: Sequence[Tensor]) -> list[Tensor]:
        codes = torch.cat(list(rows))
        vectors = self.rvq_first(codes[:, :1]) + self.rvq_rest(codes[:, 1:])
        return list(vectors.split([len(row) for row in rows]))

    @torch.inference_mode()
    def _audio(self, rows: Sequence[Tensor], starts: Sequence[int]) -> list[Tensor]:
        """Return the audio of each row's frames from its start on, in the makers' segments."""
        segments = []
        for row, (frames, start) in enumerate(zip(rows, starts, strict=True)):
            for first in range(0, len(frames), SEGMENT_FRAMES):
                end = min(first + SEGMENT_FRAMES, len(frames))
                if start < end:
                    with_context = frames[max(first - CONTEXT_FRAMES, 0) : end]
                    segments.append(_Segment(row, with_context, end - max(first, start)))

        budget = VOCODER_FRAMES[self.device.type] * (3 if is_large_gpu(self.device) else 1)
        latents = self._packed(self._latents, [each.frames for each in segments], budget)
        # The vocoder, which is nearly all the work, takes only what the kept frames depend on.
        latents = [
            own[-each.kept - REACH_FRAMES :] for own, each in zip(latents, segments, strict=True)
        ]
        samples = self._packed(self.vocoder, latents, budget // _FRAME_COST)
        pieces = [[rows[0].new_zeros(0)] for _ in rows]
        for segment, own in zip(segments, samples, strict=True):
            pieces[segment.row].append(own[-segment.kept :].flatten())
        return [torch.cat(own) for own in pieces]

    def _latents(self, x: Tensor, packing: Packing) -> Tensor:
        x = self.pre_conv(x.to(self.pre_conv.bias.dtype), packing)
        return self.pre_transformer(x, packing)

    def _packed(
        self, network: Callable[[Tensor, Packing], Tensor], rows: Sequence[Tensor], budget: int
    ) -> list[Tensor]:
        """Run the network on each row, in batches of up to `budget` frames."""
        results: dict[int, Tensor] = {}
        for batch in packed_batches([len(row) for row in rows], budget):
            packing = Packing.of([len(rows[n]) for n in batch], GAP_FRAMES, self.device)
            outputs = network(packing.pack([rows[n] for n in batch]), packing)
            results.update(zip(batch, packing.unpack(outputs), strict=True))
            between_steps(self.device)
        return [results[n] for n in range(len(rows))]
