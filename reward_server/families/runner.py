"""A decoder on its device: the fast backend, the fp32 one behind it, and the test between."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import pairwise

import torch
from torch import Tensor

from reward_server.errors import InputError, SpeechGrpoError
from reward_server.families.decoder import Decoder, TokenRows
from reward_server.families.prompt import Prompt
from reward_server.runtime.batching import batches_with_small_last, packed_batches
from reward_server.runtime.devices import (
    BACKEND_TYPES,
    backends_to_try,
    check_shortcuts,
    is_large_gpu,
    uses_tensorrt,
)
from reward_server.runtime.graphs import GRAPH_FRAMES
from reward_server.settings import AUTO, Shortcuts

logger = logging.getLogger(__name__)

# Relative L2 error against fp32. Rounding gives about 2e-3 in fp16 and 2e-2 in bf16; a wrong
# mask, schedule or speaker gives 0.1 or more.
SELF_TEST_LIMIT = 4e-2
PROBE_TOKENS = 50
# The tokens in one batch, prompts included. A larger batch is a few percent faster, and takes
# memory that a small card needs for training.
BATCH_TOKENS = {"cuda": 20000, "cpu": 8000}
LARGE_GPU_BATCH_TOKENS = 40000
# These fit a CUDA graph, which leaves the host free to score the text of the batch before.
LAST_BATCH_TOKENS = 2750
# A batch with more tokens fits no CUDA graph, since a token is at least two of a graph's frames.
LARGE_BATCH_TOKENS = max(GRAPH_FRAMES) // 2


@dataclass(frozen=True)
class Parity:
    """The worst row's relative L2 error against fp32."""

    mel: float  # or whatever else the vocoder takes
    waveform: float  # from the same mel, since a slightly different one shifts the phase

    def within(self, limit: float) -> bool:
        return self.mel <= limit and self.waveform <= limit  # false for NaN


