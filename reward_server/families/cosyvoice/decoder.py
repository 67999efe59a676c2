"""Tokens to waveform: the flow and the vocoder behind one call."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from reward_server.errors import InputError
from reward_server.families.cosyvoice.checkpoint import load_checkpoint
from reward_server.families.cosyvoice.config import (
    FRAMES_PER_TOKEN,
    MEL_BINS,
    SAMPLE_RATE,
    TOKEN_RATE,
    CosyVoiceConfig,
    DitFlowConfig,
    read_config,
)
from reward_server.families.cosyvoice.flow import Flow
from reward_server.families.cosyvoice.hift import Hift
from reward_server.families.cosyvoice.segments import STREAMING, WHOLE, View, shareable_tokens
from reward_server.families.cosyvoice.streaming import (
    chunk_end,
    vocode_from_start,
    vocode_overlapping,
)
from reward_server.families.decoder import Decoder, Stream, TokenRows, at_speed, check_codes
from reward_server.families.prompt import Prompt
from reward_server.files.checkpoints import UndrawnWeights
from reward_server.settings import Shortcuts

MAX_PROMPT_TOKENS = 30 * TOKEN_RATE


class CosyVoiceDecoder(Decoder):
    """The decoder of CosyVoice2 and CosyVoice3. Its frames are an 80-bin log-mel."""

    sample_rate = SAMPLE_RATE
    tokens_a_second = TOKEN_RATE
    larger_vocoder_batches = 4  # or a host could not launch its kernels as fast as they run

    def __init__(self, config: CosyVoiceConfig) -> None:
        super().__init__()
        self.config = config
        self.steps = config.flow.steps
        self.flow = Flow(config.flow)
        self.hift = Hift(config.hift)
        self.requires_grad_(False)

    @classmethod
    def load(cls, folder: Path) -> CosyVoiceDecoder:
        with UndrawnWeights():
            decoder = cls(read_config(folder))
        load_checkpoint(decoder.flow, folder / "flow.pt")
        load_checkpoint(decoder.hift, folder / "hift.pt")
        return decoder

    def with_shortcuts(self, shortcuts: Shortcuts) -> CosyVoiceDecoder:
        if shortcuts.no_guidance and not self.config.flow.guidance:
            raise InputError("This model uses no guidance, so leave out --no-guidance.")
        if shortcuts.fp8 and not isinstance(self.config.flow, DitFlowConfig):
            raise InputError("Only CosyVoice3's flow runs in fp8, so leave out --fp8.")
        decoder = copy.copy(self)
        decoder._modules = dict(self._modules)
        decoder.flow = self.flow.with_shortcuts(shortcuts)
        decoder.steps = len(decoder.flow.times) - 1
        return decoder

    def accelerate(self, dtype: torch.dtype) -> None:
        self.flow.accelerate(dtype)
        self.hift.accelerate(dtype)

    def use_tensorrt(self) -> None:
        from reward_server.families.cosyvoice.tensorrt_flow import use_tensorrt

        use_tensorrt(self.flow)

    def cost(self, codes: Sequence[int], prompt: Prompt) -> int:
        return len(codes) + len(prompt.tokens)

    def shared_cost(self, prompt: Prompt) -> int:
        return shareable_tokens(prompt, self.config.flow) if self.flow.view.chunked else 0

    def random_prompt(self, tokens: int, generator: torch.Generator) -> Prompt:
        return Prompt(
            torch.randint(self.config.flow.codes, (tokens,), generator=generator),
            torch.randn(FRAMES_PER_TOKEN * tokens, MEL_BINS, generator=generator) * 2 - 5,
            torch.randn(self.config.flow.speaker_width, generator=generator),
        )

    def check_prompt(self, prompt: Prompt) -> None:
        flow = self.config.flow
        count = len(prompt.tokens)
        check_codes(prompt.tokens, flow.codes, "The prompt's speech tokens")
        if count > MAX_PROMPT_TOKENS:
            raise InputError(f"The prompt has {count} tokens. The limit is {MAX_PROMPT_TOKENS}.")
        for name, tensor, shape in (
            ("mel", prompt.mel, (FRAMES_PER_TOKEN * count, MEL_BINS)),
            ("speaker embedding", prompt.speaker, (flow.speaker_width,)),
        ):
            if tensor.shape != shape:
                raise InputError(
                    f"The prompt's {name} is {list(tensor.shape)}, but with {count} tokens it "
                    f"must be {list(shape)}."
                )
            if not tensor.isfinite().all():
                raise InputError(f"The prompt's {name} holds values that are not finite.")

    @torch.inference_mode()
    def frames(
        self, tokens: TokenRows, prompts: Sequence[Prompt], views: Sequence[View] = ()
    ) -> list[Tensor]:
        return self.flow(self._upload_tokens(tokens), prompts, views)

    def vocode_batch(self, frames: Sequence[Tensor], seeds: Sequence[int]) -> list[Tensor]:
        return self.hift(frames, seeds)

    def next_chunk(self, stream: Stream) -> int:
        return chunk_end(stream, self.config.flow.chunk) + self.config.flow.lookahead

    @torch.inference_mode()
    def advance(
        self, streams: Sequence[Stream], tokens: TokenRows, final: Sequence[bool]
    ) -> list[tuple[Tensor, Stream]]:
        views = [WHOLE if last else STREAMING for last in final]
        mels = self.frames(tokens, [stream.prompt for stream in streams], views)
        new_mels = [
            at_speed(mel[FRAMES_PER_TOKEN * stream.tokens_done :], stream.speed)
            for mel, stream in zip(mels, streams, strict=True)
        ]
        if self.config.hift.causal:
            return vocode_from_start(self, self.hift.unsettled, streams, new_mels, final)
        return vocode_overlapping(self.hift, streams, new_mels, final)
