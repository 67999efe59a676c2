"""The file that TensorRT is given, and the batching around it, run by onnxruntime."""

import onnx
import onnxruntime
import pytest
import torch
from reference import LIMITS, relative_error, vectors, weights
from test_decoder_parity import flow_inputs

from reward_server.codecs.cosyvoice.checkpoint import load_state
from reward_server.codecs.cosyvoice.config import CosyVoiceConfig
from reward_server.codecs.cosyvoice.decoder import CosyVoiceDecoder
from reward_server.codecs.cosyvoice.estimator_onnx import export_estimator
from reward_server.runtime.padding import Limit, OnPaddedBatches


@pytest.fixture(scope="module")
def decoder():
    decoder = CosyVoiceDecoder(CosyVoiceConfig())
    load_state(decoder.flow, weights("cosyvoice2_flow"), "flow")
    return decoder


@pytest.fixture(scope="module", params=[torch.float32, torch.float16], ids=str)
def exported(request, decoder, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "estimator.onnx"
    export_estimator(decoder.flow, request.param, path)
    onnx.checker.check_model(path, full_check=True)  # a strongly typed build needs sound types
    session = onnxruntime.InferenceSession(path)
    path.unlink()

    def engine(batches, constants):
        shapes.extend(tuple(mask.shape) for _, mask in batches)
        feeds = (
            {"x": x.to(request.param), "mask": mask, "constants": constants.to(request.param)}
            for x, mask in batches
        )
        outputs = (session.run(None, {k: v.numpy() for k, v in feed.items()})[0] for feed in feeds)
        return [torch.from_numpy(out).float() for out in outputs]

    shapes = []
    return engine, shapes, LIMITS[request.param]


@pytest.mark.parametrize(
    ("cases", "limits", "batches"),
    [
        (["long", "sft", "short"], [Limit(8, 100)], {(2, 78), (4, 46)}),  # guidance doubles rows
        (["short", "long"], [Limit(1, 40)], {(1, 34)}),  # `long` is beyond the engine
    ],
)
def test_the_flow_meets_the_reference(decoder, exported, cases, limits, batches, monkeypatch):
    monkeypatch.setattr("reward_server.runtime.padding.SHORTEST_SHARE", 0.7)
    engine, shapes, limit = exported
    shapes.clear()
    decoder.flow.fast_estimator = OnPaddedBatches(engine, limits, decoder.flow.estimator, 80)
    ref = vectors("cosyvoice2_flow")
    for case, mel in zip(cases, decoder.frames(*flow_inputs(ref, cases)), strict=True):
        assert relative_error(mel, ref[f"{case}.mel"].T) < limit
    assert set(shapes) == batches
