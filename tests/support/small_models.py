"""Folders of the other families in their released layouts, small and with random weights."""

import shutil

import torch
import transformers
from safetensors.torch import save_file
from small_qwen3_tts import write_model

from reward_server.families.cosyvoice import checkpoint as cosyvoice_checkpoint
from reward_server.families.cosyvoice import config as cosyvoice_config
from reward_server.families.cosyvoice.decoder import CosyVoiceDecoder
from reward_server.families.spark import SPARK
from reward_server.families.spark import checkpoint as spark_checkpoint
from reward_server.families.spark import config as spark_config
from reward_server.families.spark.decoder import BiCodecDecoder
from reward_server.families.spark.tokenizer import BiCodecTokenizer
from reward_server.families.tokens import END_OF_TEXT
from reward_server.files.atomic import write_json
from reward_server.settings import MINI
from training.policy.cosyvoice.native import LAYOUTS, TEXT_TABLE, expected_tensors

MINI_FOLDER = MINI / "cosyvoice2"
BACKBONE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
BACKBONE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
DIT_FLOW = """\
flow: !new:cosyvoice.flow.flow.CausalMaskedDiffWithDiT
    vocab_size: 6561
    spk_embed_dim: !ref <spk_embed_dim>
    token_mel_ratio: 2
    pre_lookahead_len: 3
    n_timesteps: 2
    pre_lookahead_layer: !new:cosyvoice.transformer.upsample_encoder.PreLookaheadLayer
        channels: 32
    decoder: !new:cosyvoice.flow.flow_matching.CausalConditionalCFM
        cfm_params: !new:omegaconf.DictConfig
            content: {t_scheduler: cosine, inference_cfg_rate: 0.7}
        estimator: !new:cosyvoice.flow.DiT.dit.DiT
            {dim: 64, depth: 2, heads: 2, dim_head: 32, ff_mult: 2}

"""
SPARK_MARKS = [
    f"<|{edge}_{part}|>"
    for edge in ("start", "end")
    for part in ("content", "style_label", "acoustic_token", "global_token", "semantic_token")
]
SPARK_MARKS += ["<|task_tts|>", "<|task_controllable_tts|>", "<|pitch_value_7|>"]
SPARK_MARKS += [f"<|{n}_{i}|>" for n in ("gender", "pitch_label", "speed_label") for i in range(5)]


def with_weight_norm(state, prefixes, gain, direction):
    for key in [k for k, t in state.items() if t.ndim == 3 and k.startswith(prefixes)]:
        if key.endswith("weight"):
            layer, weight = key.removesuffix("weight"), state.pop(key).float()
            state[layer + gain] = weight.norm(dim=(1, 2), keepdim=True)
            state[layer + direction] = 3 * weight
    return {key: tensor.contiguous().clone() for key, tensor in state.items()}


def cosyvoice3(folder):
    torch.manual_seed(0)
    backbone = shutil.copytree(MINI_FOLDER / "CosyVoice-BlankEN", folder / "CosyVoice-BlankEN")
    shutil.copy(MINI_FOLDER / "campplus.onnx", folder)
    shutil.copy(MINI_FOLDER / "speech_tokenizer_v2.onnx", folder / "speech_tokenizer_v3.onnx")
    mini = (MINI_FOLDER / "cosyvoice2.yaml").read_text()
    yaml = mini[: mini.index("flow: ")] + DIT_FLOW + mini[mini.index("hift: ") :]
    yaml = yaml.replace("fmax: 8000", "fmax: null").replace("channels: 128", "channels: 32")
    (folder / "cosyvoice3.yaml").write_text(yaml)

    decoder = CosyVoiceDecoder(cosyvoice_config.read_config(folder))
    decoder.hift.pitch.out.bias += 150
    flow = cosyvoice_checkpoint.released_state(decoder.flow)
    torch.save(flow | {cosyvoice_checkpoint.ROTARY_RATES: torch.ones(16)}, folder / "flow.pt")
    names = (f"parametrizations.weight.original{n}" for n in (0, 1))
    hift = cosyvoice_checkpoint.released_state(decoder.hift)
    torch.save(with_weight_norm(hift, ("conv", "ups", "res", "f0"), *names), folder / "hift.pt")

    config = transformers.Qwen2Config(vocab_size=2900, **BACKBONE)
    config.save_pretrained(backbone)
    expected = expected_tensors(config, LAYOUTS["cosyvoice3"])
    llm = {key: 0.2 * torch.randn(t.shape) + ("norm" in key) for key, t in expected.items()}
    llm["llm.model.lm_head.weight"] = llm[TEXT_TABLE]
    llm["llm_decoder.weight"][6561:] = 0  # or a thirtieth of its tokens would end a rollout
    llm["llm_decoder.weight"][:6561] *= 2
    torch.save(llm, folder / "llm.pt")
    return folder


