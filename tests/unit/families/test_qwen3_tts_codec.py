"""Qwen3-TTS's codec against its makers' outputs, and frames of several codes as rollouts."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import BACKENDS, LIMITS, manifest, relative_error, vectors, weights
from small_qwen3_tts import reference_clip

from reward_server import InputError, Rollout, Scorer
from reward_server.audio.io import Audio
from reward_server.client.request import SpeechInput, encode_request
from reward_server.client.tensors import RequestRow
from reward_server.corpora import Corpus
from reward_server.corpora.rollouts import read_rollouts, with_score
from reward_server.families import FAMILIES, DecoderRunner, Prompt, Stream
from reward_server.families.qwen3_tts.config import CodecSizes
from reward_server.families.qwen3_tts.decoder import FrameDecoder
from reward_server.families.qwen3_tts.prompt_encoder import FrameEncoder
from reward_server.files.atomic import write_json
from reward_server.records import Score
from reward_server.runtime.packing import Packing
from reward_server.serving.triton.scoring_models import _read_tokens
from reward_server.settings import MINI_VOICES

NO_VOICE = Prompt.of_own_voice(0)
FRAME = list(range(16))


@pytest.fixture(scope="module", params=BACKENDS)
def released_size(request):
    device, dtype = request.param
    decoder = FrameDecoder(CodecSizes())
    decoder.load_released(weights("qwen3_tts_decoder"), "the reference")
    return decoder.to(device).accelerated(dtype)


@pytest.fixture(scope="module")
def decoder(small):
    return FrameDecoder.load(small("qwen3_tts"))


@torch.inference_mode()
def test_decoding_at_the_released_size(released_size):
    decoder, dtype = released_size, released_size.pre_conv.bias.dtype
    ref = vectors("qwen3_tts_decoder", decoder.device)
    cases = ["short", "long", "short"]
    tokens = [ref[f"{case}.frames"].tolist() for case in cases]
    for case, audio in zip(cases, decoder(tokens, [NO_VOICE] * 3, [0] * 3), strict=True):
        assert relative_error(audio, ref[f"{case}.wav"]) < LIMITS[dtype]

    rows = decoder.frames([tokens[0], ref["window.frames"].tolist()], [NO_VOICE] * 2)
    packing = Packing.of([3, 80], 3, decoder.device)
    x = decoder.pre_conv(packing.pack(rows).to(dtype), packing)
    latents = packing.unpack(decoder.pre_transformer(x, packing))[1]
    assert relative_error(latents[-4:], ref["window.latents"]) < LIMITS[dtype]


def test_the_released_sizes_are_the_default_and_others_are_checked(tmp_path):
    config = manifest("qwen3_tts_decoder")["config"]
    write_json(tmp_path / "speech_tokenizer/config.json", config)
    assert CodecSizes.read(tmp_path) == CodecSizes()
    config["decoder_config"]["upsample_rates"].append(2)
    write_json(tmp_path / "speech_tokenizer/config.json", config)
    with pytest.raises(InputError, match="upsample_rates"):
        CodecSizes.read(tmp_path)


def test_loading_is_strict(decoder):
    with pytest.raises(InputError, match="1 unexpected"):
        decoder.load_released(weights("qwen3_tts_codec") | {"decoder.extra": torch.zeros(1)}, "it")


def test_long_speech_and_its_stream_have_the_makers_segments(decoder):
    ref = vectors("qwen3_tts_small")
    frames = ref["segments.frames"].tolist()
    (whole,) = decoder([frames], [NO_VOICE], [0])
    assert relative_error(whole[::97], ref["segments.wav"]) < 2e-5

    stream, chunks = Stream(NO_VOICE, 0), []
    while stream.tokens_done < len(frames):
        ((audio, stream),) = decoder.advance([stream], [frames[: decoder.next_chunk(stream)]], [0])
        chunks.append(audio)
    ((nothing, _),) = decoder.advance([stream], [frames], [True])
    assert (len(chunks[0]), len(nothing)) == (4 * 1920, 0)
    assert (torch.cat(chunks) - whole).abs().max() < 2e-6


def test_a_clip_is_encoded_and_continued_as_its_makers_do(small, decoder):
    ref = vectors("qwen3_tts_small")
    prompt = FrameEncoder(small("qwen3_tts"))(Audio(reference_clip(), 24000))
    assert prompt.tokens.tolist() == ref["clip.frames"].tolist()
    assert relative_error(prompt.speaker, ref["clip.speaker"]) < 2e-5
    frames = ref["clone.streaming.frames"].tolist()
    ((audio, _),) = decoder.advance([Stream(prompt, 0)], [frames], [True])
    assert relative_error(audio[::7], ref["clone.streaming.wav"]) < 2e-5


def test_half_precision_is_tested_without_any_clip(decoder):
    assert DecoderRunner(decoder, "bf16", NO_VOICE).backend == "bf16"


def test_scoring_needs_no_voices_and_each_bad_row_fails_alone(small, scorer):
    own = Scorer(small("qwen3_tts"), asr="mini", device="cpu", max_tokens=30)
    stop = [2150] + [0] * 15
    good = np.random.default_rng(0).integers(2048, size=(25, 16))
    rows = [good, torch.tensor(good), list(good), [*good.tolist(), stop]]
    scores = own.score([Rollout("你好", tokens) for tokens in rows])
    assert {(score.status, score.duration) for score in scores} == {("ok", 2.0)}
    for tokens, status, words in [
        ([], "empty", "no speech"),
        ([stop], "empty", "no speech"),
        ([stop, FRAME], "invalid_token", "position 0"),
        ([FRAME] * 31, "too_long", "31 tokens"),
        ([FRAME] * 4097, "too_long", "65536"),
        (FRAME, "error", "frames of 16 codes, and not a flat list"),
        (good.T, "error", "not a list of frames of 25 codes"),
        ([FRAME, FRAME[1:]], "error", "Frame 1 has 15 codes"),
        ([FRAME, [2048] * 16], "error", "Frame 1 holds 2048"),
        ([FRAME, [-1] * 16], "error", "padding"),
        ([FRAME, 3], "error", "list of frames"),
    ]:
        (score,) = own.score([Rollout("你好", tokens)])
        assert (score.status, words in score.message) == (status, True), words
    assert "no completions" in own.score([Rollout("你好", completion="<|s_1|>")])[0].message
    assert "takes a flat list" in scorer.score([Rollout("你好", good)])[0].message


def test_the_speaker_term_compares_with_a_named_clip(small):
    reward = {"weights": {"accuracy": 1, "speaker": 1}}
    options = {"asr": "mini", "device": "cpu", "prompts": MINI_VOICES, "voices": 1}
    own = Scorer(small("qwen3_tts"), reward=reward, **options)
    (voice,) = own.token2wav.prompts
    named, unnamed = own.score([Rollout("你好", [FRAME] * 9, voice=v) for v in (voice, None)])
    assert 0 < named.terms["speaker"] <= 1
    assert unnamed.reward is None  # Its codes were not written for a voice that is only drawn.


def test_the_policy_is_no_part_of_a_rewards_fingerprint(small):
    base, custom = (
        FAMILIES["qwen3-tts"].digests(small(n)) for n in ("qwen3_tts", "qwen3_tts_custom")
    )
    assert {name for name in base if base[name] != custom[name]} == {"its speaker network"}


frame_lists = st.integers(2, 16).flatmap(
    lambda width: st.lists(st.tuples(*[st.integers(0, 2047)] * width), min_size=2, max_size=5)
)


@given(st.lists(frame_lists | st.lists(st.integers(0, 9), max_size=5), min_size=1, max_size=3))
def test_frames_cross_the_wire_beside_flat_rows(rows):
    rollouts = [Rollout("a", tokens) for tokens in rows]
    request = encode_request(rollouts, list(map(SpeechInput.of, rollouts)))
    tensors, start = {}, request.header_length
    for each in json.loads(request.body[:start])["inputs"]:
        end = start + each["parameters"]["binary_data_size"]
        if each["datatype"] == "INT32":
            tensors[each["name"]] = np.frombuffer(request.body[start:end], "<i4").reshape(
                each["shape"]
            )
        start = end
    read = [_read_tokens(RequestRow(tensors, row)) for row in range(len(rows))]
    assert read == json.loads(json.dumps(rows))


@given(frame_lists)
def test_frames_are_read_from_a_score_file_and_from_a_cell(tmp_path_factory, frames):
    folder = tmp_path_factory.mktemp("frames")
    row = with_score({"text": "a", "tokens": frames}, Score(status="ok", reward=1.0))
    assert row["format_version"] == 2
    (folder / "scores.jsonl").write_text(json.dumps(row))
    cells = [json.dumps(frames), np.array(frames), json.dumps(frames[:1])]
    (folder / "rows.csv").write_text("text,tokens\n" + "".join(f'a,"{cell}"\n' for cell in cells))
    read = [
        each.tokens for path in sorted(folder.iterdir()) for _, each in read_rollouts(Corpus(path))
    ]
    whole = np.array(frames).tolist()
    assert read == [whole, whole, whole[0], whole]
