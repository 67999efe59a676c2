"""Speech tokens to mel frames, by flow matching from fixed noise."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reward_server.families.cosyvoice.config import (
    FRAMES_PER_TOKEN,
    MEL_BINS,
    DitFlowConfig,
    FlowConfig,
    UnetFlowConfig,
)
from reward_server.families.cosyvoice.dit import DitEstimator, DitModulation
from reward_server.families.cosyvoice.dit_fp8 import in_fp8
from reward_server.families.cosyvoice.encoder import RepeatingEncoder, TransformerEncoder
from reward_server.families.cosyvoice.estimator import INPUT_WIDTH
from reward_server.families.cosyvoice.first_step import FirstStepTable
from reward_server.families.cosyvoice.segments import CHUNKED, WHOLE, View, split_into_segments
from reward_server.families.cosyvoice.unet import UnetEstimator, UnetTimeEmbedding
from reward_server.families.prompt import Prompt
from reward_server.runtime import ops
from reward_server.runtime.graphs import GRAPH_FRAMES, GraphedFunction
from reward_server.runtime.packing import PackedFunction, Packing
from reward_server.runtime.spare_time import between_steps
from reward_server.settings import Shortcuts

MAX_FRAMES = 15000  # CosyVoice draws this much starting noise, and its values depend on the shape


class Flow(nn.Module):
    """Encodes tokens, then follows the estimator's velocity from noise to their mel."""

    encoder: TransformerEncoder | RepeatingEncoder
    to_mel: nn.Module
    time: UnetTimeEmbedding | DitModulation
    estimator: UnetEstimator | DitEstimator
    noise: Tensor  # [MAX_FRAMES, 80], from which every row starts
    times: Tensor  # [steps + 1], from 0 to 1 on a cosine schedule

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config = config
        self.codebook = nn.Embedding(config.codes, config.encoder_width)
        self.speaker = nn.Linear(config.speaker_width, MEL_BINS)
        if isinstance(config, DitFlowConfig):
            self.encoder = RepeatingEncoder(config)
            self.to_mel = nn.Identity()
            self.time = DitModulation(config)
            self.estimator = DitEstimator(config)
        elif isinstance(config, UnetFlowConfig):
            self.encoder = TransformerEncoder(config)
            self.to_mel = nn.Linear(config.encoder_width, MEL_BINS)
            self.time = UnetTimeEmbedding(config)
            self.estimator = UnetEstimator(config)
        # In tokens. The encoder's convolutions look ahead by `lookahead`, and back by 2.
        self.gap = max(config.lookahead, 2, math.ceil(self.estimator.reach / FRAMES_PER_TOKEN))
        self.fast_estimator: PackedFunction | None = None  # on CUDA graphs or TensorRT
        noise = torch.randn(MEL_BINS, MAX_FRAMES, generator=torch.Generator().manual_seed(0))
        self.register_buffer("noise", noise.T.contiguous(), persistent=False)
        self.register_buffer("times", _cosine_schedule(config.steps), persistent=False)
        self.guidance = config.guidance
        self.view = WHOLE  # of a row that is given none
        self.fp8 = False  # It takes effect only in half precision.
        # Flows that differ only in their shortcuts share these, and make each when it is needed.
        self._in_fp8: list[tuple[PackedFunction, PackedFunction | None]] = []
        self._first_step_tables: dict[tuple[int, bool], FirstStepTable] = {}  # by chunk and `fp8`

    def with_shortcuts(self, shortcuts: Shortcuts) -> Flow:
        """Return a flow with the same weights that takes these shortcuts, and no others."""
        flow = copy.copy(self)
        flow._buffers = dict(self._buffers)
        flow.times = _cosine_schedule(int(shortcuts.flow_steps or self.config.steps)).to(self.times)
        flow.guidance = 0.0 if shortcuts.no_guidance else self.config.guidance
        flow.view = CHUNKED if shortcuts.shared_prompts else WHOLE
        flow.fp8 = shortcuts.fp8
        return flow

    @torch.no_grad()
    def accelerate(self, dtype: torch.dtype) -> None:
        """Run the matrix products in `dtype`. Time and the solver's state stay in fp32."""
        self.encoder.cast_matrices(dtype)
        self.estimator.to(dtype)
        self.fast_estimator = self._on_graphs(self.estimator)

    def _on_graphs(self, estimator: PackedFunction) -> PackedFunction | None:
        frame = self.estimator.out.weight.new_zeros(INPUT_WIDTH)
        if not ops.is_fused(frame, *self.estimator.tile_widths):
            return None
        return GraphedFunction(estimator, frame, self.time(self.times)[0].to(frame.dtype))

    def _estimators(self) -> tuple[PackedFunction, PackedFunction | None]:
        """Return the estimator that this flow's shortcuts call for, and its fast form, if any."""
        if not self.fp8 or self.estimator.out.weight.dtype == torch.float32:
            return self.estimator, self.fast_estimator
        if not self._in_fp8:
            assert isinstance(self.estimator, DitEstimator)
            estimator = in_fp8(self.estimator)
            self._in_fp8.append((estimator, self._on_graphs(estimator)))
        return self._in_fp8[0]

    def forward(
        self, tokens: Sequence[Tensor], prompts: Sequence[Prompt], views: Sequence[View] = ()
    ) -> list[Tensor]:
        """Map each row's tokens [n] to its mel [2n, 80], without the prompt's frames.

        Chunked rows that have the same prompt object share the work on its start.
        """
        frames = FRAMES_PER_TOKEN * sum(
            len(prompt.tokens) + len(row) for prompt, row in zip(prompts, tokens, strict=True)
        )
        segments = split_into_segments(
            tokens,
            prompts,
            views or [self.view] * len(tokens),
            self.config,
            share=not self._fits_a_graph(frames),
        )
        lengths = [len(segment.tokens) for segment in segments]
        with_lookahead = Packing.of(lengths, self.gap, self.noise.device)
        by_token = with_lookahead.streamed(
            cuts=[0 if segment.view.final else self.config.lookahead for segment in segments],
            chunks=[self.config.chunk if segment.view.chunked else 0 for segment in segments],
        ).continuing([segment.prefix for segment in segments])
        by_frame = by_token.scaled(FRAMES_PER_TOKEN)
        embedded = self.codebook(with_lookahead.pack([segment.tokens for segment in segments]))
        conditions = self.conditions(
            self.encoder(embedded, with_lookahead, by_token, by_frame),
            torch.stack([segment.speaker for segment in segments]),
            by_frame.pack([segment.prompt_mel for segment in segments]),
            by_frame,
        )
        mels = by_frame.unpack(self.solve(conditions, by_frame))
        return [mels[row][len(segments[row].prompt_mel) :] for row in range(len(tokens))]

    def conditions(
        self, encoded: Tensor, speakers: Tensor, prompt_mel: Tensor, by_frame: Packing
    ) -> Tensor:
        """Join the encoded tokens, the speaker, and the prompt's mel or zeros: [frames, 240]."""
        content = self.to_mel(encoded)
        speaker = self.speaker(F.normalize(speakers, dim=1))[by_frame.sequence_index]
        return by_frame.clear_gaps(torch.cat([content, speaker, prompt_mel], dim=1))

    def solve(self, conditions: Tensor, packing: Packing) -> Tensor:
        """Take Euler steps from noise to mel.

        Guidance packs a second copy of every row into the same call, with conditions of zero.
        """
        estimator, fast_estimator = self._estimators()
        estimate = fast_estimator or estimator
        dtype = self.estimator.out.weight.dtype
        guidance = self.guidance
        input_packing = packing.doubled if guidance else packing
        inputs = conditions.new_zeros(input_packing.size, INPUT_WIDTH, dtype=dtype)
        copies = inputs.view(-1, packing.size, INPUT_WIDTH)  # a view, so writing it fills `inputs`
        copies[0, :, MEL_BINS:] = conditions

        x = packing.clear_gaps(self.noise[packing.position])
        embedded_times = self.time(self.times[:-1]).to(dtype)
        known = self._known_first_velocity(packing, embedded_times[0])
        for time, step in zip(embedded_times, self.times.diff(), strict=True):
            copies[:, :, :MEL_BINS] = x
            if known is None:
                velocity = estimate(inputs, time, input_packing).float()
            else:
                velocity = torch.cat([estimate(copies[0], time, packing), known]).float()
                known = None
            if guidance:
                conditioned, unconditioned = velocity.chunk(2)
                velocity = (1 + guidance) * conditioned - guidance * unconditioned
            x = x + step * velocity
            between_steps(x.device)
        return x

    def _fits_a_graph(self, frames: int) -> bool:
        """Say whether a batch is so small that launching its kernels is what takes the time."""
        copies = 2 if self.guidance else 1
        return self.fast_estimator is not None and copies * frames <= max(GRAPH_FRAMES)

    def _known_first_velocity(self, packing: Packing, time: Tensor) -> Tensor | None:
        """Look up the first step's unconditioned velocity, for a large batch on the fast path."""
        chunk, *other_chunks = set(packing.chunk_sizes)
        if not self.guidance or self.fast_estimator is None or other_chunks:
            return None
        if not packing.prefixes and self._fits_a_graph(packing.size):
            return None
        if (chunk, self.fp8) not in self._first_step_tables:
            estimator, _ = self._estimators()
            self._first_step_tables[chunk, self.fp8] = FirstStepTable(
                estimator, self.noise.to(time.dtype), time, chunk, FRAMES_PER_TOKEN * self.gap
            )
        return self._first_step_tables[chunk, self.fp8].look_up(packing)


def _cosine_schedule(steps: int) -> Tensor:
    return 1 - torch.cos(torch.linspace(0, 1, steps + 1) * 0.5 * math.pi)