class DecoderRunner:
    """Runs a decoder on the backend that was named, or under `auto` on the first that is sound.

    `exact` is the fp32 decoder, and `fast` is the one for `backend`. They are the same object in
    fp32. Any other backend must first agree with fp32 in a self-test, and `verdicts` describes the
    result of each that was tried. A named backend that fails is an error.
    """

    def __init__(self, decoder: Decoder, backend: str, probe: Prompt | None) -> None:
        """`probe` is a real prompt on the decoder's device, for the self-test. fp32 needs none."""
        self.exact = decoder
        self.fast = decoder
        self.backend = backend
        self.verdicts: dict[str, str] = {}
        if not (decoder.has_half_precision or uses_tensorrt(backend)):
            self.backend = "fp32"
        if self.backend == "fp32" or probe is None:
            return
        if backend == AUTO:
            self._take_first_sound_backend(probe)
        elif not self._build_and_test_fast(backend, probe):
            raise SpeechGrpoError(
                f"The {backend} decoder FAILED its self-test ({self.verdicts[backend]}). Name "
                "another backend, or let --backend auto take the first that passes."
            )

    def __call__(
        self,
        tokens: TokenRows,
        prompts: Sequence[Prompt],
        seeds: Sequence[int],
        *,
        exact: bool = False,
    ) -> list[Tensor]:
        """Return one waveform for each row, on the device. `exact` asks for fp32."""
        decoder = self.exact if exact else self.fast
        return decoder(tokens, prompts, seeds)

    def with_shortcuts(self, shortcuts: Shortcuts) -> DecoderRunner:
        """Return a runner on the same weights that takes these shortcuts, and no others."""
        check_shortcuts(self.backend, shortcuts, self.exact.device)
        runner = copy.copy(self)
        runner.exact = self.exact.with_shortcuts(shortcuts)
        runner.fast = self.fast.with_shortcuts(shortcuts)
        return runner

    def batches(self, costs: Sequence[int], *, small_last: bool = False) -> list[list[int]]:
        """Group row numbers into batches that fill the device, given each row's `Decoder.cost`.

        With `small_last`, a GPU's last batch is small, so that little is left to do after it.
        """
        device = self.exact.device
        budget = BATCH_TOKENS[device.type]
        if device.type != "cuda":
            return packed_batches(costs, budget)
        if is_large_gpu(device):
            budget = LARGE_GPU_BATCH_TOKENS
        if small_last:
            return batches_with_small_last(costs, budget, LAST_BATCH_TOKENS)
        return packed_batches(costs, budget)

    def parity(self, tokens: TokenRows, prompts: Sequence[Prompt], every: int = 1) -> Parity:
        """Measure how far the fast decoder is from fp32.

        The fast decoder takes the whole batch, and fp32 checks one row in `every`.
        """
        exact_mels = self.exact.frames(tokens[::every], prompts[::every])
        mel_error = _worst_error(self.fast.frames(tokens, prompts)[::every], exact_mels)

        seeds = [0] * len(exact_mels)
        fast_waveforms = self.fast.vocode(exact_mels, seeds)
        exact_waveforms = self.exact.vocode(exact_mels, seeds)
        return Parity(mel_error, _worst_error(fast_waveforms, exact_waveforms))

    def _take_first_sound_backend(self, probe: Prompt) -> None:
        for candidate, next_one in pairwise([*backends_to_try(self.exact.device), "fp32"]):
            if self._build_and_test_fast(candidate, probe):
                self.backend = candidate
                return
            self.fast = self.exact
            remedy = f"Trying {next_one}."
            if next_one == "fp32":
                remedy = (
                    "Falling back to fp32: rewards stay right, but come many times more slowly."
                )
            logger.warning(
                "The %s decoder FAILED its self-test (%s). %s",
                candidate,
                self.verdicts[candidate],
                remedy,
            )
        self.backend = "fp32"

    def _build_and_test_fast(self, backend: str, probe: Prompt) -> bool:
        """Set `fast` and the backend's verdict, and say whether the self-test passed.

        The test also compiles every kernel, so that no later batch has to.
        """
        try:
            self.fast = self.exact.accelerated(BACKEND_TYPES[backend])
            if uses_tensorrt(backend):
                self.fast.use_tensorrt()
            parity = self._self_test(probe)
        except InputError:  # a setting that cannot work is refused, not worked around
            raise
        except Exception as error:  # a compiler or driver can fail in any way
            logger.debug("Self-test traceback", exc_info=True)
            self.verdicts[backend] = " ".join(f"{type(error).__name__}: {error}".split())
            return False
        self.verdicts[backend] = (
            f"mel error {parity.mel:.1e}, waveform error {parity.waveform:.1e}, "
            f"limit {SELF_TEST_LIMIT:.0e}"
        )
        return parity.within(SELF_TEST_LIMIT)

    def _self_test(self, probe: Prompt) -> Parity:
        """Return the worse errors of a small and a large batch, which run on different kernels."""
        if not len(probe.tokens):  # The voice is only a name.
            generator = torch.Generator().manual_seed(0)
            probe = self.exact.random_prompt(PROBE_TOKENS, generator).to(self.exact.device)
        tokens = probe.tokens.tolist()
        first_half = tokens[: len(tokens) // 2 + 1]
        small = self.parity([tokens, first_half], [probe, probe])

        tokens_per_row = 2 * len(tokens)  # once as the prompt, and once as the rollout
        rows = LARGE_BATCH_TOKENS // tokens_per_row + 1
        large = self.parity([tokens] * rows, [probe] * rows, every=rows)

        errors = torch.tensor([astuple(small), astuple(large)])
        mel, waveform = errors.amax(0).tolist()  # Python's `max` could drop a NaN
        return Parity(mel, waveform)


def _worst_error(rows: Sequence[Tensor], exact_rows: Sequence[Tensor]) -> float:
    pairs = zip(rows, exact_rows, strict=True)
    errors = [(row - exact).float().norm() / exact.float().norm() for row, exact in pairs]
    return float(torch.stack(errors).max())
