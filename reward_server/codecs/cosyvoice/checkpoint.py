"""Loading `flow.pt` and `hift.pt` strictly, under a visible table of names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from reward_server.codecs.cosyvoice.flow import Flow
from reward_server.codecs.cosyvoice.hift import Hift
from reward_server.files.checkpoints import check_tensors, read_checkpoint

Renames = tuple[tuple[str, str], ...]

# (our name, the released name), applied in order. `{}` stands for q, k and v, which we fuse.
_ENCODER: Renames = (
    (r"^codebook\.", "input_embedding."),
    (r"^to_mel\.", "encoder_proj."),
    (r"^speaker\.", "spk_embed_affine_layer."),
    (r"^encoder\.norm\.", "encoder.after_norm."),
    (r"_embed\.linear\.", "_embed.out.0."),
    (r"_embed\.norm\.", "_embed.out.1."),
    (r"\.token_embed\.", ".embed."),
    (r"\.frame_embed\.", ".up_embed."),
    (r"\.look_ahead\.", ".pre_lookahead_layer.conv1."),
    (r"\.look_back\.", ".pre_lookahead_layer.conv2."),
    (r"\.smooth\.", ".up_layer.conv."),
    (r"\.token_blocks\.", ".encoders."),
    (r"\.frame_blocks\.", ".up_encoders."),
    (r"\.attention_norm\.", ".norm_mha."),
    (r"\.qkv\.", ".self_attn.linear_{}."),
    (r"\.position\.", ".self_attn.linear_pos."),
    (r"\.content_bias", ".self_attn.pos_bias_u"),
    (r"\.position_bias", ".self_attn.pos_bias_v"),
    (r"\.project\.", ".self_attn.linear_out."),
    (r"\.feed_forward_norm\.", ".norm_ff."),
    (r"\.expand\.", ".feed_forward.w_1."),
    (r"\.contract\.", ".feed_forward.w_2."),
)
_ESTIMATOR: Renames = (
    (r"^time\.first\.", "estimator.time_mlp.linear_1."),
    (r"^time\.second\.", "estimator.time_mlp.linear_2."),
    (r"^estimator\.", "decoder.estimator."),
    (r"\.first\.", ".down_blocks.0."),
    (r"\.after_first\.", ".down_blocks.0.2."),
    (r"\.middle\.", ".mid_blocks."),
    (r"\.last\.", ".up_blocks.0."),
    (r"\.after_last\.", ".up_blocks.0.2."),
    (r"\.final_conv\.", ".final_block.block.0."),
    (r"\.final_norm\.", ".final_block.block.2."),
    (r"\.out\.", ".final_proj."),
    (r"\.time\.", ".0.mlp.1."),
    (r"\.conv(\d)\.", r".0.block\1.block.0."),
    (r"\.norm(\d)\.", r".0.block\1.block.2."),
    (r"\.skip\.", ".0.res_conv."),
    (r"\.blocks\.", ".1."),
    (r"\.attention_norm\.", ".norm1."),
    (r"\.qkv\.", ".attn1.to_{}."),
    (r"\.project\.", ".attn1.to_out.0."),
    (r"\.feed_forward_norm\.", ".norm3."),
    (r"\.expand\.", ".ff.net.0.proj."),
    (r"\.contract\.", ".ff.net.2."),
)
_HIFT: Renames = (
    (r"^filter\.", ""),
    (r"stacks\.(\d+)\.(\d+)\.conv(\d)\.", r"resblocks.\1.convs\3.\2."),
    (r"stacks\.(\d+)\.(\d+)\.alpha(\d)", r"resblocks.\1.activations\3.\2.alpha"),
    (r"^excitation\.mix\.", "m_source.l_linear."),
    (r"^pitch\.out\.", "f0_predictor.classifier."),
    *((rf"^pitch\.convs\.{i}\.", f"f0_predictor.condnet.{2 * i}.") for i in range(5)),
)


def released_names(model: Flow | Hift) -> dict[str, list[str]]:
    """For each of our tensors, the checkpoint keys that are joined along axis 0 to make it."""
    names = {}
    for ours in model.state_dict():
        name, renames = ours, _HIFT
        if isinstance(model, Flow):
            renames = _ESTIMATOR if ours.startswith(("estimator.", "time.")) else _ENCODER
            middle = (f"middle.{i}" for i in range(model.config.middle_stages))
            for index, stage in enumerate(("first", *middle, "last")):
                name = name.replace(f"time.stages.{index}.", f"estimator.{stage}.time.")
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        names[ours] = [name.format(part) for part in "qkv"] if "{}" in name else [name]
    return names


def released_state(model: Flow | Hift) -> dict[str, Tensor]:
    """The model's tensors under their released names, with weight norm folded."""
    state = model.state_dict()
    return {
        name: part
        for ours, names in released_names(model).items()
        for name, part in zip(names, state[ours].chunk(len(names)), strict=True)
    }


def load_state(model: Flow | Hift, state: Mapping[str, Tensor], source: str | Path) -> None:
    folded = _fold_weight_norm({key.removeprefix("generator."): t for key, t in state.items()})
    check_tensors(folded, released_state(model), source)
    model.load_state_dict(
        {
            ours: torch.cat([folded[name] for name in names])
            for ours, names in released_names(model).items()
        }
    )


def load_checkpoint(model: Flow | Hift, path: Path) -> None:
    load_state(model, read_checkpoint(path), path)


def _fold_weight_norm(state: dict[str, Tensor]) -> dict[str, Tensor]:
    for gain_suffix, direction_suffix in (
        ("weight_g", "weight_v"),
        ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ):
        for layer in [key.removesuffix(gain_suffix) for key in state if key.endswith(gain_suffix)]:
            if layer + direction_suffix in state:
                gain = state.pop(layer + gain_suffix).float()
                direction = state.pop(layer + direction_suffix).float()
                state[layer + "weight"] = (
                    gain * direction / direction.norm(dim=(1, 2), keepdim=True)
                )
    return state
