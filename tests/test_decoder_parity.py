"""The real-size flow and vocoder against upstream's outputs, alone and in ragged batches."""

import pytest
import torch
from reference import relative_error, synthetic_weights, vectors, weights

from reward_server.audio.features import prompt_mel
from reward_server.codecs.cosyvoice.checkpoint import load_state
from reward_server.codecs.cosyvoice.config import CosyVoiceConfig
from reward_server.codecs.cosyvoice.decoder import Decoder
from reward_server.codecs.prompt import Prompt
from reward_server.runtime.packing import Packing

LIMITS = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
BACKENDS = [
    pytest.param(("cpu", torch.float32), id="cpu"),
    *(pytest.param(("cuda", dtype), id=f"cuda-{dtype}", marks=needs_gpu) for dtype in LIMITS),
]
FLOW_BATCHES = [["long"], ["short"], ["sft"], ["short", "long", "sft"]]
HIFT_BATCHES = [["long"], ["short"], ["short", "long", "short"]]


@pytest.fixture(scope="module")
def plain():
    decoder = Decoder(CosyVoiceConfig())
    load_state(decoder.flow, weights("cosyvoice2_flow"), "flow")
    load_state(decoder.hift, weights("cosyvoice2_hift"), "hift")
    return decoder


@pytest.fixture(scope="module", params=BACKENDS)
def decoder(request, plain):
    device, dtype = request.param
    plain.to(device)
    return plain if dtype == torch.float32 else plain.accelerated(dtype)


@pytest.fixture
def limit(decoder):
    return LIMITS[decoder.flow.estimator.out.weight.dtype]


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


def flow_inputs(ref, cases):
    prompts = [
        Prompt(ref[f"{c}.prompt_tokens"].long(), ref[f"{c}.prompt_mel"], ref[f"{c}.speaker"])
        for c in cases
    ]
    return [ref[f"{c}.tokens"].tolist() for c in cases], prompts


@pytest.mark.parametrize("cases", FLOW_BATCHES, ids="+".join)
def test_flow(decoder, limit, cases):
    ref = vectors("cosyvoice2_flow", decoder.device)
    for case, mel in zip(cases, decoder.mels(*flow_inputs(ref, cases)), strict=True):
        assert relative_error(mel, ref[f"{case}.mel"].T) < limit


@needs_gpu
def test_flow_in_a_batch_too_large_for_a_cuda_graph(decoder, limit):
    if decoder.device.type != "cuda":
        pytest.skip("graphs exist only on CUDA")
    ref, cases = vectors("cosyvoice2_flow", decoder.device), ["short", "long", "sft"] * 40
    for case, mel in zip(cases, decoder.mels(*flow_inputs(ref, cases)), strict=True):
        assert relative_error(mel, ref[f"{case}.mel"].T) < limit


def test_one_estimator_call(decoder, limit):
    ref = vectors("cosyvoice2_flow", decoder.device)
    x, dtype = ref["estimator.x"], decoder.flow.estimator.out.weight.dtype
    speakers = ref["estimator.spks"][:, :, None].expand_as(x)
    rows = torch.cat([x, ref["estimator.mu"], speakers, ref["estimator.cond"]], 1).mT
    packing = Packing.of([x.shape[2]] * 2, 2, decoder.device)
    time = decoder.flow.time(ref["estimator.t"][:1])[0]
    out = decoder.flow.estimator(packing.pack(list(rows)).to(dtype), time.to(dtype), packing)
    assert relative_error(torch.stack(packing.unpack(out)), ref["estimator.out"].mT) < limit


def pinned_noise(hift, packing):
    """The reference's noise for each harmonic, mixed down as the vocoder would mix it."""
    mix = hift.excitation.mix.weight[0]
    noise = synthetic_weights().source_noise(480 * max(packing.lengths), uniform=False)
    mixed = (torch.from_numpy(noise).to(mix.device) @ mix / mix.norm()).view(-1, 480)
    return packing.pack([mixed[:length] for length in packing.lengths])


@pytest.mark.parametrize("cases", HIFT_BATCHES, ids="+".join)
def test_hift(decoder, limit, cases):
    ref, hift = vectors("cosyvoice2_hift", decoder.device), decoder.hift
    packing = Packing.of([len(ref[f"{c}.f0"]) for c in cases], hift.gap, decoder.device)
    mel = packing.pack([ref[f"{c}.mel"].T for c in cases])
    stored_pitch = packing.pack([ref[f"{c}.f0"] for c in cases])
    stored_source = packing.pack([ref[f"{c}.source"].view(-1, 480) for c in cases])
    noise, pitch = pinned_noise(hift, packing), hift.pitch(mel, packing)
    for field, ours, allowed in (
        ("f0", pitch, 2e-5),
        ("source", hift.excitation(stored_pitch, noise, packing), 1e-3),
        ("wav", hift.render(mel, stored_source, packing), limit),
        (
            "wav",
            hift.render(mel, hift.excitation(pitch, noise, packing), packing),
            max(limit, 1e-2),
        ),
    ):
        for case, row in zip(cases, packing.unpack(ours), strict=True):
            assert relative_error(row.flatten(), ref[f"{case}.{field}"]) < allowed, field


def test_a_row_of_nans_leaves_its_neighbours_alone(decoder, limit):
    ref = vectors("cosyvoice2_flow", decoder.device)
    tokens, prompts = flow_inputs(ref, ["short", "short", "short"])
    prompts[1] = Prompt(prompts[1].tokens, prompts[1].mel * torch.nan, prompts[1].speaker)
    mels = decoder.mels(tokens, prompts)
    first, broken, last = decoder.hift(mels, [0, 0, 0])
    assert broken.isnan().any()
    assert relative_error(mels[2], ref["short.mel"].T) < limit
    assert first.isfinite().all()
    assert last.isfinite().all()


@pytest.mark.parametrize(("family", "max_hz"), [("cosyvoice2", 8000), ("cosyvoice3", None)])
def test_prompt_mel(family, max_hz):
    ref = vectors("prompt_mel")
    assert relative_error(prompt_mel(ref["wav"], max_hz), ref[family]) < 2e-5
