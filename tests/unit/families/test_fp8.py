"""CosyVoice3's estimator in fp8, against fp32."""

from dataclasses import replace

import pytest
import torch
from reference import needs_gpu, relative_error

from reward_server import InputError, Scorer
from reward_server.families.cosyvoice.config import RELEASED
from reward_server.families.cosyvoice.decoder import CosyVoiceDecoder
from reward_server.families.cosyvoice.dit import DitEstimator
from reward_server.families.cosyvoice.dit_fp8 import in_fp8
from reward_server.families.runner import DecoderRunner
from reward_server.runtime.packing import Packing
from reward_server.settings import Shortcuts

FLOW = replace(RELEASED["cosyvoice3"].flow, depth=2, width=512, heads=2, hidden=192, steps=2)
FP8 = Shortcuts(fp8=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("size", [1, 300])
@torch.no_grad()
def test_it_is_near_fp32_however_large_its_activations_and_whatever_its_batch(size, device):
    """At a size of 300, the norms, the values and the hidden channels all pass fp8's 448."""
    torch.manual_seed(0)
    exact = DitEstimator(FLOW).to(device)
    time = torch.randn(2, 2, 3, FLOW.width, device=device) / 2
    time[:, 1, 1] *= size
    time[:, 1, 2] /= size
    for block in exact.blocks:
        block.qkv.weight[-128:] *= 3 * size
        block.project.weight /= size
    time = torch.cat([time.flatten(0, 2), time[0, 0, :2]])
    both, first = (Packing.of(n, exact.reach, torch.device(device)) for n in ([70, 150], [70]))
    x = both.clear_gaps(torch.randn(both.size, 320, device=device))
    expected = exact(x, time, both)

    dtype = torch.float16 if device == "cuda" else torch.float32
    estimator, x, time = in_fp8(exact.to(dtype)), x.to(dtype), time.to(dtype)
    together = estimator(x, time, both).float()
    assert 2e-3 < relative_error(together, expected) < 4e-2
    alone = estimator(x[: first.size], time, first).float()
    assert relative_error(alone, together[: first.size]) < 2e-3


@needs_gpu
def test_a_runner_takes_it_and_leaves_it():
    gpu = torch.device("cuda")
    decoder = CosyVoiceDecoder(replace(RELEASED["cosyvoice3"], flow=FLOW)).to(gpu)
    prompt = decoder.random_prompt(130, torch.Generator().manual_seed(0)).to(gpu)
    runner = DecoderRunner(decoder.with_shortcuts(FP8), "fp16", prompt)
    for rows in (1, 32):  # on a CUDA graph, and too many for one
        batch = [list(range(200))] * rows, [prompt] * rows, rows
        plain = runner.with_shortcuts(Shortcuts()).parity(*batch).mel
        assert 2 * plain < runner.parity(*batch).mel < 4e-2
        assert (
            2 * plain < runner.with_shortcuts(Shortcuts(True, fp8=True)).parity(*batch).mel < 4e-2
        )


def test_it_is_refused_where_it_would_change_nothing(scorer, readings):
    with pytest.raises(InputError, match="--fp8 needs a GPU"):
        Scorer("mini", device="cpu", fp8=True).score(readings[:1])
    with pytest.raises(InputError, match="Only CosyVoice3"):
        scorer.token2wav.runner.exact.with_shortcuts(FP8)
    (score,) = scorer.score([replace(readings[0], shortcuts=FP8)])
    assert (score.reward, score.cause) == (None, "input")
