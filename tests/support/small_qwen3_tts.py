"""Qwen3-TTS folders in the released layout: small, and with the reference's synthetic weights."""

import json
import shutil

import soundfile
import soxr
import synthetic_weights
from paths import DATA, ROOT
from safetensors.numpy import save_file

MINI = ROOT / "reward_server/mini"
FIRST_ADDED_ID = 2563
# The makers' code counts on a role's name being one token.
ADDED = ("<|im_start|>", "<|im_end|>", "assistant")
ADDED += ("<tts_pad>", "<tts_text_bos>", "<tts_text_eod>")


def write_part(folder, name, **changes):
    manifest = json.loads((DATA / f"reference/qwen3_tts_{name}.manifest.json").read_text())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(manifest["config"] | changes))
    save_file(
        synthetic_weights.state_dict(manifest), folder / "model.safetensors", {"format": "pt"}
    )


def write_model(folder, name, **changes):
    """`base` has a predictor narrower than its talker, as 1.7B does. `custom` is as 0.6B."""
    write_part(folder, name, **changes)
    write_part(folder / "speech_tokenizer", "codec")
    for file in ("vocab.json", "merges.txt"):
        shutil.copy(MINI / "cosyvoice2/CosyVoice-BlankEN" / file, folder)
    added = {n: {"content": each, "special": True} for n, each in enumerate(ADDED, FIRST_ADDED_ID)}
    sampler = {"temperature": 0.9, "top_k": 50, "top_p": 1.0}
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": added,
        },
        "generation_config.json": {"do_sample": True, "repetition_penalty": 1.05}
        | sampler
        | {f"subtalker_{key}": value for key, value in sampler.items()},
        "speech_tokenizer/preprocessor_config.json": {
            "feature_extractor_type": "EncodecFeatureExtractor",
            "sampling_rate": 24000,
        },
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def reference_clip():
    """The samples at 24 kHz that the reference encoded."""
    samples, rate = soundfile.read(MINI / "voices/a1.flac", dtype="float32")
    return soxr.resample(samples, rate, 24000)[12000:36777]