def spark(folder):
    torch.manual_seed(0)
    options = {"sample_rate": 16000, "ref_segment_duration": 6, "latent_hop_length": 320}
    write_json(folder / "config.yaml", options | {"volume_normalize": True})
    vocos = {"input_channels": 32, "vocos_dim": 16, "vocos_intermediate_dim": 32}
    vocos |= {"vocos_num_layers": 2, "out_channels": 32, "sample_ratios": [1, 1]}
    mel = {"sample_rate": 16000, "n_fft": 1024, "win_length": 640, "hop_length": 320}
    speaker = {"input_dim": 128, "out_dim": 32, "latent_dim": 16, "token_num": 32}
    parts = {
        "mel_params": mel | {"mel_fmin": 10, "mel_fmax": None, "num_mels": 128},
        "encoder": vocos,
        "prenet": vocos | {"condition_dim": 32},
        "postnet": vocos,
        "decoder": {"input_channel": 32, "channels": 64, "rates": [8, 5, 4, 2]}
        | {"kernel_sizes": [16, 11, 8, 4]},
        "quantizer": {
            "input_dim": 32,
            "codebook_size": 8192,
            "codebook_dim": 8,
            "commitment": 0.25,
        },
        "speaker_encoder": speaker | {"fsq_levels": [4] * 6, "fsq_num_quantizers": 1},
    }
    write_json(folder / "BiCodec/config.yaml", {"audio_tokenizer": parts})
    config = spark_config.read_config(folder)
    state = {"quantizer.cluster_size": torch.ones(8192)}
    for half in (BiCodecDecoder(config), BiCodecTokenizer(config)):
        state |= spark_checkpoint.released_state(half)
    state = with_weight_norm(state, ("decoder.", "quantizer."), "weight_g", "weight_v")
    save_file(state, folder / spark_checkpoint.WEIGHTS_FILE)

    wav2vec2 = transformers.Wav2Vec2Config(
        **{"hidden_size": 32, "num_hidden_layers": 18, "num_attention_heads": 2},
        **{"intermediate_size": 32, "conv_dim": [16] * 7, "num_conv_pos_embedding_groups": 2},
        **{"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True},
        initializer_range=0.2,
    )
    place = folder / "wav2vec2-large-xlsr-53"
    wav2vec2.save_pretrained(place)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(place)
    pretraining = transformers.Wav2Vec2ForPreTraining(wav2vec2)
    torch.save(pretraining.state_dict(), place / "pytorch_model.bin")

    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(
        MINI_FOLDER / "CosyVoice-BlankEN", pad_token=END_OF_TEXT, eos_token="<|im_end|>"
    )
    semantic, voice = SPARK.vocabulary.spellings[:8192], SPARK.vocabulary.spellings[8192:12288]
    tokenizer.add_tokens(voice + semantic + SPARK_MARKS)
    tokenizer.save_pretrained(folder / "LLM")
    config = transformers.Qwen2Config(vocab_size=len(tokenizer) + 5, **BACKBONE)
    llm = transformers.Qwen2ForCausalLM(config)
    with torch.no_grad():  # a channel that every semantic token shares, so that it writes those
        table = llm.get_input_embeddings().weight.normal_(std=0.3)
        table[:, 0] = 1
        table[tokenizer.convert_tokens_to_ids(semantic), 0] = 10
    llm.save_pretrained(folder / "LLM")
    return folder


def qwen3_tts(folder):
    return write_model(folder, "base")


def qwen3_tts_custom(folder):
    return write_model(folder, "custom")
