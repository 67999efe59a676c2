"""An encoder takes batches only if they give what the model's own file or code gives each clip."""

import shutil

import pytest
import torch
from own_families import CODEC, write_family
from reference import needs_gpu

from reward_server.audio.io import read_audio
from reward_server.families import encode_prompts, load_encoder
from reward_server.families.cosyvoice.speech_tokenizer import SpeechTokenizer
from reward_server.families.prompt import probe_clips
from reward_server.settings import MINI, Settings


class OneClip(SpeechTokenizer):
    def forward(self, mel, frames):
        x = mel[:, :, : frames.long()[0]]
        for convolution in self.stem:
            x = torch.nn.functional.gelu(convolution(x))
        return self._tokens(x.transpose(1, 2), x[:, 0] < 1e9)


def encoder_of(network, folder, opset):
    shutil.copy(MINI / "cosyvoice2/cosyvoice2.yaml", folder)
    torch.onnx.export(
        network,
        (torch.randn(1, 128, 100), torch.tensor([100], dtype=torch.int32)),
        folder / "speech_tokenizer_v2.onnx",
        input_names=["mel", "frames"],
        dynamic_axes={"mel": {2: "frames"}},
        opset_version=opset,
        dynamo=False,
    )
    return load_encoder(Settings(str(folder)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("opset", "is_usual"), [(14, True), (17, True), (17, False)])
def test_the_speech_tokenizer_is_read_from_its_file_or_left_to_it(opset, is_usual, tmp_path):
    torch.manual_seed(0)
    network = OneClip(128, 2).eval().requires_grad_(False)
    for weight in network.parameters():
        weight += 0.1 * torch.randn_like(weight)
    if not is_usual:  # It has the same weights, and uses them in another way.
        network.blocks[1].register_forward_hook(lambda _, __, output: -output)
    encoder = encoder_of(network, tmp_path, opset)
    clips = [clip[: len(clip) - 161 * n] for n, clip in enumerate(2 * probe_clips())]
    batch, single = encoder.tokens_of(clips), list(map(encoder.tokens, clips))
    assert (encoder._batched_tokenizer is not None) == is_usual
    assert [each.tolist() for each in batch] == [each.tolist() for each in single]
    assert len(torch.cat(batch).unique()) > 20


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_codec_whose_batches_differ_gets_one_clip_at_a_time(is_sound, tmp_path):
    code = CODEC if is_sound else CODEC.replace(".argmax(1)", ".argmax(1) // len(clips)")
    encoder, clips = load_encoder(Settings(write_family(tmp_path, code=code))), probe_clips()
    assert all(map(torch.equal, encoder.tokens_of(clips), map(encoder.tokens, clips)))
    assert encoder._takes_batches == is_sound


@needs_gpu
def test_prompts_that_a_gpu_encodes_together_are_those_of_a_cpu():
    clips = [read_audio(path, 30) for path in sorted(MINI.glob("voices/*.flac"))]
    on_gpu = encode_prompts(load_encoder(Settings("mini"), torch.device("cuda")), clips)
    for found, expected in zip(on_gpu, map(load_encoder(Settings("mini")), clips), strict=True):
        for name, tensor in vars(expected).items():
            torch.testing.assert_close(getattr(found, name), tensor)
